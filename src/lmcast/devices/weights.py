"""The calls that give a plug-in the values of a constant, to pack in its own way."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lmcast.formats import Array, Coded, Grouped
from lmcast.ir.leaves import constant_of
from lmcast.ir.tensor import Tensor


class IntegerWeights(NamedTuple):
    """Some rows of a quantised matrix. A weight is scale × (value − zero) + minimum.

    Each `group` adjacent weights of a row share those three numbers, which are [rows, groups]. In a
    format for each channel, the group is the whole row. Otherwise a row's last one may be short.
    """

    values: Array  # [rows, width]: uint8 with zeros or minimums, and else int8
    scales: Array  # float32
    zeros: Array | None  # uint8, in a format with zero points
    minimums: Array | None  # float32, in a format with minimums
    group: int


def float_weights(constant: Tensor) -> Iterator[Array]:
    """Yield any constant as float32, a few rows at a time, after rounding it to its format."""
    op = constant_of(constant)
    return map(op.rounded, op.stored.slabs())


def integer_weights(matrix: Tensor) -> Iterator[IntegerWeights]:
    """Yield a matrix of an integer format, a few rows at a time."""
    op, format = constant_of(matrix), matrix.format
    if not isinstance(format, Grouped):
        raise ValueError(f"{op.name} is {format.name}, and has no integers; see float_weights")
    kept = slice(1 if format.per_channel else None)
    for rows in op.stored.slabs():
        coded = op.stored.encoded(rows, format, op.name)
        assert isinstance(coded, Coded)
        steps, bases = format.steps_and_bases(coded.fields)
        yield IntegerWeights(
            format.levels.of(coded.codes).astype(np.uint8 if format.offset else np.int8),
            steps[:, kept],
            coded.fields["zero"][:, kept] if format.offset == "z" else None,
            bases[:, kept] if bases is not None and format.offset == "m" else None,
            matrix.width if format.per_channel else format.group,
        )


def input_scale(matrix: Tensor) -> float | None:
    """Return the calibrated scale of what a matrix multiplies, if activations are static."""
    return constant_of(matrix).input_scale
