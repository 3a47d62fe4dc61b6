"""Drop unwanted rows as early as possible.

A model picks the rows that want logits at its very end. The other rows matter only through what
they write to the cache, so in prefill they can skip all that follows the last attention.
"""

from functools import cache

from lmcast.ir.graph import Graph
from lmcast.ir.ops import Matmul, Pointwise, RmsNorm, Select
from lmcast.ir.tensor import Tensor


def narrow(graph: Graph) -> Graph:
    movable = _read_only_when_wanted(graph)

    @cache
    def selected(x: Tensor, wanted: Tensor) -> Tensor:
        if x in movable:
            return x.op(*(selected(operand, wanted) for operand in x.inputs))
        return Select()(x, wanted) if x.rows else x

    return graph.rewrite(lambda t, inputs: selected(*inputs) if t.op == Select() else None)


def _read_only_when_wanted(graph: Graph) -> set[Tensor]:
    """The row-by-row ops whose every use ends in a Select."""
    found: set[Tensor] = set()
    for tensor in reversed(graph.tensors):
        if isinstance(tensor.op, Pointwise | RmsNorm | Matmul):
            readers = graph.readers[tensor]
            if readers and all(r in found or r.op == Select() for r in readers):
                found.add(tensor)
    return found
