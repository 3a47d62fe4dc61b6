"""Rescales a matrix's columns before rounding, and divides whatever makes its input by as much.

The model stays the same, and no op is added. Calibration chooses its factors from sample text.
Without it, only *faint* columns are raised. Their weights are far smaller than the others, because
their inputs are huge, and in few bits they would all be rounded to zero. In SmolLM2-1.7B, one such
column decides the prediction after the first token.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lmcast.bundle.index import Rescaling
from lmcast.formats import Array, Grouped, Stored
from lmcast.formats.levels import inverse
from lmcast.ir.graph import Graph
from lmcast.ir.leaves import BALANCE_SUFFIX, Constant, constant_of
from lmcast.ir.ops import Add, Matmul, Mul, RmsNorm, matrix_of
from lmcast.ir.tensor import Tensor
from lmcast.passes.adapt import module_of
from lmcast.quantise.default_formats import Formats
from lmcast.quantise.weight_formats import rounded_to
from lmcast.sources.lora import Factors

# The most by which a column is scaled, either way. More lets a few columns set their groups' steps.
MOST_GAIN = 4
_MOST_BALANCE = 16  # the same for an encoder's columns


@dataclass(frozen=True)
class Raising:
    """The gains for the columns of one matmul's matrix, and the constants that make up for them."""

    matmul: Tensor
    scalers: list[Tensor]
    gains: Array

    @property
    def record(self) -> Rescaling:
        return rescaling_of(self.gains, [Matmul.operands(self.matmul).weights], self.scalers)


def faint_columns(graph: Graph, formats: Formats) -> list[Raising]:
    """Return how to raise the faint columns in a graph that has no adapters.

    The factor is a power of two, so the constants that make up for it lose nothing.
    """
    found = []
    for matmul in (tensor for tensor in graph.tensors if isinstance(tensor.op, Matmul)):
        (x, weights), matrix = Matmul.operands(matmul), matrix_of(matmul)
        format = rounded_to(matrix, formats)
        is_alone = graph.readers.get(x) == graph.readers[weights] == [matmul]
        if not (format and format.bits < 8 and is_alone):
            continue
        scalers = scaling_constants(graph, x)
        sources = (constant_of(tensor).stored.format for tensor in (weights, *scalers))
        if not scalers or any(isinstance(source, Grouped) for source in sources):
            continue
        if (gains := _faint_column_gains(matrix.stored)).max() > 1:
            found.append(Raising(matmul, scalers, gains))
    return found


def balanced_columns(graph: Graph, formats: Formats) -> list[Raising]:
    """Return the gains for each matrix whose input comes from `Layers.balanced`.

    An encoder has a few huge activations, in the columns where the norm's weight is large and the
    matrix's are small. They set the steps of their blocks, so that the other columns lose bits. The
    gain is the one weight divided by the other, which evens out both sides.
    """
    found = []
    for matmul in (tensor for tensor in graph.tensors if isinstance(tensor.op, Matmul)):
        x, matrix = Matmul.operands(matmul).x, matrix_of(matmul)
        if x.op == Mul() and _is_balance(x.inputs[1]) and rounded_to(matrix, formats):
            norm, _bias = x.inputs[0].origin.inputs
            weight = constant_of(RmsNorm.operands(norm).weight).stored.read()
            squares = sum(np.square(matrix.stored.read(s)).sum(0) for s in matrix.stored.slabs())
            with np.errstate(all="ignore"):  # packing names a matrix that is not finite
                gains = np.abs(weight) / np.sqrt(squares)
                gains = np.nan_to_num(gains / np.median(gains), nan=1)
            gains = gains.clip(1 / _MOST_BALANCE, _MOST_BALANCE).astype(np.float32)
            found.append(Raising(matmul, [x.inputs[1]], gains))
    return found


def _is_balance(tensor: Tensor) -> bool:
    return isinstance(tensor.op, Constant) and tensor.op.name.endswith(BALANCE_SUFFIX)


def smoothing_gains(steps: Sequence[int] | Array) -> Array:
    """Return the gains that some quarters of an octave stand for."""
    return np.asarray(np.exp2(np.asarray(steps, np.float32) / 4))


def smoothed_columns(graph: Graph, steps: Mapping[str, Sequence[int]]) -> list[Raising]:
    """Return calibration's gains for some inputs, which `steps` has under one matrix of each."""
    found = []
    for matmul in (tensor for tensor in graph.tensors if isinstance(tensor.op, Matmul)):
        if given := steps.get(matrix_of(matmul).name):
            x, gains = Matmul.operands(matmul).x, smoothing_gains(given)
            found.append(Raising(matmul, scaling_constants(graph, x), gains))
            found += (Raising(other, [], gains) for other in graph.readers[x] if other != matmul)
    return found


def raised_constants(raisings: Iterable[Raising]) -> dict[str, Stored]:
    """Return new values, by name, for the constants that change when faint columns are raised."""
    changed: dict[str, Stored] = {}
    for raising in raisings:
        scaled = [(matrix_of(raising.matmul), raising.gains[None])]
        for scaler in raising.scalers:
            by_row = (1 / raising.gains).reshape(-1, *[1] * (len(scaler.shape) - 1))
            scaled.append((constant_of(scaler), by_row))
        for constant, factors in scaled:
            changed[constant.name] = _times(changed.get(constant.name, constant.stored), factors)
    return changed


def rescaling_of(gains: Array, matrices: Iterable[Tensor], scalers: Iterable[Tensor]) -> Rescaling:
    """Return the record of the gains for one input's `matrices`, which the `scalers` undo."""
    return Rescaling(
        gains=gains.astype("<f4").tobytes(),
        columns=[constant_of(matrix).name for matrix in matrices],
        rows=[constant_of(scaler).name for scaler in scalers if len(scaler.shape) == 2],
    )


def rescaled_matrix(name: str, matrix: Stored, rescalings: Iterable[Rescaling]) -> Stored:
    """Return the float values of a matrix, with the columns scaled as they were for rounding."""
    for rescaling in (rescaling for rescaling in rescalings if name in rescaling.columns):
        matrix = _times(matrix, np.frombuffer(rescaling.gains, "<f4")[None])
    return matrix


def rescaled_adapter(
    graph: Graph, rescalings: Iterable[Rescaling], adapter: Mapping[str, Factors]
) -> dict[str, Factors]:
    """Return an adapter whose updates are scaled as the matrices that they add to are."""
    uses = {matrix_of(t).name: module_of(t) for t in graph.tensors if isinstance(t.op, Matmul)}
    changed = dict(adapter)
    for rescaling in rescalings:
        gains = np.frombuffer(rescaling.gains, "<f4")
        # The parts of a fused matrix share one module, whose input is scaled only once.
        for module in {uses[name][0] for name in rescaling.columns} & changed.keys():
            down = _times(changed[module].down, gains[None])
            changed[module] = replace(changed[module], down=down)
        for module, outputs in (uses[name] for name in rescaling.rows):
            if factors := changed.get(module):
                by_row = np.ones((factors.up.shape[0], 1), np.float32)
                by_row[outputs, 0] /= gains
                changed[module] = replace(factors, up=_times(factors.up, by_row))
    return changed


def scaling_constants(graph: Graph, x: Tensor) -> list[Tensor]:
    """Return constants whose first axis scales the columns of `x`, and affects nothing else.

    There may be none, as when any other op than those below makes `x`. It then keeps its scale.
    """

    def is_private(operand: Tensor) -> bool:
        return operand.origin is operand and len(graph.readers[operand]) == 1

    def through(operand: Tensor) -> list[Tensor]:
        if not is_private(operand):
            return []
        return [operand] if isinstance(operand.op, Constant) else scaling_constants(graph, operand)

    match x.op:
        case Matmul():
            return through(Matmul.operands(x).weights)
        case RmsNorm() if len(x.shape) == 2:
            return through(RmsNorm.operands(x).weight)
        case Mul():  # it is enough to scale one factor
            a, b = map(through, x.inputs)
            return b or a
        case Add():  # both terms must be scaled
            a, b = map(through, x.inputs)
            return a + b if a and b else []
    return []


def _faint_column_gains(matrix: Stored) -> Array:
    """Return `MOST_GAIN` for each column that is that many times smaller than most, and else 1."""
    sizes = np.abs(matrix.sampled_rows())
    with np.errstate(invalid="ignore"):  # packing names a matrix that is not finite
        typical = np.median(sizes * inverse(sizes.mean(axis=1, keepdims=True)), axis=0)
    return np.where(typical * MOST_GAIN < np.median(typical), MOST_GAIN, 1).astype(np.float32)


def _times(stored: Stored, factors: Array) -> Stored:
    """Return a tensor multiplied by factors that broadcast to its shape."""
    return Stored(
        stored.shape, lambda rows: stored.read(rows) * np.broadcast_to(factors, stored.shape)[rows]
    )
