"""How tensors lie in the memory of a device in C. `lmcast_device.h` describes the same layout."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lmcast.devices.weights import float_weights, integer_weights
from lmcast.formats import F32, I8, Array, Grouped, Paged, Plain
from lmcast.ir.memory import shape_of
from lmcast.ir.tensor import Tensor


class Codes(NamedTuple):
    """The layout of an integer matrix's rows, which is all zeros for any other tensor."""

    bits: int = 0
    group: int = 0
    has_zeros: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> "Codes":
        if not isinstance(format := tensor.format, Grouped):
            return cls()
        group = tensor.width if format.per_channel else format.group
        return cls(4 if format.levels.bits <= 4 else 8, group, bool(format.offset))


def has_layout(tensor: Tensor) -> bool:
    """Return whether the header can describe a tensor: no minimums, and no int8 cache."""
    format = tensor.format
    if isinstance(format, Paged):
        return format.element != I8
    return len(tensor.shape) <= 4 and not (isinstance(format, Grouped) and format.offset == "m")


def format_name(tensor: Tensor) -> str:
    """Return the name of a tensor's format. No cache is transposed here."""
    return tensor.format.element.name if isinstance(tensor.format, Paged) else tensor.format.name


def width_of(tensor: Tensor) -> int:
    """Return the values in a row. A vector is one row."""
    return tensor.dim(0) if _is_vector(tensor) else tensor.width


def pitch_of(tensor: Tensor) -> int:
    """Return the bytes from one row of a tensor to the next, which for a view are its origin's."""
    return 0 if _is_vector(tensor) else _row_bytes(tensor.origin)


def size_of(tensor: Tensor, rows: int = 0) -> int:
    """Return a tensor's bytes, with `rows` as the length of its run-time axis."""
    return _row_bytes(tensor) * (1 if _is_vector(tensor) else shape_of(tensor, rows)[0])


def pack(constant: Tensor) -> Iterator[Array]:
    """Yield a constant's bytes, a few rows at a time."""
    if isinstance(format := constant.format, Plain):
        yield from (format.encode(rows).view(np.uint8) for rows in float_weights(constant))
        return
    bits, _, has_zeros = Codes.of(constant)
    for part in integer_weights(constant):
        numbers = [part.scales] + ([] if part.zeros is None else [part.zeros])
        floats = np.concatenate(numbers, axis=1, dtype=np.float32).view(np.uint8)
        codes = np.zeros(
            (len(floats), (pitch_of(constant) - floats.shape[1]) * 8 // bits), np.uint8
        )
        codes[:, : constant.width] = part.values + np.int16(0 if has_zeros else 1 << bits - 1)
        yield np.concatenate(
            [floats, codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4], 1
        )


def _is_vector(tensor: Tensor) -> bool:
    return len(tensor.shape) == 1 and not tensor.rows


def _row_bytes(tensor: Tensor) -> int:
    format, width = tensor.format, width_of(tensor)
    if isinstance(format, Grouped):
        bits, group, has_zeros = Codes.of(tensor)
        groups = math.ceil(width / group)
        return F32.row_bytes(groups * (1 + has_zeros) + math.ceil(groups * group * bits / 32))
    return (format.element if isinstance(format, Paged) else format).row_bytes(width)
