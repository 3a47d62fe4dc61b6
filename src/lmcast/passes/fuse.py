"""Groups ops into the regions that the CPU runs as one kernel each.

There are three kinds. Matmuls that share an input form one region, and so does an attention. Each
takes in the row ops that follow it, if those can work on a *strip*: the few adjacent columns of
the result that the kernel holds at one time. The other row ops form regions that work on whole
rows. For a Llama layer these rules give:

    norm + quantise
    Q, K and V + RoPE + cache writes
    attention + quantise
    output projection + residual
    norm + quantise
    gate and up + SiLU + product + quantise
    down projection + residual
"""

from collections.abc import Callable, Sequence

from lmcast.formats.panels import PADDING
from lmcast.ir.experts import Route, StackedMatmul
from lmcast.ir.graph import Graph, Region, computed
from lmcast.ir.ops import Matmul, Product, RowOp
from lmcast.ir.paged import Attention, writes_state
from lmcast.ir.recurrent import RecurrentConvolve
from lmcast.ir.tensor import Op, Tensor, rule_for

# Takes a region's first op and a row op's fusion width, which is None for the whole row. Returns
# whether the region's kernel holds that many adjacent columns at one time.
Fits = Callable[[Tensor, int | None], bool]


def fuse(
    graph: Graph, tensors: Sequence[Tensor] | None = None, fits: Fits | None = None
) -> list[Region]:
    """Return the regions of a graph's ops, or of just `tensors`, in an order that can run.

    A back end whose kernels hold other strips than the CPU's passes its own `fits`.
    """
    groups: list[list[Tensor]] = []
    group_of: dict[Tensor, int] = {}
    for tensor in tensors or computed(graph.tensors):
        index = _group_to_join(tensor, graph, groups, group_of, fits or _fits_on_cpu)
        if index is None:
            index = len(groups)
            groups.append([])
        groups[index].append(tensor)
        group_of[tensor] = index
    return [region_of(graph, group) for group in groups]


def region_of(graph: Graph, tensors: Sequence[Tensor]) -> Region:
    """Return the region of some ops. Its outputs are the results that are needed outside it."""
    inside = set(tensors)

    def is_output(tensor: Tensor) -> bool:
        is_read_elsewhere = not inside.issuperset(graph.readers[tensor])
        return is_read_elsewhere or tensor in graph.results or writes_state(tensor)

    return Region(tuple(tensors), tuple(filter(is_output, tensors)))


def _group_to_join(
    tensor: Tensor,
    graph: Graph,
    groups: list[list[Tensor]],
    group_of: dict[Tensor, int],
    fits: Fits,
) -> int | None:
    """Return the index of the group that an op can join, or None if it must begin a new one."""
    if isinstance(tensor.op, Product):
        readers = graph.readers[Product.factors(tensor).x.origin]
        twins = (r for r in readers if r in group_of and _multiply_alike(r, tensor))
        return next((group_of[twin] for twin in twins), None)
    if isinstance(tensor.op, Route):
        return None  # so that its check sees the very scores that the kernel sees
    if not isinstance(tensor.op, RowOp) or tensor.op.reads_other_rows:
        return None  # every row of its operands must be finished first
    # Only the last group to produce an operand runs late enough.
    last = max((group_of.get(x.origin, -1) for x in tensor.inputs), default=-1)
    if last < 0 or any(x.base is not x.origin and x.origin in groups[last] for x in tensor.inputs):
        return None  # a view of some columns is read from memory
    return last if fits(groups[last][0], tensor.op.fusion_width(tensor)) else None


def _multiply_alike(a: Tensor, b: Tensor) -> bool:
    """Return whether two ops on one input can share a kernel's loops over rows and strips."""
    if a.op == b.op and isinstance(a.op, StackedMatmul):
        return a.width == b.width and a.op.operands(a).experts is a.op.operands(b).experts
    return a.op == b.op


def _fits_in_kv_head(attention: Tensor, width: int | None) -> bool:
    columns = attention.width // Attention.operands(attention).keys.dim(1)
    return width is not None and columns % width == 0


# Which row ops a CPU kernel takes in, by its first op. With no rule here, it takes in none.
_FITS: dict[type[Op], Fits] = {
    RowOp: lambda first, width: True,
    Matmul: lambda first, width: width is not None,
    RecurrentConvolve: lambda first, width: width is not None,
    StackedMatmul: lambda first, width: width is not None and PADDING % width == 0,
    Attention: _fits_in_kv_head,
}


def _fits_on_cpu(first: Tensor, width: int | None) -> bool:
    rule = rule_for(first.op, _FITS)
    return rule is not None and rule(first, width)
