"""A device states its number formats, and the checks tell its rounding from a fault."""

import json

import numpy as np
import pytest

import lmcast
from lmcast.checks.conformance import conform, sample_formats
from lmcast.checks.origin import Sought
from lmcast.checks.verify_device import verify_device
from lmcast.formats import weight_format
from lmcast.passes.slices import columns_of
from lmcast.plugin import Arithmetic, float_weights, integer_weights
from lmcast.runtime.runner import Runner
from tests.checkpoints import divergence, random_ids
from tests.graphs import constant, planned
from tests.native import unoptimised
from tests.vendors import Fused

OPTIONS = {"batch": 1, "chunk": 24, "context": 256}


def failed(device):
    outcomes = list(conform(device, sample_formats()))
    assert any(outcome.passed or outcome.failed for outcome in outcomes)
    return {outcome.name for outcome in outcomes if outcome.failed}


def verified(bundle, device=None, tolerance=None):
    runner = lmcast.api.open_runner(bundle, lmcast.api.Loading(), False, {"device": device})
    return verify_device(runner, None, Sought(), tolerance, ())


@pytest.mark.parametrize(
    "name", ["int8c", "int8cz", "int4c", "int4cz", "int3g32m", "nl4g32k", "int5g64z"]
)
def test_a_plugin_gets_the_integers_behind_each_weight(name):
    values = np.random.default_rng(0).standard_normal((40, 200)) + 0.5
    values[3] = 0
    matrix = constant("w", values, format := weight_format(name))
    (part,), (expected,) = integer_weights(matrix), float_weights(matrix)

    def spread(numbers):
        return 0 if numbers is None else np.repeat(numbers, part.group, axis=1)[:, :200]

    levels = part.values.astype(np.float32) - spread(part.zeros)
    found = spread(part.scales) * levels + spread(part.minimums)
    assert np.allclose(found, expected, atol=1e-5)
    assert np.abs(found - values).mean() < 2.5 * 2.0**-format.bits
    if format.per_channel:
        assert part.scales.shape == (40, 1) and (part.scales >= 0).all()
        shard = columns_of(matrix, range(64, 128))
        assert np.array_equal(shard.op.evaluate([]), expected[:, 64:128])


def test_quant_and_size_choose_among_the_formats_of_a_device(tiny):
    def formats(**options):
        return set(planned(tiny, device="rounder:int8-row", **options).manifest.matrix_formats)

    assert formats() == formats(quant="int5") == {"int8c"}
    assert formats(quant="int4") == {"int4c", "int8c"}  # the sensitive matrices get more bits
    least = planned(tiny, device="rounder:int8-row", quant="int4").memory["weights"]
    with pytest.warns(UserWarning, match="spreads --size evenly"):
        assert formats(size=int(least * 1.2)) == {"int4c", "int8c"}
    with pytest.warns(UserWarning, match="no format with the bits of --quant f32"):
        report = planned(tiny, device="rounder:int8-row", quant="f32")
    reasons = {place.op: place.reason for place in report.placement("step")}
    assert reasons["matmul"] == "the device takes no f32 weights"


def test_a_default_that_the_device_cannot_reach_is_lowered_with_a_warning(tiny, monkeypatch):
    monkeypatch.setattr(Fused, "arithmetic", Arithmetic(["int4c"]))
    with pytest.warns(UserWarning, match="bits of the default int8, so it gets int4c"):
        manifest = planned(tiny, device="fused").manifest
    assert (manifest.settings.quant, set(manifest.matrix_formats)) == ("int4", {"int4c"})


def test_a_plan_knows_which_matmuls_calibration_will_not_reach(family):
    report = planned(family("mllama"), device="rounder:int8-static", calibrate=True)
    reasons = {place.reason for place in report.placement("step") if place.op == "matmul"}
    assert "calibration has measured no scale for its input" in reasons and len(reasons) == 2


def test_a_device_keeps_only_what_the_options_allow(tiny):
    def reason(op, **options):
        places = planned(tiny, device="fused", **options).placement("step")
        return {place.reason for place in places if place.op == op}

    assert planned(tiny, device="fused").manifest.settings.kv == "bf16"
    assert reason("attention") == {"the device supports it"}
    assert reason("attention", kv="f16") == {"the device's cache is bf16, and not f16"}
    assert reason("matmul", activations="float") == {
        "--activations float forbids the device's rounding"
    }


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"weights": ["int9"]}, "'int9' is no weight format"),
        ({"weights": "int8c"}, "a list of formats"),
        ({"activations": "int8"}, "it takes f32, f16, bf16, int8-row"),
        ({"cache": "fp8"}, "it takes f32, f16, bf16, int8"),
    ],
)
def test_a_mistake_in_an_arithmetic_is_named(given, message):
    with pytest.raises(ValueError, match=message):
        Arithmetic(**given)


@pytest.mark.parametrize(
    "kind",
    [
        "f16",
        "int8-static",
        *(pytest.param(k, marks=pytest.mark.slow) for k in ("bf16", "int8-row")),
    ],
)
def test_rounding_passes_the_check_if_it_is_stated(kind):
    assert not failed(f"rounder:{kind}")


def test_coarser_rounding_than_is_stated_fails_the_check():
    assert failed("rounder:bf16,f16") == {"matmul"}


def test_a_device_with_only_fused_kernels_passes_both_checks(cli, built):
    outcomes = {o.name: o for o in conform("fused", sample_formats()) if o.passed or o.failed}
    assert list(outcomes) == ["mlp", "add_norm", "attend"]
    assert not any(outcome.failed for outcome in outcomes.values())

    bundle = built("qwen3", "int8", device="fused", **OPTIONS)
    report = json.loads(cli("verify", bundle, "--against", "cpu", "--json").stdout)
    assert report["passed"] and report["ops"] >= 8 and report["error"] < 1e-4
    assert 1e-7 < report["rounding_kl"] < 0.01 and report["kl"] < 3 * report["rounding_kl"]


@pytest.mark.parametrize("kernel", ["mlp", "add_norm", "attend"])
def test_a_broken_kernel_fails_both_checks(built, kernel):
    assert failed(f"fused:{kernel}") == {kernel}
    report = verified(built("qwen3", "int8", device="fused", **OPTIONS), f"fused:{kernel}")
    assert not report.passed and f"of the kernel {kernel}" in report.first_bad_op


def test_a_given_tolerance_decides(cli, built):
    bundle = built("qwen3", "int8", device="fused", **OPTIONS)
    command = "verify", bundle, "--against", "cpu", "--device", "fused:unstated"
    strict, loose = cli(*command), cli(*command, "--tolerance", 0.5)
    assert strict.returncode == 1 and "its `arithmetic` must say so" in strict.stderr
    assert loose.returncode == 0 and "within --tolerance, but the device first" in loose.stderr
    assert not verified(bundle, "fused:attend", tolerance=1e-9).passed


def test_static_activations_get_their_scales_from_calibration(family, built, tmp_path):
    device, source, ids = "rounder:int8-static", family("qwen2"), random_ids(40)
    with pytest.raises(lmcast.UsageError, match=r"needs a measured scale .* with --calibrate"):
        lmcast.compile(source, tmp_path / "bundle", device=device)
    (text := tmp_path / "text.txt").write_text("The quick brown fox, 123 times over. " * 40)
    options = {"device": device, "calibrate": text, **OPTIONS}
    with unoptimised(), pytest.warns(UserWarning, match="calibration can use"):
        bundle = lmcast.compile(source, tmp_path / "bundle", **options)
        with lmcast.load(source, **options) as model:  # through the cache of weights
            cached = model.logits(ids)
    with lmcast.load(bundle) as model, lmcast.load(built("qwen2", "f32")) as exact:
        assert np.array_equal(model.logits(ids), cached)
        total = divergence(model.logits(ids), exact.logits(ids))
    report = verify_device(Runner(bundle), None, Sought(), None, ())
    assert report.passed and report.kl is None
    assert 0 < total < 0.02 and total / 10 < report.rounding_kl < total * 10
