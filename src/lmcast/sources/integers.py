"""Reads matrices of unsigned codes with a scale and a zero for each group, as in GPTQ and ONNX."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from lmcast.errors import SourceError
from lmcast.formats import F16, F32, Array, Coded, Grouped, Stored

# A function that reads a range of a matrix's rows.
Rows: TypeAlias = Callable[[slice], Array]


def unpack_bits(packed: Array, bits: int) -> Array:
    """Return the `bits`-bit codes in each row, reading its bytes as one little-endian stream."""
    data = np.ascontiguousarray(packed).view(np.uint8)
    if 8 % bits == 0:
        parts = [data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
        return np.stack(parts, axis=2).reshape(len(data), -1)
    whole = data.shape[1] * 8 // bits * bits
    stream = np.unpackbits(data, axis=1, count=whole, bitorder="little").reshape(
        len(data), -1, bits
    )
    return np.packbits(stream, axis=2, bitorder="little")[..., 0]


def integer_matrix(
    name: str,
    shape: tuple[int, int],
    bits: int,
    group: int,
    codes: Rows,
    scales: Rows,
    zeros: Rows | None,
    order: Array | None = None,
) -> Stored:
    """Return the matrix (code − zero) × scale, in the smallest format that holds it exactly.

    `scales` and `zeros` give one value for each `group` columns. Without `zeros`, the zero is the
    middle code. If the groups are not contiguous, `order` lists the columns group by group.
    """
    (count, width), all_rows = shape, slice(0, shape[0])
    sizes = (size for size in (128, 64, 32, 16) if group % size == 0 or group >= width)
    stored_group = next(sizes, None)
    if stored_group is None:
        raise SourceError(f"{name} has groups of {group} weights; lmcast reads multiples of 16")
    source_groups = np.arange(0, width, stored_group) // group
    fits_half = np.array_equal(F16.round(numbers := scales(all_rows)), numbers)
    has_zeros = zeros is not None and bool((zeros(all_rows) != 1 << bits - 1).any())
    format = Grouped(bits, stored_group, "z" if has_zeros else "", scale=F16 if fits_half else F32)

    def fetch(rows: slice) -> Coded:
        rows = slice(*rows.indices(count))
        fields = {"scale": format.scale.encode(scales(rows)[:, source_groups])}
        if zeros and has_zeros:
            fields["zero"] = zeros(rows)[:, source_groups]
        found = codes(rows)[:, :width]
        return Coded(format, found if order is None else found[:, order], fields)

    return Stored(shape, fetch, format, order)


def column_order(name: str, groups: Array, width: int, group: int) -> Array | None:
    """Return the columns sorted by their `groups`, or None if they are in order already."""
    plain = np.arange(width) // group
    if groups.shape != plain.shape or not np.array_equal(np.sort(groups), plain):
        raise SourceError(f"{name} does not put {width} inputs into groups of {group}")
    return None if np.array_equal(groups, plain) else np.argsort(groups, kind="stable")
