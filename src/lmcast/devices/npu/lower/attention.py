"""Emits attention. A tile has some rows of one KV head's queries, and keeps an online softmax.

The loop runs over a list of the pool indices that any row of the pass attends to, of whatever
sequence, and each row's bounds say which part of that list is its own. So the loop's count and its
addresses come from the state table, and from nothing else.
"""

import math

from lmcast.devices.addresses import Addressing
from lmcast.devices.npu.constants import Packing
from lmcast.devices.npu.isa import Function as F
from lmcast.devices.npu.lower.kernel_pass import KernelPass
from lmcast.devices.npu.precision import finest
from lmcast.devices.npu.stream import BoxView, ListSlice, Pattern
from lmcast.devices.npu.table import IndexList
from lmcast.formats import Paged
from lmcast.ir.paged import Attention, PartialAttention
from lmcast.ir.tensor import Tensor

# Masked scores lie far below the first peak, so that a row which sees nothing sums to zero.
_FIRST_PEAK, _MASKED = -1e30, -3e38

# The precision is chosen for a cache of this many positions.
_TYPICAL_LENGTH = 128


def attend(part: KernelPass, op: Tensor) -> None:
    """Emit one pass of attention, and store its result."""
    assert isinstance(op.op, Attention)
    s, t, row, column = part.stream, part.tiling, part.row, part.column
    operands = Attention.operands(op)
    q, caches, kv_heads = operands.queries, (operands.keys, operands.values), operands.keys.dim(1)
    # The tiling counts the result's columns. A partial result has two more in each head.
    size, stored_size, pitch, step = q.dim(2), op.dim(2), op.width // kv_heads, t.depth
    count = t.rows * t.columns // stored_size  # queries in a tile
    format = operands.keys.format
    assert isinstance(format, Paged)
    packing = Packing.of(format.element, s.chip.matrix.weights)
    assert packing
    macs = 2 * s.allocation.capacity.of(op) * q.width * _TYPICAL_LENGTH
    type = finest(s.chip, macs, 4 * kv_heads * size * _TYPICAL_LENGTH, is_float=True)
    index_list = IndexList("attention", Addressing.of(op), t.down * t.rows, row, step)
    by_kv_head = Pattern(t.down, t.across, step, 2 * size, across_size=2 * size)

    def by_query(head_size: int) -> tuple[int, Pattern]:
        """Return the first byte and the pattern of the tiles' queries, or of their results."""
        first, width, apart = (4 * n // stored_size * head_size for n in (column, t.columns, pitch))
        return first, Pattern(t.down, t.across, t.rows, width, t.rows, 0, apart)

    def shape(length: int) -> tuple[int, int, int]:
        return 1, count, length

    def matrix(length: int) -> BoxView:
        return BoxView(s.new_box(4 * count * length), (0, length, 1))

    def per_query() -> BoxView:
        return BoxView(s.new_box(4 * count), (0, 1, 0))

    result = matrix(size)
    s.load(s.allocation.area(q), row, *by_query(size), result.box)
    s.map(F.SCALE, shape(size), result, result, p=op.op.scale)
    queries, bounds = s.convert(result.box, count, size, type), s.new_box(8 * t.rows)
    s.load(s.bounds(index_list), 0, 0, Pattern(t.down, t.across, t.rows, 8, t.rows), bounds)
    # `partial` holds a turn's largest score, and later its sum. `rescale` applies the new peak.
    peak, total, partial, rescale = (per_query() for _ in range(4))
    s.map(F.FILL, shape(size), result)
    s.map(F.FILL, shape(1), total)
    s.map(F.FILL, shape(1), peak, p=_FIRST_PEAK)

    keys, values, scores = s.new_box(2 * step * size), s.new_box(2 * step * size), matrix(step)
    with s.repeat(s.table_entry(index_list)):
        for cache, box in zip(caches, (keys, values), strict=True):
            listed = ListSlice(s.table_entry(index_list), 0, step)
            s.load(s.allocation.area(cache), 0, column // pitch * 2 * size, by_kv_head, box, listed)
        s.multiply((count, step, size), (queries, type), (keys, packing), scores.box, adds=False)
        by_row = BoxView(scores.box, (count // t.rows * step, step, 1))
        s.map(
            F.MASK,
            (t.rows, count // t.rows, step),
            by_row,
            by_row,
            BoxView(bounds, (2, 0, 0)),
            _MASKED,
        )
        s.map(F.LARGEST, shape(step), partial, scores)
        s.map(F.MAX, shape(1), partial, partial, peak)
        s.map(F.EXP, shape(1), rescale, peak, partial)
        s.map(F.SCALE, shape(1), peak, partial, p=1)
        s.map(F.EXP, shape(step), scores, scores, partial)
        s.map(F.SUM, shape(step), partial, scores)
        s.map(F.MUL, shape(1), total, total, rescale)
        s.map(F.ADD, shape(1), total, total, partial)
        s.map(F.MUL, shape(size), result, result, rescale)
        weights = s.convert(scores.box, count, step, type)
        s.multiply(
            (count, size, step),
            (weights, type),
            (values, packing),
            result.box,
            adds=True,
            transposed=True,
        )
    if isinstance(op.op, PartialAttention):
        s.arena.free(keys, values, scores.box, weights, queries)
        sums, result = result, matrix(stored_size)
        s.map(F.DIVIDE, shape(1), partial, total, total)  # 0 for a row that sees nothing, else 1
        s.map(F.MUL, shape(1), peak, peak, partial)
        s.map(F.SCALE, shape(size), result, sums, p=1)
        s.map(F.SCALE, shape(1), result._replace(start=size), peak, p=math.log2(math.e))
        s.map(F.SCALE, shape(1), result._replace(start=size + 1), total, p=1)
    else:
        s.map(F.DIVIDE, shape(size), result, result, total)
    s.save(s.allocation.area(op), row, *by_query(stored_size), result.box)
