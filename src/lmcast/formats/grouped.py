"""Integer weights, in groups along a row. In a group, weight = step × level + base."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, cast

import numpy as np

from lmcast.formats.levels import CODEBOOKS, Codebook, Levels
from lmcast.formats.plain import F16, F32, I8, U8, Array, Plain, join_rows, split_rows

# In a factored format, the weights that share a float scale.
SPAN = 256

_NAME = re.compile(r"([a-z]+)([2-8])(?:g(16|32|64|128))?(k?)([mz]?)(-f32)?")


@dataclass(frozen=True)
class Field:
    """A number that is stored once for `every` so many weights of a row."""

    name: str
    element: Plain
    every: int


@dataclass(frozen=True)
class Grouped:
    """A code stands for a level, and the fields give each group's step and base.

    The step is the `scale`, times a `factor` if the format is factored. With no offset the base is
    0 and levels are signed. So is the step, so that a group's largest weight can take the one
    level that has no mirror image (−8 in int4). With an offset, levels count up from 0, and the
    base is a stored `minimum` ("m"), or −step × a stored `zero` ("z").
    """

    bits: int
    group: int
    offset: Literal["", "m", "z"] = ""
    factored: bool = False
    codebook: Codebook | None = None
    scale: Plain = F16

    @classmethod
    def named(cls, name: str, group: int = 32) -> Grouped | None:
        """The inverse of `name`, which may leave the group out."""
        if not (found := _NAME.fullmatch(name)):
            return None
        kind, bits, size, factored, offset, wide = found.groups()
        if kind != "int" and (kind not in CODEBOOKS or bits != "4" or offset):
            return None
        how = cast(Literal["", "m", "z"], offset), bool(factored), CODEBOOKS.get(kind)
        return cls(int(bits), int(size or group), *how, F32 if wide else F16)

    @property
    def name(self) -> str:
        kind = self.codebook.name if self.codebook else "int"
        suffix = "k" * self.factored + self.offset + "-f32" * (self.scale == F32)
        return f"{kind}{self.bits}g{self.group}{suffix}"

    @property
    def levels(self) -> Levels:
        if self.codebook:
            return self.codebook
        return Levels(self.bits, 0 if self.offset else -(1 << self.bits - 1))

    @property
    def fields(self) -> tuple[Field, ...]:
        floats = ("scale", "minimum")[: 1 + (self.offset == "m")]
        factors = ("factor", "minimum_factor")[: len(floats) * self.factored]
        return (
            *(Field(name, self.scale, SPAN if self.factored else self.group) for name in floats),
            *(Field(name, I8, self.group) for name in factors),
            *[Field("zero", U8, self.group)] * (self.offset == "z"),
        )

    @property
    def planes(self) -> tuple[tuple[int, int], ...]:
        """The (lowest bit, width) of the pieces in which a code is stored. Widths divide a byte."""
        widths = [width for width in (8, 4, 2, 1) if self.bits & width]
        return tuple((sum(widths[:index]), width) for index, width in enumerate(widths))

    @property
    def middle(self) -> int:
        """The level that `palette` puts at zero, so that no base has to cancel a large product."""
        return 1 << self.bits - 1 if self.offset else 0

    def palette(self, bits: int) -> Array:
        """For each code, the one of `bits` bits that `centred` goes with."""
        levels = self.levels.of(np.arange(1 << self.bits))
        return np.asarray(levels - self.middle + (1 << bits - 1), np.uint8)

    def encode(self, values: Array, importance: Array | None = None) -> Coded:
        """[rows, width] with the least squared error, which may be weighted for each column."""
        columns = self._columns(values)
        weights = None if importance is None else self._columns(importance[None])
        fields = self._fields(*self._search(columns, weights))
        steps, bases = self.lines(fields)
        codes = self.levels.codes(self.levels.nearest(columns, steps, bases, out=columns))
        return Coded(self, join_rows(codes.transpose(1, 2, 0), values.shape[1]), fields)

    def round(self, values: Array) -> Array:
        return self.encode(values).decode()

    def lines(self, fields: Mapping[str, Array]) -> tuple[Array, Array | None]:
        """Each group's step and base."""

        def product(name: str, factor: str) -> Array:
            number = fields[name].astype(np.float32)
            if not self.factored:
                return number
            spread = np.repeat(number, SPAN // self.group, axis=1)[:, : fields[factor].shape[1]]
            return np.asarray(spread * fields[factor])

        steps = product("scale", "factor")
        if self.offset == "m":
            return steps, product("minimum", "minimum_factor")
        return steps, -steps * fields["zero"] if self.offset else None

    def _columns(self, values: Array) -> Array:
        """[group, rows, groups], so that every sum over a group adds long vectors."""
        return split_rows(values, self.group).transpose(2, 0, 1).copy()

    def _search(self, columns: Array, weights: Array | None) -> tuple[Array, Array | None]:
        """The search squares the weights, so those that need float32 scales are brought near 1."""
        if self.scale == F16:
            return self.levels.search(columns, weights)
        exponents = np.frexp(np.abs(columns).max(axis=0))[1]
        steps, bases = self.levels.search(np.ldexp(columns, -exponents), weights)
        return np.ldexp(steps, exponents), None if bases is None else np.ldexp(bases, exponents)

    def _fields(self, steps: Array, bases: Array | None) -> dict[str, Array]:
        fields = self._store(steps, "scale", "factor")
        if bases is not None and self.offset == "m":
            return fields | self._store(-bases, "minimum", "minimum_factor", sign=-1)
        if bases is not None:
            zeros = self.levels.nearest(-bases, steps, None)
            fields["zero"] = zeros.astype(np.uint8)
        return fields

    def _store(self, numbers: Array, name: str, factor: str, sign: int = 1) -> dict[str, Array]:
        if not self.factored:
            return {name: self.scale.encode(numbers * sign)}
        # With an offset, factors are not negative and fit six bits, so that GGUF can hold them.
        most = 63 if self.offset else 127
        spans = split_rows(numbers, SPAN // self.group)
        # Half of float16's least step keeps a small scale from being rounded down.
        lift = np.float32(2**-25 if self.scale == F16 else 0)
        scales = self.scale.encode(np.abs(spans).max(axis=2) / most + lift)
        factors = Levels(8, -128).nearest(spans, scales.astype(np.float32)[..., None], None)
        factors = join_rows(np.clip(factors, -most, most), numbers.shape[1])
        return {name: scales * sign, factor: factors.astype(np.int8)}


@dataclass(frozen=True)
class Coded:
    """Some rows of a matrix, in a format."""

    format: Grouped
    codes: Array  # uint8 [rows, width]
    fields: Mapping[str, Array]  # each [rows, width ÷ every]

    @classmethod
    def joined(cls, parts: Sequence[Coded]) -> Coded:
        fields = {name: np.concatenate([p.fields[name] for p in parts]) for name in parts[0].fields}
        return cls(parts[0].format, np.concatenate([part.codes for part in parts]), fields)

    def __getitem__(self, rows: slice | Array) -> Coded:
        fields = {name: numbers[rows] for name, numbers in self.fields.items()}
        return Coded(self.format, self.codes[rows], fields)

    def centred(self) -> list[Array]:
        """Steps, and perhaps bases, if a weight is (wide code − 2^(bits − 1)) × step + base."""
        steps, bases = self.format.lines(self.fields)
        return [steps] if bases is None else [steps, bases + steps * self.format.middle]

    def decode(self) -> Array:
        with np.errstate(invalid="ignore"):
            steps, bases = self.format.lines(self.fields)
            values = split_rows(self.format.levels.of(self.codes), self.format.group)
            values *= steps[..., None]
            if bases is not None:
                values += bases[..., None]
        return join_rows(values, self.codes.shape[1])
