"""Choose each weight matrix's format, and give integer matmuls int8 activations.

Nothing is rounded here. A constant only changes its type; its values are encoded slab by slab
when the bundle is written.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from lmcast.formats import F16, FLOATS, Grouped, WeightFormat
from lmcast.ir.graph import Graph
from lmcast.ir.leaves import Constant, Input
from lmcast.ir.ops import Embed, Matmul, Quantise
from lmcast.ir.paged import Attention, CacheWrite
from lmcast.ir.tensor import Rows, Tensor, Type

Formats = dict[Tensor, WeightFormat]


def choose_formats(graph: Graph, quant: str, group: int) -> Formats:
    """The format of each weight matrix under a `--quant` setting."""
    matrices = [t.inputs[0] for t in graph.tensors if isinstance(t.op, Embed)]
    matrices += [t.inputs[1] for t in graph.tensors if isinstance(t.op, Matmul)]
    if quant in FLOATS:
        return dict.fromkeys(matrices, FLOATS[quant])
    bits = dict.fromkeys(matrices, int(quant.removeprefix("int")))
    if quant == "int4":
        # Rounding hurts most in the value projections, which are small, and in all that follows
        # the last attention: no later layer can make up for it, and prefill skips it anyway.
        attended: set[Tensor] = set()
        for tensor in reversed(graph.tensors):
            if isinstance(tensor.op, Attention):
                bits |= dict.fromkeys(_projection(tensor.inputs[2]), 6)
            if isinstance(tensor.op, Attention) or tensor in attended:
                attended.update(tensor.inputs)
            elif isinstance(tensor.op, Matmul) and tensor.rows is Rows.WANTED:
                bits[tensor.inputs[1]] = 6
    return {matrix: Grouped(count, group) for matrix, count in bits.items()}


def choose_wide_formats(graph: Graph, quant: str, group: int) -> Formats:
    """Many rows at once are bound by arithmetic, not memory, and gain nothing below 8 bits."""
    return choose_formats(graph, quant if quant in FLOATS else "int8", group)


def choose_tower_formats(graph: Graph, quant: str, group: int) -> Formats:
    """What makes up the first rows, from pixels and positions, is cheap and stays in floats."""
    formats = choose_wide_formats(graph, quant, group)
    first: set[Tensor] = set()
    for tensor in graph.tensors:
        if isinstance(tensor.op, Embed):
            first.add(tensor.inputs[0])
        elif isinstance(tensor.op, Matmul) and isinstance(tensor.inputs[0].op, Input):
            first.add(tensor.inputs[1])
    return formats | dict.fromkeys(first, FLOATS.get(quant, F16))


def _projection(tensor: Tensor) -> list[Tensor]:
    """The weights of the matmul from which a tensor's values come, if it is in the graph."""
    while tensor.inputs and not isinstance(tensor.op, Matmul):
        tensor = tensor.inputs[1 if isinstance(tensor.op, CacheWrite) else 0]
    return list(tensor.inputs[1:])


def quantise(graph: Graph, formats: Mapping[Tensor, WeightFormat]) -> Graph:
    quantised = cache(Quantise())  # matmuls that share an input share its rounding

    def rule(tensor: Tensor, inputs: tuple[Tensor, ...]) -> Tensor | None:
        if isinstance(tensor.op, Constant) and tensor in formats:
            return replace(tensor.op, type=Type(tensor.shape, formats[tensor]))()
        if isinstance(tensor.op, Matmul) and isinstance(inputs[1].format, Grouped):
            return tensor.op(quantised(inputs[0]), inputs[1])
        return None

    return graph.rewrite(rule)
