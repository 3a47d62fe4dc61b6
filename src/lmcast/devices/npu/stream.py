"""Emits instructions on areas and boxes, and records the addresses that each reads and writes."""

import contextlib
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from lmcast.devices.npu import isa
from lmcast.devices.npu.allocate import Allocation
from lmcast.devices.npu.chip import Chip
from lmcast.devices.npu.constants import Packing
from lmcast.devices.npu.costs import weight_bytes
from lmcast.devices.npu.isa import NO_LIST, AddressRange, Engine, Function, Instruction, Narrow
from lmcast.devices.npu.memory import (
    BOUNDS,
    L1,
    L2,
    PERSISTENT_TAG,
    Area,
    Arena,
    Box,
    address_range,
    rings,
    tag_of,
)
from lmcast.devices.npu.table import IndexList


class Pattern(NamedTuple):
    """How a matrix is divided among the tiles. The fields are those of `isa.Spread`."""

    down: int
    across: int
    rows: int
    size: int
    down_rows: int = 0
    across_rows: int = 0
    across_size: int = 0

    @property
    def extent(self) -> tuple[int, int]:
        """The rows, and the bytes of a row, that all the tiles cover together."""
        rows = (self.down - 1) * self.down_rows + (self.across - 1) * self.across_rows + self.rows
        return rows, (self.across - 1) * self.across_size + self.size


class ListSlice(NamedTuple):
    """`length` indices, from index `first` of the list that a state table's `entry` points to."""

    entry: int
    first: int
    length: int


class BoxView(NamedTuple):
    """Strided floats in a box, as an operand of `isa.Map`. `start` and `steps` count values."""

    box: Box
    steps: tuple[int, int, int]
    start: int = 0


class Stream:
    """A program's instructions as they are emitted, with the allocators of L1 and L2's rings."""

    def __init__(self, chip: Chip, allocation: Allocation) -> None:
        self.chip, self.machine, self.allocation = chip, chip.machine, allocation
        self.instructions: list[Instruction] = []
        self.index_lists: dict[IndexList, int] = {}
        self.weights, self.transfers = rings(self.machine.l2)
        self.arena, self.tiles, self._tags = Arena(0, self.machine.l1), 1, count()

    def new_box(self, size: int) -> Box:
        """Allocate a box of `size` bytes, with a new tag."""
        return self.arena.allocate(size, self._tag())

    def table_entry(self, index_list: IndexList) -> int:
        """Return the state table's entry that points to a list, and add the list if it is new."""
        return 2 * self.index_lists.setdefault(index_list, len(self.index_lists))

    def bounds(self, index_list: IndexList) -> Area:
        """Return the area that holds each row's first and last entry in an attention list."""
        before = list(self.index_lists)[: self.table_entry(index_list) // 2]
        rows = sum(other.rows for other in before if other.kind == "attention")
        return Area(BOUNDS, 8 * rows, 8, index_list.rows, 8, PERSISTENT_TAG)

    @contextlib.contextmanager
    def repeat(self, entry: int) -> Iterator[None]:
        """Make a loop of what is emitted in the block, over the list at a table's `entry`."""
        start = len(self.instructions)
        self.transfers.rewind()
        yield
        fields = isa.Repeat(entry + 1, len(self.instructions) - start)
        self.instructions.insert(start, Instruction(Engine.WEIGHTS, fields))

    def load(
        self,
        area: Area,
        row: int,
        byte: int,
        pattern: Pattern,
        box: Box,
        listed: ListSlice | None = None,
    ) -> None:
        """Copy a part of an area, from a row and a byte, into the tiles. DRAM goes through L2."""
        in_l2, _ = self._through_l2(area, row, byte, pattern, listed, Engine.FETCH)
        written = box.address_range(pattern.rows * pattern.size)
        self._add(
            Engine.SCATTER, self._spread(in_l2, pattern, box), (in_l2.address_range,), (written,)
        )

    def save(
        self,
        area: Area,
        row: int,
        byte: int,
        pattern: Pattern,
        box: Box,
        listed: ListSlice | None = None,
    ) -> None:
        """Copy the tiles' boxes into an area, from a row and a byte. DRAM is written through L2."""
        in_l2, stores = self._through_l2(area, row, byte, pattern, listed, Engine.STORE)
        read = box.address_range(pattern.rows * pattern.size)
        self._add(Engine.GATHER, self._spread(in_l2, pattern, box), (read,), (in_l2.address_range,))
        self.instructions += stores

    def fetch_weights(
        self, whole: Area, packing: Packing, row: int, rows: int, k: int, depth: int
    ) -> Area:
        """Fetch `depth` weights from column `k` of some rows into L2, and return their area."""
        in_dram = whole.part(row, rows, packing.stored(k), packing.stored(depth))
        records = in_dram.size // packing.stored(1)
        in_l2 = self.weights.allocate(in_dram.rows, records * packing.widened(1), self._tag())
        fields: isa.Fields = self._transfer(in_dram, in_l2, NO_LIST, 0)
        if packing.is_compressed:
            layout = records, packing.group, packing.bits, packing.wide, packing.tail
            fields = isa.Unpack(
                in_dram.region,
                in_dram.offset,
                in_dram.pitch,
                in_dram.rows,
                *layout,
                in_l2.offset,
                in_l2.tag,
            )
        self._add(Engine.WEIGHTS, fields, (), (in_l2.address_range,))
        return in_l2

    def multiply(
        self,
        shape: tuple[int, int, int],
        x: tuple[Box, Narrow],
        w: tuple[Box, Packing],
        y: Box,
        adds: bool,
        transposed: bool = False,
    ) -> None:
        """Emit a `Multiply` of `shape` (m, n, k)."""
        (m, n, k), (rows, type), (weights, p) = shape, x, w
        layout = p.type, p.group, p.scale, int(p.has_base)
        tags, flags = (rows.tag, weights.tag, y.tag), (int(transposed), y.address, int(adds))
        fields = isa.Multiply(
            self.tiles, m, n, k, rows.address, type, weights.address, *layout, *flags, *tags
        )
        reads = rows.address_range(m * type.size(k)), weights.address_range(weight_bytes(fields))
        self._add(Engine.MATRIX, fields, reads, (y.address_range(4 * m * n),))

    def map(
        self,
        function: Function,
        shape: tuple[int, int, int],
        y: BoxView,
        a: BoxView | None = None,
        b: BoxView | None = None,
        p: float = 0,
        q: float = 0,
    ) -> None:
        """Emit a `Map`, which sets y to a function of `a` and `b`."""
        operands, ranges = list[int](), list[AddressRange]()
        for view in (y, a, b):
            if view is None:
                operands += 0, 0, 0, 0, 0
                continue
            address = view.box.address + 4 * view.start
            operands += address, *view.steps, view.box.tag
            last = sum((length - 1) * step for length, step in zip(shape, view.steps, strict=True))
            ranges.append(
                address_range(
                    L1, address, 4 * (last + 1 + (view is b and function == Function.MASK))
                )
            )
        fields = isa.Map(self.tiles, function, *shape, float(p), float(q), *operands)
        self._add(Engine.VECTOR, fields, tuple(ranges[1:]), (ranges[0],))

    def convert(self, source: Box, rows: int, width: int, type: Narrow) -> Box:
        """Emit a `Convert` of a box of floats, and return the new box that holds the result."""
        target = self.new_box(rows * type.size(width))
        fields = isa.Convert(
            self.tiles, rows, width, source.address, target.address, type, source.tag, target.tag
        )
        self._add(
            Engine.VECTOR,
            fields,
            (source.address_range(4 * rows * width),),
            (target.address_range(),),
        )
        return target

    def _through_l2(
        self,
        area: Area,
        row: int,
        byte: int,
        pattern: Pattern,
        listed: ListSlice | None,
        engine: Engine,
    ) -> tuple[Area, list[Instruction]]:
        """Return the part of L2 through which the tiles reach an area, and any store from it.

        A fetch from DRAM is emitted here. A store to DRAM is returned, for the caller to emit after
        it has filled that part.
        """
        rows, size = pattern.extent
        part = area.part(*((0, area.rows) if listed else (row, rows)), byte, size)
        if area.region == L2:
            return part, []
        in_l2 = self.transfers.allocate(
            min(rows, listed.length - row) if listed else part.rows, part.size, self._tag()
        )
        fields = self._transfer(
            part, in_l2, *((listed.entry, listed.first + row) if listed else (NO_LIST, 0))
        )
        if engine == Engine.STORE:
            return in_l2, [
                Instruction(engine, fields, (in_l2.address_range,), (part.address_range,))
            ]
        self._add(engine, fields, (part.address_range,), (in_l2.address_range,))
        return in_l2, []

    def _transfer(self, in_dram: Area, in_l2: Area, entry: int, first: int) -> isa.Transfer:
        place = in_dram.region, in_dram.offset, in_dram.pitch
        return isa.Transfer(
            *place, in_l2.rows, in_dram.size, in_l2.offset, entry, first, in_dram.tag, in_l2.tag
        )

    def _spread(self, in_l2: Area, pattern: Pattern, box: Box) -> isa.Spread:
        limits = in_l2.offset, in_l2.pitch, in_l2.rows, in_l2.size
        return isa.Spread(*limits, *pattern, box.address, in_l2.tag, box.tag)

    def _add(
        self,
        engine: Engine,
        fields: isa.Fields,
        reads: tuple[AddressRange, ...],
        writes: tuple[AddressRange, ...],
    ) -> None:
        self.instructions.append(Instruction(engine, fields, reads, writes))

    def _tag(self) -> int:
        return tag_of(next(self._tags))
