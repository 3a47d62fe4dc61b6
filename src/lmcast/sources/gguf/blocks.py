"""Converts between GGUF's tensor types and those formats of lmcast that hold the same values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from lmcast.formats import BF16, F16, F32, MXFP4, Array, Coded, Grouped, Plain
from lmcast.formats.levels import IQ

Numbers: TypeAlias = Mapping[str, Array]


@dataclass(frozen=True)
class Plane:
    """A bit plane: `width` bits of each number, packed into runs of `run` bytes.

    The low bits of a run's bytes hold its first `run` numbers, the next bits the next ones, and so
    on up.
    """

    width: int
    run: int

    def read(self, data: Array) -> Array:
        shifts = np.arange(0, 8, self.width, dtype=np.uint8)[:, None]
        spread = data.reshape(len(data), -1, 1, self.run) >> shifts & (1 << self.width) - 1
        return spread.reshape(len(data), -1)

    def write(self, numbers: Array) -> Array:
        shifts = np.arange(0, 8, self.width, dtype=np.uint8)[:, None]
        parts = numbers.reshape(len(numbers), -1, len(shifts), self.run) & (1 << self.width) - 1
        return np.asarray(np.bitwise_or.reduce(parts << shifts, axis=2)).reshape(len(numbers), -1)


@dataclass(frozen=True)
class Floats:
    """A tensor type that stores plain floats."""

    name: str
    format: Plain
    size = 1

    @property
    def layout(self) -> np.dtype[Any]:
        return self.format.dtype

    def unpack(self, rows: Array) -> Array:
        return rows.view(self.layout).astype(np.float32)

    def pack(self, encoded: Array | Coded) -> Array:
        assert not isinstance(encoded, Coded)
        return encoded


@dataclass(frozen=True)
class Blocks:
    """A quantised tensor type, which stores each `size` weights as one record.

    `parts` lists the record's fields: "name" is a scale of the format, and "name:16" is 16 bytes.
    """

    name: str
    format: Grouped
    size: int
    parts: str
    planes: Mapping[str, Plane]  # of the codes, from the low bits up
    read_factors: Callable[[Array], Numbers] | None = None
    write_factors: Callable[[Numbers], Array] | None = None

    @cached_property
    def layout(self) -> np.dtype[Any]:
        parts = (part.partition(":") for part in self.parts.split())
        scale = self.format.scale.dtype
        return np.dtype([(n, "u1", int(size)) if size else (n, scale) for n, _, size in parts])

    def unpack(self, rows: Array) -> Coded:
        records, low = rows.reshape(-1).view(self.layout), 0
        codes = np.zeros((len(records), self.size), np.uint8)
        for part, plane in self.planes.items():
            codes |= plane.read(records[part]) << low
            low += plane.width
        fields = {name: records[name] * sign for name, sign in self._signs.items()}
        if self.read_factors:
            factors = self.read_factors(records["factors"])
            fields |= {name: numbers.astype(np.int8) for name, numbers in factors.items()}
        fields = {name: numbers.reshape(len(rows), -1) for name, numbers in fields.items()}
        return Coded(self.format, (codes ^ self._flip).reshape(len(rows), -1), fields)

    def pack(self, encoded: Array | Coded) -> Array:
        assert isinstance(encoded, Coded)
        codes = encoded.codes.reshape(-1, self.size) ^ self._flip
        fields = {name: numbers.reshape(len(codes), -1) for name, numbers in encoded.fields.items()}
        records = np.empty(len(codes), self.layout)
        for part, plane in self.planes.items():
            records[part] = plane.write(codes)
            codes >>= np.uint8(plane.width)
        for name, sign in self._signs.items():
            records[name] = fields[name][:, 0] * sign
        if self.format.factored:
            assert self.write_factors
            records["factors"] = self.write_factors(fields)
        return records.view(np.uint8)

    @property
    def _signs(self) -> dict[str, int]:
        """The sign with which each float16 field is stored. The K types subtract their minimum."""
        minimum = {"minimum": -1 if self.format.factored else 1} if self.format.offset else {}
        return {"scale": 1} | minimum

    @property
    def _flip(self) -> np.uint8:
        """The mask that turns signed codes into unsigned ones. Only 8-bit codes are signed."""
        return np.uint8(128 * (self.format.bits == 8))


TensorType: TypeAlias = Floats | Blocks


def _q2_factors(data: Array) -> Numbers:
    return {"factor": data & 15, "minimum_factor": data >> 4}


def _q3_factors(data: Array) -> Numbers:
    return {"factor": (Plane(4, 8).read(data[:, :8]) | Plane(2, 4).read(data[:, 8:]) << 4) - 32}


def _xs_factors(data: Array) -> Numbers:
    return {"factor": (Plane(4, 1).read(data[:, 2:]) | Plane(2, 1).read(data[:, :2]) << 4) - 32}


def _write_q2_factors(fields: Numbers) -> Array:
    return np.asarray(fields["factor"] & 15 | fields["minimum_factor"] << 4).view(np.uint8)


def _write_q3_factors(fields: Numbers) -> Array:
    numbers = (fields["factor"] + 32).view(np.uint8)
    return np.concatenate([Plane(4, 8).write(numbers), Plane(2, 4).write(numbers >> 4)], axis=1)


def _write_xs_factors(fields: Numbers) -> Array:
    numbers = (fields["factor"] + 32).view(np.uint8)
    return np.concatenate([Plane(2, 1).write(numbers >> 4), Plane(4, 1).write(numbers)], axis=1)


def _six_bit_factors(data: Array) -> Numbers:
    """Unpack the eight 6-bit scales and the eight 6-bit minimums of a Q4_K or Q5_K record.

    Four bytes for each kind hold its first four numbers, and the top two bits of its last four.
    """
    first, nibbles = data[:, :8], Plane(4, 4).read(data[:, 8:])
    halves = (first & 63).reshape(-1, 2, 4), (nibbles | first >> 6 << 4).reshape(-1, 2, 4)
    both = np.concatenate(halves, axis=2)
    return {"factor": both[:, 0], "minimum_factor": both[:, 1]}


def _write_six_bit_factors(fields: Numbers) -> Array:
    both = np.stack([fields["factor"], fields["minimum_factor"]], axis=1).view(np.uint8)
    first, last = (half.reshape(-1, 8) for half in np.split(both, 2, axis=2))
    return np.concatenate([first | last >> 4 << 6, Plane(4, 4).write(last)], axis=1)


_NIBBLES = {"low": Plane(4, 16)}
_FIVE = _NIBBLES | {"high": Plane(1, 1)}

# The supported types, by their numbers in a file.
TYPES: Mapping[int, TensorType] = {
    0: Floats("F32", F32),
    1: Floats("F16", F16),
    30: Floats("BF16", BF16),
    2: Blocks("Q4_0", Grouped(4, 32), 32, "scale low:16", _NIBBLES),
    3: Blocks("Q4_1", Grouped(4, 32, "m"), 32, "scale minimum low:16", _NIBBLES),
    6: Blocks("Q5_0", Grouped(5, 32), 32, "scale high:4 low:16", _FIVE),
    7: Blocks("Q5_1", Grouped(5, 32, "m"), 32, "scale minimum high:4 low:16", _FIVE),
    8: Blocks("Q8_0", Grouped(8, 32), 32, "scale low:32", {"low": Plane(8, 32)}),
    10: Blocks(
        "Q2_K",
        Grouped(2, 16, "m", factored=True),
        256,
        "factors:16 low:64 scale minimum",
        {"low": Plane(2, 32)},
        _q2_factors,
        _write_q2_factors,
    ),
    11: Blocks(
        "Q3_K",
        Grouped(3, 16, factored=True),
        256,
        "high:32 low:64 factors:12 scale",
        {"low": Plane(2, 32), "high": Plane(1, 32)},
        _q3_factors,
        _write_q3_factors,
    ),
    12: Blocks(
        "Q4_K",
        Grouped(4, 32, "m", factored=True),
        256,
        "scale minimum factors:12 low:128",
        {"low": Plane(4, 32)},
        _six_bit_factors,
        _write_six_bit_factors,
    ),
    13: Blocks(
        "Q5_K",
        Grouped(5, 32, "m", factored=True),
        256,
        "scale minimum factors:12 high:32 low:128",
        {"low": Plane(4, 32), "high": Plane(1, 32)},
        _six_bit_factors,
        _write_six_bit_factors,
    ),
    14: Blocks(
        "Q6_K",
        Grouped(6, 16, factored=True),
        256,
        "low:128 high:64 factors:16 scale",
        {"low": Plane(4, 64), "high": Plane(2, 32)},
        lambda data: {"factor": data},
        lambda fields: fields["factor"].view(np.uint8),
    ),
    20: Blocks("IQ4_NL", Grouped(4, 32, codebook=IQ), 32, "scale low:16", _NIBBLES),
    23: Blocks(
        "IQ4_XS",
        Grouped(4, 32, factored=True, codebook=IQ),
        256,
        "scale factors:6 low:128",
        _NIBBLES,
        _xs_factors,
        _write_xs_factors,
    ),
    39: Blocks("MXFP4", MXFP4, 32, "scale low:16", _NIBBLES),
}


def type_name(id: int) -> str:
    """Return the name of a tensor type, even of one that is not supported."""
    from gguf import GGMLQuantizationType  # slow to import, and needed only for an error

    return next((type.name for type in GGMLQuantizationType if type == id), f"number {id}")
