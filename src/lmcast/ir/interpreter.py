"""Runs a graph in NumPy. It is the oracle for passes and kernels, and never the users' path."""

from collections.abc import Iterable, Mapping

import numpy as np

from lmcast.formats import Array
from lmcast.ir.graph import Graph
from lmcast.ir.leaves import Constant, State
from lmcast.ir.ops import Embed
from lmcast.ir.paged import CacheWrite
from lmcast.ir.tensor import Tensor, View


def interpret(graph: Graph, leaves: Mapping[str, Array]) -> dict[str, Array]:
    """One step. `leaves` holds the inputs and the state by name; state is updated in place."""
    values = evaluate(graph.tensors, graph.leaves(leaves))
    return {name: values[tensor] for name, tensor in graph.outputs.items()}


def evaluate(tensors: Iterable[Tensor], known: Mapping[Tensor, Array]) -> dict[Tensor, Array]:
    """`known`, with the values of `tensors` added. Other constants are read at each use."""
    values = dict(known)
    for tensor in tensors:
        if not isinstance(tensor.op, Constant):
            values[tensor] = _value(tensor, values)
    return values


def _value(tensor: Tensor, values: Mapping[Tensor, Array]) -> Array:
    if tensor in values:
        return values[tensor]
    if isinstance(tensor.op, Embed) and isinstance(table := tensor.inputs[0].op, Constant):
        return table.pick(_value(tensor.inputs[1], values))
    inputs = [_value(x, values) for x in tensor.inputs]
    if isinstance(tensor.op, CacheWrite):
        inputs[1] = tensor.format.round(inputs[1])  # the rest of the cache is rounded already
    result = tensor.op.evaluate(inputs)
    is_rounded = isinstance(tensor.op, Constant | View | CacheWrite)
    return result if is_rounded else tensor.format.round(result)


def empty_state(graph: Graph) -> dict[str, Array]:
    """The state before the first step. Like every value here, it is held as float32."""
    return {
        t.op.name: np.zeros([t.dim(axis) for axis in range(len(t.shape))], np.float32)
        for t in graph.tensors
        if isinstance(t.op, State)
    }
