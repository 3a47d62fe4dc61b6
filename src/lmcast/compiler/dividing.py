"""Divides a model between a GPU and the CPU, if the GPU's memory does not hold all of it."""

import warnings
from bisect import bisect_left
from collections.abc import Mapping
from functools import cache

from lmcast.bundle.manifest import CPU
from lmcast.compiler.arrange import arrange
from lmcast.compiler.lowering import UNTUNED, Tuning, formatted, placed
from lmcast.compiler.options import Options
from lmcast.devices.layout import lay_out
from lmcast.devices.registry import device_errors, find_device
from lmcast.errors import DeviceError
from lmcast.ir.entry_points import Entry
from lmcast.ir.experts import Route
from lmcast.sources import Checkpoint
from lmcast.units import in_units

# The free memory changes a little between the compile and the load.
_SHARE = 0.98

_FLAGS = {"n_cpu_moe": "--n-cpu-moe", "ngl": "-ngl"}


def division(
    checkpoint: Checkpoint, options: Options, tuning: Tuning = UNTUNED
) -> Mapping[str, object]:
    """Return the changes to the options under which the most of a model fits its device.

    There must be room for one sequence of the context. Experts go to the CPU first, from the first
    layer on, because a token reads few of their bytes. Whole layers follow, in the same order.
    """
    if options.device == CPU or not (options.is_resizable and options.makes_bundle):
        return {}
    device = find_device(options.device)
    with device_errors(device.name, "say how much memory it has"):
        if (room := device.planned_memory()) is None:
            return {}
    with warnings.catch_warnings(action="ignore"):  # the plan itself gives the same ones
        whole = formatted(checkpoint, options.for_one_sequence(), tuning)
    step = whole.graphs[Entry.STEP]
    layers = len(step.marks) - 1
    routed = sorted({step.layers[t] + 1 for t in step.tensors if isinstance(t.op, Route)})
    ways: list[dict[str, object]] = [{}]
    ways += ({"n_cpu_moe": n} for n in routed if n > options.n_cpu_moe and not options.cpu_moe)
    most = layers if options.ngl < 0 else min(options.ngl, layers)
    ways += [ways[-1] | {"ngl": count} for count in range(most - 1, 0, -1)]

    @cache
    def needed(way: int) -> int:
        arrangement = arrange(placed(whole, options.model_copy(update=ways[way])))
        return sum(
            lay_out(device, arrangement.offloads, arrangement.segments.values()).sizes.values()
        )

    if needed(0) <= room * _SHARE:
        return {}
    way = bisect_left(range(len(ways)), True, 1, key=lambda way: needed(way) <= room * _SHARE)
    if way == len(ways):
        reason = f"it needs {in_units(needed(way - 1))} with one layer, and has {in_units(room)}"
        if not options.is_device_automatic:
            raise DeviceError(
                f"the device {device.name} is out of memory ({reason}); give a smaller --context, "
                "--batch or --quant, or use --device cpu"
            )
        warnings.warn(f"the model runs on the CPU, as the GPU is too small: {reason}", stacklevel=1)
        return {"device": CPU}
    flags = " ".join(f"{_FLAGS[name]} {value}" for name, value in ways[way].items())
    warnings.warn(
        f"the model needs {in_units(needed(0))} on {device.name}, which has {in_units(room)}, so a "
        f"part stays on the CPU, as with {flags}",
        stacklevel=1,
    )
    return ways[way]
