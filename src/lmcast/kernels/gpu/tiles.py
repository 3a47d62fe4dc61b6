"""The GPU's matmul for many rows, which is bound by arithmetic.

A work-group computes a *tile* of 64 outputs, for as many rows as half its work-items. It goes along
the depth one *stage* at a time: it copies the activations and the unpacked weights into shared
memory, and then each work-item adds to its 4 × 8 sums. For experts, a work-group takes one expert,
and gathers the slots that choose it into such tiles.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product

from lmcast.formats import BlockedInt8, Grouped, Plain
from lmcast.formats.activations import BLOCK
from lmcast.formats.panels import QUAD, QUADS, parts
from lmcast.ir.graph import clusters
from lmcast.ir.ops import Product
from lmcast.ir.tensor import Tensor
from lmcast.kernels.arithmetic import minimum
from lmcast.kernels.gpu.cluster import ABSENT, Cluster
from lmcast.kernels.gpu.group import ALL_ROWS, KernelSpec, WorkGroup
from lmcast.kernels.gpu.layout import RECORD, RECORD_SCALE, VECTOR
from lmcast.kernels.gpu.matvec import part_quads, part_sum
from lmcast.kernels.gpu.pointer import Pointer
from lmcast.kernels.gpu.weights import PanelReader, signed_bytes, signed_floor
from lmcast.kernels.language.expression import F32, I32, I64, U32, Expr, Type, ceil_div, where

_WIDTH = 64  # the outputs in a tile
_ROWS, _COLUMNS = VECTOR, 2 * VECTOR  # of one work-item
_ACROSS = _WIDTH // _COLUMNS  # the work-items across a tile

# A stage of floats is this deep, so that it fits the 16 KiB that every GPU has. One of rounded
# activations is a block.
_FLOAT_DEPTH = 16


@dataclass(frozen=True)
class _Tile:
    """A tile that a work-group is computing. Each of its rows is one slot of a step's row."""

    g: WorkGroup
    cluster: Cluster
    choice: Expr  # the matrix
    first: Expr  # the first output
    count: Expr  # the rows that exist
    number: Callable[[Expr], Expr]  # from a row of the tile to the step's row × slots + slot

    def row_and_slot(self, index: Expr) -> tuple[Expr, Expr]:
        """Return what a row of the tile stands for. Those past the end repeat the last."""
        number = self.g.let("number", self.number(minimum(index, self.count - 1)))
        return number // self.cluster.slots, number % self.cluster.slots

    def reader(self, matrix: Tensor, column: Expr) -> PanelReader:
        """Return a reader of a column's weights. Those past the end repeat the last."""
        output = minimum(self.first + column, self.cluster.outputs.stop - 1)
        return PanelReader.of(self.g, matrix, self.cluster.weights_row(self.choice, output))


def tile_kernel(spec: KernelSpec) -> WorkGroup:
    """Return the kernel for many rows."""
    found = [Cluster(region, spec.piece) for region in clusters(spec.region)]
    counts = [(len(c.matrices) + c.may_be_absent) * -(-len(c.outputs) // _WIDTH) for c in found]
    rows_per_group = ALL_ROWS if found[0].stack else _height(spec.table.group_size)
    g = WorkGroup("matmul", spec, sum(counts), rows_per_group)
    for cluster, x in g.divided(found, counts):
        across = -(-len(cluster.outputs) // _WIDTH)
        first = g.let("first", x % across * _WIDTH + cluster.outputs.start)
        index = x // across + cluster.matrices.start
        choice = g.let("choice", where(index < cluster.matrices.stop, index, ABSENT))
        with _tiles(g, cluster, choice) as (count, number):
            _compute(_Tile(g, cluster, choice, first, count, number))
    return g


def _height(group_size: int) -> int:
    return group_size // _ACROSS * _ROWS


@contextmanager
def _tiles(
    g: WorkGroup, cluster: Cluster, choice: Expr
) -> Iterator[tuple[Expr, Callable[[Expr], Expr]]]:
    """Open a block for each of this work-group's tiles, and give its `count` and its `number`.

    To gather an expert's slots, each work-item looks through a run of all the slots. The counts of
    the runs before its own tell it where in the list its finds belong.
    """
    height = _height(g.size)
    if not cluster.stack:
        yield g.let("count", minimum(g.rows - g.y * height, height)), lambda i: g.y * height + i
        return
    share = g.let("share", ceil_div(g.rows * cluster.slots, g.size))

    @contextmanager
    def finds() -> Iterator[Expr]:
        stop = minimum((g.item + 1) * share, g.rows * cluster.slots)
        with g.loop("number", g.item * share, stop) as number:
            chosen = cluster.choice(g, number // cluster.slots, number % cluster.slots)
            with g.when(chosen.equals(choice)):
                yield number

    counts, numbers = g.shared("counts", I32, g.size), g.shared("numbers", I32, height)
    found, before, total = (g.let(name, I64(0)) for name in ("found", "before", "total"))
    with finds():
        g.set(found, found + 1)
    g.set(counts[g.item], found.to(I32))
    g.barrier()
    with g.loop("i", 0, g.size) as i:
        g.set(before, where(i.equals(g.item), total, before))
        g.set(total, total + counts[i].to(I64))
    total = g.uniform("total", total)
    with g.loop("start", 0, total, height) as start:
        place = g.let("place", before - start)
        with finds() as number:
            with g.when((place >= 0) & (place < height)):
                g.set(numbers[place], number.to(I32))
            g.set(place, place + 1)
        g.barrier()
        yield g.let("count", minimum(total - start, height)), lambda i: numbers[i].to(I64)
        g.barrier()


def _compute(tile: _Tile) -> None:
    """Compute each of the cluster's matmuls in turn, and then finish the work-item's outputs."""
    g, cluster = tile.g, tile.cluster
    results = {matmul: g.array("results", F32, _ROWS * _COLUMNS) for matmul in cluster.matmuls}
    for matmul, result in results.items():
        x, matrix = Product.factors(matmul)
        sums = [g.let("sum", F32(0.0)) for _ in range(_ROWS * _COLUMNS)]
        is_rounded = isinstance(x.format, BlockedInt8)
        stages = -(-matrix.width // (BLOCK if is_rounded else _FLOAT_DEPTH))
        with g.loop("stage", 0, where(tile.choice > ABSENT, I64(stages), 0)) as stage:
            (_stage_rounded if is_rounded else _stage_floats)(tile, matmul, stage)
            g.barrier()
            with g.when(_first_row(g) < tile.count):
                if isinstance(matrix.format, Grouped) and is_rounded:
                    _add_rounded(g, sums, matrix.format)
                else:
                    _add_floats(g, sums)
            g.barrier()
        for place, total in enumerate(sums):
            g.set(result[place], total)

    g.unroll(_ROWS * _COLUMNS)  # so that the results stay in registers
    with g.loop("at", 0, _ROWS * _COLUMNS) as at:
        index, column = _first_row(g) + at // _COLUMNS, at % _COLUMNS
        column = _first_column(g) + column // VECTOR * (_WIDTH // 2) + column % VECTOR
        output = g.let("output", tile.first + column)
        with g.when((index < tile.count) & (output < cluster.outputs.stop)):
            totals = {matmul: result[at] for matmul, result in results.items()}
            cluster.finish(g, totals, tile.choice, *tile.row_and_slot(index), output)


def _first_row(g: WorkGroup) -> Expr:
    return g.item // _ACROSS * _ROWS


def _first_column(g: WorkGroup) -> Expr:
    """Return where a work-item's columns start. It has a run in each half, to spread the banks."""
    return g.item % _ACROSS * VECTOR


def _xs(g: WorkGroup, element: Type, word: Expr | int) -> Pointer:
    """Return one word of a stage's activations, for each row of the tile."""
    height = _height(g.size)
    return g.shared("x_stage", element, _FLOAT_DEPTH * height) + word * height


def _ws(g: WorkGroup, element: Type, word: Expr | int) -> Pointer:
    """Return one word of a stage's weights, for each column of the tile."""
    return g.shared("w_stage", element, _FLOAT_DEPTH * _WIDTH) + word * _WIDTH


def _own_rows(g: WorkGroup, element: Type, word: Expr | int) -> list[Expr]:
    return g.load(_xs(g, element, word) + _first_row(g), VECTOR)


def _own_columns(g: WorkGroup, element: Type, word: Expr | int) -> list[Expr]:
    start = _ws(g, element, word) + _first_column(g)
    return g.load(start, VECTOR) + g.load(start + _WIDTH // 2, VECTOR)


def _stage_activations(
    tile: _Tile, matmul: Tensor, words: int, load: Callable[[Pointer, Expr], list[Expr]]
) -> None:
    """Copy so many words of each row to the stage. `load` gives four, from a row and an offset."""
    g, height = tile.g, _height(tile.g.size)
    with g.shared_loop("task", height * words // VECTOR) as task:
        index, word = task % height, g.let("word", task // height * VECTOR)
        row = tile.cluster.input(g, matmul, *tile.row_and_slot(index))
        for offset, value in enumerate(load(row, word)):
            g.set(_xs(g, value.type, word + offset)[index], value)


def _stage_floats(tile: _Tile, matmul: Tensor, stage: Expr) -> None:
    g, matrix, start = tile.g, Product.factors(matmul).weights, stage * _FLOAT_DEPTH
    depth = matrix.width
    _stage_activations(
        tile, matmul, _FLOAT_DEPTH, lambda row, k: g.floats(row, start + k, depth, _FLOAT_DEPTH)
    )
    with g.shared_loop("task", _WIDTH * _FLOAT_DEPTH // QUAD) as task:
        reader, k = tile.reader(matrix, task % _WIDTH), g.let("k", task // _WIDTH * QUAD)
        if isinstance(matrix.format, Plain):  # its panels are not padded along the depth
            values = [reader.floats(minimum(start + k + i, depth - 1))[0] for i in range(QUAD)]
        else:
            values = reader.weights(g.let("depth", start + k), QUAD)
        for offset, value in enumerate(values):
            g.set(_ws(g, F32, k + offset)[task % _WIDTH], value)


def _add_floats(g: WorkGroup, sums: list[Expr]) -> None:
    g.unroll(_FLOAT_DEPTH)
    with g.loop("k", 0, _FLOAT_DEPTH) as k:
        pairs = product(_own_rows(g, F32, k), _own_columns(g, F32, k))
        for total, (value, weight) in zip(sums, pairs, strict=True):
            g.set(total, total + value * weight)


def _stage_rounded(tile: _Tile, matmul: Tensor, block: Expr) -> None:
    """Stage each row's record, and each column's eight quads with its parts' steps and floors."""
    g, matrix = tile.g, Product.factors(matmul).weights
    assert isinstance(matrix.format, Grouped)
    _stage_activations(
        tile, matmul, RECORD, lambda row, word: g.load(row + (block * RECORD + word), VECTOR)
    )
    with g.shared_loop("task", _WIDTH * QUADS) as task:
        (weights,), quad = tile.reader(matrix, task % _WIDTH).block(block), task // _WIDTH
        g.set(_ws(g, U32, quad)[task % _WIDTH], signed_bytes(weights, quad))
    with g.shared_loop("task", _WIDTH * parts(matrix.format)) as task:
        (weights,), part = tile.reader(matrix, task % _WIDTH).block(block), task // _WIDTH
        g.set(_ws(g, F32, QUADS + 2 * part)[task % _WIDTH], weights.step(part))
        g.set(_ws(g, F32, QUADS + 2 * part + 1)[task % _WIDTH], signed_floor(weights, part))


def _add_rounded(g: WorkGroup, sums: list[Expr], format: Grouped) -> None:
    for part, quads in enumerate(part_quads(format)):
        dots = [g.let("dot", I32(0)) for _ in sums]
        g.unroll(len(quads))
        with g.loop("quad", quads.start, quads.stop) as quad:
            pairs = product(_own_rows(g, U32, quad), _own_columns(g, U32, quad))
            for dot, (codes, weights) in zip(dots, pairs, strict=True):
                g.set(dot, g.builtin("dot", I32, weights, codes, dot))
        rows = zip(*(_own_rows(g, F32, RECORD_SCALE + i) for i in range(3)), strict=True)
        columns = zip(*(_own_columns(g, F32, QUADS + 2 * part + i) for i in range(2)), strict=True)
        for total, dot, ((scale, *halves), (step, floor)) in zip(
            sums, dots, product(rows, columns), strict=True
        ):
            offset = floor * part_sum(format, halves, part)
            g.set(total, total + dot.to(F32) * (step * scale) + offset)
