"""Describes a segment as `lmcast_device.h` does, with a place for each tensor."""

import ctypes
from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Literal

from msgspec import Struct

from lmcast.bundle.manifest import TensorEntry
from lmcast.devices.library import abi, tensors
from lmcast.devices.protocol import Device
from lmcast.ir.leaves import Constant, Leaf
from lmcast.ir.memory import offset_of, shape_of
from lmcast.ir.paged import storage
from lmcast.ir.segment import Segment, is_persistent
from lmcast.ir.tensor import Tensor
from lmcast.native.toolchain import Toolchain
from lmcast.plan.memory import Lifetime, plan_memory

# The device's buffers, in the order in which they are allocated.
BUFFERS = ("weights", "state", "scratch")


class TensorInfo(Struct, frozen=True, kw_only=True):
    """An `lmcast_tensor`, with its place: the constant or the state of this name, or scratch."""

    format: str
    axis: Literal["rows", "wanted"] | None
    shape: list[int]
    width: int
    pitch: int
    codes: tensors.Codes
    input_scale: float
    buffer: str
    name: str
    offset: int


class OpInfo(Struct, frozen=True, kw_only=True):
    """An `lmcast_op`."""

    label: str
    kernel: str
    kernel_ops: int
    result: int
    operands: list[int]
    attributes: dict[str, float]


class SegmentInfo(Struct, frozen=True, kw_only=True):
    """An `lmcast_segment` without its code, and the tensors behind its inputs and outputs."""

    version: int = abi.VERSION
    device: str  # the name that the library gives itself
    may_round: bool
    scratch: int
    tensors: list[TensorInfo]
    ops: list[OpInfo]
    inputs: dict[str, int]
    outputs: dict[str, int]

    def c_tensors(self) -> "ctypes.Array[abi.CTensor]":
        made = (abi.CTensor * len(self.tensors))()
        for i, t in enumerate(self.tensors):
            sizes = t.width, t.pitch, *t.codes, t.input_scale
            made[i] = abi.CTensor(t.format.encode(), abi.AXES[t.axis], tuple(t.shape), *sizes)
        return made

    def c_ops(self) -> "ctypes.Array[abi.COp]":
        made = (abi.COp * len(self.ops))()
        for i, op in enumerate(self.ops):
            kernel = op.label.encode(), op.kernel.encode(), op.kernel_ops, op.result
            attributes = tuple((name.encode(), value) for name, value in op.attributes.items())
            made[i] = abi.COp(*kernel, len(op.operands), tuple(op.operands), attributes)
        return made

    def c_segment(self) -> abi.CSegment:
        counts = len(self.tensors), len(self.ops)
        return abi.CSegment(*counts, self.c_tensors(), self.c_ops(), self.may_round)

    def places(
        self, entries: Mapping[str, TensorEntry], state: Mapping[str, str]
    ) -> list[tuple[int, int]]:
        """Return each tensor's index in `BUFFERS` and its offset there, in a call on some state."""
        names = (state[t.name] if t.buffer == "state" else t.name for t in self.tensors)
        return [
            (BUFFERS.index(t.buffer), t.offset if t.buffer == "scratch" else entries[name].offset)
            for t, name in zip(self.tensors, names, strict=True)
        ]


class RunsFromC(Device):
    """A device whose programs a C library can run, so that its bundles need no Python."""

    runs_from_c = True

    @abstractmethod
    def library(self, toolchain: Toolchain, flags: Sequence[str]) -> bytes | None:
        """Return the library for a toolchain's platform, or None if there is none.

        `flags` name the instructions that the bundle needs there anyway.
        """

    @abstractmethod
    def described(self, segment: Segment) -> tuple[SegmentInfo, bytes]:
        """Return a segment as the library gets it, with its code."""


def can_describe(op: Tensor) -> bool:
    """Return whether the header's structs can hold an op."""
    values = vars(op.op).values()
    fits = len(op.inputs) <= abi.MOST_OPERANDS and len(values) <= abi.MOST_ATTRIBUTES
    are_numbers = all(isinstance(value, int | float | None) for value in values)
    return fits and are_numbers and all(map(tensors.has_layout, (op, *op.inputs)))


def describe_segment(device: str, segment: Segment, holds_results: bool = True) -> SegmentInfo:
    """Describe a segment. Without `holds_results`, scratch has only its inputs and outputs."""
    numbers = {tensor: number for number, tensor in enumerate(segment.graph.tensors)}
    offsets, scratch = plan_memory(_lifetimes(segment, holds_results))
    return SegmentInfo(
        device=device,
        may_round=segment.int8_activations,
        scratch=scratch,
        tensors=[_tensor_info(segment, t, offsets.get(storage(t), 0)) for t in numbers],
        ops=[
            OpInfo(
                label=op.op.label,
                kernel=kernel.name,
                kernel_ops=len(kernel.ops) * (op is kernel.ops[0]),
                result=numbers[op],
                operands=[numbers[x] for x in op.inputs],
                attributes={name: float(value or 0) for name, value in vars(op.op).items()},
            )
            for kernel in segment.kernels
            for op in kernel.ops
        ],
        inputs={name: numbers[tensor] for name, tensor in segment.inputs.items()},
        outputs={name: numbers[tensor] for name, tensor in segment.outputs.items()},
    )


def _lifetimes(segment: Segment, holds_results: bool) -> dict[Hashable, Lifetime]:
    """Return the size of each tensor in scratch, and the kernels during which it is needed."""
    crossing, end = {*segment.inputs.values(), *segment.outputs.values()}, len(segment.kernels)
    uses = {tensor: [0] for tensor in segment.inputs.values()}
    for index, kernel in enumerate(segment.kernels):
        for tensor in (storage(x) for op in kernel.ops for x in (*op.inputs, op)):
            uses.setdefault(tensor, []).append(index)
    for tensor in segment.outputs.values() if holds_results else crossing:
        uses[tensor] += [end] if holds_results else [0, end]
    return {
        t: Lifetime(tensors.size_of(t, max(1, segment.capacity.of(t))), min(times), max(times))
        for t, times in uses.items()
        if not is_persistent(t) and (holds_results or t in crossing)
    }


def _tensor_info(segment: Segment, tensor: Tensor, offset: int) -> TensorInfo:
    owner = storage(tensor).op
    return TensorInfo(
        format=tensors.format_name(tensor),
        axis=tensor.rows.value if tensor.rows else None,
        shape=shape_of(tensor, segment.capacity.of(tensor)),
        width=tensors.width_of(tensor),
        pitch=tensors.pitch_of(tensor),
        codes=tensors.Codes.of(tensor),
        input_scale=(owner.input_scale if isinstance(owner, Constant) else None) or 0,
        buffer=owner.buffer if isinstance(owner, Leaf) and is_persistent(tensor) else "scratch",
        name=owner.name if isinstance(owner, Leaf) else "",
        offset=offset + offset_of(tensor),
    )
