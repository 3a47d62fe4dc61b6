"""The inner loops of a matmul: a band of rows times a strip of panels.

Each output is one chain of fused multiply-adds along the depth, in order. Tiles, bands and
staging change only when a link is computed, so they never change a bit of the result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

from lmcast.formats import Q8, Grouped, panels
from lmcast.formats.activations import RECORD
from lmcast.formats.panels import LINE, PANEL, STEP, STEPS, Panels
from lmcast.kernels.arithmetic import fma, from_f16, minimum, stored_type, unpack, widen
from lmcast.kernels.cpu.layout import block_address, record_fields
from lmcast.kernels.cpu.loops import add_outer_product, pieces, tiles, zeros
from lmcast.kernels.expression import F32, I64, U8, U32, Expr
from lmcast.kernels.function import Function
from lmcast.kernels.tables import Table
from lmcast.kernels.tables.dot import Block

# Unpacked weights are staged in pieces that leave half of a 32 KiB L1 cache to the activations.
STAGING_BYTES = 18 * 1024

# With fewer tiles of rows than this, it is cheaper for each tile to unpack in registers.
STAGING_TILES = 3

# How far ahead, in bytes, a tile that reads packed weights asks for them.
PREFETCH = 1024


@cache
def product(table: Table, layout: Panels, stride: int) -> Function:
    """out[rows][stride] = x × the `columns` outputs whose panels start at `weights`."""
    f = Function(f"product_{layout.format.name}")
    x, rows = f.parameter("x", U8.pointer), f.parameter("rows", I64)
    weights, columns = f.parameter("weights", U8.pointer), f.parameter("columns", I64)
    out, staging = f.parameter("out", F32.pointer), f.parameter("staging", U8.pointer)
    if isinstance(layout.format, Grouped):
        _IntegerTiles(table, layout, layout.format, stride).emit(
            f, x, rows, weights, columns, out, staging
        )
        return f
    tile = table.float_tile
    with f.loop("column", 0, columns, tile.panels * PANEL) as column:
        panel = f.let("panel", weights + column // PANEL * layout.panel_bytes)
        for row, size in tiles(f, rows, (tile.rows, *(n for n in (8, 4, 2, 1) if n < tile.rows))):
            first = x.pointing_to(F32) + row * layout.depth
            f.call(
                _float_tile(table, layout, stride, size), first, panel, out + row * stride + column
            )
    return f


def _float_tile(table: Table, layout: Panels, stride: int, rows: int) -> Function:
    f, lanes, element = Function(f"tile_{rows}"), table.lanes, stored_type(layout.format)
    x, panel = f.parameter("x", F32.pointer), f.parameter("panel", U8.pointer)
    out = f.parameter("out", F32.pointer)
    columns = range(0, table.float_tile.panels * PANEL, lanes)
    sums = zeros(f, rows, len(columns), lanes)
    for start, count in pieces(f, layout.depth, 2):
        line = f.let("line", panel.pointing_to(element) + start * PANEL)
        for index in range(table.float_tile.panels):
            for ahead in range(0, count * PANEL * element.size, LINE):
                f.prefetch(line.pointing_to(U8) + (index * layout.panel_bytes + PREFETCH + ahead))
        for k in range(count):
            offsets = [(c // PANEL * layout.depth + k) * PANEL + c % PANEL for c in columns]
            weights = [widen(layout.format, (line + at).load(lanes)) for at in offsets]
            add_outer_product(
                f, sums, [x[start + (r * layout.depth + k)] for r in range(rows)], weights
            )
    for row in range(rows):
        for total, column in zip(sums[row], columns, strict=True):
            f.store(out + (row * stride + column), total)
    return f


@dataclass(frozen=True)
class _Weights:
    """One block of a tile's weights, wherever they are read from."""

    limb: Callable[[int, int, int], Expr]  # (step, limb, vector)
    scale: Callable[[int], Expr]  # (vector)


@dataclass(frozen=True)
class _IntegerTiles:
    """Decode unpacks weights in registers. Prefill unpacks them once, and all its rows use that."""

    table: Table
    layout: Panels
    format: Grouped
    stride: int

    @property
    def columns(self) -> range:
        """Where each vector of a tile starts."""
        return range(0, self.table.integer_tile.panels * PANEL, self.table.lanes)

    @property
    def limbs(self) -> int:
        return len(self.table.dot.limbs(U32(0), self.format.bits))

    @property
    def staged_bytes(self) -> int:
        """A staged block is its limbs, step by step, and then its float32 scales."""
        return (self.limbs * STEPS + 1) * self.table.integer_tile.panels * LINE

    def emit(
        self,
        f: Function,
        x: Expr,
        rows: Expr,
        weights: Expr,
        columns: Expr,
        out: Expr,
        staging: Expr,
    ) -> None:
        tile, blocks = self.table.integer_tile, self.layout.blocks
        row_bytes = Q8.row_bytes(self.layout.depth)
        stages = -(-blocks // (STAGING_BYTES // self.staged_bytes))
        stage = -(-blocks // stages)
        with f.loop("i", 0, rows * self.stride, self.table.lanes) as i:
            f.store(out + i, F32.x(self.table.lanes)(0))

        staged = f.let("staged", I64(0))
        with f.when(rows >= STAGING_TILES * tile.rows):
            f.set(staged, rows - rows % tile.rows)
            unpack_stage, staged_tile = self._unpack(), self._staged_tile()
            with f.loop("first", 0, blocks, stage) as first:
                count = f.let("count", minimum(stage, blocks - first))
                with f.loop("column", 0, columns, tile.panels * PANEL) as column:
                    panel = f.let("panel", weights + column // PANEL * self.layout.panel_bytes)
                    f.call(unpack_stage, panel, first, count, staging)
                    with f.loop("row", 0, staged, tile.rows) as row:
                        records = x + row * row_bytes + first * RECORD.itemsize
                        f.call(
                            staged_tile, records, out + row * self.stride + column, staging, count
                        )

        with f.loop("column", 0, columns, tile.panels * PANEL) as column:
            panel = f.let("panel", weights + column // PANEL * self.layout.panel_bytes)
            for start, size in tiles(
                f, rows - staged, (tile.rows, *(n for n in (4, 2, 1) if n < tile.rows))
            ):
                row = f.let("row", staged + start)
                target = out + row * self.stride + column
                f.call(self._packed_tile(size), x + row * row_bytes, target, panel)

    def _packed_tile(self, rows: int) -> Function:
        f = Function(f"packed_tile_{rows}_{self.format.name}")
        x, out = f.parameter("x", U8.pointer), f.parameter("out", F32.pointer)
        panel = f.parameter("panel", U8.pointer)
        self._tile(f, rows, x, out, self.layout.blocks, partial(self._packed, f, panel))
        return f

    def _staged_tile(self) -> Function:
        f = Function(f"staged_tile_{self.format.name}")
        x, out = f.parameter("x", U8.pointer), f.parameter("out", F32.pointer)
        staging, count = f.parameter("staging", U8.pointer), f.parameter("count", I64)

        def weights(block: Expr) -> _Weights:
            places = self._staged(f, staging, block)
            return _Weights(
                lambda step, limb, vector: places.limb(step, limb, vector).load(self.table.lanes),
                lambda vector: places.scale(vector).load(self.table.lanes),
            )

        self._tile(f, self.table.integer_tile.rows, x, out, count, weights)
        return f

    def _unpack(self) -> Function:
        f = Function(f"unpack_{self.format.name}")
        panel, first = f.parameter("panel", U8.pointer), f.parameter("first", I64)
        count, staging = f.parameter("count", I64), f.parameter("staging", U8.pointer)
        with f.loop("block", 0, count) as block:
            source, target = self._packed(f, panel, first + block), self._staged(f, staging, block)
            for vector in range(len(self.columns)):
                for limb in range(self.limbs):
                    for step in range(STEPS):
                        f.store(target.limb(step, limb, vector), source.limb(step, limb, vector))
                f.store(target.scale(vector), source.scale(vector))
        return f

    def _packed(self, f: Function, panel: Expr, block: Expr) -> _Weights:
        """A block's weights, unpacked from their panels."""
        lanes, format, columns = self.table.lanes, self.format, self.columns
        addresses = []
        for index in range(self.table.integer_tile.panels):
            addresses.append(
                block_address(f, format, panel + index * self.layout.panel_bytes, block)
            )
            for ahead in range(0, panels.SCALE_BYTES + panels.block_bytes(format), LINE):
                f.prefetch(addresses[-1][1] + (PREFETCH + ahead))

        def limb(step: int, limb: int, vector: int) -> Expr:
            index, lane = divmod(columns[vector], PANEL)
            first = addresses[index][1] + lane * STEP
            codes = unpack(format, step, lambda at: (first + at).pointing_to(U32).load(lanes))
            return self.table.dot.limbs(codes, format.bits)[limb]

        def scale(vector: int) -> Expr:
            index, lane = divmod(columns[vector], PANEL)
            # The dot product scales codes up to a byte, and a power of two undoes that exactly.
            return from_f16((addresses[index][0] + lane).load(lanes)) * 2.0 ** (format.bits - 8)

        return _Weights(limb, scale)

    def _staged(self, f: Function, staging: Expr, block: Expr) -> _Weights:
        """The addresses of a staged block's weights."""
        words = f.let("words", (staging + block * self.staged_bytes).pointing_to(U32))
        columns, width = self.columns, self.columns.stop
        return _Weights(
            lambda step, limb, vector: words + ((limb * STEPS + step) * width + columns[vector]),
            lambda vector: words.pointing_to(F32) + (self.limbs * STEPS * width + columns[vector]),
        )

    def _tile(
        self,
        f: Function,
        rows: int,
        x: Expr,
        out: Expr,
        blocks: Expr | int,
        read: Callable[[Expr], _Weights],
    ) -> None:
        """out += the products of some blocks."""
        lanes, vectors = self.table.lanes, len(self.columns)
        row_bytes = Q8.row_bytes(self.layout.depth)
        places = {
            (row, vector): out + (row * self.stride + column)
            for row in range(rows)
            for vector, column in enumerate(self.columns)
        }
        # Beside the integer sums, the weights and three spare, the float sums may not fit.
        fit = 2 * len(places) + vectors + 3 <= self.table.registers
        held = {at: f.let("acc", place.load(lanes)) for at, place in places.items() if fit}
        with f.loop("block", 0, blocks) as block:
            weights, record = read(block), f.let("record", x + block * RECORD.itemsize)
            fields = [record_fields(record + row * row_bytes) for row in range(rows)]

            def activations(step: int, row: int) -> Expr:
                return U32.x(lanes)(fields[row][0].pointing_to(U32)[step])

            sums = self.table.dot(
                f, Block(self.format.bits, rows, vectors, weights.limb, activations)
            )
            scales = [f.let("scale", weights.scale(vector)) for vector in range(vectors)]
            for (row, vector), place in places.items():
                _, scale, offset = fields[row]
                if vector == 0:
                    pair = [f.let("x_field", F32.x(lanes)(value)) for value in (scale, offset)]
                term = fma(sums[row, vector].to(F32), *pair)
                if fit:
                    f.set(held[row, vector], fma(term, scales[vector], held[row, vector]))
                    f.pin(held[row, vector])
                else:
                    f.store(place, fma(term, scales[vector], place.load(lanes)))
        for at, total in held.items():
            f.store(places[at], total)
