"""Reading and writing the tiles of paged state, as kernel expressions."""

from dataclasses import dataclass
from typing import Self

from lmcast.formats import Paged
from lmcast.formats.paged import GROUP
from lmcast.ir.tensor import Tensor
from lmcast.kernels import arithmetic
from lmcast.kernels.arithmetic import ROUNDER, from_f16, maximum, minimum, saturated_f16
from lmcast.kernels.cpu.loops import largest_magnitude, pieces
from lmcast.kernels.expression import F32, I8, I32, I64, U16, Expr, Operand, Type, where
from lmcast.kernels.function import Function


@dataclass(frozen=True)
class Cache:
    """The layout of one cache. A *tile* is a pointer to the bytes of one head in one block."""

    format: Paged
    heads: int
    cells: int
    size: int
    table_length: int

    @classmethod
    def of(cls, cache: Tensor, tables: Tensor) -> Self:
        assert isinstance(cache.format, Paged)
        return cls(cache.format, cache.dim(1), cache.dim(2), cache.dim(3), tables.width)

    @property
    def element(self) -> Type:
        return arithmetic.stored_type(self.format.element)

    @property
    def tile_bytes(self) -> int:
        return self.format.tile_bytes(self.cells, self.size)

    def tile(self, first: Expr, table: Expr, position: Expr) -> Expr:
        """The tile that holds a position, given the same head's tile in block 0."""
        block = table[position // self.cells % self.table_length].to(I64)
        return first + block * (self.heads * self.tile_bytes)

    def scales(self, f: Function, tile: Expr, lanes: int) -> Expr | None:
        """An int8 tile's scales as float32, for `read`."""
        if not (count := self.format.groups(self.size) * self.cells):
            return None
        scales = f.array("scales", F32, count)
        for i, n in pieces(f, count, lanes):
            f.store(scales + i, from_f16((self._scales(tile) + i).load(lanes, n)), n)
        return scales

    def read(
        self, tile: Expr, scales: Expr | None, cell: Expr, index: Operand, lanes: int, count: int
    ) -> Expr:
        """`count` floats that lie side by side, from value `index` of a cell."""
        stored = self._address(tile, cell, index).load(lanes, count)
        if scales is None:
            return arithmetic.widen(self.format.element, stored)
        scale = scales + I64(index) // GROUP * self.cells + cell
        return stored.to(I32).to(F32) * (scale.load(lanes) if self.format.transposed else scale[0])

    def write(self, f: Function, tile: Expr, cell: Expr, source: Expr, lanes: int) -> None:
        """Store one head of one position."""

        def put(index: Operand, stored: Expr, count: int) -> None:
            stored, target = f.let("stored", stored), self._address(tile, cell, index)
            if self.format.transposed:
                for lane in range(count):
                    f.set(target[lane * self.cells], stored.lane(lane))
            else:
                f.store(target, stored, count)

        if self.element != I8:
            for i, count in pieces(f, self.size, lanes):
                value = (source + i).load(lanes, count)
                put(i, value if self.element == F32 else saturated_f16(value), count)
            return
        for i, width in pieces(f, self.size, GROUP):
            counts = {start: min(lanes, width - start) for start in range(0, width, lanes)}
            values = [f.let("value", (source + i + at).load(lanes, n)) for at, n in counts.items()]
            half = f.let("half", saturated_f16(largest_magnitude(f, values) * (1 / 127)))
            f.set(self._scales(tile)[i // GROUP * self.cells + cell], half)
            scale = f.let("scale", from_f16(half))
            inverse = f.let("inverse", where(scale > 0.0, 1.0 / scale, 0.0))
            for value, (at, count) in zip(values, counts.items(), strict=True):
                shifted = minimum(127.0, maximum(-127.0, value * inverse)) + ROUNDER
                put(i + at, shifted.bits_as(I32).to(I8), count)  # its low byte

    def _address(self, tile: Expr, cell: Expr, index: Operand) -> Expr:
        codes = tile.pointing_to(self.element)
        if self.format.transposed:
            return codes + I64(index) * self.cells + cell
        return codes + cell * self.size + index

    def _scales(self, tile: Expr) -> Expr:
        return (tile + self.cells * self.size * self.element.size).pointing_to(U16)
