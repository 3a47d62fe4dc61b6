"""The GPU's attention over a paged KV cache, with an online softmax.

A work-group takes several *queries*, which are heads that share a KV head, in adjacent rows of one
sequence. So it reads each key and value once for all of them. It goes through the positions in
*spans*, with one position for each work-item:

1. Each work-item scores its position for every query.
2. A team of work-items for each query raises its peak, and turns its scores into weights.
3. Each work-item adds weighted values to its columns of every query's sums.

With few rows, the spans are dealt out to several work-groups, the *splits*. `MergeSplits` follows.
"""

import operator
from dataclasses import dataclass
from functools import reduce

from lmcast.ir.paged import Attention
from lmcast.ir.tensor import Tensor
from lmcast.kernels.arithmetic import LOG2_E, maximum, minimum
from lmcast.kernels.gpu.cache import Cache
from lmcast.kernels.gpu.group import KernelSpec, WorkGroup, power_of_two_below
from lmcast.kernels.gpu.layout import VECTOR, WORD, TileLayout
from lmcast.kernels.gpu.ops import FEW_ROWS, PEAK, SPLITS, TOTAL, USED, MergeSplits
from lmcast.kernels.gpu.pointer import Pointer
from lmcast.kernels.gpu.strip import Strip, by_column
from lmcast.kernels.gpu.tables import GpuTable
from lmcast.kernels.language.expression import F32, I64, Expr, Operand, ceil_div, where

# The peak before any score, and the score of a position that a row cannot see, whose weight is 0.
_NO_PEAK, _MASKED = -1e30, -2e30

# The most sums that a work-item holds, and the most queries that they are for.
_MOST_SUMS, _MOST_QUERIES = 64, 16


@dataclass(frozen=True)
class _Shape:
    """How an attention is divided among work-groups and work-items."""

    heads: int  # the query heads of a work-group
    rows: int  # the most rows of a work-group
    query_size: int  # the floats of a query in shared memory, with its padding
    words: int  # of each value that a work-item reads
    columns: int  # the work-items side by side across a value; the others take other positions
    parts: int  # the work-groups side by side across a value, if it is too wide for one

    @property
    def queries(self) -> int:
        return self.heads * self.rows

    @property
    def unrolled(self) -> int:
        """How many turns of an inner loop have their loads in flight, as far as registers allow."""
        return 4 if self.queries <= 4 else 2 if self.queries <= 8 else 1

    @classmethod
    def of(cls, tensor: Tensor, table: GpuTable, is_decode: bool) -> "_Shape | None":
        """Return the shape with the most queries that fit, or None if not even one does."""
        operands, size = Attention.operands(tensor), table.group_size
        keys, values = TileLayout.of(operands.keys), TileLayout.of(operands.values)
        query_size = -(-keys.value_words * keys.per_word // VECTOR) * VECTOR
        words = min(values.run, max(1, (8 if is_decode else 4) // values.per_word))
        across = -(-(tensor.dim(2) - USED - 1) // (words * values.per_word))
        lanes = words * values.per_word
        # Shared memory holds the queries and their scores, the sums of one, and a reduction.
        room = table.limits.shared_bytes // WORD - (lanes + 1) * size - 2 * _MOST_QUERIES
        most = min(_MOST_QUERIES, _MOST_SUMS // lanes, size, room // (query_size + size + 32))
        if most < 1:
            return None
        group = operands.queries.dim(1) // operands.keys.dim(1)
        heads = max(count for count in range(1, most + 1) if group % count == 0)
        rows = 1 if is_decode else most // heads
        return cls(heads, rows, query_size, words, min(across, size), -(-across // size))


def attention_refusal(tensor: Tensor, table: GpuTable) -> str | None:
    """Return the reason why these kernels cannot compute an attention, or None if they can."""
    fits = all(_Shape.of(tensor, table, is_decode) for is_decode in (True, False))
    return None if fits else "its heads are too wide for the GPU's shared memory"


def attention_kernel(spec: KernelSpec, is_decode: bool) -> WorkGroup:
    """Return the kernel for a `SplitAttention`, either for up to `FEW_ROWS` rows or for more."""
    (tensor,) = spec.region.tensors
    shape, operands = _Shape.of(tensor, spec.table, is_decode), Attention.operands(tensor)
    assert shape
    splits, head_runs = SPLITS if is_decode else 1, tensor.dim(1) // shape.heads
    g = WorkGroup("attention", spec, head_runs * shape.parts * splits)
    first_head = g.let("first_head", g.x % head_runs * shape.heads)
    part = g.let("part", g.x // head_runs % shape.parts)
    split = g.let("split", g.x // (head_runs * shape.parts))
    count = _run_of_rows(g, operands.slots, shape.rows)
    first, last = _union_of_bounds(g, tensor, count)
    start = g.let("start", first // operands.keys.dim(2) * operands.keys.dim(2))
    used = g.let("used", minimum(splits, maximum(1, ceil_div(last + 1 - start, g.size))))
    with g.when(split >= used):
        g.returns()

    state = _Softmax(g, tensor, shape, count)
    state.load_queries(first_head)
    kv_head = g.let("kv_head", first_head // (tensor.dim(1) // operands.keys.dim(1)))
    with g.loop("span", start + split * g.size, last + 1, splits * g.size) as span:
        g.barrier()
        state.score(kv_head, minimum(maximum(span + g.item, first), last))
        g.barrier()
        state.weigh(span)
        g.barrier()
        state.add_values(
            kv_head, part, span, maximum(span, first), minimum(span + g.size, last + 1)
        )
    result = g.row(tensor, split * FEW_ROWS + g.y) + first_head * tensor.dim(2)
    state.store(g.pointer("result", result), part, used)
    return g


def _run_of_rows(g: WorkGroup, slots: Tensor, most: int) -> Expr:
    """Return how many rows from `g.y` this work-group takes, and end it if another takes `g.y`.

    A run of rows ends with its sequence, and at each multiple of `most`.
    """
    count = g.let("count", I64(1))
    if most == 1:
        return count
    slot, stop = g.index(slots, g.y), g.let("stop", minimum((g.y // most + 1) * most, g.rows))
    next_slot = g.row(slots, minimum(g.y + count, stop - 1))[0].to(I64)
    with g.repeat_while((g.y + count < stop) & next_slot.equals(slot)):
        g.set(count, count + 1)
    follows = (g.y % most > 0) & g.index(slots, maximum(g.y - 1, 0)).equals(slot)
    count = g.uniform("count", where(follows, 0, count))
    with g.when(count.equals(0)):
        g.returns()
    return count


def _bounds(g: WorkGroup, tensor: Tensor, row: Expr) -> tuple[Expr, Expr]:
    """Return the first and the last position that a row sees."""
    operands, op = Attention.operands(tensor), tensor.op
    assert isinstance(op, Attention)
    last = g.index(operands.positions, row)
    first = maximum(last + 1 - op.window, 0) if op.window else I64(0)
    if operands.firsts:
        first = maximum(first, g.index(operands.firsts, row))
    return g.let("first", first), last


def _union_of_bounds(g: WorkGroup, tensor: Tensor, count: Expr) -> tuple[Expr, Expr]:
    """Return the first and the last position that any of the rows sees, or else 0 and −1."""
    lowest, highest = g.let("lowest", I64(0)), g.let("highest", I64(-1))
    with g.loop("row", g.y, g.y + count) as row:
        first, last = _bounds(g, tensor, row)
        with g.when(first <= last):
            g.set(lowest, where(highest < 0, first, minimum(lowest, first)))
            g.set(highest, maximum(highest, last))
    return g.uniform("lowest", lowest), g.uniform("highest", highest)


class _Softmax:
    """A work-group's running softmax. Query number q is head q mod `heads` of row q ÷ `heads`."""

    def __init__(self, g: WorkGroup, tensor: Tensor, shape: _Shape, count: Expr) -> None:
        self._g, self._tensor, self._shape, self._count = g, tensor, shape, count
        operands = Attention.operands(tensor)
        self._keys, self._values = (
            Cache(g, x, tensor, g.y) for x in (operands.keys, operands.values)
        )
        self._lanes = shape.words * self._values.layout.per_word
        self._team = team = power_of_two_below(g.size // shape.queries)
        self._pitch = g.size + team % 32  # so that the teams use different banks
        self._queries = g.shared("queries", F32, shape.queries * shape.query_size)
        self._scores = g.shared("scores", F32, shape.queries * self._pitch)
        self._rescales = g.shared("rescales", F32, shape.queries)
        self._query = g.let("query", g.item // team)  # that of this work-item's team, if it exists
        self._first, self._last = _bounds(g, tensor, self._row_of(self._query))
        self._peak, self._total = g.let("peak", F32(_NO_PEAK)), g.let("total", F32(0.0))
        self._sums = [
            [g.let("sum", F32(0.0)) for _ in range(self._lanes)] for _ in range(shape.queries)
        ]

    def _row_of(self, query: Expr) -> Expr:
        """Return a query's row. The queries that are left over repeat the last row."""
        return self._g.y + minimum(query // self._shape.heads, self._count - 1)

    def load_queries(self, first_head: Expr) -> None:
        g, shape, op = self._g, self._shape, self._tensor.op
        assert isinstance(op, Attention)
        queries = Attention.operands(self._tensor).queries
        size = queries.dim(2)
        with g.shared_loop("i", shape.queries * shape.query_size) as i:
            query, column = i // shape.query_size, i % shape.query_size
            head = g.row(queries, self._row_of(query)) + (first_head + query % shape.heads) * size
            value = head[minimum(column, size - 1)] * (op.scale * LOG2_E)
            g.set(self._queries[i], where(column < size, value, 0.0))

    def score(self, kv_head: Expr, position: Expr) -> None:
        g, shape, layout = self._g, self._shape, self._keys.layout
        key = self._keys.find(kv_head, g.let("position", position))
        scores = [g.let("score", F32(0.0)) for _ in range(shape.queries)]
        g.unroll(shape.unrolled)
        with g.loop("word", 0, layout.value_words, layout.run) as word:
            values = key.read(word, layout.run)
            count = min(len(values), VECTOR)
            for query, score in enumerate(scores):
                at = self._queries + (word * layout.per_word + query * shape.query_size)
                factors = [q for i in range(0, len(values), count) for q in g.load(at + i, count)]
                g.set(score, reduce(operator.add, map(operator.mul, factors, values), score))
        for query, score in enumerate(scores):
            g.set(self._scores[g.item + query * self._pitch], score)

    def weigh(self, span: Expr) -> None:
        """Replace each score with its weight, and publish how much each query's sums shrink."""
        g, team, exists = self._g, self._team, self._query < self._shape.queries
        scores, member = self._scores + self._query * self._pitch, g.item % team
        highest = g.let("highest", self._peak)
        with g.when(exists), g.loop("i", member, g.size, team) as i:
            is_seen = (span + i >= self._first) & (span + i <= self._last)
            score = g.let("score", where(is_seen, scores[i], _MASKED))
            g.set(scores[i], score)
            g.set(highest, maximum(highest, score))
        peak = g.reduce("new_peak", highest, maximum, team)
        rescale = g.let("rescale", g.builtin("exp2", F32, self._peak - peak))
        g.set(self._peak, peak)
        g.set(self._total, self._total * rescale)
        with g.when(exists):
            with g.loop("i", member, g.size, team) as i:
                weight = g.let("weight", g.builtin("exp2", F32, scores[i] - peak))
                g.set(scores[i], weight)
                g.set(self._total, self._total + weight)
            with g.when(member.equals(0)):
                g.set(self._rescales[self._query], rescale)

    def add_values(self, kv_head: Expr, part: Expr, span: Expr, start: Expr, stop: Expr) -> None:
        """Add the values from `start` to `stop`, over which the slices of work-items take turns."""
        g, shape = self._g, self._shape
        for query, sums in enumerate(self._sums):
            rescale = g.let("rescale", self._rescales[query])
            for total in sums:
                g.set(total, total * rescale)
        slice, slices = g.item // shape.columns, g.size // shape.columns
        word = g.let("word", (part * shape.columns + g.item % shape.columns) * shape.words)
        with g.when((slice < slices) & (word < self._values.layout.value_words)):
            stop = g.let("stop", stop)
            g.unroll(shape.unrolled)
            with g.loop("position", start + slice, stop, slices) as position:
                values = self._values.find(kv_head, position).read(word, shape.words)
                for query, sums in enumerate(self._sums):
                    weight = g.let("weight", self._scores[position - span + query * self._pitch])
                    for total, value in zip(sums, values, strict=True):
                        g.set(total, total + weight * value)

    def store(self, result: Pointer, part: Expr, used: Expr) -> None:
        """Add up the slices, and store each query's sums, peak and total."""
        g, shape, tensor = self._g, self._shape, self._tensor
        size, width = tensor.dim(2) - USED - 1, shape.columns * self._lanes

        def head_of(query: Operand) -> Pointer:
            return result + (
                query // shape.heads * tensor.width + query % shape.heads * tensor.dim(2)
            )

        total = g.reduce("query_total", self._total, operator.add, self._team)
        is_leader = (g.item % self._team).equals(0) & part.equals(0)
        with g.when(is_leader & (self._query < self._count * shape.heads)):
            for index, value in ((PEAK, self._peak), (TOTAL, total), (USED, used.to(F32))):
                g.set(head_of(self._query)[size + index], value)

        kept = g.array("kept", F32, shape.queries * self._lanes)
        for index, value in enumerate(value for sums in self._sums for value in sums):
            g.set(kept[index], value)
        partial = g.shared("slice_sums", F32, g.size * self._lanes)
        g.unroll(shape.queries)  # so that the sums stay in registers
        with g.loop("query", 0, shape.queries) as query:
            g.barrier()
            for lane in range(self._lanes):
                g.set(partial[g.item * self._lanes + lane], kept[query * self._lanes + lane])
            g.barrier()
            with (
                g.shared_loop("column", width) as column,
                g.when((query < self._count * shape.heads) & (part * width + column < size)),
            ):
                value = g.let("value", F32(0.0))
                with g.loop("i", column, g.size // shape.columns * width, width) as i:
                    g.set(value, value + partial[i])
                g.set(head_of(query)[part * width + column], value)


@by_column
def merge_splits(s: Strip, tensor: Tensor, column: Expr) -> Expr:
    """Return one column of an attention's result. A row that saw nothing gives zeros."""
    assert isinstance(tensor.op, MergeSplits)
    g, (splits, sinks), width = s.g, MergeSplits.operands(tensor), tensor.dim(2)
    size, index = splits.dim(2) - USED - 1, column % width
    head = g.pointer("head", s.row(splits) + column // width * splits.dim(2))
    pitch = FEW_ROWS * splits.width
    stop = g.let("stop", head[size + USED].to(I64) * pitch)
    sink = g.let("sink", s.row(sinks)[column // width] * LOG2_E if sinks else F32(_MASKED))
    peak = g.let("peak", sink)
    g.unroll(4)
    with g.loop("at", 0, stop, pitch) as at:
        g.set(peak, maximum(peak, head[at + size + PEAK]))
    total, value = g.let("total", g.builtin("exp2", F32, sink - peak)), g.let("value", F32(0.0))
    g.unroll(4)
    with g.loop("at", 0, stop, pitch) as at:
        weight = g.let("weight", g.builtin("exp2", F32, head[at + size + PEAK] - peak))
        g.set(total, total + weight * head[at + size + TOTAL])
        g.set(value, value + weight * head[at + index])
    if tensor.op.is_partial:
        statistic = where(index.equals(size + TOTAL), total, where(total > 0.0, peak, 0.0))
        return where(index < size, value, statistic)
    return value / where(total > 0.0, total, 1.0)
