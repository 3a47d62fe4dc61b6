"""Runs a graph in NumPy. Passes and kernels are checked against it, and bundles never run on it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np

from lmcast.formats import Array
from lmcast.ir.graph import Graph
from lmcast.ir.leaves import Constant, StackedWeights, State
from lmcast.ir.ops import Embed, matrix_of
from lmcast.ir.paged import stored_rows, writes_state
from lmcast.ir.rounding import Rounding
from lmcast.ir.tensor import Tensor, View


def interpret(graph: Graph, leaves: Mapping[str, Array]) -> dict[str, Array]:
    """Run one step, and return its outputs by name.

    `leaves` holds the inputs and the state by name. The state is updated in place.
    """
    values = evaluate(graph.tensors, graph.leaves(leaves))
    return {name: values[tensor] for name, tensor in graph.outputs.items()}


def evaluate(
    tensors: Iterable[Tensor], known: Mapping[Tensor, Array], rounding: Rounding | None = None
) -> dict[Tensor, Array]:
    """Compute the tensors in order, and return their values together with the `known` ones.

    A constant that is not among the known values is read again at each use, and is not kept.
    With a `rounding`, a device's ops are computed in the arithmetic that the device states.
    """
    values = dict(known)
    for tensor in tensors:
        if not isinstance(tensor.op, Constant):
            value = _value(tensor, values, rounding)
            values[tensor] = rounding.result(tensor, value) if rounding and tensor.rows else value
    return values


def _value(
    tensor: Tensor, values: Mapping[Tensor, Array], rounding: Rounding | None = None
) -> Array:
    if tensor in values:
        return values[tensor]
    if isinstance(tensor.op, Embed):  # reads only the rows of the table that it needs
        return matrix_of(tensor).pick(_value(Embed.operands(tensor).indices, values))
    if isinstance(op := tensor.op, StackedWeights):
        return on_demand(op.stored.shape, lambda start, stop: op.rounded(slice(start, stop)))
    inputs = [_value(x, values) for x in tensor.inputs]
    if rounding:
        inputs = [rounding.operand(tensor, index, x) for index, x in enumerate(inputs)]
    if writes_state(tensor):  # only the new rows need rounding, and not the whole state
        index = tensor.inputs.index(stored_rows(tensor))
        inputs[index] = tensor.format.round(inputs[index])
        return tensor.op.evaluate(inputs)
    result = tensor.op.evaluate(inputs)
    return result if isinstance(tensor.op, Constant | View) else tensor.format.round(result)


@dataclass(frozen=True)
class _OnDemand:
    shape: tuple[int, ...]
    read: Callable[[int, int], Array]

    def __getitem__(self, rows: slice) -> Array:
        return self.read(rows.start, rows.stop)


def on_demand(shape: tuple[int, ...], read: Callable[[int, int], Array]) -> Array:
    """Return a stand-in for stacked weights, which reads a range of rows when it is sliced.

    It is all that a `StackedMatmul` needs, so only one of its matrices is in memory at a time.
    """
    return cast(Array, _OnDemand(shape, read))


def empty_state(graph: Graph) -> dict[str, Array]:
    """Return zeros for each state tensor, by name. They are float32 whatever its format."""
    return {
        t.op.name: np.zeros([t.dim(axis) for axis in range(len(t.shape))], np.float32)
        for t in graph.tensors
        if isinstance(t.op, State)
    }
