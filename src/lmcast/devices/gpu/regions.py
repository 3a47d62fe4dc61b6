"""Rewrites a segment into the GPU's own ops, and groups those into the regions of its kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lmcast.formats import Paged
from lmcast.ir.graph import Graph, Region
from lmcast.ir.memory import arguments, panels_of
from lmcast.ir.segment import Segment, is_persistent
from lmcast.ir.tensor import Tensor
from lmcast.kernels.gpu.rules import rule_of
from lmcast.kernels.gpu.tables import GpuTable
from lmcast.passes.fuse import fuse
from lmcast.passes.quantise import round_activations
from lmcast.plan.work import rows_of

# An OpenCL kernel's arguments must fit in 1024 bytes, and those of this many ops do.
_MAX_ROW_OPS = 16

# Of a kernel's buffers, these many are kept for the indices, the vectors and two parts of scratch.
_COMMON_BUFFERS = 4


@dataclass(frozen=True)
class Fused:
    """A segment as the GPU runs it."""

    graph: Graph
    regions: Sequence[Region]  # in order
    op_numbers: Mapping[Tensor, int]  # for the result of each of the segment's ops, its index


def fused(segment: Segment, table: GpuTable) -> Fused:
    """Return a segment's regions. Consecutive row ops share one, and each stores its result."""
    graph, new = segment.graph, {op: op for op in segment.ops}
    if segment.int8_activations and table.has_dot:
        new = round_activations(graph, ())
        graph = graph.replaced(new)
    newer = graph.rewritten(_rewritten)
    graph, regions = graph.replaced(newer), list[Region]()
    for region in fuse(graph, fits=_fits):
        if rule_of(region.tensors[0]).kernels:
            regions.append(region)
            continue
        for tensor in region.tensors:
            joins = regions and _can_join(regions[-1].tensors, tensor, table)
            tensors = (*regions.pop().tensors, tensor) if joins else (tensor,)
            regions.append(Region(tensors, tensors))
    return Fused(graph, regions, {newer[new[op]]: index for index, op in enumerate(segment.ops)})


def has_own_buffer(tensor: Tensor) -> bool:
    """Return whether a kernel's argument is a matrix, or is state that outlives a step."""
    return bool(panels_of(tensor)) or (isinstance(tensor.format, Paged) and is_persistent(tensor))


def fits_buffers(region: Region, table: GpuTable) -> bool:
    """Return whether one kernel can take all of a region's matrices and state."""
    return sum(map(has_own_buffer, arguments(region))) <= table.limits.buffers - _COMMON_BUFFERS


def _rewritten(tensor: Tensor, inputs: tuple[Tensor, ...]) -> Tensor | None:
    rewrite = rule_of(tensor).rewrite
    return rewrite(tensor, inputs) if rewrite else None


def _fits(first: Tensor, fusion_width: int | None) -> bool:
    """Return whether a row op of this fusion width may join a region that begins with `first`."""
    rule = rule_of(first)
    return rule.fuses and fusion_width == 1 if rule.kernels else True


def _can_join(before: tuple[Tensor, ...], tensor: Tensor, table: GpuTable) -> bool:
    """Return whether a row op may run in the same kernel as the ops before it."""
    if rule_of(before[0]).kernels or len(before) == _MAX_ROW_OPS:
        return False
    # Work-groups cannot wait for each other, so another row's result needs a new launch.
    must_wait = tensor.op.reads_other_rows and any(x.origin in before for x in tensor.inputs)
    together = Region((*before, tensor), (*before, tensor))
    return not must_wait and rows_of(before) is rows_of([tensor]) and fits_buffers(together, table)
