"""Chooses the device for `--device auto`: the best GPU that has proved itself here, or the CPU."""

import contextlib
import subprocess
import sys
import warnings
from pathlib import Path

from lmcast.bundle.manifest import CPU
from lmcast.cache import compiler_digest, key_of
from lmcast.devices.gpu.devices import Gpu
from lmcast.devices.registry import device_errors, find_device
from lmcast.errors import LmcastError
from lmcast.files import private_cache_folder

_BEST_FIRST = "cuda", "webgpu", "opencl"

# A driver that hangs must not hold up every start.
_CHECK_SECONDS = 1800


def best_device() -> str:
    """Return the name of the device to use, and tell the user which it is."""
    failed = []
    for name in _BEST_FIRST:
        if not (device := _gpu_behind(name)):
            continue
        if _is_trusted(device):
            _say(f"--device auto takes {name}, on {device.hardware()}")
            return name
        failed.append(name)
    reason = "no GPU is ready; `lmcast devices` says why"
    if failed:
        reason = f"the GPU failed its check; `lmcast devices check {failed[0]}` runs that again"
    _say(f"--device auto takes the CPU, because {reason}")
    return CPU


def record_check(spec: str, passed: bool) -> None:
    """Keep the result of a device's check if it is a GPU, for this driver and this lmcast."""
    if spec.partition(":")[0] not in _BEST_FIRST or not (device := _gpu_behind(spec)):
        return
    with contextlib.suppress(OSError):  # then it is checked again
        _record_of(device).write_text("passed" if passed else "failed")


def _gpu_behind(name: str) -> Gpu | None:
    """Return a device if it is ready and has a real GPU. An imitation is slower than the CPU."""
    with contextlib.suppress(LmcastError), device_errors(name, "find its hardware"):
        device = find_device(name)
        if isinstance(device, Gpu) and device.adapter.is_gpu and device.identity():
            return device
    return None


def _is_trusted(device: Gpu) -> bool:
    """Return whether a GPU passes the conformance cases, which run once, in another process."""
    with contextlib.suppress(OSError):
        return _record_of(device).read_text() == "passed"
    _say(f"--device auto checks {device.name} on {device.hardware()} once, which takes minutes")
    command = sys.executable, "-P", "-m", "lmcast", "devices", "check", device.name, "--quick"
    try:
        check = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_CHECK_SECONDS
        )
    except subprocess.TimeoutExpired:
        record_check(device.name, passed=False)
        return False
    if check.returncode < 0:  # a crash; otherwise the check has recorded any verdict itself
        record_check(device.name, passed=False)
    for line in check.stderr.decode(errors="replace").splitlines()[-1:] if check.returncode else ():
        _say(f"the check of {device.name} says: {line}")
    return check.returncode == 0


def _record_of(device: Gpu) -> Path:
    return private_cache_folder("checks") / key_of(
        device.name, device.hardware(), compiler_digest()
    )


def _say(message: str) -> None:
    warnings.warn(message, stacklevel=1)
