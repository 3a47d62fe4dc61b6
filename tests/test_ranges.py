"""Weights or cached values past the range of float16 must give the right result, or an error."""

import numpy as np
import pytest

import lmcast
from lmcast.compiler.lowering import lower
from lmcast.compiler.options import Options
from lmcast.errors import SourceError
from lmcast.families.opening import open_source
from lmcast.formats import F16, F32, Stored, weight_format
from lmcast.formats.ranges import format_that_holds
from lmcast.ir.entry_points import Entry
from tests.adapters import write_adapter
from tests.checkpoints import divergence, editing_tensors, random_ids, reference_logits
from tests.marks import slow
from tests.native import unoptimised
from tests.native.calls import Native
from tests.vision import asking, random_image, write_vision

IDS = random_ids(48)
HEAD = 20
NOT_FINITE = -9


def rebalance(folder, *moves):
    """Rescale pairs of modules in a checkpoint, so that the model computes the same as before.

    Each move is (a module to multiply by 2^power, a module to divide by as much, the power).
    """
    with editing_tensors(folder) as tensors:
        for name, values in tensors.items():
            for raised, lowered, power in moves:
                is_input = lowered.startswith(("o_", "down_", "out_"))  # so its bias stays
                is_lowered = f".{lowered}." in name and not (is_input and name.endswith("bias"))
                values *= np.float32(2.0 ** (power * ((f".{raised}." in name) - is_lowered)))
    return folder


def logits(source, folder, prompt=IDS, adapter=None, **options):
    with unoptimised(), lmcast.load(lmcast.compile(source, folder, **options)) as model:
        return model.logits(prompt, adapter=adapter)


@pytest.fixture
def device(request):
    return request.getfixturevalue("opencl") if request.param == "opencl" else request.param


@pytest.mark.parametrize(
    ("device", "options", "power"),
    [
        ("cpu", {}, 24),
        ("cpu", {"kv": "int8"}, -24),
        ("onnx", {"quant": "f16"}, -24),
        slow("cpu", {"split": "layers"}, 17),
        slow("cpu", {"shards": 2}, -17),
        slow("opencl", {}, 24),
        slow("npu", {}, -24),
    ],
    indirect=["device"],
)
def test_a_rebalanced_model_gives_the_same_logits(
    tiny, checkpoint, tmp_path, device, options, power
):
    pairs = ("v_proj", "o_proj"), ("k_proj", "q_proj"), ("up_proj", "down_proj")
    rebalance(checkpoint, *((*pair, power) for pair in pairs))
    found = logits(checkpoint, tmp_path / "out", device=device, **options)
    assert divergence(found, reference_logits(tiny, IDS)) < 0.01


def test_one_small_head_is_rescaled_by_itself(tiny, checkpoint, tmp_path):
    with editing_tensors(checkpoint) as tensors:
        name = "model.layers.0.self_attn"
        for part in ("weight", "bias"):
            tensors[f"{name}.k_proj.{part}"][HEAD:] *= 2.0**-26
            tensors[f"{name}.q_proj.{part}"][3 * HEAD :] *= 2.0**26
    assert divergence(logits(checkpoint, tmp_path / "out"), reference_logits(tiny, IDS)) < 0.01


@pytest.mark.parametrize("case", ["idefics3", slow("mllama")])
def test_the_caches_of_towers_and_cross_attention_are_rescaled(built, tmp_path, case):
    (source := tmp_path / "source").mkdir()
    write_vision(source, case)
    rebalance(source, ("v_proj", "o_proj", 20), ("unused", "out_proj", 20))
    prompt = asking(random_image(30, 21), "What?")
    with lmcast.load(built(case, "f32")) as exact:
        expected = exact.logits(prompt)
    assert divergence(logits(source, tmp_path / "out", prompt), expected) < 0.01


def test_an_adapter_with_tiny_factors_still_applies(tiny, tmp_path):
    folder = tmp_path / "adapter"
    write_adapter(tiny, folder, r=4, target_modules=["up_proj"])
    options = {"lora": {"tiny": folder}, "adapter": "tiny"}
    expected = logits(tiny, tmp_path / "before", **options)
    (folder / "adapter_model.safetensors").rename(folder / "model.safetensors")
    rebalance(folder, ("lora_A", "lora_B", -24))
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    assert divergence(logits(tiny, tmp_path / "after", **options), expected) < 0.005


def test_under_a_size_limit_tiny_weights_still_get_float32_scales(checkpoint, tmp_path):
    rebalance(checkpoint, ("up_proj", "down_proj", -20))
    planned = lower(open_source(str(checkpoint)), Options(size=110_000))
    wide = {name for name, format in planned.formats.items() if format.scale == F32}
    assert {f"model.layers.{layer}.mlp.up_proj.weight" for layer in (0, 1)} <= wide


def test_an_ordinary_model_gets_no_wider_format_and_no_more_ops(tiny):
    lowered = lower(open_source(str(tiny)), Options())
    assert {format.name for format in lowered.formats.values()} == {"int8g32"}
    assert not [name for name in lowered.graphs[Entry.STEP].constants if "gains" in name]


@pytest.mark.parametrize("name", ["f16", "int8", "int4", "nl4g32k", "int5km", "int3g64z"])
@pytest.mark.parametrize("power", [-80, -24, -16, -12, 0, 16, 30, 70])
def test_a_matrix_of_any_magnitude_is_rounded_as_finely(name, power):
    values = np.random.default_rng(0).standard_normal((8, 512), np.float32)
    scaled, format = np.ldexp(values, power), weight_format(name)
    found = np.ldexp(format_that_holds(format, Stored.of(scaled)).round(scaled), -power)
    assert np.std(found - values) <= max(1.1 * np.std(format.round(values) - values), 1e-3)


def test_a_few_dead_rows_keep_their_format_and_a_small_head_does_not():
    values = np.random.default_rng(0).standard_normal((4096, 256), np.float32)
    values[64] *= 1e-20  # one of the sampled rows
    values[1024:2048] = 0
    assert format_that_holds(int8 := weight_format("int8"), Stored.of(values)) == int8
    values[256:384] *= 1e-7
    assert format_that_holds(int8, Stored.of(values)).name == "int8g32-f32"


def test_a_large_weight_that_the_sample_misses_is_an_error():
    values = np.ones((4096, 256), np.float32)
    values[0, 0] = 1e9
    for format in (F16, weight_format("int4")):
        with pytest.raises(SourceError, match=r"matrix holds 1e\+09, .*too large.*bf16"):
            Stored.of(values).encoded(
                slice(0, 32), format_that_holds(format, Stored.of(values)), "matrix"
            )


@pytest.fixture
def spiked(checkpoint):
    """A function that makes token 7 give one key or value of about 1e8.

    The large weight is in a row that `rescale_caches` does not sample.
    """

    def spike(module):
        with editing_tensors(checkpoint) as tensors:
            table = tensors["model.embed_tokens.weight"]
            table[:, 0], table[7, 0] = 0, 1
            tensors[f"model.layers.0.self_attn.{module}.weight"][HEAD - 1, 0] = -1e8
        return checkpoint

    return spike


@pytest.mark.parametrize(
    ("device", "module", "options"),
    [
        ("cpu", "v_proj", {}),
        ("cpu", "k_proj", {"kv": "int8"}),
        ("onnx", "v_proj", {}),
        ("npu", "v_proj", {}),
        slow("cpu", "k_proj", {}),
        slow("cpu", "v_proj", {"kv": "int8"}),
        slow("cpu", "v_proj", {"shards": 2}),
        slow("onnx", "k_proj", {"split": "layers"}),
        slow("npu", "k_proj", {"split": "layers"}),
        slow("opencl", "k_proj", {}),
        slow("opencl", "v_proj", {"kv": "int8"}),
    ],
    indirect=["device"],
)
def test_a_value_past_the_cache_is_an_error_that_harms_no_later_request(
    spiked, tmp_path, device, module, options
):
    with unoptimised():
        bundle = lmcast.compile(spiked(module), tmp_path / "out", device=device, **options)
    harmless = [id for id in IDS if id != 7]
    with lmcast.load(bundle) as model:
        greedy = {"max_tokens": 3, "logit_bias": {7: -100}}
        expected = model.generate(harmless, **greedy).tokens
    with lmcast.load(bundle) as model:
        for call in (model.generate, model.logits, model.hidden_states):
            with pytest.raises(lmcast.LmcastError, match=r"not finite.*--kv f32"):
                call([*harmless, 7, 1])
        assert model.generate(harmless, **greedy).tokens == expected


def test_the_c_api_reports_an_overflowed_cache_and_a_float32_cache_avoids_it(spiked, tmp_path):
    source, ids = spiked("v_proj"), [1, 2, 7, 3]
    with unoptimised():
        native = Native(lmcast.compile(source, tmp_path / "out"))
    assert (native.feed(ids), native.call("step"), native.call("step")) == (0, *[NOT_FINITE] * 2)
    assert not native.call("logits")
    assert (native.call("restart", 0), native.feed(ids[:2])) == (0, 0)
    assert np.isfinite(native.step()).all()
    found = logits(source, tmp_path / "wide", ids, kv="f32")
    assert divergence(found[2:], reference_logits(source, ids)[2:]) < 0.01
