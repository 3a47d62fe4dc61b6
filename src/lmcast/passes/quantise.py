"""Give each weight matrix its format, and integer matmuls their activations.

Nothing is rounded here. A constant only changes its type; its values are encoded slab by slab
when the bundle is written.
"""

from collections.abc import Container, Mapping
from dataclasses import replace
from functools import cache

from lmcast.formats import Grouped, Stored, WeightFormat
from lmcast.formats.activations import BLOCK
from lmcast.ir.graph import Graph
from lmcast.ir.leaves import Constant, constant
from lmcast.ir.ops import Matmul, Quantise, Reorder
from lmcast.ir.tensor import Tensor, Type


def quantise(graph: Graph, formats: Mapping[str, WeightFormat]) -> Graph:
    return _reorder(graph.rewrite(lambda tensor, _: _with_format(tensor, formats)))


def substitute(graph: Graph, values: Mapping[str, Stored]) -> Graph:
    """Other values for some constants."""

    def rule(tensor: Tensor, inputs: tuple[Tensor, ...]) -> Tensor | None:
        if isinstance(tensor.op, Constant) and tensor.op.name in values:
            return replace(tensor.op, stored=values[tensor.op.name])()
        return None

    return graph.rewrite(rule)


def _with_format(tensor: Tensor, formats: Mapping[str, WeightFormat]) -> Tensor | None:
    if isinstance(tensor.op, Constant) and tensor.op.name in formats:
        return replace(tensor.op, type=Type(tensor.shape, formats[tensor.op.name]))()
    return None


def _reorder(graph: Graph) -> Graph:
    """A matrix that keeps its columns in another order gets its input in that order too."""
    shared: dict[tuple[Tensor, bytes], Tensor] = {}

    def rule(tensor: Tensor, inputs: tuple[Tensor, ...]) -> Tensor | None:
        if not isinstance(tensor.op, Matmul) or not isinstance(matrix := inputs[1].op, Constant):
            return None
        if (order := matrix.stored.order) is None or matrix.stored.format != matrix.type.format:
            return None
        x = Reorder()(inputs[0], constant(f"{matrix.name}.order", Stored.of(order)))
        as_stored = replace(matrix, stored=replace(matrix.stored, order=None))
        return tensor.op(shared.setdefault((inputs[0], order.tobytes()), x), as_stored())

    return graph.rewrite(rule)


def round_activations(graph: Graph, offloaded: Container[Tensor]) -> dict[Tensor, Tensor]:
    """What becomes of each tensor. A device gets floats, and rounds them in its own way."""
    matmuls = {
        t: format
        for t in graph.tensors
        if isinstance(t.op, Matmul) and t not in offloaded
        if isinstance(format := t.inputs[1].format, Grouped)
    }
    halved = {t.inputs[0] for t, format in matmuls.items() if format.group < BLOCK}

    @cache  # matmuls that share an input share its rounding
    def rounded(x: Tensor, halves: bool) -> Tensor:
        return Quantise(halves)(x)

    def rule(tensor: Tensor, inputs: tuple[Tensor, ...]) -> Tensor | None:
        if tensor in matmuls:
            return tensor.op(rounded(inputs[0], tensor.inputs[0] in halved), inputs[1])
        return None

    return graph.rewritten(rule)
