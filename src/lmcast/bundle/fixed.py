"""Compares the compile options that come with a bundle with those that it was compiled with."""

from collections.abc import Mapping

from lmcast.bundle.fitting import SIZE_OPTIONS
from lmcast.bundle.manifest import AUTO, CPU, NATIVE, canonical_device
from lmcast.bundle.read import Bundle
from lmcast.errors import UsageError

# The manifest does not record these options as they were given, so none can agree with it.
_UNRECORDED = (
    *("calibrate", "size", "recipe", "mmproj", "base", "lora", "lora_base"),
    *("only", "stop_after", "sample_prompt", "executable"),
)

# llama.cpp's options for how much of a model goes to a GPU.
OFFLOAD_OPTIONS = "ngl", "cpu_moe", "n_cpu_moe"

# The sizes are checked when they are chosen, and the number of jobs changes no bundle.
_IGNORED = (*SIZE_OPTIONS, "jobs")


def listed(value: object) -> list[object]:
    """Return an option's values as a list, whether it has several, one or None."""
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def with_auto_implied(options: Mapping[str, object]) -> Mapping[str, object]:
    """Return the options with `--device auto`, if they name no device but say what goes to one."""
    offloads = any(options.get(name) for name in OFFLOAD_OPTIONS)
    return {**options, "device": AUTO} if offloads and not options.get("device") else options


def needs_rebuild(bundle: Bundle, options: Mapping[str, object]) -> bool:
    """Return whether any of the given compile options disagrees with a bundle.

    Raises UsageError for an unknown option.
    """
    manifest = bundle.manifest
    given = {n: value for n, value in options.items() if value is not None and n not in _IGNORED}
    compiled = {name: listed(v) for name, v in manifest.settings.plain("load_limits").items()}
    compiled |= {
        "target": [NATIVE, *manifest.targets],
        "os": [library.system for library in manifest.libraries],
        "device": [manifest.device.name if manifest.device else CPU],
        **{name: [] for name in _UNRECORDED},
    }
    for name in (name for name in given if name not in compiled):
        raise UsageError(f"bad compile option: {name} is not known")
    if not manifest.device:  # as in llama.cpp, there is then nothing to offload to
        given = {name: value for name, value in given.items() if name not in OFFLOAD_OPTIONS}
    ngl, layers = given.get("ngl"), len(manifest.layers) - 1
    if isinstance(ngl, int) and ngl >= layers and not 0 <= manifest.settings.ngl < layers:
        del given["ngl"]  # both mean every layer
    if "device" in given:  # its argument may change, as from one GPU to another
        given["device"] = canonical_device(str(given["device"]).partition(":")[0])
    if "on_cpu" in given and any(
        kind not in listed(given["on_cpu"]) for kind in compiled["on_cpu"]
    ):
        return True
    return any(v not in compiled[name] for name, value in given.items() for v in listed(value))
