"""Gives each weight matrix its format, and gives int8 activations to matmuls on integer weights.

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
from lmcast.ir.ops import Matmul, MatmulOperands, Product, Quantise, Reorder, matrix_of
from lmcast.ir.tensor import Op, Tensor, Type

# After a matrix's name, this names the vector that lists its columns in their stored order.
ORDER_SUFFIX = ".order"


def quantise(graph: Graph, formats: Mapping[str, WeightFormat]) -> Graph:
    """Return the graph with these formats for the constants that they name."""
    return _reorder(graph.rewrite(lambda tensor, _: _with_format(tensor, formats)))


def substitute(graph: Graph, values: Mapping[str, Stored]) -> Graph:
    """Return the graph with these values for the constants that they name."""

    def rule(tensor: Tensor, inputs: tuple[Tensor, ...]) -> Tensor | None:
        if isinstance(tensor.op, Constant) and tensor.op.name in values:
            return replace(tensor.op, stored=values[tensor.op.name])()
        return None

    return graph.rewrite(rule)


def with_input_scales(graph: Graph, scales: Mapping[str, float]) -> Graph:
    """Return the graph with these static scales for the inputs of the matrices that they name."""

    def rule(tensor: Tensor, inputs: tuple[Tensor, ...]) -> Tensor | None:
        if isinstance(tensor.op, Constant) and tensor.op.name in scales:
            return replace(tensor.op, input_scale=scales[tensor.op.name])()
        return None

    return graph.rewrite(rule)


def share_constants(graph: Graph, other: Graph) -> Graph:
    """Return the graph with the other's tensor for each constant that both have, to store one."""
    shared: dict[Op, Tensor] = {t.op: t for t in other.tensors if isinstance(t.op, Constant)}
    return graph.rewrite(lambda tensor, _: shared.get(tensor.op))


def _with_format(tensor: Tensor, formats: Mapping[str, WeightFormat]) -> Tensor | None:
    if isinstance(tensor.op, Constant) and tensor.op.name in formats:
        return replace(tensor.op, type=Type(tensor.shape, formats[tensor.op.name]))()
    return None


def _reorder(graph: Graph) -> Graph:
    """Permute the input of each matmul whose matrix keeps a permuted order of columns."""
    shared: dict[tuple[Tensor, bytes], Tensor] = {}

    def rule(tensor: Tensor, inputs: tuple[Tensor, ...]) -> Tensor | None:
        if not isinstance(tensor.op, Matmul):
            return None
        x, matrix = MatmulOperands(*inputs).x, matrix_of(tensor)
        if (order := matrix.stored.order) is None or matrix.stored.format != matrix.type.format:
            return None
        reordered = Reorder()(x, constant(matrix.name + ORDER_SUFFIX, Stored.of(order)))
        as_stored = replace(matrix, stored=replace(matrix.stored, order=None))
        return tensor.op(shared.setdefault((x, order.tobytes()), reordered), as_stored())

    return graph.rewrite(rule)


def round_activations(graph: Graph, offloaded: Container[Tensor]) -> dict[Tensor, Tensor]:
    """Put a `Quantise` before each matmul on integer weights, and return each tensor's replacement.

    The `offloaded` matmuls are left alone: a device gets floats, and rounds them in its own way.
    """
    matmuls = {
        t: format
        for t in graph.tensors
        if isinstance(t.op, Product) and t not in offloaded
        if isinstance(format := Product.factors(t).weights.format, Grouped)
    }
    halved = {Product.factors(t).x for t, format in matmuls.items() if format.group < BLOCK}

    @cache  # matmuls that share an input share its rounding
    def rounded(x: Tensor, halves: bool) -> Tensor:
        return Quantise(halves)(x)

    def rule(tensor: Tensor, inputs: tuple[Tensor, ...]) -> Tensor | None:
        if tensor not in matmuls:
            return None
        x, *others = inputs
        return tensor.op(rounded(x, Product.factors(tensor).x in halved), *others)

    return graph.rewritten(rule)
