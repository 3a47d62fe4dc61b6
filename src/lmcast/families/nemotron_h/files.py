"""How GGUF stores a Nemotron-H. llama.cpp has one architecture with experts and one without."""

from dataclasses import replace
from typing import Any

from lmcast.families import gguf
from lmcast.families.gguf import recurrent
from lmcast.nn.config import FULL, LINEAR
from lmcast.sources.gguf.file import File

_EPSILON_KEY = "attention.layer_norm_epsilon"
_WITH_EXPERTS = "nemotron_h_moe"

# A layer's type, by the start of the name of a tensor that only such a layer has.
_TYPES = {"ssm_": LINEAR, "ffn_gate_inp.": "moe", "ffn_up.": "mlp"}

_EXPERT_KEYS = (
    gguf.Experts("n_routed_experts", width="moe_intermediate_size"),
    gguf.Key(gguf.SHARED_WIDTH_KEY, "moe_shared_expert_intermediate_size"),
    gguf.Key("expert_group_count", "n_group", default=1),
    gguf.Key("expert_group_used_count", "topk_group", default=1),
    gguf.Key("expert_weights_scale", "routed_scaling_factor", float, default=1.0),
)


def _read_layers(keys: gguf.TextKeys, fields: gguf.Values) -> gguf.Values:
    """Tell the layers by their tensors, since the converter's keys omit some layers' MLPs."""
    types = [
        next((type for start, type in _TYPES.items() if keys.layer_has(layer, start)), FULL)
        for layer in range(fields["num_hidden_layers"])
    ]
    width = max(1, *keys.by_layer("feed_forward_length"))
    if "mlp" in types:
        width = keys.file.shape(f"blk.{types.index('mlp')}.ffn_up.weight")[0]
    return {
        "layers_block_type": types,
        "intermediate_size": width,
        "layer_norm_epsilon": fields["rms_norm_eps"],
        "mlp_bias": any(keys.any_layer_has(f"ffn_up{kind}.bias") for kind in ("", "_shexp")),
    }


def _write_layers(config: Any, export: gguf.Export) -> gguf.Values:
    types, kv_heads = config.layer_types, config.heads(0)[1]
    recurrent.require_both_kinds(LINEAR in types, FULL in types, export)
    widths = {"mlp": config.intermediate_size, "moe": config.moe_intermediate_size}
    return {
        "attention.head_count_kv": [kv_heads * (type == FULL) for type in types],
        "feed_forward_length": [widths.get(type, 0) for type in types],
        _EPSILON_KEY: float(config.layer_norm_epsilon),
    }


def _read_experts(keys: gguf.TextKeys, fields: gguf.Values) -> gguf.Values:
    if not keys.integer("expert_count", 0):
        return {}
    for key in ("expert_feed_forward_length", "expert_used_count"):
        if len(set(keys.by_layer(key)) - {0}) > 1:
            keys.fail(f"{key} differs from layer to layer, which is not supported")
    found = {
        name: value for rule in _EXPERT_KEYS for name, value in rule.read(keys, fields).items()
    }
    return found | {
        "norm_topk_prob": bool(keys.integer("expert_weights_norm", False)),
        "moe_latent_size": keys.integer("moe_latent_size", 0) or None,
    }


def _write_experts(config: Any, export: gguf.Export) -> gguf.Values:
    if "moe" not in config.layer_types:
        return {}
    if "mlp" in config.layer_types or config.mlp_bias:
        export.refuse("has neither layers with a plain MLP nor biases in its experts")
    found = {
        key: value for rule in _EXPERT_KEYS for key, value in rule.write(config, export).items()
    }
    latent = {"moe_latent_size": config.moe_latent_size} if config.moe_latent_size else {}
    return found | latent | {"expert_weights_norm": config.norm_topk_prob, "expert_shared_count": 1}


def _with_true_epsilon(file: File) -> File:
    """Prefer the key that holds `layer_norm_epsilon`. The other is of a field that nothing uses."""
    prefix = f"{file.architecture}."
    if (epsilon := file.metadata.get(prefix + _EPSILON_KEY)) is None:
        return file
    return file.amended({}, {f"{prefix}attention.layer_norm_rms_epsilon": epsilon})


def _for_export(config: Any) -> gguf.GgufMapping:
    return replace(GGUF, architecture=_WITH_EXPERTS) if "moe" in config.layer_types else GGUF


GGUF: gguf.GgufMapping = gguf.GgufMapping(
    "nemotron_h",
    keys=(
        gguf.Rule(_read_layers, _write_layers),
        gguf.Rule(_read_experts, _write_experts),
        recurrent.Scan(
            "mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel"
        ),
        recurrent.MambaSettings(bias="use_bias", conv_bias="use_conv_bias"),
    ),
    names=gguf.names("model.norm_f=output_norm")
    + gguf.layer_names("norm=attn_norm")
    + gguf.names(
        "q_proj=attn_q k_proj=attn_k v_proj=attn_v o_proj=attn_output",
        "up_proj=ffn_up down_proj=ffn_down gate.e_score_correction_bias=exp_probs_b.bias",
        "fc1_latent_proj=ffn_latent_down fc2_latent_proj=ffn_latent_up",
    ).within("model.layers.#.mixer.", "blk.#.")
    + recurrent.mamba_names("mixer")
    + gguf.expert_names("mixer.experts", "mixer.gate")
    + gguf.shared_expert_names("mixer.shared_experts"),
    # The converter permutes Q and K as for a Llama, although nothing rotates them.
    transforms=(gguf.INTERLEAVED_ROPE, *recurrent.MAMBA_TRANSFORMS),
    rope=gguf.Rule(),
    activation=gguf.Fixed("mlp_hidden_act", "relu2"),
    has_biases=True,
    correct=_with_true_epsilon,
    draft_layers="num_nextn_predict_layers",
    other_architectures=(_WITH_EXPERTS,),
    for_export=_for_export,
)
