"""Gives each of a GPU program's tensors its buffer and its offset."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from lmcast.bundle.sizes import aligned
from lmcast.devices.gpu.launches import COUNTS
from lmcast.devices.gpu.regions import Fused, has_own_buffer
from lmcast.formats import I32
from lmcast.ir.graph import Region
from lmcast.ir.memory import offset_of, panels_of
from lmcast.ir.paged import storage
from lmcast.ir.segment import Segment, is_persistent
from lmcast.ir.tensor import Tensor
from lmcast.kernels.gpu.group import Common
from lmcast.kernels.gpu.layout import WORD, size_of
from lmcast.plan.memory import Lifetime, check_plan, first_fit, live_ranges
from lmcast.units import in_units


@dataclass(frozen=True)
class Placement:
    """The offsets, in bytes, of the tensors in each of a program's common buffers.

    Scratch is one range of addresses, which is cut into buffers at each multiple of `buffer_bytes`.
    """

    indices: dict[Tensor, int]
    indices_size: int
    vectors: dict[Tensor, int]
    scratch: dict[Hashable, int]
    scratch_size: int
    buffer_bytes: int

    def of(self, argument: Tensor) -> tuple[Hashable, int]:
        """Return an argument's buffer, as `KernelSpec.homes` names it, and its offset there."""
        if has_own_buffer(argument):
            return argument, 0
        if argument in self.vectors:
            return Common.VECTORS, self.vectors[argument]
        if argument in self.indices:
            return Common.INDICES, self.indices[argument]
        return divmod(self.in_scratch(argument), self.buffer_bytes)

    def in_scratch(self, tensor: Tensor) -> int:
        return self.scratch[tensor.origin] + offset_of(tensor)


def place(segment: Segment, fused: Fused, buffer_bytes: int) -> Placement:
    """Place a segment's tensors. Inputs are copied in first, and outputs are copied out last."""
    capacity, inputs = segment.capacity, segment.inputs.values()

    def in_a_row(tensors: Iterable[Tensor], start: int) -> tuple[dict[Tensor, int], int]:
        offsets = {}
        for tensor in tensors:
            offsets[tensor], start = start, start + size_of(tensor, capacity.of(tensor))
        return offsets, start

    integers = sorted((x for x in inputs if x.format == I32), key=lambda x: not x.rows)
    indices, indices_size = in_a_row(integers, COUNTS * WORD)
    vectors, _ = in_a_row((x for x in segment.constants.values() if not panels_of(x)), 0)

    steps = Region((), tuple(x for x in inputs if x not in indices)), *fused.regions
    ranges = live_ranges(steps)
    ranges |= {t: (ranges[t][0], len(steps)) for t in fused.graph.outputs.values() if t.rows}
    lifetimes: dict[Hashable, Lifetime] = {
        storage(t): Lifetime(size_of(t, capacity.of(t)), first, last)
        for t, (first, last) in ranges.items()
        if not is_persistent(t)
    }
    scratch, size = _in_buffers(lifetimes, buffer_bytes)
    return Placement(indices, indices_size, vectors, scratch, size, buffer_bytes)


def _in_buffers(
    lifetimes: dict[Hashable, Lifetime], buffer_bytes: int
) -> tuple[dict[Hashable, int], int]:
    """Fill one buffer after another, the largest tensors first. Return the offsets and the end."""
    left, offsets = dict(sorted(lifetimes.items(), key=lambda item: -item[1].size)), {}
    if left and (largest := next(iter(left.values())).size) > buffer_bytes:
        raise MemoryError(
            f"a tensor needs {in_units(largest)}, and one buffer holds {in_units(buffer_bytes)}"
        )
    start = 0
    while left:
        for key, offset in first_fit(left, buffer_bytes).items():
            offsets[key] = start + offset
            del left[key]
        start += buffer_bytes
    size = max((aligned(offsets[key] + life.size) for key, life in lifetimes.items()), default=0)
    check_plan(lifetimes, offsets, size)
    return offsets, size
