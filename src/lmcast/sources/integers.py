"""Matrices of unsigned codes with a scale and a zero for each group, as GPTQ and ONNX have."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from lmcast.errors import SourceError
from lmcast.formats import F16, F32, Array, Coded, Grouped, Stored

Rows: TypeAlias = Callable[[slice], Array]


def unpack_bits(packed: Array, bits: int) -> Array:
    """Each row's bytes as one stream of codes, from the low bits up."""
    data = np.ascontiguousarray(packed).view(np.uint8)
    if 8 % bits == 0:
        parts = [data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
        return np.stack(parts, axis=2).reshape(len(data), -1)
    stream = np.unpackbits(data, axis=1, bitorder="little").reshape(len(data), -1, bits)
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
    """weight = (code − zero) × scale, in the smallest format that holds it exactly."""
    (count, width), every = shape, slice(0, shape[0])
    own = next((size for size in (128, 64, 32, 16) if group % size == 0 or group >= width), None)
    if own is None:
        raise SourceError(f"{name} has groups of {group} weights; lmcast reads multiples of 16")
    spread = np.arange(0, width, own) // group
    fits_half = np.array_equal(F16.round(numbers := scales(every)), numbers)
    has_zeros = zeros is not None and bool((zeros(every) != 1 << bits - 1).any())
    format = Grouped(bits, own, "z" if has_zeros else "", scale=F16 if fits_half else F32)

    def fetch(rows: slice) -> Coded:
        rows = slice(*rows.indices(count))
        fields = {"scale": format.scale.encode(scales(rows)[:, spread])}
        if zeros and has_zeros:
            fields["zero"] = zeros(rows)[:, spread]
        found = codes(rows)[:, :width]
        return Coded(format, found if order is None else found[:, order], fields)

    return Stored(shape, fetch, format, order)
