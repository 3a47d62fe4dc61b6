"""Runs a graph in NumPy. It is the oracle for passes and kernels, and never the users' path."""

from collections.abc import Iterable, Mapping

import numpy as np

from lmcast.formats import Array, Plain
from lmcast.ir.graph import Graph
from lmcast.ir.leaves import Constant, Input, State
from lmcast.ir.ops import CacheWrite
from lmcast.ir.tensor import Reshape, Tensor


def interpret(graph: Graph, leaves: Mapping[str, Array]) -> dict[str, Array]:
    """One step. `leaves` holds the inputs and the state by name; state is updated in place."""
    known = {t: leaves[t.op.name] for t in graph.tensors if isinstance(t.op, Input | State)}
    values = evaluate(graph.tensors, known)
    return {name: values[tensor] for name, tensor in graph.outputs.items()}


def evaluate(tensors: Iterable[Tensor], known: Mapping[Tensor, Array]) -> dict[Tensor, Array]:
    """`known`, with the values of `tensors` added. Other constants are read at each use."""
    values = dict(known)

    def value(tensor: Tensor) -> Array:
        if tensor in values:
            return values[tensor]
        result = tensor.op.evaluate([value(x) for x in tensor.inputs])
        is_stored = isinstance(tensor.op, Constant | Reshape | CacheWrite)
        return result if is_stored else tensor.format.round(result)

    for tensor in tensors:
        if not isinstance(tensor.op, Constant):
            values[tensor] = value(tensor)
    return values


def empty_state(graph: Graph) -> dict[str, Array]:
    """The state before the first step, in its own format."""
    return {
        t.op.name: np.zeros([t.dim(axis) for axis in range(len(t.shape))], t.format.dtype)
        for t in graph.tensors
        if isinstance(t.op, State) and isinstance(t.format, Plain)
    }
