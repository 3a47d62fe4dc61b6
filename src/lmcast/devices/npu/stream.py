"""Emits instructions on places, and notes what each reads and writes."""

import contextlib
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from lmcast.devices.npu import isa
from lmcast.devices.npu.allocate import Homes
from lmcast.devices.npu.chip import Chip
from lmcast.devices.npu.constants import Packing
from lmcast.devices.npu.costs import weight_bytes
from lmcast.devices.npu.isa import NO_LIST, Engine, Function, Instruction, Narrow, Span
from lmcast.devices.npu.memory import (
    BOUNDS,
    L1,
    L2,
    LASTING_TAG,
    Area,
    Arena,
    Box,
    rings,
    span,
    tag_of,
)
from lmcast.devices.npu.table import Listing


class Pattern(NamedTuple):
    """How a matrix lies over the tiles. See `isa.Spread`."""

    down: int
    across: int
    rows: int
    size: int
    down_rows: int = 0
    across_rows: int = 0
    across_size: int = 0

    @property
    def extent(self) -> tuple[int, int]:
        rows = (self.down - 1) * self.down_rows + (self.across - 1) * self.across_rows + self.rows
        return rows, (self.across - 1) * self.across_size + self.size


class Listed(NamedTuple):
    """`length` rows' numbers, from place `first` of the list that a table's `entry` points to."""

    entry: int
    first: int
    length: int


class View(NamedTuple):
    """Floats in a box, as an operand of `isa.Map`."""

    box: Box
    steps: tuple[int, int, int]
    start: int = 0


class Stream:
    def __init__(self, chip: Chip, homes: Homes) -> None:
        self.chip, self.machine, self.homes = chip, chip.machine, homes
        self.instructions: list[Instruction] = []
        self.listings: dict[Listing, int] = {}
        self.weights, self.transfers = rings(self.machine.l2)
        self.arena, self.tiles, self._tags = Arena(0, self.machine.l1), 1, count()

    def take(self, size: int) -> Box:
        return self.arena.take(size, self._tag())

    def entry(self, listing: Listing) -> int:
        return 2 * self.listings.setdefault(listing, len(self.listings))

    def bounds(self, listing: Listing) -> Area:
        """Those of a list for attention."""
        before = list(self.listings)[: self.entry(listing) // 2]
        rows = sum(each.rows for each in before if each.kind == "attention")
        return Area(BOUNDS, 8 * rows, 8, listing.rows, 8, LASTING_TAG)

    @contextlib.contextmanager
    def repeat(self, entry: int) -> Iterator[None]:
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
        listed: Listed | None = None,
    ) -> None:
        near = self._near(area, row, byte, pattern, listed, Engine.FETCH)
        written = box.span(pattern.rows * pattern.size)
        self._add(Engine.SCATTER, self._spread(near[0], pattern, box), (near[0].span,), (written,))

    def save(
        self,
        area: Area,
        row: int,
        byte: int,
        pattern: Pattern,
        box: Box,
        listed: Listed | None = None,
    ) -> None:
        near, onward = self._near(area, row, byte, pattern, listed, Engine.STORE)
        read = box.span(pattern.rows * pattern.size)
        self._add(Engine.GATHER, self._spread(near, pattern, box), (read,), (near.span,))
        self.instructions += onward

    def fetch_weights(
        self, whole: Area, packing: Packing, row: int, rows: int, k: int, depth: int
    ) -> Area:
        """Some outputs' weights from depth `k`, widened."""
        far = whole.part(row, rows, packing.stored(k), packing.stored(depth))
        records = far.size // packing.stored(1)
        near = self.weights.take(far.rows, records * packing.widened(1), self._tag())
        fields: isa.Fields = self._transfer(far, near, NO_LIST, 0)
        if packing.is_compressed:
            how = records, packing.group, packing.bits, packing.wide, packing.tail
            fields = isa.Unpack(
                far.region, far.offset, far.pitch, far.rows, *how, near.offset, near.tag
            )
        self._add(Engine.WEIGHTS, fields, (), (near.span,))
        return near

    def multiply(
        self,
        shape: tuple[int, int, int],
        x: tuple[Box, Narrow],
        w: tuple[Box, Packing | None],
        y: Box,
        adds: bool,
        transposed: bool = False,
    ) -> None:
        """Weights with no packing are float16."""
        (m, n, k), (rows, type), (weights, p) = shape, x, w
        how = (p.type, p.group, p.scale, int(p.has_base)) if p else (isa.Weight.F16, 1, 0, 0)
        tags, flags = (rows.tag, weights.tag, y.tag), (int(transposed), y.address, int(adds))
        fields = isa.Multiply(
            self.tiles, m, n, k, rows.address, type, weights.address, *how, *flags, *tags
        )
        reads = rows.span(m * type.size(k)), weights.span(weight_bytes(fields))
        self._add(Engine.MATRIX, fields, reads, (y.span(4 * m * n),))

    def map(
        self,
        function: Function,
        shape: tuple[int, int, int],
        y: View,
        a: View | None = None,
        b: View | None = None,
        p: float = 0,
        q: float = 0,
    ) -> None:
        operands, spans = list[int](), list[Span]()
        for view in (y, a, b):
            if view is None:
                operands += 0, 0, 0, 0, 0
                continue
            address = view.box.address + 4 * view.start
            operands += address, *view.steps, view.box.tag
            last = sum((length - 1) * step for length, step in zip(shape, view.steps, strict=True))
            spans.append(
                span(L1, address, 4 * (last + 1 + (view is b and function == Function.MASK)))
            )
        fields = isa.Map(self.tiles, function, *shape, float(p), float(q), *operands)
        self._add(Engine.VECTOR, fields, tuple(spans[1:]), (spans[0],))

    def convert(self, source: Box, rows: int, width: int, type: Narrow) -> Box:
        target = self.take(rows * type.size(width))
        fields = isa.Convert(
            self.tiles, rows, width, source.address, target.address, type, source.tag, target.tag
        )
        self._add(Engine.VECTOR, fields, (source.span(4 * rows * width),), (target.span(),))
        return target

    def _near(
        self,
        area: Area,
        row: int,
        byte: int,
        pattern: Pattern,
        listed: Listed | None,
        engine: Engine,
    ) -> tuple[Area, list[Instruction]]:
        """The part in L2 that the tiles meet. A fetch is emitted; a store is given, to follow."""
        rows, size = pattern.extent
        far = area.part(*((0, area.rows) if listed else (row, rows)), byte, size)
        if area.region == L2:
            return far, []
        near = self.transfers.take(
            min(rows, listed.length - row) if listed else far.rows, far.size, self._tag()
        )
        fields = self._transfer(
            far, near, *((listed.entry, listed.first + row) if listed else (NO_LIST, 0))
        )
        if engine == Engine.STORE:
            return near, [Instruction(engine, fields, (near.span,), (far.span,))]
        self._add(engine, fields, (far.span,), (near.span,))
        return near, []

    def _transfer(self, far: Area, near: Area, entry: int, first: int) -> isa.Transfer:
        place = far.region, far.offset, far.pitch
        return isa.Transfer(
            *place, near.rows, far.size, near.offset, entry, first, far.tag, near.tag
        )

    def _spread(self, near: Area, pattern: Pattern, box: Box) -> isa.Spread:
        limits = near.offset, near.pitch, near.rows, near.size
        return isa.Spread(*limits, *pattern, box.address, near.tag, box.tag)

    def _add(
        self, engine: Engine, fields: isa.Fields, reads: tuple[Span, ...], writes: tuple[Span, ...]
    ) -> None:
        self.instructions.append(Instruction(engine, fields, reads, writes))

    def _tag(self) -> int:
        return tag_of(next(self._tags))
