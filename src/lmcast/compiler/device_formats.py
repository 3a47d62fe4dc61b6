"""Fits the options to the arithmetic that a device states: its formats and its static scales."""

import warnings
from collections.abc import Mapping, Sequence

from lmcast.bundle.manifest import Settings, StaticInput
from lmcast.compiler.options import Options
from lmcast.errors import UsageError
from lmcast.formats import Grouped, weight_format
from lmcast.formats.arithmetic import UNSTATED, Arithmetic


def formats_to_choose_from(options: Options, settings: Settings) -> tuple[Arithmetic, Settings]:
    """Return the arithmetic whose formats the matrices get, and the settings that say so.

    If no format has the bits of `--quant`, the matrices keep those, and stay on the CPU. If none
    has the bits of its default, they get the device's widest.
    """
    arithmetic, asked = options.arithmetic, weight_format(settings.quant)
    if not asked or arithmetic.reaches(asked):
        return arithmetic, settings
    lacks = f"the device {_name(options)} has no format with the bits of"
    if options.quant:
        message = f"{lacks} --quant {options.quant}, so the matrices stay on the CPU"
        warnings.warn(message, stacklevel=1)
        return UNSTATED, settings
    widest = arithmetic.nearest(asked)
    warnings.warn(f"{lacks} the default {settings.quant}, so it gets {widest.name}", stacklevel=1)
    has_name = isinstance(widest, Grouped) and widest.bits in (4, 5, 6)
    return arithmetic, settings.changed(quant=widest.name[:4]) if has_name else settings


def static_inputs(
    options: Options, found: Mapping[str, StaticInput], to_measure: Sequence[str]
) -> Mapping[str, StaticInput]:
    """Return the scale of each matmul's input that calibration has `found`, if the device needs it.

    A plan that comes before calibration has a scale of 1 for the matrices that are `to_measure`.
    """
    if not options.arithmetic.is_static or options.activations == "float":
        return {}
    if not (found or (options.calibrate and to_measure)):
        raise UsageError(
            f"the device {_name(options)} needs a measured scale for the input of each matmul; "
            "compile the model's source with --calibrate"
        )
    return found or dict.fromkeys(to_measure, StaticInput(scale=1))


def _name(options: Options) -> str:
    return options.weights_device.partition(":")[0]
