"""The CPU's attention kernel: tiled, with an online softmax, over a paged KV cache.

A task handles one KV head for a *band* of adjacent rows. The query heads that share that KV head,
over the rows of one sequence, are the rows of two small matmuls: by the keys, and then by the
values.

Positions are cut into *KV splits* at fixed multiples of `KV_SPLIT`, as in flash decoding. Each
split gives each query a *partial*, which is its result before the softmax is normalised (see
`kv_split`). A query's partials are merged in the order of their positions.

The kernel has two phases. In a step with few rows, the first computes each split as a task of its
own and stores the partials, so that threads can share one long sequence; the second merges them. If
that leaves threads idle, as it does with few KV heads, the first phase also divides each KV head's
queries. In any other step it has no tasks, and the second phase computes the partials as it goes.
The arithmetic is the same either way, so results do not depend on the batch or on the threads.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from lmcast.bundle.manifest import Partials
from lmcast.ir.attention import LatentAttention, SinkAttention
from lmcast.ir.graph import Region
from lmcast.ir.paged import Attention, PartialAttention
from lmcast.kernels.arithmetic import LOG2_E, exp2, fma, maximum, minimum
from lmcast.kernels.cpu.cache import Cache
from lmcast.kernels.cpu.kernel import (
    Kernel,
    Phase,
    PhaseFunction,
    Task,
    band_for_threads,
)
from lmcast.kernels.cpu.kv_split import KV_SPLIT, MASKED, KvCaches, partials_function
from lmcast.kernels.cpu.loops import copy, pieces, tiles
from lmcast.kernels.cpu.strip import EmitOps, Strip
from lmcast.kernels.cpu.targets import InstructionTable
from lmcast.kernels.language.expression import F32, I64, Expr, ceil_div, where
from lmcast.kernels.language.function import Function

# In a step of up to this many rows, each row and each of its KV splits may be a task of its own.
FEW_ROWS = 8

# The stored partials take up to this many bytes, or those of one row at full context if more.
PARTIALS_BYTES = 4 << 20

# Larger steps give a task about this many queries, which share its reading of the cache.
QUERIES_PER_TASK = 96


def attention_kernel(region: Region, table: InstructionTable, emit_ops: EmitOps) -> Kernel:
    """Return the kernel for a region that is an attention and the row ops after it."""
    return _Attention(region, table, emit_ops).kernel()


class _Attention:
    """The generator of one attention kernel. `group` is the query heads for each KV head."""

    def __init__(self, region: Region, table: InstructionTable, emit_ops: EmitOps) -> None:
        self.region, self.table, self.emit_ops = region, table, emit_ops
        self.result = region.tensors[0]
        operands = Attention.operands(self.result)
        self.q, self.keys, self.values = operands.queries, operands.keys, operands.values
        self.firsts = operands.firsts
        self.positions, self.slots, self.tables = Attention.addresses(self.result)
        assert isinstance(self.result.op, Attention)
        window = self.result.op.window
        self.scale, self.window = self.result.op.scale, window
        keys, values = (Cache.of(cache, self.tables) for cache in (self.keys, self.values))
        op = self.result.op
        self.value_size = op.value_size if isinstance(op, LatentAttention) else values.head_size
        self.sinks = self.result.inputs[0] if isinstance(op, SinkAttention) else None
        self.caches = KvCaches(keys, values, self.value_size)
        self.kv_heads, self.size = keys.heads, keys.head_size
        self.group = self.q.dim(1) // self.kv_heads
        # The fewest queries that a task may get.
        self.least_queries = 2 if self.group > 2 and self.group % 2 == 0 else 1

        # The most KV splits that a row can touch. A window may start in the middle of one.
        positions = window or self.tables.width * keys.block_size
        self.partials = Partials(
            split_bytes=self.q.dim(1) * self.caches.partial_size * F32.size,
            split_positions=KV_SPLIT,
            most_splits=-(-positions // KV_SPLIT) + bool(window),
            rows=FEW_ROWS,
            most_bytes=PARTIALS_BYTES,
        )

        # A tile is sized so that two vectors of sums for each query take three quarters of the
        # registers. A band is sized so that its queries fill whole tiles.
        self.tile = table.registers * 3 // 8
        whole_tiles = math.lcm(self.group, self.tile) // self.group
        self.band = whole_tiles * -(-QUERIES_PER_TASK // (whole_tiles * self.group))

    def kernel(self) -> Kernel:
        # The workspace holds one tile's scores, a band's queries, and two partials for each query:
        # that of the current split, and the merged one.
        queries = self.band * self.group
        floats = self.tile * KV_SPLIT + queries * (self.size + 2 * self.caches.partial_size)
        phases = self._partials_phase(), self._result_phase()
        return Kernel("attention", phases, floats * F32.size, self.partials)

    def _division(self, f: PhaseFunction) -> tuple[Expr, Expr]:
        """Return into how many KV splits, and parts of the queries, the first phase cuts a head.

        It runs if there are few rows, several threads and something to cut, and the partials fit.
        Otherwise the splits are 0.
        """
        most = f.let("most", I64(0))
        with f.when((f.rows <= FEW_ROWS) & (f.threads > 1)), f.loop("row", 0, f.rows) as row:
            splits = ceil_div(self._end(f, row), KV_SPLIT) - self._first(f, row) // KV_SPLIT
            f.set(most, maximum(most, splits))
        fits = f.rows.equals(1) | (most * f.rows <= PARTIALS_BYTES // self.partials.split_bytes)
        has_idle_threads = most * f.rows * self.kv_heads < f.threads
        parts = f.let("parts", where(has_idle_threads, I64(self.group // self.least_queries), 1))
        return f.let("splits", where((most * parts > 1) & fits, most, 0)), parts

    def _end(self, f: PhaseFunction, row: Expr) -> Expr:
        """Return the position after the last that a row sees."""
        return f.address(self.positions)[row].to(I64) + 1

    def _first(self, f: PhaseFunction, row: Expr) -> Expr:
        """Return the first position that a row sees, given the window and the `firsts` operand."""
        first = maximum(0, self._end(f, row) - self.window) if self.window else I64(0)
        return maximum(first, f.address(self.firsts)[row].to(I64)) if self.firsts else first

    def _stored_partials(
        self, f: PhaseFunction, row: Expr, head: Expr, split: Expr, splits: Expr
    ) -> Expr:
        """Return where the first phase stores the partials of one row, KV head and split."""
        index = (row * self.kv_heads + head) * splits + split - self._first(f, row) // KV_SPLIT
        return f.partials().pointing_to(F32) + index * (self.group * self.caches.partial_size)

    def _partials_phase(self) -> Phase:
        """Return the first phase, in which a task is one KV split for some queries of one row."""
        count = PhaseFunction("count_partials", self.region)
        splits, parts = self._division(count)
        count.returns(splits * parts * count.rows * self.kv_heads)

        f = Task("partials", self.region)
        splits, parts = self._division(f)
        index, share = f.let("index", f.index // parts), f.let("share", I64(self.group) // parts)
        head = f.let("head", index // splits % self.kv_heads)
        row = f.let("row", index // splits // self.kv_heads)
        split = f.let("split", self._first(f, row) // KV_SPLIT + index % splits)
        with f.when(split * KV_SPLIT < self._end(f, row)):
            first = f.let("first", f.index % parts * share)
            queries = self._gather(f, head, row, I64(1)).part(first, share, self.size)
            partials = self._stored_partials(f, row, head, split, splits)
            self._attend(f, queries, split, partials + first * self.caches.partial_size)
        return Phase(count, f)

    def _result_phase(self) -> Phase:
        """Return the second phase, in which a task is one KV head of a band of rows."""

        def band(f: PhaseFunction) -> Expr:
            most = where(f.rows <= FEW_ROWS, I64(1), self.band)
            return band_for_threads(f, most, 1, self.kv_heads)

        count = PhaseFunction("count", self.region)
        count.returns(ceil_div(count.rows, band(count)) * self.kv_heads)

        f = Task("task", self.region)
        rows, splits = band(f), self._division(f)[0]
        bands = f.let("bands", ceil_div(f.rows, rows))
        # With few rows, a thread's next task is the same row's next head, whose keys it has just
        # prefetched. With many it is the same head's next band, whose keys are still in its cache.
        is_few = f.let("is_few", f.rows <= FEW_ROWS)
        head = f.let("head", where(is_few, f.index % self.kv_heads, f.index // bands))
        row = f.let("row", where(is_few, f.index // self.kv_heads, f.index % bands * rows))
        end = f.let("end", minimum(row + rows, f.rows))
        # A band may hold rows of several sequences, so it goes in runs of rows that share a slot.
        with f.repeat_while(row < end):
            slots, run = f.address(self.slots), f.let("run", I64(1))
            with f.repeat_while(
                (row + run < end) & slots[minimum(row + run, end - 1)].equals(slots[row])
            ):
                f.set(run, run + 1)
            self._run_of_rows(f, head, row, run, splits)
            f.set(row, row + run)
        return Phase(count, f)

    def _run_of_rows(self, f: Task, head: Expr, first: Expr, rows: Expr, splits: Expr) -> None:
        """Emit the merge, the normalisation and the epilogue for adjacent rows of one sequence."""
        stride, lanes = self.caches.partial_size, self.table.lanes
        queries = self._gather(f, head, first, rows)
        fresh = f.let("fresh", queries.values + self.band * self.group * self.size)
        merged = f.let("merged", fresh + self.band * self.group * stride)
        # If all queries see something of one split and no other, merging would change no bit.
        split = f.let("only_split", queries.earliest // KV_SPLIT)
        is_single = splits.equals(0) & (queries.latest_end <= (split + 1) * KV_SPLIT)
        if self.sinks or self.firsts or isinstance(self.result.op, PartialAttention):
            self._merge_splits(f, queries, first, splits, fresh, merged)
        else:
            with f.when(is_single):
                self._attend(f, queries, split, merged)
            with f.otherwise():
                self._merge_splits(f, queries, first, splits, fresh, merged)

        width = self.result.width // self.kv_heads
        with f.loop("row", 0, rows) as row:
            result = f.array("result", F32, width)
            with f.loop("query", 0, self.group) as query:
                partial = f.let("partial", merged + (row * self.group + query) * stride)
                self._finish(f, partial, f.let("head_result", result + query * self.result.dim(2)))
            strip = Strip(f, lanes, first + row, head * width, width, {self.result: result})
            self.emit_ops(strip, self.region.tensors)

    def _merge_splits(
        self, f: Task, queries: "_Queries", first: Expr, splits: Expr, fresh: Expr, merged: Expr
    ) -> None:
        """Merge each query's partials into `merged`. Those not yet stored go through `fresh`."""
        size, stride, head = self.value_size, self.caches.partial_size, queries.head
        with f.loop("i", 0, queries.count * stride) as index:
            f.set(merged[index], 0.0)
        with f.loop("query", 0, queries.count) as query:
            if self.sinks:  # a sink is the partial of one position whose value is zero
                sink = f.address(self.sinks)[head * self.group + query % self.group]
                f.set(merged[query * stride + size], sink * LOG2_E)
                f.set(merged[query * stride + size + 1], 1.0)
            else:
                f.set(merged[query * stride + size], MASKED)

        with f.loop(
            "split", queries.earliest // KV_SPLIT, ceil_div(queries.latest_end, KV_SPLIT)
        ) as split:
            partials = f.let("partials", fresh)
            with f.when(splits > 0):
                f.set(partials, self._stored_partials(f, first, head, split, splits))
            with f.otherwise():
                self._attend(f, queries, split, fresh)
            with f.loop("query", 0, queries.count) as query:
                begin = maximum(queries.firsts[query], split * KV_SPLIT)
                with f.when(begin < minimum(queries.ends[query], (split + 1) * KV_SPLIT)):
                    f.call(self._merge, merged + query * stride, partials + query * stride)

    def _finish(self, f: Task, partial: Expr, result: Expr) -> None:
        """Write a query's result from its merged partial. A query that saw nothing gives zeros."""
        size, lanes = self.value_size, self.table.lanes
        has_seen = partial[size + 1] > 0.0
        if isinstance(self.result.op, PartialAttention):
            copy(f, result, partial, self.caches.partial_size, lanes)
            f.set(result[size], where(has_seen, partial[size], 0.0))
            return
        inverse = f.let("inverse", where(has_seen, 1.0 / partial[size + 1], 0.0))
        for i, count in pieces(f, size, lanes):
            f.store(result + i, (partial + i).load(lanes, count) * inverse, count)

    def _gather(self, f: Task, head: Expr, first: Expr, rows: Expr) -> "_Queries":
        """Copy the rows' queries for a KV head into the workspace, and note their bounds.

        The copies are scaled by log₂ e as well, so that the softmax can use 2^x.
        """
        width, lanes = self.group * self.size, self.table.lanes
        values = f.let("queries", f.workspace.pointing_to(F32) + self.tile * KV_SPLIT)
        firsts, ends = (f.array(name, I64, self.band * self.group) for name in ("firsts", "ends"))
        earliest, latest_end = f.let("earliest", self._first(f, first)), f.let("latest_end", I64(0))
        with f.loop("row", 0, rows) as row:
            source = f.let(
                "source", f.address(self.q) + (first + row) * self.q.width + head * width
            )
            for i, count in pieces(f, width, lanes):
                scaled = (source + i).load(lanes, count) * (self.scale * LOG2_E)
                f.store(values + row * width + i, scaled, count)
            begin = f.let("begin", self._first(f, first + row))
            end = f.let("end", self._end(f, first + row))
            with f.loop("query", 0, self.group) as query:
                f.set(firsts[row * self.group + query], begin)
                f.set(ends[row * self.group + query], end)
            f.set(earliest, minimum(earliest, begin))
            f.set(latest_end, maximum(latest_end, end))
        slot = f.address(self.slots)[first].to(I64)
        block_table = f.let("block_table", f.address(self.tables) + slot * self.tables.width)
        total = rows * self.group
        return _Queries(head, values, total, firsts, ends, earliest, latest_end, block_table)

    def _attend(self, f: Task, queries: "_Queries", split: Expr, partials: Expr) -> None:
        """Write every query's partial for one KV split, a tile of queries at a time."""
        head = queries.head * self.caches.keys.tile_bytes
        for start, size in tiles(f, queries.count, self._partials_functions):
            f.call(
                self._partials_functions[size],
                queries.values + start * self.size,
                queries.firsts + start,
                queries.ends + start,
                f.address(self.keys) + head,
                f.address(self.values) + head,
                queries.block_table,
                split * KV_SPLIT,
                f.workspace.pointing_to(F32),
                partials + start * self.caches.partial_size,
            )

    @cached_property
    def _partials_functions(self) -> dict[int, Function]:
        """The inner loops, by the number of queries in their tile.

        A count of queries is a multiple of `unit`, and so is what full tiles leave of it. So these
        few sizes cover every count, but for the fewest queries that a task may get.
        """
        unit = math.gcd(self.group, self.tile)
        sizes = {self.tile, self.group % self.tile, *(unit * n for n in (1, 2, 4))}
        sizes.add(self.least_queries)
        return {
            n: partials_function(self.table, self.caches, n)
            for n in sorted(sizes)
            if 0 < n <= self.tile
        }

    @cached_property
    def _merge(self) -> Function:
        """The function that merges the partial `part` into `total`, at the higher peak."""
        f, size, lanes = Function("merge"), self.value_size, self.table.lanes
        total, part = f.parameter("total", F32.pointer), f.parameter("part", F32.pointer)
        peak = f.let("peak", maximum(total[size], part[size]))
        old, new = (f.let("weight", exp2(partial[size] - peak)) for partial in (total, part))
        for i, count in pieces(f, size, lanes):
            kept = (total + i).load(lanes, count) * old
            f.store(total + i, fma((part + i).load(lanes, count), new, kept), count)
        f.set(total[size], peak)
        f.set(total[size + 1], total[size + 1] * old + part[size + 1] * new)
        return f


@dataclass(frozen=True)
class _Queries:
    """The queries of one KV head in one sequence, as a task holds them in its workspace."""

    head: Expr
    values: Expr  # the scaled queries, one after another
    count: Expr
    firsts: Expr  # for each query, the first position that it sees
    ends: Expr  # for each query, the position after the last that it sees
    earliest: Expr  # the least of `firsts`
    latest_end: Expr  # the greatest of `ends`
    block_table: Expr

    def part(self, first: Expr, count: Expr, size: int) -> "_Queries":
        """Return `count` of one row's queries, from number `first`. Each has `size` values."""
        bounds = {"firsts": self.firsts + first, "ends": self.ends + first}
        return replace(self, values=self.values + first * size, count=count, **bounds)
