"""Each fault of a GPU or of its driver gives one message, with the remedy."""

import logging
from zipfile import ZipFile

import pytest

import lmcast
from lmcast import DeviceError
from lmcast.devices.gpu import cubins
from lmcast.devices.registry import find_device

SMALL = {"quant": "f32", "context": 64, "batch": 1, "chunk": 1}


@pytest.mark.parametrize("name", ["cuda", "webgpu", "opencl"])
def test_no_driver(cli, tiny, name, tmp_path):
    hidden = dict.fromkeys(
        ("VK_ICD_FILENAMES", "VK_DRIVER_FILES", "OCL_ICD_VENDORS"), str(tmp_path)
    )
    hidden |= {"CUDA_VISIBLE_DEVICES": "", "OCL_ICD_FILENAMES": ""}
    result = cli("run", tiny, "-p", "a", "--device", name, env=hidden)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and line.startswith(f"error: the device {name} found no")
    assert "--device" in line


def test_a_gpu_that_is_not_there_or_has_too_little_memory(gpu, tiny):
    with pytest.raises(DeviceError, match=f"{gpu} has no device 'abacus'; it has 0"):
        lmcast.load(tiny, device=f"{gpu}:abacus")
    with pytest.raises(DeviceError, match=f"{gpu} is out of memory .it needs .* --device cpu"):
        lmcast.load(tiny, device=gpu, kv_tokens=2**33)
    with pytest.raises(lmcast.UsageError, match="memory=lots"):
        lmcast.load(tiny, device=f"{gpu}:memory=lots")


def test_work_groups_that_are_too_small(opencl, cli):
    result = cli("devices", env={"POCL_MAX_WORK_GROUP_SIZE": "8"})
    (line,) = (line for line in result.stdout.splitlines() if line.startswith("opencl"))
    assert "unavailable" in line and "group size is 8 and not at least 16" in line


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("version", 12040, "driver for CUDA 12.4, which is too old; install version 580"),
        ("gpus", 0, "no NVIDIA GPU; check CUDA_VISIBLE_DEVICES"),
        ("architecture", 61, "cannot compile for sm_61, .* use --device webgpu"),
    ],
)
def test_an_nvidia_driver_that_will_not_do(imitation, setting, value, message):
    setattr(imitation, setting, value)
    with pytest.raises(DeviceError, match=message):
        find_device("cuda").hardware()


def test_memory_that_runs_out_while_loading_is_given_back(imitation, compiled):
    bundle = compiled(device="cuda", **SMALL)
    imitation.memory = 100_000
    with pytest.raises(DeviceError, match=r"cuda is out of memory; offload fewer layers"):
        lmcast.load(bundle, device="cuda:memory=1GB")
    assert imitation.allocated == 0


def test_a_lost_nvidia_gpu(imitation, compiled):
    with lmcast.load(compiled(device="cuda", **SMALL)) as model:
        model.logits([1, 2])
        imitation.fault = 702
        with pytest.raises(DeviceError, match=r"lost its GPU \(CUDA_ERROR_LAUNCH_TIMEOUT\); start"):
            model.logits([3, 4])


def test_a_lost_webgpu_device(webgpu, compiled):
    """wgpu tells of a lost device only in its log."""
    with lmcast.load(compiled(device=webgpu, **SMALL)) as model:
        logging.getLogger("wgpu").error("The WGPU device was lost (Unknown):\nIt was reset")
        with pytest.raises(DeviceError, match=r"lost its GPU \(It was reset\); start"):
            model.logits([3, 4])


def test_a_bundle_is_compiled_with_no_gpu_and_runs_on_any(imitation, tiny, compiled, monkeypatch):
    imitation.gpus = 0
    bundle = compiled(device="cuda:sm_75,sm_80", **SMALL)
    names = [name for name in ZipFile(bundle / "device.zip").namelist() if "." in name]
    assert {name.split(".", 1)[1] for name in names} == {"cu", "sm_75.cubin", "sm_80.cubin", "json"}
    with pytest.raises(DeviceError, match="cannot compile for sm_50"):
        compiled(device="cuda:sm_50", **SMALL)

    with pytest.raises(lmcast.UsageError, match="expected a name like sm_86"):
        compiled(device="cuda:sm90", **SMALL)

    asked, compile = [], cubins._cached
    monkeypatch.setattr(cubins, "_cached", lambda *a: asked.append(a[1]) or compile(*a))
    with lmcast.load(compiled(**SMALL)) as model:
        expected = model.logits([1, 2, 3])
    for imitation.architecture, compiled_for in ((89, set()), (90, {90})):
        imitation.gpus = 1
        with lmcast.load(bundle) as model:
            assert model.logits([1, 2, 3]) == pytest.approx(expected, abs=1e-4)
        assert set(asked) == compiled_for
