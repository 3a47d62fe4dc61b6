"""A tiny config for each family, with every feature that it has turned on."""

from copy import deepcopy

import numpy as np
import transformers

from tests.checkpoints import AWKWARD, write_checkpoint

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
WINDOW = 37
SWITCH = 70  # LongRoPE's original length

_SHAPE = {name: value for name, value in AWKWARD.items() if name != "rope_theta"} | {
    "pad_token_id": None
}


def longrope(pairs, **more):
    """Return config fields for a LongRoPE with random factors for this many pairs."""
    random = np.random.default_rng(pairs)
    short, long = ((1 + scale * random.random(pairs)).tolist() for scale in (1, 9))
    rope = {
        "rope_type": "longrope",
        "rope_theta": 500.0,
        "short_factor": short,
        "long_factor": long,
    }
    return {"rope_parameters": rope | more, "original_max_position_embeddings": SWITCH}


def yarn(**more):
    """Return config fields for a YaRN RoPE."""
    rope = {"rope_type": "yarn", "rope_theta": 500.0, "original_max_position_embeddings": 160}
    return {"rope_parameters": rope | {"factor": 4.0} | more}


_GEMMA4 = {
    "sliding_window": WINDOW,
    "global_head_dim": 40,
    "final_logit_softcapping": 3.0,
    "vocab_size_per_layer_input": 301,
}

# Each case's `model_type`, and the fields in which its config differs from `AWKWARD`. Plain Llamas
# come from `write_llama`.
FAMILIES = {
    "mistral": ("mistral", {"sliding_window": WINDOW}),
    "qwen2": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1, **yarn()},
    ),
    "qwen3": ("qwen3", {"attention_bias": True, "tie_word_embeddings": True}),
    "phi3": (
        "phi3",
        {
            "hidden_size": 96,
            "head_dim": 16,
            "sliding_window": 90,
            **longrope(6, partial_rotary_factor=0.75),
        },
    ),
    "gemma3": (
        "gemma3_text",
        {
            "num_hidden_layers": 3,
            "layer_types": [SLIDING, FULL, SLIDING],
            "sliding_window": WINDOW,
            "query_pre_attn_scalar": 11,
            "final_logit_softcapping": 3.0,
            "rope_parameters": {
                FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
                SLIDING: {"rope_type": "default", "rope_theta": 50.0},
            },
        },
    ),
    "gemma4-31b": (
        "gemma4_text",
        {
            **_GEMMA4,
            "layer_types": [SLIDING, FULL],
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "hidden_size_per_layer_input": 0,
        },
    ),
    "gemma4-small": (
        "gemma4_text",
        {
            **_GEMMA4,
            "num_hidden_layers": 5,
            "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 14,
        },
    ),
    "gemma4-unified": (
        "gemma4_unified_text",
        {"sliding_window": WINDOW, "global_head_dim": 40, "layer_types": [SLIDING, FULL]},
    ),
    "lfm2": (
        "lfm2",
        {
            "num_hidden_layers": 3,
            "layer_types": ["conv", FULL, "conv"],
            "head_dim": 12,
            "conv_bias": True,
            "conv_L_cache": 4,
            "block_multiple_of": 7,
            "block_ffn_dim_multiplier": 1.3,
            "norm_eps": 0.01,
        },
    ),
    "smollm3": (
        "smollm3",
        {
            "num_hidden_layers": 4,
            "no_rope_layers": [1, 0, 1, 0],
            "use_sliding_window": True,
            "sliding_window": WINDOW,
            "attention_bias": True,
            "mlp_bias": True,
            **yarn(),
        },
    ),
    "granite": (
        "granite",
        {
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.15,
            "residual_multiplier": 0.6,
            "logits_scaling": 2.5,
            "attention_bias": True,
            "mlp_bias": True,
            "tie_word_embeddings": True,
        },
    ),
}

_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 43}

_QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 24,
    "attention_bias": True,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 14,
    "linear_value_head_dim": 19,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 2, 2],
    },
}

# The cases that have ops which plug-ins are not offered. `test_extra_ops.py` tests them.
EXTRA_OPS = {
    "qwen3-moe": (
        "qwen3_moe",
        {**_EXPERTS, "num_experts": 7, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 5, "sliding_window": WINDOW}),
    "granite-moe": ("granitemoe", {**FAMILIES["granite"][1], "num_local_experts": 5}),
    "gemma4-moe": (
        "gemma4_text",
        {
            **FAMILIES["gemma4-31b"][1],
            "enable_moe_block": True,
            "num_experts": 7,
            "top_k_experts": 3,
            "moe_intermediate_size": 43,
        },
    ),
    "lfm2-moe": (
        "lfm2_moe",
        {
            **_EXPERTS,
            "num_experts": 7,
            "num_hidden_layers": 3,
            "num_dense_layers": 1,
            "layer_types": ["conv", FULL, "conv"],
            "head_dim": 12,
            "routed_scaling_factor": 1.7,
        },
    ),
    "gpt-oss": ("gpt_oss", {"num_local_experts": 6, "sliding_window": WINDOW, "swiglu_limit": 1.5}),
    "glm": (
        "glm4_moe_lite",
        {
            **_EXPERTS,
            "n_routed_experts": 9,
            "n_group": 3,
            "topk_group": 2,
            "n_shared_experts": 2,
            "num_key_value_heads": 6,
            "q_lora_rank": 45,
            "kv_lora_rank": 38,
            "qk_nope_head_dim": 14,
            "qk_rope_head_dim": 20,
            "v_head_dim": 18,
        },
    ),
    "qwen3.5": ("qwen3_5_text", _QWEN3_5),
    "qwen3.5-moe": (
        "qwen3_5_moe_text",
        {**_QWEN3_5, **_EXPERTS, "num_experts": 7, "shared_expert_intermediate_size": 51},
    ),
    "granite-h": (
        "granitemoehybrid",
        {
            **FAMILIES["granite"][1],
            "num_hidden_layers": 3,
            "layer_types": [LINEAR, FULL, LINEAR],
            "position_embedding_type": "nope",
            "num_local_experts": 5,
            "shared_intermediate_size": 51,
            "mamba_n_heads": 8,
            "mamba_n_groups": 2,
            "mamba_d_state": 13,
            "mamba_d_conv": 3,
            "mamba_chunk_size": 16,
            "mamba_proj_bias": True,
        },
    ),
    "nemotron": (
        "nemotron_h",
        {
            **_EXPERTS,
            "num_hidden_layers": 5,
            "layers_block_type": [LINEAR, "moe", FULL, "mlp", LINEAR],
            "layer_norm_epsilon": 0.01,
            "mlp_bias": True,
            "mamba_num_heads": 6,
            "mamba_head_dim": 19,
            "n_groups": 3,
            "ssm_state_size": 13,
            "chunk_size": 16,
            "use_bias": True,
            "n_routed_experts": 9,
            "n_group": 3,
            "topk_group": 2,
            "moe_shared_expert_intermediate_size": 51,
            "moe_latent_size": 38,
            "routed_scaling_factor": 1.7,
        },
    ),
    "ministral3": (
        "ministral3",
        yarn(original_max_position_embeddings=20, llama_4_scaling_beta=0.3),
    ),
}

CASES = FAMILIES | EXTRA_OPS


def family_config(case, **changes):
    model_type, config = CASES[case]
    return transformers.AutoConfig.for_model(model_type, **deepcopy(_SHAPE | config | changes))


def write_family(folder, case, **changes):
    """Write a random checkpoint for a case in `CASES`, and return its folder."""
    return write_checkpoint(folder, family_config(case, **changes))
