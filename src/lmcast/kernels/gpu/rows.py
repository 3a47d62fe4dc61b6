"""The GPU's kernel for a list of row ops."""

import math
from collections.abc import Callable

from lmcast.ir.graph import Region, clusters
from lmcast.ir.ops import Pointwise, RowOp
from lmcast.ir.paged import stored_rows, writes_state
from lmcast.ir.tensor import Tensor
from lmcast.kernels.gpu.group import KernelSpec, WorkGroup, power_of_two_below
from lmcast.kernels.gpu.strip import Strip


def rows_kernel(spec: KernelSpec, emit: Callable[[Strip, Tensor], None]) -> WorkGroup:
    """Return a kernel that runs the ops in turn, through `emit`.

    Ops that do not depend on each other get work-groups of their own, and so does each strip of a
    row. Every op stores its result in scratch, so an op that reads it needs a barrier first.
    Between pointwise ops there is none, because each work-item reads only the columns that it
    stored itself, unless a view has shifted them.
    """
    found, table = clusters(spec.region), spec.table
    units = list(map(_unit, found))
    # A row that cannot be divided gets a larger group, with about four columns for each work-item.
    whole = (t for part, unit in zip(found, units, strict=True) if not unit for t in part.tensors)
    widest = max((x.width for t in whole for x in (t, *t.inputs) if x.rows), default=0)
    size = min(power_of_two_below(max(widest // 4, table.group_size)), table.limits.group_size)
    strips = [unit and unit * -(-size // unit) for unit in units]
    counts = [
        -(-_width(part.tensors[0]) // strip) if strip else 1
        for part, strip in zip(found, strips, strict=True)
    ]
    g = WorkGroup("rows", spec, sum(counts), size=size)
    for (part, strip), x in g.divided(list(zip(found, strips, strict=True)), counts):
        s, since_barrier = Strip(g, x, strip) if strip else Strip(g), set[Tensor]()
        for tensor in part.tensors:
            fresh = [x for x in tensor.inputs if x.origin in since_barrier]
            if not all(_is_own_column(tensor, x) for x in fresh):
                g.barrier(for_scratch=True)
                since_barrier.clear()
            since_barrier.add(tensor)
            emit(s, tensor)
    return g


def _is_own_column(reader: Tensor, x: Tensor) -> bool:
    return all(isinstance(t.op, Pointwise) for t in (reader, x.origin)) and x.base is x.origin


def _width(tensor: Tensor) -> int:
    return stored_rows(tensor).width if writes_state(tensor) else tensor.width


def _unit(cluster: Region) -> int | None:
    """Return the fewest adjacent columns on which the ops can run, or None for the whole row."""
    unit, tensors = 1, cluster.tensors
    for tensor in tensors:
        assert isinstance(tensor.op, RowOp)
        width = tensor.op.fusion_width(tensor)
        is_shifted = any(x.origin in tensors and x.base is not x.origin for x in tensor.inputs)
        if width is None or is_shifted or _width(tensor) != _width(tensors[0]):
            return None
        unit = math.lcm(unit, width)
    return unit
