"""Compares each family's graph, run by the interpreter, with its model in `transformers`."""

import json

import numpy as np
import pytest
import transformers

from lmcast import SourceError
from lmcast.ir.ops import Rope
from lmcast.ir.paged import Attention
from lmcast.ir.tensor import Rows
from tests.checkpoints import (
    editing_json,
    editing_tensors,
    random_ids,
    reference_logits,
    relative_error,
    write_checkpoint,
)
from tests.families import (
    CASES,
    FULL,
    LINEAR,
    SLIDING,
    SWITCH,
    family_config,
    longrope,
    write_family,
    yarn,
)
from tests.graphs import interpreted_logits, lowered

IDS = random_ids(130)


def assert_matches_transformers(folder, ids=IDS):
    found = interpreted_logits(lowered(folder, chunk=19), ids, chunk=19)
    assert relative_error(found, reference_logits(folder, ids)) < 1e-4


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        *((case, {}) for case in CASES),
        ("qwen3-moe", {"norm_topk_prob": True, "decoder_sparse_step": 3, "mlp_only_layers": []}),
        ("mixtral", {"num_local_experts": 1, "num_experts_per_tok": 1}),
        ("lfm2-moe", {"use_expert_bias": False, "norm_topk_prob": False}),
        ("glm", {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True}),
        ("glm", {"kv_lora_rank": 32, "v_head_dim": 32, **yarn(mscale=1.0, mscale_all_dim=0.8)}),
        ("granite-h", {"mamba_conv_bias": False, "mamba_expand": 1, "time_step_limit": (0.9, 1.4)}),
        ("granite-h", {"layer_types": [LINEAR] * 3, "tie_word_embeddings": False}),
        (
            "nemotron",
            {"use_conv_bias": False, "mlp_hidden_act": "gelu", "time_step_limit": (1.0, 9.0)},
        ),
        ("mistral", {"sliding_window": None}),
        ("mistral", {"sliding_window": 1}),
        ("mistral", {"layer_types": [FULL, SLIDING]}),
        ("qwen2", {"use_sliding_window": False}),
        ("qwen3", yarn(attention_factor=0.7, beta_fast=8, beta_slow=2, truncate=False)),
        ("qwen3", yarn(mscale=2.0, mscale_all_dim=0.5)),
        ("qwen3", yarn(factor=None)),
        ("phi3", longrope(8, factor=3.0)),
        ("phi3", longrope(8, attention_factor=0.8)),
        ("phi3", {"rope_parameters": {"rope_theta": 99.0, "partial_rotary_factor": 0.5}}),
        ("gemma3", {"attention_bias": True, "tie_word_embeddings": False}),
        ("gemma4-31b", {"attention_k_eq_v": False, "attention_bias": True}),
        ("gemma4-small", {"attention_k_eq_v": True, "num_kv_shared_layers": 3}),
        ("lfm2", {"conv_bias": False, "conv_L_cache": 1, "block_auto_adjust_ff_dim": False}),
        ("lfm2", {"layer_types": ["conv"] * 3}),
        ("smollm3", {"use_sliding_window": False, "tie_word_embeddings": False}),
        ("smollm3", {"use_sliding_window": False, "layer_types": [SLIDING, FULL, FULL, SLIDING]}),
        ("smollm3", {"no_rope_layers": [0] * 5, "hidden_act": "gelu"}),
        ("granite", {"tie_word_embeddings": False, "hidden_act": "gelu", **yarn()}),
    ],
    ids=lambda value: value if isinstance(value, str) else ",".join(value),
)
def test_the_interpreter_matches_transformers(tmp_path, case, changes):
    assert_matches_transformers(write_family(tmp_path, case, **changes))


@pytest.mark.parametrize("length", [SWITCH, SWITCH + 1])
def test_longrope_switches_just_past_its_original_length(family, length):
    assert_matches_transformers(family("phi3"), IDS[:length])


def test_three_quarters_of_a_head_of_128_are_96_values(tmp_path):
    rope = {"rope_theta": 500.0, "partial_rotary_factor": 0.75}
    heads = {"hidden_size": 256, "num_attention_heads": 2, "head_dim": 128}
    folder = write_family(tmp_path, "phi3", rope_parameters=rope, **heads)
    ropes = [tensor for tensor in lowered(folder).tensors if tensor.op == Rope()]
    assert {(rope.dim(2), Rope.operands(rope).angles.width) for rope in ropes} == {(128, 96)}
    assert_matches_transformers(folder)


@pytest.mark.parametrize(
    ("case", "removed", "added"),
    [
        ("mistral", ["sliding_window"], {}),
        ("qwen2", ["layer_types"], {}),
        (
            "gemma3",
            ["layer_types", "rope_parameters"],
            {
                "sliding_window_pattern": 2,
                "rope_theta": 700.0,
                "rope_local_base_freq": 30.0,
                "rope_scaling": {"rope_type": "linear", "factor": 2.0},
            },
        ),
        ("gemma3", ["layer_types", "rope_parameters", "query_pre_attn_scalar"], {}),
        (
            "gemma4-31b",
            ["per_layer_config", "rope_parameters"],
            {"global_head_dim": 40, "num_global_key_value_heads": 1},
        ),
        (
            "lfm2",
            ["layer_types", "tie_word_embeddings", "rope_parameters"],
            {"full_attn_idxs": [1], "block_ff_dim": 107, "intermediate_size": 5, "rope_theta": 80},
        ),
    ],
)
def test_the_older_field_names_of_published_configs_are_read(tmp_path, case, removed, added):
    with editing_json(write_family(tmp_path, case) / "config.json") as config:
        for name in removed:
            del config[name]
        config |= added
    assert_matches_transformers(tmp_path)


@pytest.mark.filterwarnings("ignore:.*theta")
@pytest.mark.parametrize(
    ("case", "changes", "removed"),
    [
        ("smollm3", {"no_rope_layer_interval": 3}, "no_rope_layers layer_types"),
        ("smollm3", {}, "no_rope_layers no_rope_layer_interval layer_types rope_parameters"),
        ("smollm3", {}, "use_sliding_window layer_types tie_word_embeddings"),
        ("smollm3", {"num_attention_heads": 8, "num_key_value_heads": 4}, "num_key_value_heads"),
        ("qwen3.5-moe", {"num_hidden_layers": 4, "layer_types": None}, "layer_types hidden_act"),
        ("granite-h", {}, "position_embedding_type mamba_d_head mamba_expand mamba_conv_bias"),
        ("nemotron", {}, "layer_norm_epsilon routed_scaling_factor n_group topk_group conv_kernel"),
        ("granite", {}, "embedding_multiplier attention_multiplier"),
        ("granite", {}, "residual_multiplier logits_scaling rope_parameters"),
        ("granite", {"tie_word_embeddings": False, "head_dim": 12}, "tie_word_embeddings head_dim"),
    ],
)
def test_a_field_that_is_left_out_has_the_default_of_transformers(tmp_path, case, changes, removed):
    with editing_json(write_family(tmp_path, case, **changes) / "config.json") as config:
        for name in removed.split():
            del config[name]
    assert_matches_transformers(tmp_path)


def test_gemma3_has_no_cap_on_attention_in_transformers_either(tmp_path):
    with pytest.warns(UserWarning, match="attn_logit_softcapping is ignored"):
        assert_matches_transformers(write_family(tmp_path, "gemma3", attn_logit_softcapping=0.1))


def test_longrope_is_read_under_its_original_name(tmp_path):
    expected = reference_logits(write_family(tmp_path, "phi3"), IDS)
    with editing_json(tmp_path / "config.json") as config:
        rope = config.pop("rope_parameters")
        config |= {name: rope[name] for name in ("rope_theta", "partial_rotary_factor")}
        config["rope_scaling"] = {"type": "su"} | {k: v for k, v in rope.items() if "t_fa" in k}
        config["rope_scaling"]["long_factor"] = rope["long_factor"]
    assert relative_error(interpreted_logits(lowered(tmp_path, chunk=130), IDS), expected) < 1e-4


@pytest.mark.parametrize(
    ("case", "outer"),
    [("gemma3", "gemma3"), ("gemma4-small", "gemma4"), ("ministral3", "mistral3")],
)
def test_the_text_model_is_taken_out_of_a_multimodal_checkpoint(tmp_path, case, outer):
    text = family_config(case, final_logit_softcapping=None, pad_token_id=0).to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 7}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    config = transformers.AutoConfig.for_model(outer, text_config=text, vision_config=vision)
    graph = lowered(write_checkpoint(tmp_path, config), chunk=130, images=0)
    assert relative_error(interpreted_logits(graph, IDS), reference_logits(tmp_path, IDS)) < 1e-4


def test_layers_that_share_a_cache_run_only_for_wanted_rows_and_may_have_unused_weights(tmp_path):
    with editing_tensors(write_family(tmp_path, "gemma4-small")) as tensors:
        tensors["model.layers.4.self_attn.k_proj.weight"] = np.ones((80, 72), np.float32)
    graph = lowered(tmp_path, quant="int4")
    attentions = [tensor for tensor in graph.tensors if isinstance(tensor.op, Attention)]
    assert [tensor.rows for tensor in attentions[-2:]] == [Rows.WANTED] * 2
    formats = {name: constant.type.format for name, constant in graph.constants.items()}
    assert [formats[f"model.layers.{i}.mlp.up_proj.weight"].bits for i in (3, 4)] == [4, 6]


@pytest.mark.parametrize(
    ("case", "change", "cause"),
    [
        ("mistral", {"num_local_experts": 8}, "num_local_experts is 8"),
        ("gemma4-31b", {"enable_moe_block": True}, "moe_intermediate_size is missing"),
        ("gemma4-moe", {"top_k_experts": None}, "top_k_experts is missing"),
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok is 6, but num_local_experts"),
        ("mixtral", {"num_experts_per_tok": 0}, "num_experts_per_tok"),
        ("mixtral", {"num_local_experts": 6}, r"no tensor \S+experts\.5\.w"),
        ("mixtral", {"num_local_experts": 4}, r"experts\.4\.w1\.weight is left over"),
        ("granite-moe", {"num_local_experts": 6}, r"experts\.5 is missing"),
        ("gpt-oss", {"num_local_experts": 5}, r"experts\.5 is left over"),
        ("qwen3.5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3.5-moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("granite-h", {"mamba_d_head": 17}, "must be mamba_expand × hidden_size"),
        ("granite-h", {"hidden_act": "gelu"}, "Mamba-2 has only silu"),
        ("granite-h", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("granite-h", {"time_step_limit": [2, 1]}, "time_step_limit"),
        ("nemotron", {"layers_block_type": None, "hybrid_override_pattern": "MX"}, "letter 'X'"),
        ("nemotron", {"n_groups": 4}, "6 heads cannot share 4 keys"),
        ("nemotron", {"mamba_hidden_act": "gelu"}, "mamba_hidden_act"),
        ("nemotron", {"sliding_window": 8}, "sliding_window"),
        ("glm", {"n_group": 2}, "n_group must divide"),
        ("glm", {"topk_group": 4}, "topk_group is 4"),
        ("glm", {"num_experts_per_tok": 7}, "more than the experts in topk_group"),
        ("gemma4-31b", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4-31b", {"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "rms_norm_eps is not"),
        ("gemma4-small", {"num_kv_shared_layers": 4}, "no earlier cache"),
        ("gemma4-small", {"vocab_size_per_layer_input": 300}, "smaller than vocab_size"),
        ("gemma3", {"layer_types": [FULL]}, "layer_types lists 1"),
        ("gemma3", {"sliding_window": None}, "no sliding_window"),
        ("gemma3", {"rope_parameters": {"rope_theta": 5.0}}, "for each layer type"),
        ("qwen2", {"layer_types": [FULL, "linear_attention"]}, "linear_attention"),
        ("qwen3", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 9}}, "'dynamic'"),
        ("phi3", longrope(3), "must each have 8 numbers"),
        ("lfm2", {"conv_L_cache": 3}, r"conv.weight has the shape \[72, 1, 4\]"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers lists fewer"),
        ("smollm3", {"no_rope_layer_interval": 0}, "no_rope_layer_interval"),
        ("smollm3", {"sliding_window": None}, "no sliding_window"),
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
        ("granite", {"sliding_window": 8}, "sliding_window is set"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(family, tmp_path, case, change, cause):
    config = json.loads((family(case) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    (tmp_path / "model.safetensors").symlink_to(family(case) / "model.safetensors")
    with pytest.raises(SourceError, match=cause):
        lowered(tmp_path)
