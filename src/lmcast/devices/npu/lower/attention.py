"""A tile has some rows of one KV head's queries, and a running softmax over a list of cells.

The list holds all that the pass's rows see, of whatever sequence, and bounds say which part of it
is each row's. So the loop's count and its addresses come from the state table, and nothing else.
"""

from lmcast.devices.addresses import Addressing
from lmcast.devices.npu.isa import Function as F
from lmcast.devices.npu.lower.tiling import Tiling
from lmcast.devices.npu.precision import finest
from lmcast.devices.npu.stream import Listed, Pattern, Stream, View
from lmcast.devices.npu.table import Listing
from lmcast.ir.paged import Attention
from lmcast.ir.tensor import Tensor

# Masked scores lie far below the first peak, so that a row which sees nothing sums to zero.
_FIRST_PEAK, _MASKED = -1e30, -3e38

# The positions by which the precision is chosen.
_TYPICAL = 128


def attention_pass(s: Stream, op: Tensor, t: Tiling, row: int, column: int) -> None:
    assert isinstance(op.op, Attention)
    q, *caches = op.inputs[:3]
    size, pitch, cells = op.dim(2), op.width // caches[0].dim(1), t.depth
    count = t.rows * t.columns // size  # queries in a tile
    macs = 2 * s.homes.capacity.of(op) * op.width * _TYPICAL
    type = finest(s.chip, macs, 4 * caches[0].dim(1) * size * _TYPICAL, is_float=True)
    listing = Listing("attention", Addressing.of(op), t.down * t.rows, row, cells)
    own = Pattern(t.down, t.across, t.rows, 4 * t.columns, t.rows, 0, 4 * pitch)
    heads = Pattern(t.down, t.across, cells, 2 * size, across_size=2 * size)

    def each(length: int) -> tuple[int, int, int]:
        return 1, count, length

    def matrix(length: int) -> View:
        return View(s.take(4 * count * length), (0, length, 1))

    def numbers() -> View:
        return View(s.take(4 * count), (0, 1, 0))

    result = matrix(size)
    s.load(s.homes.area(q), row, 4 * column, own, result.box)
    s.map(F.SCALE, each(size), result, result, p=op.op.scale)
    queries, bounds = s.convert(result.box, count, size, type), s.take(8 * t.rows)
    s.load(s.bounds(listing), 0, 0, Pattern(t.down, t.across, t.rows, 8, t.rows), bounds)
    peak, total, top, fade = (numbers() for _ in range(4))
    s.map(F.FILL, each(size), result)
    s.map(F.FILL, each(1), total)
    s.map(F.FILL, each(1), peak, p=_FIRST_PEAK)

    keys, values, scores = s.take(2 * cells * size), s.take(2 * cells * size), matrix(cells)
    with s.repeat(s.entry(listing)):
        for cache, box in zip(caches, (keys, values), strict=True):
            listed = Listed(s.entry(listing), 0, cells)
            s.load(s.homes.area(cache), 0, column // pitch * 2 * size, heads, box, listed)
        s.multiply((count, cells, size), (queries, type), (keys, None), scores.box, adds=False)
        by_row = View(scores.box, (count // t.rows * cells, cells, 1))
        s.map(
            F.MASK,
            (t.rows, count // t.rows, cells),
            by_row,
            by_row,
            View(bounds, (2, 0, 0)),
            _MASKED,
        )
        s.map(F.LARGEST, each(cells), top, scores)
        s.map(F.MAX, each(1), top, top, peak)
        s.map(F.EXP, each(1), fade, peak, top)
        s.map(F.SCALE, each(1), peak, top, p=1)
        s.map(F.EXP, each(cells), scores, scores, top)
        s.map(F.SUM, each(cells), top, scores)
        s.map(F.MUL, each(1), total, total, fade)
        s.map(F.ADD, each(1), total, total, top)
        s.map(F.MUL, each(size), result, result, fade)
        shares = s.convert(scores.box, count, cells, type)
        s.multiply(
            (count, size, cells),
            (shares, type),
            (values, None),
            result.box,
            adds=True,
            transposed=True,
        )
    s.map(F.DIVIDE, each(size), result, result, total)
    s.save(s.homes.area(op), row, 4 * column, own, result.box)
