"""Packs constants for ONNX. Every integer format becomes 4 or 8 bits, for `MatMulNBits`.

In that operator a weight is (code − 2^(bits − 1)) × scale. A format with a minimum or a zero point
also has a base for each group, which is added to all the group's weights.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmcast.formats import F16, F32, Array, Coded, Grouped, Plain
from lmcast.formats.plain import split_rows
from lmcast.ir.leaves import Constant
from lmcast.ir.memory import shape_of
from lmcast.ir.tensor import Tensor

_ALIGNMENT = 64


@dataclass(frozen=True)
class WeightArray:
    """One of the arrays that a constant is stored as: its values, or its codes, scales or bases."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    has_nibbles: bool = False  # whether it holds signed 4-bit integers, two in a byte

    @property
    def size(self) -> int:
        count = math.prod(self.shape)
        return -(-count // 2) if self.has_nibbles else count * self.dtype.itemsize

    @property
    def padded_size(self) -> int:
        return self.size + -self.size % _ALIGNMENT


def bits_of(format: Grouped) -> int:
    """Return the width that a format's codes have in ONNX."""
    return 4 if format.levels.bits <= 4 else 8


def arrays_of(constant: Tensor) -> list[WeightArray]:
    """Return the arrays that a constant is stored as, in the order in which they are packed."""
    format, shape = constant.format, tuple(shape_of(constant))
    if not isinstance(format, Grouped):
        return [WeightArray("values", (F16 if format == F16 else F32).dtype, shape)]
    groups = shape[0], -(-shape[1] // format.group)
    codes = WeightArray("codes", np.dtype(np.uint8), (*groups, format.group * bits_of(format) // 8))
    factors = ("scales", "bases")[: 1 + bool(format.offset)]
    return [codes, *(WeightArray(name, F32.dtype, groups) for name in factors)]


def pack(constant: Tensor) -> Iterator[Array]:
    """Yield a constant's bytes in chunks, with each of its arrays padded to the alignment."""
    op, format, (first, *others) = constant.op, constant.format, arrays_of(constant)
    assert isinstance(op, Constant) and isinstance(format, Plain | Grouped)
    factors = []
    for rows in op.stored.slabs():
        encoded = op.stored.encoded(rows, format, op.name)
        if isinstance(encoded, Coded):
            encoded, *slab_factors = _converted(encoded)
            factors.append(slab_factors)
        yield encoded.astype(first.dtype)
    yield np.zeros(first.padded_size - first.size, np.uint8)
    for index, array in enumerate(others):
        yield from (slab_factors[index] for slab_factors in factors)
        yield np.zeros(array.padded_size - array.size, np.uint8)


def _converted(coded: Coded) -> list[Array]:
    """Return some rows' codes as `MatMulNBits` takes them, then their scales and any bases."""
    format, bits = coded.format, bits_of(coded.format)
    codes = split_rows(format.palette(bits).take(coded.codes), format.group)
    return [codes[..., ::2] | codes[..., 1::2] << 4 if bits == 4 else codes, *coded.centred()]
