import json
import re
import shutil

import pytest

import lmcast
from lmcast.checks.conformance import conform
from lmcast.checks.origin import Sought
from lmcast.checks.verify_device import verify_device
from lmcast.runtime.runner import Runner
from tests.checkpoints import random_ids, relative_error
from tests.plugins import Failing
from tests.vision import random_image

JAPANESE = "日本の首都はどこですか。"
GREEDY = {"max_tokens": 24, "ignore_eos": True}


def greedy(bundle, prompt=JAPANESE):
    with lmcast.load(bundle) as model:
        return model.generate(prompt, **GREEDY).tokens


def test_qwen2_on_the_example_device_gives_the_cpus_tokens(built):
    """Its bias adds run on the device, and the CPU's RoPE reads their results as heads."""
    assert greedy(built("qwen2", "f32", device="toy")) == greedy(built("qwen2", "f32"))


def test_the_profile_has_the_examples_ops_spans_and_counters(cli, built, tmp_path):
    result = cli(
        "run",
        built("qwen2", "f32", device="toy"),
        "-p",
        JAPANESE,
        "-n",
        4,
        "--profile",
        cwd=tmp_path,
    )
    kinds = {"add", "mul", "rms_norm", "silu"}
    assert set(re.findall(r"%.* toy +(\w+)$", result.stderr, re.M)) >= kinds
    assert re.search(r"^toy( +[\d.]+){5} \w+$", result.stderr, re.M)
    assert "span fetch operands" in result.stderr and "counter values computed" in result.stderr
    events = json.loads((tmp_path / "lmcast-trace.json").read_text())["traceEvents"]
    ops = [event for event in events if event.get("cat") == "op" and event["name"] in kinds]
    for span in (event for event in events if event["name"] == "fetch operands"):
        assert any(op["ts"] <= span["ts"] <= op["ts"] + op["dur"] for op in ops)
    assert {"X", "C", "M"} == {event["ph"] for event in events}


@pytest.mark.parametrize(
    ("case", "seed"), [("qwen2", 0), ("qwen2", 1), ("lfm2", 2), ("gemma4-small", 3)]
)
def test_any_subset_of_ops_on_a_device_gives_the_same_tokens(built, case, seed):
    ids, bundles = (
        random_ids(60, seed),
        [built(case, "f32", device=d) for d in (f"some:{seed}", "onnx")],
    )
    assert greedy(bundles[0], ids) == greedy(built(case, "f32"), ids)
    with lmcast.load(bundles[0]) as partly, lmcast.load(bundles[1]) as wholly:
        assert relative_error(partly.hidden_states(ids), wholly.hidden_states(ids)) < 1e-4


def test_conformance_passes_the_example_device_and_catches_a_misread_view():
    passed = {outcome.name for outcome in conform("toy") if outcome.passed and not outcome.failed}
    assert passed == {"add", "mul", "rms_norm", "silu"}
    silu = next(outcome for outcome in conform("blind") if outcome.name == "silu")
    assert (silu.passed, list(silu.failed)) == (["plain", "4096 wide", "28672 wide"], ["view"])


def test_verify_names_the_first_wrong_op_without_pytorch(cli, built, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('PyTorch was imported')")
    result = cli(
        "verify", built("qwen2", "f32", device="wrong:107"), "--against", "cpu", cwd=tmp_path
    )
    assert result.returncode == 1 and "differs from the CPU at mul in layer 0" in result.stderr
    report = verify_device(Runner(built("qwen2", "f32", device="toy")), None, Sought(), None, ())
    assert report.passed and report.ops > 15 and report.kl < 1e-6


def test_verify_reaches_the_tower_and_cross_attention(built, tmp_path):
    random_image(30, 21).save(tmp_path / "a.png")
    runner = Runner(built("mllama", "int4", device="onnx"))
    report = verify_device(runner, None, Sought(), None, [str(tmp_path / "a.png")])
    assert report.passed and report.ops > 150


def test_a_device_that_raises_in_mid_step_is_named_and_can_go_on(built):
    with lmcast.load(built("qwen2", "f32", device="failing")) as model:
        Failing.calls_left = 40
        with pytest.raises(lmcast.DeviceError, match=r"failing failed to run a step: .*is stuck"):
            model.generate(JAPANESE, **GREEDY)
        assert model.generate(JAPANESE, **GREEDY).tokens == greedy(built("qwen2", "f32"))
    with pytest.raises(lmcast.DeviceError, match="failing is out of memory"):
        lmcast.load(built("qwen2", "f32", device="failing"), device="failing:memory")


def test_a_plugin_that_cannot_be_imported_stops_no_other(cli, tiny):
    listed = {device["name"]: device for device in json.loads(cli("devices", "--json").stdout)}
    assert listed["cpu"]["ready"] and listed["toy"]["ready"] and not listed["broken"]["ready"]
    with pytest.raises(lmcast.DeviceError, match=r"broken failed to be imported .*a_missing_sdk"):
        lmcast.load(tiny, device="broken")
    with pytest.raises(lmcast.UsageError, match="no device 'tpu'; there are cpu, auto, cuda"):
        lmcast.load(tiny, device="tpu")


@pytest.mark.parametrize("name", ["device.bin", "device.zip"])
def test_a_devices_damaged_file_is_never_used(built, tmp_path, name):
    bundle = shutil.copytree(built("qwen2", "f32", device="toy"), tmp_path / "bundle")
    (bundle / name).write_bytes((bundle / name).read_bytes()[::-1])
    with pytest.raises(lmcast.BundleError, match=f"{name} does not match its checksum"):
        lmcast.load(bundle)
