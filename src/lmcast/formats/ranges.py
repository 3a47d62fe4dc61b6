"""Finds the matrices that float16 values or scales cannot hold, and widens their formats."""

from dataclasses import replace

import numpy as np

from lmcast.formats.grouped import Grouped
from lmcast.formats.plain import F16, F16_LIMIT, F32, Array, Plain
from lmcast.formats.stored import Stored

# Small float16 numbers lie 2⁻²⁴ apart. A smaller step than this is off by over 1/64, which at eight
# bits moves a group's largest weight by as much as rounding moves all the others together.
_LEAST_STEP = 2.0**-19

# Below this, float16 keeps fewer bits of a value than bfloat16 does.
_LEAST_VALUE = 2.0**-15

# Real matrices have a few rows of almost nothing, such as those of tokens that were never trained.
# So this share of a matrix may be too small for its format.
_NEGLIGIBLE = 1 / 128


def holding(format: Plain | Grouped, matrix: Stored) -> Plain | Grouped:
    """The format itself if it holds the matrix, and else the same with float32 for float16."""
    if holds(format, matrix):
        return format
    return replace(format, scale=F32) if isinstance(format, Grouped) else F32


def holds(format: Plain | Grouped, matrix: Stored) -> bool:
    """Whether a matrix is within the range of a format's float16 numbers, if it has any.

    All of the matrix is read only if a sample of its rows gives cause. A single large weight that
    the sample misses is an error when the matrix is encoded.
    """
    if format == matrix.format or getattr(format, "scale", format) != F16:
        return True
    least = (
        _LEAST_STEP * 2 ** (format.levels.bits - 1) if isinstance(format, Grouped) else _LEAST_VALUE
    )

    def count(peaks: Array) -> Array:
        """How many runs are too large, how many are too small, and how many are not zero."""
        kinds = peaks >= F16_LIMIT, (peaks > 0) & (peaks < least), peaks > 0
        return np.array([np.count_nonzero(kind) for kind in kinds])

    if not count(matrix.sampled_peaks)[:2].any():
        return True
    large, small, used = np.sum([count(matrix.peaks(rows)) for rows in matrix.slabs()], axis=0)
    return bool(not large and small <= _NEGLIGIBLE * used)
