"""The ONNX Runtime device, which reaches CUDA, Core ML, QNN and others through its providers.

The argument is an execution provider, and then perhaps its options:
`QNN,backend_path=libQnnHtp.so`.
"""

import math
from collections.abc import Iterable

from lmcast.devices.onnx import rules, weights
from lmcast.devices.protocol import Context, Device, Files, Runtime
from lmcast.errors import needing_extra
from lmcast.formats import Array, Paged
from lmcast.ir.memory import shape_of
from lmcast.ir.segment import Segment
from lmcast.ir.tensor import Tensor
from lmcast.plan.work import Speeds


class Onnx(Device):
    """A device that compiles each segment into an ONNX graph, for ONNX Runtime to run."""

    stages = ("source",)
    rules = rules.RULES  # the nodes for each op

    def __init__(self, argument: str = "") -> None:
        super().__init__(argument)
        if argument.lower().removesuffix("executionprovider") in ("", "cpu"):
            self.speeds = Speeds(bytes=17e9, macs=70e9, link=10e9, call=50e-6)
        else:
            self.tolerance = 5e-3  # most providers compute in float16, or in TF32

    def hardware(self) -> str:
        from lmcast.devices.onnx.runtime import Provider

        return str(Provider.find(self.argument))

    def refusal(self, op: Tensor) -> str | None:
        return rules.refusal(op)

    def arrays_of(self, constant: Tensor) -> list[weights.WeightArray]:
        """Return the arrays that `pack` stores a constant as."""
        return weights.arrays_of(constant)

    def pack(self, constant: Tensor) -> Iterable[Array]:
        return weights.pack(constant)

    def size(self, leaf: Tensor) -> int:
        if isinstance(leaf.format, Paged):
            return leaf.format.element.row_bytes(math.prod(shape_of(leaf)))
        return sum(array.padded_size for array in self.arrays_of(leaf))

    def compile(self, segment: Segment) -> Files:
        with needing_extra("onnx", "onnx onnxruntime", "the device onnx"):
            from lmcast.devices.onnx.pools import program_files

        return program_files(segment, self)

    def stage(self, segment: Segment, name: str) -> Files:
        return {
            name: data for name, data in self.compile(segment).items() if name.endswith(".onnx")
        }

    def open(self, context: Context) -> Runtime:
        from lmcast.devices.onnx.runtime import OnnxRuntime, Provider

        return OnnxRuntime(Provider.find(self.argument, self.ordinal), context)
