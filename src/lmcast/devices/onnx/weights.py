"""Constants as ONNX holds them. Every integer format becomes 4 or 8 bits for `MatMulNBits`.

There a weight is (code − 2^(bits − 1)) × scale. A format with a minimum or a zero point also has a
base for each group, which is added to all its weights.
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
class Part:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def length(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def size(self) -> int:
        return self.length + -self.length % _ALIGNMENT


def bits_of(format: Grouped) -> int:
    return 4 if format.levels.bits <= 4 else 8


def parts(constant: Tensor) -> list[Part]:
    """In the order in which they are packed."""
    format, shape = constant.format, tuple(shape_of(constant))
    if not isinstance(format, Grouped):
        return [Part("values", (F16 if format == F16 else F32).dtype, shape)]
    groups = shape[0], -(-shape[1] // format.group)
    codes = Part("codes", np.dtype(np.uint8), (*groups, format.group * bits_of(format) // 8))
    numbers = ("scales", "bases")[: 1 + bool(format.offset)]
    return [codes, *(Part(name, F32.dtype, groups) for name in numbers)]


def pack(constant: Tensor) -> Iterator[Array]:
    op, format, (first, *others) = constant.op, constant.format, parts(constant)
    assert isinstance(op, Constant) and isinstance(format, Plain | Grouped)
    numbers = []
    for rows in op.stored.slabs():
        encoded = op.stored.encoded(rows, format, op.name)
        if isinstance(encoded, Coded):
            encoded, *own = _converted(encoded)
            numbers.append(own)
        yield encoded.astype(first.dtype)
    yield np.zeros(first.size - first.length, np.uint8)
    for index, part in enumerate(others):
        yield from (own[index] for own in numbers)
        yield np.zeros(part.size - part.length, np.uint8)


def _converted(coded: Coded) -> list[Array]:
    format, bits = coded.format, bits_of(coded.format)
    codes = split_rows(format.palette(bits).take(coded.codes), format.group)
    return [codes[..., ::2] | codes[..., 1::2] << 4 if bits == 4 else codes, *coded.centred()]
