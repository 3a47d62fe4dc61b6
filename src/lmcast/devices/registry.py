"""Finds devices by name. A broken plug-in causes an error only when it is asked for."""

import contextlib
from collections.abc import Iterator
from importlib.metadata import EntryPoint, entry_points

from lmcast.bundle.manifest import PLUGIN, device_library
from lmcast.bundle.read import Bundle
from lmcast.devices.protocol import Device
from lmcast.errors import DeviceError, LmcastError, UsageError
from lmcast.formats.arithmetic import Arithmetic
from lmcast.native import host

GROUP = "lmcast.devices"

_BUILT_IN = {
    "cuda": "lmcast.devices.gpu.devices:Cuda",
    "webgpu": "lmcast.devices.gpu.devices:WebGpu",
    "opencl": "lmcast.devices.gpu.devices:OpenCl",
    "onnx": "lmcast.devices.onnx:Onnx",
    "npu": "lmcast.devices.npu.simulated:SimulatedNpu",
    PLUGIN: "lmcast.devices.library.device:LibraryDevice",
}


def registered() -> dict[str, EntryPoint]:
    """Return every device but the CPU, by name. A plug-in cannot replace a built-in device."""
    built_in = {name: EntryPoint(name, value, GROUP) for name, value in _BUILT_IN.items()}
    others = sorted(entry_points(group=GROUP), key=lambda point: point.name)
    return built_in | {
        point.name: point for point in others if point.name not in (*built_in, "cpu", "auto")
    }


def find_device(spec: str) -> Device:
    """Import and create the device that NAME or NAME:ARGUMENT asks for."""
    name, _, argument = spec.partition(":")
    if name == "cpu":
        raise UsageError("the device cpu takes no argument; -t sets its threads")
    if name == "auto":
        raise UsageError("auto only picks a device to run on, and takes no argument; name one here")
    if name not in (points := registered()):
        raise UsageError(
            f"there is no device {name!r:.80}; there are cpu, auto, {', '.join(points)}, "
            "and those that a plug-in installs"
        )
    with device_errors(name, f"be imported from {points[name].module}"):
        kind = points[name].load()
    if not (isinstance(kind, type) and issubclass(kind, Device)):
        raise DeviceError(f"the device {name} is {points[name].value}, which is not a Device")
    with device_errors(name, "start"):
        device = kind(argument)
    device.name, device.argument = name, argument
    return device


def spec_of(bundle: Bundle, given: str | None) -> str:
    """Return the `--device` that runs a bundle: the given one, or else its own.

    A C library is the bundle's checked copy, and never a file of the same name somewhere else.
    """
    entry = bundle.manifest.device
    assert entry
    if entry.name != PLUGIN or (given and given != PLUGIN):
        return given or entry.spec
    if (name := device_library(host.machine(), host.system())) not in bundle.manifest.files:
        raise DeviceError(
            f"{bundle.folder} has no build of {entry.argument} for this machine; name one with "
            f"--device {PLUGIN}:PATH"
        )
    bundle.check(name)
    return f"{PLUGIN}:{bundle.folder.absolute() / name}"


def arithmetic_of(device: Device) -> Arithmetic:
    """Return the arithmetic that a device states."""
    with device_errors(device.name, "state its arithmetic"):
        if not isinstance(arithmetic := device.arithmetic, Arithmetic):
            raise TypeError("it is no lmcast.plugin.Arithmetic")
    return arithmetic


def plugin_of(device: Device) -> str | None:
    """Return the name and the version of the package that installs a device, unless lmcast does."""
    point = registered().get(device.name)
    return f"{point.dist.name} {point.dist.version}" if point and point.dist else None


def identity_of(device: Device) -> str:
    """Return a device's version string, under which its compiled segments are cached."""
    with device_errors(device.name, "say which version it is"):
        return str(device.identity())


def out_of_memory(name: str, detail: str, kind: type[DeviceError] = DeviceError) -> DeviceError:
    """Return the error for a device that has too little memory."""
    return kind(
        f"the device {name} is out of memory{f' ({detail})' * bool(detail)}; offload fewer layers "
        "with -ngl, or compile with a smaller --context, --batch or --quant"
    )


@contextlib.contextmanager
def device_errors(name: str, task: str) -> Iterator[None]:
    """Turn whatever a device's own code raises into a DeviceError that names device and task."""
    try:
        yield
    except LmcastError:
        raise
    except MemoryError as cause:
        raise out_of_memory(name, str(cause)) from cause
    except (Exception, SystemExit) as cause:
        reason = " ".join(str(cause).split())[:600]
        raise DeviceError(
            f"the device {name} failed to {task}: {type(cause).__name__}: {reason}"
        ) from cause
