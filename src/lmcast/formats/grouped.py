"""Integer weight formats, in which each *group* of adjacent weights in a row shares a scale.

A weight is stored as an unsigned *code*, which stands for an integer *level*. Its value is step ×
level + base, and the step and the base are those of its group.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, cast

import numpy as np

from lmcast.formats.levels import CODEBOOKS, FP4, SOURCE_CODEBOOKS, Codebook, Levels
from lmcast.formats.plain import E8M0, F16, F32, I8, U8, Array, Plain, join_rows, split_rows

# The number of weights that share a float scale in a factored format, as in GGUF's K-quants.
SUPER_BLOCK = 256

_NAME = re.compile(r"([a-z]+)([2-8])(?:g(16|32|64|128))?(k?)([mz]?)(-f32)?")
_PER_CHANNEL_NAME = re.compile(r"int([2-8])c(z?)")


@dataclass(frozen=True)
class Field:
    """One of a format's stored numbers, such as a scale. It occurs once in `every` weights."""

    name: str
    element: Plain
    every: int


@dataclass(frozen=True)
class Grouped:
    """An integer weight format, such as int4 in groups of 32.

    A group's step is its `scale` field. A `factored` format has two tiers, like GGUF's K-quants: a
    super-block of 256 weights has the float `scale`, and each group multiplies that by its int8
    `factor`.

    The `offset` says how a group gets its base:

    - "": the base is 0, and levels are signed. The step is signed too, so that a group's largest
      weight can take the one level that has no mirror image (−8 in int4).
    - "m": levels count up from 0, and the base is a stored `minimum`.
    - "z": levels count up from 0, and the base is −step × a stored `zero` point.

    With a `codebook`, the levels are its entries and are not evenly spaced.

    A format `per_channel` has one positive step for a whole row, as many accelerators need. Each
    of its groups repeats that step, so whatever reads groups reads it too.
    """

    bits: int
    group: int
    offset: Literal["", "m", "z"] = ""
    factored: bool = False
    codebook: Codebook | None = None
    scale: Plain = F16
    per_channel: bool = False

    @classmethod
    def named(cls, name: str, group: int = 32) -> Grouped | None:
        """Parse a name such as `int4g32km`, or return None. `group` applies if it has none."""
        if name == MXFP4.name:
            return MXFP4
        if found := _PER_CHANNEL_NAME.fullmatch(name):
            return cls(int(found[1]), 64, "z" if found[2] else "", scale=F32, per_channel=True)
        if not (found := _NAME.fullmatch(name)):
            return None
        kind, bits, size, factored, offset, wide = found.groups()
        codebook = CODEBOOKS.get(kind) or SOURCE_CODEBOOKS.get(kind)
        if kind != "int" and (not codebook or bits != "4" or offset):
            return None
        return cls(
            bits=int(bits),
            group=int(size or group),
            offset=cast(Literal["", "m", "z"], offset),
            factored=bool(factored),
            codebook=codebook,
            scale=F32 if wide else F16,
        )

    @property
    def name(self) -> str:
        if self.scale == E8M0:
            return "mxfp4"
        if self.per_channel:
            return f"int{self.bits}c{self.offset}"
        kind = self.codebook.name if self.codebook else "int"
        suffix = "k" * self.factored + self.offset + "-f32" * (self.scale == F32)
        return f"{kind}{self.bits}g{self.group}{suffix}"

    @property
    def is_for_sources(self) -> bool:
        """Whether it only serves to hold a source's values, so that few devices are offered it."""
        return self.codebook in SOURCE_CODEBOOKS.values()

    @property
    def levels(self) -> Levels:
        if self.codebook:
            return self.codebook
        return Levels(self.bits, 0 if self.offset else -(1 << self.bits - 1))

    @property
    def fields(self) -> tuple[Field, ...]:
        """The numbers that are stored beside the codes, in their stored order."""
        floats = ("scale", "minimum")[: 1 + (self.offset == "m")]
        per_float = SUPER_BLOCK if self.factored else self.group
        factors = ("factor", "minimum_factor")[: len(floats) * self.factored]
        return (
            *(Field(name, self.scale, per_float) for name in floats),
            *(Field(name, I8, self.group) for name in factors),
            *[Field("zero", U8, self.group)] * (self.offset == "z"),
        )

    @property
    def planes(self) -> tuple[tuple[int, int], ...]:
        """The bit planes in which a code is stored, as (lowest bit, width).

        Each width divides a byte, so a 6-bit code is a plane of 4 bits and a plane of 2.
        """
        widths = [width for width in (8, 4, 2, 1) if self.bits & width]
        return tuple((sum(widths[:index]), width) for index, width in enumerate(widths))

    @property
    def middle(self) -> int:
        """The level that `palette` treats as zero, so that no base must cancel a large product."""
        return 1 << self.bits - 1 if self.offset else 0

    def palette(self, bits: int) -> Array:
        """Return a table from each code to an evenly spaced, unsigned code of `bits` bits.

        It serves devices that lack this format. `Coded.centred` gives the steps and bases that go
        with the new codes.
        """
        levels = self.levels.of(np.arange(1 << self.bits))
        return np.asarray(levels - self.middle + (1 << bits - 1), np.uint8)

    def encode(self, values: Array, importance: Array | None = None) -> Coded:
        """Quantise a [rows, width] array, searching for steps that give a small squared error.

        `importance` weights the error of each column.
        """
        columns = self._columns(values)
        weights = None if importance is None else self._columns(importance[None])
        if self.per_channel:
            found = self.levels.search_rows(values, importance)
            numbers = [np.repeat(x[:, None], columns.shape[2], axis=1) for x in found]
            fields = self._fields(numbers[0], numbers[1] if self.offset else None)
        else:
            fields = self._fields(*self._search(columns, weights))
        steps, bases = self.steps_and_bases(fields)
        codes = self.levels.codes(self.levels.nearest(columns, steps, bases, out=columns))
        return Coded(self, join_rows(codes.transpose(1, 2, 0), values.shape[1]), fields)

    def round(self, values: Array) -> Array:
        return self.encode(values).decode()

    def steps_and_bases(self, fields: Mapping[str, Array]) -> tuple[Array, Array | None]:
        """Return each group's step and base, from the stored fields. The base may be None."""

        def product(name: str, factor: str) -> Array:
            number = self.scale.widen(fields[name])
            if not self.factored:
                return number
            spread = np.repeat(number, SUPER_BLOCK // self.group, axis=1)
            return np.asarray(spread[:, : fields[factor].shape[1]] * fields[factor])

        steps = product("scale", "factor")
        if self.offset == "m":
            return steps, product("minimum", "minimum_factor")
        return steps, -steps * fields["zero"] if self.offset else None

    def _columns(self, values: Array) -> Array:
        """Rearrange rows as [group size, rows, groups], so that a group's sum adds long vectors."""
        return split_rows(values, self.group).transpose(2, 0, 1).copy()

    def _search(self, columns: Array, weights: Array | None) -> tuple[Array, Array | None]:
        """Return the best step and base for each group.

        The search squares the weights, which could overflow or underflow in a matrix that needs
        float32 scales. So each group of such a matrix is first brought near 1 by a power of two.
        """
        if self.scale == F16:
            return self.levels.search(columns, weights)
        if self.scale == E8M0:  # the least power of two that clips no weight
            with np.errstate(divide="ignore"):
                least = np.log2(np.abs(columns).max(axis=0) / max(FP4.entries))
            return np.exp2(np.ceil(least)), None
        exponents = np.frexp(np.abs(columns).max(axis=0))[1]
        steps, bases = self.levels.search(np.ldexp(columns, -exponents), weights)
        return np.ldexp(steps, exponents), None if bases is None else np.ldexp(bases, exponents)

    def _fields(self, steps: Array, bases: Array | None) -> dict[str, Array]:
        """Round the groups' steps and bases to the format's stored fields."""
        fields = self._store(steps, "scale", "factor")
        if bases is not None and self.offset == "m":
            return fields | self._store(-bases, "minimum", "minimum_factor", sign=-1)
        if bases is not None:
            zeros = self.levels.nearest(-bases, steps, None)
            fields["zero"] = zeros.astype(np.uint8)
        return fields

    def _store(self, numbers: Array, name: str, factor: str, sign: int = 1) -> dict[str, Array]:
        """Round a number for each group to the float field `name` and, if factored, to `factor`."""
        if not self.factored:
            return {name: self.scale.encode(numbers * sign)}
        # With an offset, factors are not negative and fit six bits, so that GGUF can hold them.
        most = 63 if self.offset else 127
        super_blocks = split_rows(numbers, SUPER_BLOCK // self.group)
        # Adding half of float16's smallest spacing keeps a tiny scale from being rounded down.
        lift = np.float32(2**-25 if self.scale == F16 else 0)
        scales = self.scale.encode(np.abs(super_blocks).max(axis=2) / most + lift)
        factors = Levels(8, -128).nearest(super_blocks, scales.astype(np.float32)[..., None], None)
        factors = join_rows(np.clip(factors, -most, most), numbers.shape[1])
        return {name: scales * sign, factor: factors.astype(np.int8)}


# The Open Compute Project's format of four-bit floats, in which 32 weights share an exponent.
MXFP4 = Grouped(4, 32, codebook=FP4, scale=E8M0)


@dataclass(frozen=True)
class Coded:
    """Some rows of a quantised matrix: their codes and fields, before packing into panels."""

    format: Grouped
    codes: Array  # uint8 [rows, width]
    fields: Mapping[str, Array]  # by name, each [rows, width ÷ the field's `every`]

    @classmethod
    def joined(cls, parts: Sequence[Coded]) -> Coded:
        """Concatenate the rows of parts that share a format."""
        fields = {name: np.concatenate([p.fields[name] for p in parts]) for name in parts[0].fields}
        return cls(parts[0].format, np.concatenate([part.codes for part in parts]), fields)

    def __getitem__(self, rows: slice | Array) -> Coded:
        fields = {name: numbers[rows] for name, numbers in self.fields.items()}
        return Coded(self.format, self.codes[rows], fields)

    @property
    def floats(self) -> list[Array]:
        """The values of the fields that are floats, such as the scales."""
        scale = self.format.scale
        return [scale.widen(self.fields[f.name]) for f in self.format.fields if f.element == scale]

    def centred(self) -> list[Array]:
        """Return the steps, and the bases if any, that go with the codes of `Grouped.palette`.

        A weight is then (palette code − 2^(bits − 1)) × step + base, with the palette's `bits`.
        """
        steps, bases = self.format.steps_and_bases(self.fields)
        return [steps] if bases is None else [steps, bases + steps * self.format.middle]

    def decode(self) -> Array:
        """Return the weights as float32."""
        with np.errstate(invalid="ignore"):
            steps, bases = self.format.steps_and_bases(self.fields)
            values = split_rows(self.format.levels.of(self.codes), self.format.group)
            values *= steps[..., None]
            if bases is not None:
                values += bases[..., None]
        return join_rows(values, self.codes.shape[1])
