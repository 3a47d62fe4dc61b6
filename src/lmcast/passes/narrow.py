"""Drops unwanted rows as early as possible.

A model picks the *wanted* rows, those that need logits, at its very end. The other rows matter
only through what they write to the state, so in prefill they can skip all that follows the last
write: the end of the last layer, and every layer that shares an earlier one's cache.
"""

from collections.abc import Callable

from lmcast.ir.experts import Combine, Normalise, Pick, Route
from lmcast.ir.graph import Graph
from lmcast.ir.ops import Centre, Pointwise, Product, RmsNorm, Rope, Select
from lmcast.ir.paged import Attention
from lmcast.ir.tensor import Columns, Op, Tensor, View, rule_for


def _shares_its_cache(graph: Graph, attention: Tensor) -> bool:
    # Moving the only attention on a cache would separate its Q from K and V, and add launches.
    return len(set(graph.readers[Attention.operands(attention).keys])) > 1


# Whether an op may move past the `Select`, to run on the wanted rows alone. An op with no rule
# keeps every row, which is always right. An op that writes state must never have a rule.
_MAY_MOVE: dict[type[Op], Callable[[Graph, Tensor], bool]] = {
    **dict.fromkeys((Pointwise, Centre, RmsNorm, Rope, Product), lambda graph, tensor: True),
    **dict.fromkeys((Route, Pick, Normalise, Combine), lambda graph, tensor: True),
    Attention: _shares_its_cache,
}


def narrow(graph: Graph, whole: Tensor | None = None) -> Graph:
    """Return the graph with its `Select` of the wanted rows moved as early as it can be.

    The `Select` does not move past the tensor `whole`, which therefore keeps every row.
    """
    (wanted,) = {Select.operands(t).indices for t in graph.tensors if t.op == Select()}
    moved: dict[Tensor, Tensor] = {}

    def selected(x: Tensor) -> Tensor:
        if x not in moved and isinstance(x.op, Columns):
            moved[x] = x.op(selected(View.source(x)))  # so that all its siblings share one Select
        elif x not in moved:
            moved[x] = Select()(x, wanted) if x.rows else x
        return moved[x]

    def rule(tensor: Tensor, inputs: tuple[Tensor, ...]) -> Tensor | None:
        return selected(Select.operands(tensor).table) if tensor.op == Select() else None

    movable = _movable(graph, whole)
    for tensor in graph.tensors:
        if tensor.origin in movable:
            moved[tensor] = tensor.op(*map(selected, tensor.inputs))
    return graph.rewrite(rule)


def _movable(graph: Graph, whole: Tensor | None) -> set[Tensor]:
    """Return the ops that may move, and of whose results only the wanted rows are ever read."""
    found: set[Tensor] = set()
    for tensor in reversed(graph.tensors):
        may_move = rule_for(tensor.op, _MAY_MOVE)
        if may_move and may_move(graph, tensor) and tensor is not whole:
            readers = graph.readers[tensor]
            if readers and all(r in found or r.op == Select() for r in readers):
                found.add(tensor)
    return found
