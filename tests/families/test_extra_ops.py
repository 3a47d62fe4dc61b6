"""The families with experts, sinks or latent attention, from their sources to their bundles."""

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file

import lmcast
from lmcast import UsageError
from lmcast.checks.reference import Reference
from lmcast.compiler.lowering import lower
from lmcast.compiler.options import Options
from lmcast.export.gguf import export_gguf
from lmcast.export.onnx import export_onnx
from lmcast.families.opening import open_source
from lmcast.formats import MXFP4
from lmcast.ir.leaves import FloatWeights, StackedWeights
from lmcast.native import host
from lmcast.progress import Workers
from lmcast.quantise.calibration import open_tuner
from lmcast.quantise.calibration.text import FileText
from lmcast.runtime.scheduler import Scheduler, StepLimits
from lmcast.runtime.sequence import Sequence
from tests.calibration import checked_calibration
from tests.checkpoints import (
    editing_json,
    editing_tensors,
    random_ids,
    reference_logits,
    relative_error,
)
from tests.families import EXTRA_OPS, write_family
from tests.graphs import interpreted_logits, lowered, planned
from tests.marks import slow_unless
from tests.native import unoptimised

pytestmark = pytest.mark.filterwarnings("ignore:llama.cpp would not run")

IDS = random_ids(150)

# Between them these have every op, so the other cases are compiled only in the slow suite.
_EVERY_OP = "gpt-oss", "glm", "qwen3.5", "nemotron"
COMPILED = slow_unless(_EVERY_OP, EXTRA_OPS)

# These turn off the features of a case that llama.cpp does not have.
FOR_GGUF = {
    "qwen3-moe": {"norm_topk_prob": True, "mlp_only_layers": []},
    "lfm2-moe": {"routed_scaling_factor": 1.0},
    "gpt-oss": {"swiglu_limit": 7.0},
    "qwen3.5": {"attention_bias": False, "linear_value_head_dim": 14},
    "qwen3.5-moe": {"attention_bias": False, "linear_value_head_dim": 14},
    "granite-h": {"mamba_proj_bias": False},
    "nemotron": {
        "layers_block_type": ["mamba", "moe", "attention", "moe", "mamba"],
        "use_bias": False,
        "mlp_bias": False,
    },
}


@pytest.mark.parametrize("case", COMPILED)
def test_a_bundle_matches_transformers_in_prefill_and_decode(family, built, case):
    with lmcast.load(built(case, "f32"), threads=2) as model:
        assert relative_error(model.logits(IDS), reference_logits(family(case), IDS)) < 1e-3
        tokens = model.generate(IDS, max_tokens=6, temperature=0).tokens
    expected = reference_logits(family(case), IDS + tokens)[len(IDS) - 1 :].argmax(axis=1)
    assert tokens == expected[: len(tokens)].tolist()


@pytest.mark.parametrize("case", COMPILED)
def test_chunks_threads_and_neighbours_change_no_bit(built, case):
    with lmcast.load(built(case), threads=1, cache_tokens=0) as model:
        expected = model.logits(IDS)
        alone = model.generate(IDS[:50], max_tokens=8, temperature=0).tokens
    with lmcast.load(built(case, chunk=1, batch=3), threads=3, cache_tokens=0) as model:
        assert np.array_equal(model.logits(IDS), expected)
        prompts = [IDS[60:70], IDS[:50], IDS[90:]]
        assert model.generate_batch(prompts, max_tokens=8, temperature=0)[1].tokens == alone


@pytest.mark.parametrize("case", EXTRA_OPS)
def test_the_plan_counts_the_parameters_of_transformers(family, case):
    stored = load_file(family(case) / "model.safetensors")
    counts = planned(family(case)).as_json(False)["parameters"]
    assert counts["total"] == sum(tensor.size for tensor in stored.values())
    assert (counts["active"] < counts["total"]) == (case not in ("ministral3", "qwen3.5"))


def test_the_decode_ceiling_counts_only_the_chosen_experts(family):
    report = planned(family("mixtral"), quant="f32")
    sizes = {name: tensor.size for name, tensor in report.manifest.tensors.items()}
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    others = (
        sum(size for name, size in sizes.items() if "_proj" in name or "head" in name) - experts
    )
    routers = sum(size for name, size in sizes.items() if ".gate." in name)
    assert report.ceilings[0].bytes == others + routers + experts * 2 // 5


@pytest.mark.parametrize("case", ["qwen3-moe", "mixtral", "granite-moe"])
def test_experts_may_be_stacked_as_transformers_holds_them(family, tmp_path, case):
    model = transformers.AutoModelForCausalLM.from_pretrained(family(case))
    model.save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith("gate_up_proj") for name in load_file(tmp_path / "model.safetensors"))
    found, expected = (interpreted_logits(lowered(x), IDS) for x in (tmp_path, family(case)))
    assert np.array_equal(found, expected)


def test_the_draft_layer_of_glm_is_left_out(tmp_path):
    expected = reference_logits(write_family(tmp_path, "glm"), IDS)
    with editing_tensors(tmp_path) as tensors, editing_json(tmp_path / "config.json") as config:
        tensors["model.layers.2.eh_proj.weight"] = np.ones((72, 144), np.float32)
        config["num_nextn_predict_layers"] = 1
    assert relative_error(interpreted_logits(lowered(tmp_path), IDS), expected) < 1e-4


def test_the_cache_of_latent_attention_holds_only_the_latent(family):
    memory = planned(family("glm"), context=64, batch=1).memory
    assert memory["kv_cache"] == 2 * 64 * (38 + 20) * 2


def test_routers_stay_float_whatever_the_recipe_or_the_size(family, tmp_path):
    (recipe := tmp_path / "recipe.toml").write_text('[formats]\n"*" = "int4"\n')
    for options in ({"quant": "int4"}, {"recipe": recipe}, {"size": 400_000}):
        constants = lowered(family("mixtral"), **{"quant": None} | options).constants.values()
        assert {op.type.format.name for op in constants if isinstance(op, FloatWeights)} == {"f16"}


def export(source, path, type="F32", **options):
    return export_gguf(str(source), path, type, options, show=False, inexact=True)[0]


@pytest.mark.parametrize("case", EXTRA_OPS)
def test_a_gguf_export_comes_back_as_the_same_model(tmp_path, case):
    source = write_family(tmp_path / "source", case, **FOR_GGUF.get(case, {}))
    path, expected = export(source, tmp_path / "out.gguf"), reference_logits(source, IDS)
    assert relative_error(interpreted_logits(lowered(path), IDS), expected) < 1e-4
    assert relative_error(Reference(open_source(path)).run(IDS, {}).logits, expected) < 1e-4


def test_an_onnx_export_is_refused_by_the_name_of_an_op(family, tmp_path):
    with pytest.raises(UsageError, match="which lmcast cannot export to ONNX"):
        export_onnx(str(family("mixtral")), tmp_path / "out", {}, show=False)


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    """A gpt-oss whose experts are MXFP4, and the logits that `transformers` computes for it."""
    sizes = {"hidden_size": 96, "intermediate_size": 64, "swiglu_limit": 7.0}
    folder = write_family(tmp_path_factory.mktemp("mxfp4"), "gpt-oss", **sizes)
    random, packed = np.random.default_rng(0), {}
    levels = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    with editing_tensors(folder) as tensors:
        for name in [name for name in tensors if name.endswith(("up_proj", "down_proj"))]:
            count, width, rows = tensors[name].shape
            codes = random.integers(16, size=(count, rows, width // 32, 32), dtype=np.uint8)
            scales = random.integers(121, 124, size=codes.shape[:3], dtype=np.uint8)
            values = np.concatenate([levels, -levels])[codes] * 2.0 ** (scales[..., None] - 127.0)
            tensors[name] = values.reshape(count, rows, width).mT.astype(np.float32, order="C")
            packed[name] = codes[..., ::2] | codes[..., 1::2] << 4, scales
    expected = reference_logits(folder, IDS)
    with editing_tensors(folder) as tensors, editing_json(folder / "config.json") as config:
        for name, (blocks, scales) in packed.items():
            del tensors[name]
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        config["quantization_config"] = {"quant_method": "mxfp4"}
    return folder, expected


def stacks_of(graph):
    return {name: op for name, op in graph.constants.items() if isinstance(op, StackedWeights)}


def test_mxfp4_is_kept_as_stored_from_safetensors_and_from_gguf(mxfp4, tmp_path):
    folder, expected = mxfp4
    graph = lowered(folder, quant=None, activations="float", kv="f32")
    assert relative_error(interpreted_logits(graph, IDS), expected) < 1e-4
    path = export(folder, tmp_path / "out.gguf", "Q8_0")
    assert relative_error(Reference(open_source(path)).run(IDS, {}).logits, expected) < 0.2
    for name, op in stacks_of(lowered(path, quant="int4")).items():
        assert op.type.format == stacks_of(graph)[name].type.format == MXFP4
        assert np.array_equal(op.stored.read(), stacks_of(graph)[name].stored.read())


@pytest.mark.slow
def test_an_mxfp4_bundle_is_verified_and_rebuilt(mxfp4, cli, tmp_path):
    with unoptimised():
        bundle = lmcast.compile(mxfp4[0], tmp_path / "bundle", batch=1)
        rebuilt = lmcast.compile(bundle, tmp_path / "other", chunk=4)
    assert (rebuilt / "weights.bin").samefile(bundle / "weights.bin")
    result = cli("verify", rebuilt)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_step_wants_no_more_rows_than_its_program_has_room_for():
    scheduler = Scheduler([], StepLimits(3, 512, 512, 4096, wanted=128), caches_prefixes=False)
    prompt, every = Sequence(list(range(300))), Sequence(list(range(900)), wanted_from=0)
    scheduler.running += [prompt, every]
    assert scheduler._choose_rows() == [(prompt, 300), (every, 127)]


def test_an_expert_that_the_text_never_reaches_is_calibrated_to_finite_values(family):
    source = open_source(family("gpt-oss"))
    formats = lower(source, Options(quant="int4")).formats
    with (
        open_tuner(source, FileText([[5]]), Workers(1)) as tuner,
        tuner.calibrated(formats) as (values, *_),
    ):
        for name, op in stacks_of(lowered(family("gpt-oss"))).items():
            assert values[name].format == formats[name]
            assert relative_error(values[name].read(), op.stored.read()) < 0.1


@pytest.mark.parametrize("case", ["gpt-oss", "glm"])
def test_calibration_lowers_the_error_and_size_measures_every_stack(family, case):
    graph, costs = checked_calibration(family(case))
    for name in stacks_of(graph):
        assert costs[name]["int3g32k"] > 4 * costs[name]["int6g32k"] > 0


@pytest.mark.parametrize("case", ["mixtral", "gpt-oss", "glm", "lfm2-moe", "gemma4-moe"])
def test_a_source_that_does_not_fit_is_verified_a_layer_at_a_time(family, monkeypatch, case):
    expected = reference_logits(family(case), IDS)
    monkeypatch.setattr(host, "free_memory", lambda: 0)
    reference = Reference(open_source(family(case)))
    for _ in range(2):
        assert relative_error(reference.run(IDS, {}).logits, expected) < 1e-5


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("gpt-oss", {"device": "onnx"}),
        pytest.param("glm", {"device": "toy"}, marks=pytest.mark.slow),
        pytest.param("ministral3", {"device": "onnx"}, marks=pytest.mark.slow),
        pytest.param("mixtral", {"device": "onnx", "split": "layers"}, marks=pytest.mark.slow),
    ],
)
def test_a_device_leaves_to_the_cpu_the_ops_that_it_lacks(family, built, case, options):
    with unoptimised(), lmcast.load(built(case, "f32", chunk=64, context=192, **options)) as model:
        assert relative_error(model.logits(IDS), reference_logits(family(case), IDS)) < 1e-3


def test_a_rebuild_keeps_the_stacks(built, tmp_path):
    with unoptimised():
        rebuilt = lmcast.compile(built("glm"), tmp_path / "other", chunk=1, batch=3)
    assert (rebuilt / "weights.bin").samefile(built("glm") / "weights.bin")
    with lmcast.load(rebuilt) as after, lmcast.load(built("glm")) as before:
        assert np.array_equal(after.logits(IDS[:20]), before.logits(IDS[:20]))
