"""Drop unwanted rows as early as possible.

A model picks the rows that want logits at its very end. The other rows matter only through what
they write to the state, so in prefill they can skip all that follows the last write: the end of
the last layer, and every layer that borrows an earlier one's cache.
"""

from lmcast.ir.graph import Graph
from lmcast.ir.ops import Matmul, Pointwise, RmsNorm, Rope, Select
from lmcast.ir.paged import Attention
from lmcast.ir.tensor import Columns, Tensor


def narrow(graph: Graph, whole: Tensor | None = None) -> Graph:
    """The tensor `whole`, and so all before it, keeps every row."""
    (wanted,) = {tensor.inputs[1] for tensor in graph.tensors if tensor.op == Select()}
    moved: dict[Tensor, Tensor] = {}

    def selected(x: Tensor) -> Tensor:
        if x not in moved and isinstance(x.op, Columns):
            moved[x] = x.op(selected(x.inputs[0]))  # so that all its siblings share one Select
        elif x not in moved:
            moved[x] = Select()(x, wanted) if x.rows else x
        return moved[x]

    movable = _read_only_when_wanted(graph, whole)
    for tensor in graph.tensors:
        if tensor.origin in movable:
            moved[tensor] = tensor.op(*map(selected, tensor.inputs))
    return graph.rewrite(lambda t, _: selected(t.inputs[0]) if t.op == Select() else None)


def _read_only_when_wanted(graph: Graph, whole: Tensor | None) -> set[Tensor]:
    """The row-by-row ops whose every use ends in a Select."""
    found: set[Tensor] = set()
    for tensor in reversed(graph.tensors):
        # Moving the only attention to a cache would part its Q from K and V, and add launches.
        shares = isinstance(tensor.op, Attention) and len(graph.readers[tensor.inputs[1]]) > 1
        if shares or isinstance(tensor.op, Pointwise | RmsNorm | Rope | Matmul):
            readers = graph.readers[tensor]
            if (
                readers
                and tensor is not whole
                and all(r in found or r.op == Select() for r in readers)
            ):
                found.add(tensor)
    return found
