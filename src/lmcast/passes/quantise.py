"""Choose each weight matrix's format, and give integer matmuls int8 activations.

Nothing is rounded here. A constant only changes its type; its values are encoded slab by slab
when the bundle is written.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from lmcast.formats import FLOATS, Grouped, WeightFormat
from lmcast.ir.graph import Graph
from lmcast.ir.leaves import Constant
from lmcast.ir.ops import Embed, Matmul, Quantise
from lmcast.ir.paged import Attention, CacheWrite
from lmcast.ir.tensor import Rows, Tensor, Type


def choose_formats(graph: Graph, quant: str, group: int) -> dict[Tensor, WeightFormat]:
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
                bits[_projection(tensor.inputs[2])] = 6
            if isinstance(tensor.op, Attention) or tensor in attended:
                attended.update(tensor.inputs)
            elif isinstance(tensor.op, Matmul) and tensor.rows is Rows.WANTED:
                bits[tensor.inputs[1]] = 6
    return {matrix: Grouped(count, group) for matrix, count in bits.items()}


def _projection(tensor: Tensor) -> Tensor:
    """The weights of the matmul from which a tensor's values come."""
    while not isinstance(tensor.op, Matmul):
        tensor = tensor.inputs[1 if isinstance(tensor.op, CacheWrite) else 0]
    return tensor.inputs[1]


def quantise(graph: Graph, formats: Mapping[Tensor, WeightFormat]) -> Graph:
    quantised = cache(Quantise())  # matmuls that share an input share its rounding

    def rule(tensor: Tensor, inputs: tuple[Tensor, ...]) -> Tensor | None:
        if isinstance(tensor.op, Constant) and tensor in formats:
            return replace(tensor.op, type=Type(tensor.shape, formats[tensor]))()
        if isinstance(tensor.op, Matmul) and isinstance(inputs[1].format, Grouped):
            return tensor.op(quantised(inputs[0]), inputs[1])
        return None

    return graph.rewrite(rule)
