"""Reads the GGUF tensor types that no kernel has, into formats that hold the same values.

Most are lattices, whose codes each stand for several weights. The `gguf` package decodes those.
Every weight is a small integer level times its group's step, so it gets that level's code here.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from lmcast.formats import F16, F32, Array, Coded, Grouped, Plain
from lmcast.formats.levels import FP4, IQ2, IQ3, ODD, Codebook
from lmcast.sources.gguf.blocks import Numbers, Plane


@dataclass(frozen=True)
class Recoded:
    """A tensor type that stores each `size` weights as a record of `length` bytes."""

    name: str
    format: Grouped | Plain
    size: int
    length: int
    # These take an array of records. They give the fields of the `format`, and the weights.
    read_fields: Callable[[Array], Numbers] = lambda records: {}
    read_values: Callable[[Array], Array] | None = None  # None if the `gguf` package does it

    @property
    def layout(self) -> np.dtype[Any]:
        return np.dtype(("u1", self.length))

    def unpack(self, rows: Array) -> Array | Coded:
        records, format = rows.reshape(-1, self.length), self.format
        with np.errstate(invalid="ignore"):  # the scales are checked later
            values = (self.read_values or self._decoded)(records).reshape(len(rows), -1)
            if isinstance(format, Plain):
                return values
            fields = {
                name: x.reshape(len(rows), -1) for name, x in self.read_fields(records).items()
            }
            steps = format.steps_and_bases(fields)[0].repeat(format.group, axis=1)
            levels = format.levels.nearest(np.nan_to_num(values), np.nan_to_num(steps), None)
        return Coded(format, format.levels.codes(levels), fields)

    def _decoded(self, records: Array) -> Array:
        import gguf  # slow to import

        return gguf.dequantize(records, gguf.GGMLQuantizationType[self.name])


def _half(records: Array, at: int = 0) -> Array:
    return records[:, at:][:, :2].copy().view(np.float16)


def _words(data: Array) -> Array:
    return data.copy().view(np.uint16)


def _lattice(
    name: str,
    length: int,
    codebook: Codebook,
    group: int,
    divisor: int,
    numbers: Callable[[Array], Array],
    scale: Callable[[Array], Array] = _half,
) -> Recoded:
    """Return a type in which a group's step is `scale` ÷ `divisor` × (2 × its number + 1)."""

    def fields(records: Array) -> Numbers:
        factors = (2 * numbers(records) + 1).astype(np.int8)
        return {"scale": scale(records).astype(np.float32) / divisor, "factor": factors}

    format = Grouped(4, group, factored=True, codebook=codebook, scale=F32)
    return Recoded(name, format, 256, length, fields)


def _iq1_m_numbers(records: Array) -> Array:
    return np.asarray(_words(records[:, -8:])[..., None] >> np.arange(0, 12, 3) & 7)


def _iq1_m_scale(records: Array) -> Array:
    """Return the float16 whose four nibbles lie at the top of a record's last four words."""
    nibbles = _words(records[:, -8:]) >> 12 << np.arange(0, 16, 4)
    return np.asarray(nibbles.sum(axis=1), np.uint16).view(np.float16)


def _few_levels(
    name: str, size: int, length: int, at: int, values: Callable[[Array], Array] | None = None
) -> Recoded:
    """Return a type with one scale, and levels from −1 to 2. Those are int2's, negated."""
    group = min(size, 128)

    def fields(records: Array) -> Numbers:
        return {"scale": -_half(records, at).repeat(size // group)}

    return Recoded(name, Grouped(2, group), size, length, fields, values)


def _q1_values(records: Array) -> Array:
    return np.asarray((Plane(1, 1).read(records[:, 2:]) * np.float32(2) - 1) * _half(records))


def _q2_values(records: Array) -> Array:
    return np.asarray((Plane(2, 1).read(records[:, 2:]) - np.float32(1)) * _half(records))


def _fp8_values(data: Array) -> Array:
    return np.asarray(data.view(ml_dtypes.float8_e4m3fn), np.float32)


def _nvfp4_steps(records: Array) -> Array:
    """Return half of each scale, since the levels are doubled. The byte for NaN counts as zero."""
    return np.asarray(np.nan_to_num(_fp8_values(records[:, :4] & 127)) / 2)


def _nvfp4_values(records: Array) -> Array:
    levels = FP4.of(Plane(4, 8).read(records[:, 4:]))
    return np.asarray(levels * _nvfp4_steps(records).repeat(16, axis=1))


_NIBBLES = Plane(4, 1).read

# By their numbers in a file.
RECODED: Mapping[int, Recoded] = {
    19: _lattice("IQ1_S", 50, ODD, 32, 8, lambda r: _words(r[:, -16:]) >> 12 & 7),
    29: _lattice("IQ1_M", 56, ODD, 16, 8, _iq1_m_numbers, _iq1_m_scale),
    16: _lattice("IQ2_XXS", 66, IQ2, 32, 8, lambda r: r[:, 9::8] >> 4),
    17: _lattice("IQ2_XS", 74, IQ2, 16, 8, lambda r: _NIBBLES(r[:, -8:])),
    22: _lattice("IQ2_S", 82, IQ2, 16, 8, lambda r: _NIBBLES(r[:, -8:])),
    18: _lattice("IQ3_XXS", 98, IQ3, 32, 4, lambda r: r[:, 69::4] >> 4),
    21: _lattice("IQ3_S", 110, ODD, 32, 1, lambda r: _NIBBLES(r[:, -4:])),
    34: _few_levels("TQ1_0", 256, 54, at=-2),
    35: _few_levels("TQ2_0", 256, 66, at=-2),
    41: _few_levels("Q1_0", 128, 18, at=0, values=_q1_values),
    42: _few_levels("Q2_0", 64, 18, at=0, values=_q2_values),
    40: Recoded(
        "NVFP4",
        Grouped(4, 16, codebook=FP4),
        64,
        36,
        lambda r: {"scale": F16.encode(_nvfp4_steps(r))},
        _nvfp4_values,
    ),
    43: Recoded("F8_E4M3", F16, 1, 1, read_values=_fp8_values),
}
