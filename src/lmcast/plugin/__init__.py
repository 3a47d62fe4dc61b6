"""What a device's plug-in imports. These names are public; `docs/plugins.md` explains them."""

from lmcast.devices.protocol import Call, Context, Device, Files, Program, Ranks, Runtime
from lmcast.devices.weights import IntegerWeights, float_weights, input_scale, integer_weights
from lmcast.errors import DeviceError
from lmcast.formats.arithmetic import Arithmetic
from lmcast.ir.patterns import DeviceKernel
from lmcast.ir.segment import Sample, Segment
from lmcast.ir.tensor import Tensor
from lmcast.plan.work import Speeds
from lmcast.trace import Event, Trace

__all__ = [
    "Arithmetic",
    "Call",
    "Context",
    "Device",
    "DeviceError",
    "DeviceKernel",
    "Event",
    "Files",
    "IntegerWeights",
    "Program",
    "Ranks",
    "Runtime",
    "Sample",
    "Segment",
    "Speeds",
    "Tensor",
    "Trace",
    "float_weights",
    "input_scale",
    "integer_weights",
]
