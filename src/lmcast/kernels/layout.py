"""Kernel expressions for the addresses inside activation records, weight panels and caches.

The layouts themselves are defined in `formats.activations`, `formats.panels` and `formats.paged`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from lmcast.formats import Grouped, Paged, panels
from lmcast.formats.activations import BLOCK
from lmcast.formats.grouped import Field
from lmcast.formats.panels import LINE, PANEL
from lmcast.ir.tensor import Tensor
from lmcast.kernels.arithmetic import stored_type, widen
from lmcast.kernels.language.expression import F32, I64, U16, U32, Expr, Operand, Type
from lmcast.kernels.language.function import Function
from lmcast.kernels.unpack import WeightBlock


def record_fields(record: Expr) -> tuple[Expr, Expr, Expr, Expr]:
    """Return an activation record's codes, as a pointer to bytes, its scale and its two offsets.

    The second offset, that of the first half, exists only in a format with `halves`.
    """
    floats = (record + BLOCK).pointing_to(F32)
    return record, floats[0], floats[1], floats[2]


def block_lines(format: Grouped) -> int:
    """Return how many cache lines a block of a panel takes up, with its fields."""
    return -(-panels.block_bytes(format) // LINE)


@dataclass(frozen=True)
class PackedBlock:
    """Pointers to one block of a panel: to its `lines` of codes, and to each field that it uses."""

    format: Grouped
    fields: dict[Field, Expr]
    lines: Expr

    @classmethod
    def find(cls, f: Function, format: Grouped, panel: Expr, block: Expr) -> "PackedBlock":
        """Locate a block in a panel, going from the longest run to the shortest."""
        at, fields = panel, {}
        for length, header in panels.headers(format).items():
            at = f.let("run", at + block // length * panels.run_bytes(format, length, length))
            block %= length
            for field in header:
                fields[field] = at.pointing_to(stored_type(field.element))
                at += panels.field_bytes(field)
        return cls(format, fields, f.let("lines", at))

    def prefetch_at(self, f: Function, distance: int) -> None:
        """Prefetch a block's worth of cache lines, `distance` bytes after this block."""
        for line in range(block_lines(self.format)):
            f.prefetch(self.lines + (distance + line * LINE))

    def vector(self, first: Operand, lanes: int) -> WeightBlock:
        """Return the block's weights for `lanes` adjacent outputs, from the panel's `first`."""
        return self._unpacked(lambda pointer: (pointer + first).load(lanes))

    def lane(self, lane: Expr) -> WeightBlock:
        """Return the block's weights for one of the panel's outputs."""
        return self._unpacked(lambda pointer: pointer[lane])

    def _unpacked(self, load: Callable[[Expr], Expr]) -> WeightBlock:
        return WeightBlock(
            self.format,
            lambda at: load((self.lines + at).pointing_to(U32)),
            lambda field, part: widen(
                field.element, load(self.fields[field] + part * (PANEL * (field.every < BLOCK)))
            ),
        )


@dataclass(frozen=True)
class CacheLayout:
    """The layout of a state tensor. A *tile* is a pointer to the bytes of one head in one block."""

    format: Paged
    heads: int
    block_size: int
    head_size: int
    table_length: int

    @classmethod
    def of(cls, cache: Tensor, tables: Tensor) -> Self:
        assert isinstance(cache.format, Paged)
        return cls(cache.format, cache.dim(1), cache.dim(2), cache.dim(3), tables.width)

    @property
    def element(self) -> Type:
        return stored_type(self.format.element)

    @property
    def tile_bytes(self) -> int:
        return self.format.tile_bytes(self.block_size, self.head_size)

    def tile(self, first: Expr, table: Expr, position: Expr) -> Expr:
        """Return the tile that holds a position. `first` is the same head's tile in block 0."""
        block = table[position // self.block_size % self.table_length].to(I64)
        return first + block * (self.heads * self.tile_bytes)

    def address(self, tile: Expr, offset: Expr, index: Operand) -> Expr:
        """Return a pointer to value `index` of the position at a block `offset` in a tile."""
        codes = tile.pointing_to(self.element)
        if self.format.transposed:
            return codes + I64(index) * self.block_size + offset
        return codes + offset * self.head_size + index

    def scale_address(self, tile: Expr) -> Expr:
        """Return a pointer to the float16 scales at the end of an int8 tile."""
        return (tile + self.block_size * self.head_size * self.element.size).pointing_to(U16)
