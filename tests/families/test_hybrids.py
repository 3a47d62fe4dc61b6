"""The recurrent hybrids: their published layouts, their GGUF files, and every tool on them."""

import shutil
from itertools import product

import numpy as np
import pytest
import transformers

import lmcast
from lmcast import SourceError, UsageError
from lmcast.checks.reference import Reference
from lmcast.checks.reference_text import text_reference
from lmcast.export.onnx import export_onnx
from lmcast.families.opening import open_source
from lmcast.native import host
from lmcast.quantise.default_formats import matrices
from lmcast.sources.gguf.file import read_file
from tests.adapters import merged_logits, write_adapter
from tests.calibration import checked_calibration
from tests.checkpoints import (
    divergence,
    editing_json,
    editing_tensors,
    random_ids,
    reference_logits,
    relative_error,
)
from tests.converted import rewriting, write_header
from tests.families import FULL, LINEAR, write_family
from tests.families.test_extra_ops import FOR_GGUF, export
from tests.graphs import constants_of, interpreted_logits, lowered, planned
from tests.native import unoptimised
from tests.native.calls import Native
from tests.serving import serving

pytestmark = pytest.mark.filterwarnings(
    "ignore:::peft", "ignore:llama.cpp would not run", "ignore:.*has only"
)

IDS = random_ids(60)
HYBRIDS = ["qwen3.5", "qwen3.5-moe", "granite-h", "nemotron"]

NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
NO_MAMBA = {"layer_types": [FULL] * 3, "position_embedding_type": "rope"}
MLP_LAYERS = {"layers_block_type": [LINEAR, "mlp", FULL, "mlp", LINEAR], "mlp_bias": True}


def error_of(source, expected):
    return relative_error(interpreted_logits(lowered(source), IDS), expected)


@pytest.fixture
def exported(tmp_path):
    """A function from a case to a checkpoint that llama.cpp can run, and its F32 file."""

    def write(case, **changes):
        source = write_family(tmp_path / "source", case, **FOR_GGUF[case] | changes)
        return source, export(source, tmp_path / "model.gguf")

    return write


def test_nemotron_is_read_as_it_is_published(family, tmp_path):
    expected = reference_logits(family("nemotron"), IDS)
    folder = shutil.copytree(family("nemotron"), tmp_path / "source")
    with editing_json(folder / "config.json") as config, editing_tensors(folder) as tensors:
        del config["layers_block_type"]
        config |= {"hybrid_override_pattern": "ME*-M", "time_step_limit": [0.0, float("inf")]}
        config |= {"mamba_n_groups": config.pop("n_groups"), "partial_rotary_factor": 0.3}
        assert "backbone.layers.1.mixer.experts.8.up_proj.weight" in tensors
        tensors["mtp.layers.1.mixer.experts.0.up_proj.weight"] = np.ones((3, 5), np.float32)
    assert error_of(folder, expected) < 1e-4


def test_granite_is_read_as_it_is_published(family, tmp_path):
    folder = shutil.copytree(family("granite-h"), tmp_path / "source")
    with editing_json(folder / "config.json") as config:
        del config["rope_parameters"], config["time_step_limit"]
        config |= {"layer_types": ["mamba", "attention", "mamba"], "rope_scaling": None}
    assert error_of(folder, reference_logits(family("granite-h"), IDS)) < 1e-4


@pytest.mark.parametrize("case", HYBRIDS[1:])
def test_tensors_may_be_named_and_stacked_as_transformers_holds_them(family, tmp_path, case):
    model = transformers.AutoModelForCausalLM.from_pretrained(family(case))
    model.save_pretrained(tmp_path, save_original_format=False)
    assert error_of(tmp_path, interpreted_logits(lowered(family(case)), IDS)) == 0


@pytest.mark.parametrize(
    ("case", "changes", "architecture"),
    [
        ("granite-h", NO_EXPERTS | {"mamba_n_groups": 1}, "granitehybrid"),
        ("granite-h", {"position_embedding_type": "rope"}, "granitehybrid"),
        ("granite-h", NO_MAMBA, "granitemoe"),
        ("granite-h", NO_MAMBA | NO_EXPERTS, "granite"),
        ("nemotron", MLP_LAYERS, "nemotron_h"),
        ("nemotron", {"moe_latent_size": None, "norm_topk_prob": False}, "nemotron_h_moe"),
    ],
)
def test_each_variant_comes_back_from_its_own_architecture(exported, case, changes, architecture):
    source, file = exported(case, **changes)
    expected = reference_logits(source, IDS)
    assert max(error_of(source, expected), error_of(file, expected)) < 1e-4
    assert relative_error(Reference(open_source(file)).run(IDS, {}).logits, expected) < 1e-4
    assert read_file(file).architecture == architecture


def test_an_export_has_the_shapes_and_the_rates_that_llama_cpp_loads(exported):
    source, file = exported("nemotron")
    saved, stored = open_source(source).tensors, read_file(file).tensors
    logs = saved["backbone.layers.0.mixer.A_log"].read()
    assert np.array_equal(stored["blk.0.ssm_a"].read(), -np.exp(logs)[:, None])
    shapes = {"ssm_d": (6, 1), "ssm_norm.weight": (3, 38), "ssm_conv1d.weight": (192, 4)}
    assert {name: stored[f"blk.0.{name}"].shape for name in shapes} == shapes


@pytest.mark.parametrize(
    ("case", "changes", "ending"),
    [
        ("qwen3.5-moe", {}, "ffn_gate_inp_shexp.weight"),
        ("granite-h", {"mamba_n_groups": 1}, "ssm_norm.weight"),
    ],
)
def test_a_matrix_of_one_row_may_be_a_vector_as_quantising_leaves_it(
    exported, case, changes, ending
):
    source, file = exported(case, **changes)
    with rewriting(file) as (keys, tensors):
        (tensors[f"blk.0.{ending}"],) = tensors[f"blk.0.{ending}"]
        keys.pop("qwen35moe.feed_forward_length", None)  # which its configs do not have
    assert error_of(file, reference_logits(source, IDS)) < 1e-4


def test_a_granite_whose_attention_the_converter_took_for_mamba_is_read(exported):
    source, file = exported("granite-h")
    saved = open_source(source).tensors
    with rewriting(file) as (keys, tensors):
        del keys["granitehybrid.attention.key_length"]
        keys["granitehybrid.attention.head_count_kv"] = [0, 0, 0]
        for part, kind in product("qk", ("weight", "bias")):
            values = saved[f"model.layers.1.self_attn.{part}_proj.{kind}"].read()
            tensors[f"blk.1.attn_{part}.{kind}"] = values
    found, expected = constants_of(file), constants_of(source)
    assert all(np.allclose(found[name], expected[name], rtol=1e-6) for name in expected)


def test_a_granite_file_that_may_have_lost_its_rope_is_refused(tmp_path):
    keys = {"attention.head_count_kv": [0, 0], "rope.scaling.finetuned": False}
    tensors = {f"blk.{i}.attn_{part}.weight": (32, 32) for i in (0, 1) for part in "qk"}
    with pytest.raises(SourceError, match="cannot say whether the model has RoPE"):
        open_source(write_header(tmp_path / "a.gguf", "granitehybrid", keys, tensors=tensors))


def test_a_nemotron_file_is_read_by_its_true_epsilon_and_without_its_draft_layer(exported):
    source, file = exported("nemotron")
    with rewriting(file) as (keys, tensors):
        for key, more in {"attention.head_count_kv": 2, "feed_forward_length": 43}.items():
            keys[f"nemotron_h_moe.{key}"].append(more)
        changes = {"block_count": 6, "nextn_predict_layers": 1}
        changes |= {"attention.layer_norm_rms_epsilon": 1e-5}
        keys |= {f"nemotron_h_moe.{key}": value for key, value in changes.items()}
        tensors |= {n.replace("blk.1.", "blk.5."): t for n, t in tensors.items() if "blk.1." in n}
        tensors["blk.5.nextn.enorm.weight"] = np.ones(72, np.float32)
    assert error_of(file, reference_logits(source, IDS)) < 1e-4


@pytest.mark.parametrize(
    ("case", "changes", "cause"),
    [
        ("granite-h", {"mamba_proj_bias": True}, "mamba_proj_bias = False"),
        ("granite-h", {"mamba_conv_bias": False}, "mamba_conv_bias = True"),
        ("granite-h", {"time_step_limit": (0.0, 1.0)}, "time_step_limit"),
        ("granite-h", {"mamba_expand": 3}, "mamba_expand = 2"),
        ("granite-h", {"layer_types": [FULL] * 3}, "both a recurrent layer and one with attention"),
        ("qwen3.5", {"layer_types": [LINEAR] * 3}, "both a recurrent layer and one with attention"),
        ("nemotron", {"mlp_bias": True}, "biases in its experts"),
        ("nemotron", {"mlp_hidden_act": "silu"}, "mlp_hidden_act = relu2"),
    ],
)
def test_what_llama_cpp_lacks_is_not_exported(exported, case, changes, cause):
    with pytest.raises(UsageError, match=cause):
        exported(case, **changes)


@pytest.mark.parametrize(
    ("case", "modules"),
    [
        ("qwen3.5-moe", "in_proj_qkv in_proj_z in_proj_a in_proj_b out_proj shared_expert_gate"),
        ("granite-h", "in_proj q_proj shared_mlp.input_linear shared_mlp.output_linear"),
        ("nemotron", "in_proj k_proj fc1_latent_proj shared_experts.up_proj embeddings"),
    ],
)
def test_an_adapter_matches_its_merged_model(family, tmp_path, case, modules):
    adapter = write_adapter(family(case), tmp_path, r=3, target_modules=modules.split())
    expected = merged_logits(family(case), adapter, IDS)
    found = interpreted_logits(lowered(family(case), lora={"mine": adapter}), IDS, adapter=1)
    assert relative_error(found, expected) < 1e-4 < 0.02 < error_of(family(case), expected)


@pytest.mark.parametrize("case", HYBRIDS)
def test_shards_and_onnx_are_refused_with_one_error(family, tmp_path, case):
    with pytest.raises(UsageError, match="shard"):
        planned(family(case), shards=2)
    with pytest.raises(UsageError, match="cannot export to ONNX"):
        export_onnx(str(family(case)), tmp_path / "out", {}, show=False)


@pytest.mark.parametrize("case", HYBRIDS[1:])
def test_verify_has_a_reference_even_a_layer_at_a_time(family, monkeypatch, case):
    source, expected = open_source(family(case)), reference_logits(family(case), IDS)
    assert text_reference(source).encode("ab", False) == source.tokenizer.encode("ab", False)
    monkeypatch.setattr(host, "free_memory", lambda: 0)
    assert relative_error(Reference(source).run(IDS, {}).logits, expected) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("case", HYBRIDS)
def test_calibration_lowers_the_error_and_size_measures_every_matrix(family, case):
    graph, costs = checked_calibration(family(case))
    for name in (name for name in matrices(graph) if "_proj" in name):
        assert costs[name]["int3g32k"] > 4 * costs[name]["int6g32k"] > 0, name


@pytest.mark.slow
@pytest.mark.parametrize("case", HYBRIDS)
def test_calibration_lowers_the_divergence_of_a_file(exported, tmp_path, case):
    sizes = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "mamba_head_dim": 32}
    source, _ = exported(case, hidden_size=64, intermediate_size=96, head_dim=16, **sizes)
    (text := tmp_path / "text.txt").write_text("A few letters, again and again. " * 40)
    ids = open_source(source).tokenizer.encode("Letters, and a few again. " * 3)
    files = (
        export(source, tmp_path / "a.gguf", "Q4_0", context=64, **options)
        for options in ({}, {"calibrate": text})
    )
    graphs = (lowered(file, quant=None, activations="float") for file in files)
    expected = reference_logits(source, ids)
    plain, tuned = (divergence(interpreted_logits(graph, ids), expected) for graph in graphs)
    assert tuned < plain


@pytest.mark.slow
@pytest.mark.parametrize("quant", ["f32", "int4"])
@pytest.mark.parametrize("case", HYBRIDS)
def test_a_bundle_is_verified(tmp_path, cli, case, quant):
    with editing_tensors(source := write_family(tmp_path / "source", case)) as tensors:
        if "qwen" in case:  # its norms add 1, and such sharp logits magnify any rounding
            tensors["model.norm.weight"] -= 1
    with unoptimised():
        bundle = lmcast.compile(source, tmp_path / "bundle", quant=quant, batch=1)
    result = cli("verify", bundle)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("case", HYBRIDS)
def test_a_rebuild_keeps_the_weights_and_matches_a_fresh_compile(built, tmp_path, case):
    with unoptimised():
        rebuilt = lmcast.compile(built(case), tmp_path / "other", kv="int8")
    assert (rebuilt / "weights.bin").samefile(built(case) / "weights.bin")
    with lmcast.load(rebuilt) as after, lmcast.load(built(case, kv="int8")) as fresh:
        assert np.array_equal(after.logits(IDS), fresh.logits(IDS))


@pytest.mark.slow
@pytest.mark.parametrize("case", HYBRIDS)
def test_a_device_leaves_the_recurrent_ops_to_the_cpu(family, built, case):
    with unoptimised(), lmcast.load(built(case, "f32", context=192, device="onnx")) as model:
        assert relative_error(model.logits(IDS), reference_logits(family(case), IDS)) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("case", HYBRIDS)
def test_c_and_the_server_give_the_results_of_python(built, case):
    native, prompt = Native(bundle := built(case)), "Some words to go on from, and some more."
    with lmcast.load(bundle) as model:
        for end in (3, 59, 60):
            assert native.feed(IDS[native.info.length : end]) == 0
            assert np.array_equal(native.step(), model.logits(IDS[:end])[-1])
        expected = model.generate(prompt, max_tokens=8, temperature=0).text
    with serving(bundle) as server:
        for _ in range(2):  # the second request resumes from the first one's state
            assert server.complete(prompt, max_tokens=8, temperature=0).choices[0].text == expected
