"""The CPU's kernels for the ops of `ir.recurrent`.

A task takes all the rows of one sequence in order, for some columns or for one head. A row's
arithmetic is the same wherever a step begins or ends, so results do not depend on the chunk.
"""

import math
from dataclasses import dataclass

from lmcast.ir.graph import Region
from lmcast.ir.ops import RowOp
from lmcast.ir.paged import StateOp
from lmcast.ir.recurrent import Column, RecurrentConvolve, Scan
from lmcast.ir.tensor import Tensor
from lmcast.kernels.arithmetic import fma, maximum, minimum
from lmcast.kernels.cpu.kernel import Kernel, Phase, PhaseFunction, Task
from lmcast.kernels.cpu.loops import copy, pieces
from lmcast.kernels.cpu.strip import EmitOps, Strip
from lmcast.kernels.cpu.targets import InstructionTable
from lmcast.kernels.language.expression import F32, I64, Expr, Operand, where
from lmcast.kernels.language.function import Function

# A convolution's task takes at least this many columns, so that it reads 2 kB of a row at a time.
_STRIP = 512

# The floats in a cache line.
_LINE = 16

# A scan prefetches the operands of the row that is this far ahead. A row takes about 300 ns.
_ROWS_AHEAD = 2


@dataclass(frozen=True)
class _Run:
    """The rows of one sequence in a step, and its state, as `ir.recurrent.Run` describes them."""

    first: Expr
    rows: Expr
    committed: Expr
    is_start: Expr  # whether the first row is at position zero, so that `read` holds nothing
    read: Expr
    write: Expr


def _count_tasks(region: Region, tasks_per_run: int) -> PhaseFunction:
    """Return the function that counts so many tasks for each sequence in the step."""
    f = PhaseFunction("count", region)
    slots, runs = f.address(StateOp.addresses(region.tensors[0]).slots), f.let("runs", I64(0))
    with f.loop("row", 0, f.rows) as row:
        continues = (row > 0) & slots[maximum(row - 1, 0)].equals(slots[row])
        f.set(runs, runs + where(continues, I64(0), 1))
    f.returns(runs * tasks_per_run)
    return f


def _find_run(f: Task, number: Expr) -> _Run:
    """Emit the search for the rows of the step's sequence that has this number."""
    op = f.region.tensors[0]
    (positions, slots_operand, tables), (state,) = StateOp.addresses(op), StateOp.states(op)
    slots, first, end = f.address(slots_operand), f.let("first", I64(0)), f.let("end", I64(0))
    with f.loop("run", 0, number + 1):
        f.set(first, end)
        with f.repeat_while((end < f.rows) & slots[minimum(end, f.rows - 1)].equals(slots[first])):
            f.set(end, end + 1)
    table = f.let("table", f.address(tables) + slots[first].to(I64) * len(Column))
    read, write, first_draft = (table[int(column)].to(I64) for column in Column)
    position = f.let("position", f.address(positions)[first].to(I64))
    rows, blocks = f.let("run_rows", end - first), f.address(state).pointing_to(F32)
    return _Run(
        first,
        rows,
        f.let("committed", minimum(rows, first_draft - position)),
        position.equals(0),
        f.let("read", blocks + read * state.width),
        f.let("write", blocks + write * state.width),
    )


def _clear(f: Function, target: Expr, count: int, lanes: int) -> None:
    for i, n in pieces(f, count, lanes):
        f.store(target + i, F32.x(lanes)(0), n)


def convolution_kernel(region: Region, table: InstructionTable, emit_ops: EmitOps) -> Kernel:
    """Return the kernel for a `RecurrentConvolve` and the row ops after it."""
    result = region.tensors[0]
    fused = (t.op.fusion_width(t) or t.width for t in region.tensors if isinstance(t.op, RowOp))
    unit = math.lcm(_LINE, *fused)
    width = min(result.width, unit * -(-_STRIP // unit))
    strips = -(-result.width // width)

    f = Task("task", region)
    run, start = _find_run(f, f.index // strips), f.let("start", f.index % strips * width)
    for columns in sorted({width, result.width - (strips - 1) * width}):
        with f.when(minimum(width, result.width - start).equals(columns)):
            _convolve_strip(f, run, start, columns, table.lanes, emit_ops)
    history = len(RecurrentConvolve.operands(result).taps) - 1
    return Kernel("convolve", (Phase(_count_tasks(region, strips), f),), history * width * F32.size)


def _convolve_strip(
    f: Task, run: _Run, start: Expr, width: int, lanes: int, emit_ops: EmitOps
) -> None:
    """Emit the convolution of some columns for a sequence's rows, and the update of its history."""
    result = f.region.tensors[0]
    operands = RecurrentConvolve.operands(result)
    kept, earlier = len(operands.taps) - 1, f.let("earlier", f.workspace.pointing_to(F32))
    with f.when(run.is_start):
        _clear(f, earlier, kept * width, lanes)
    with f.otherwise(), f.loop("row", 0, kept) as row:
        copy(f, earlier + row * width, run.read + row * result.width + start, width, lanes)

    def input_row(index: Expr) -> Expr:
        """Return a pointer to an input, counting from the oldest one of the history."""
        pointer = f.let("input", earlier + minimum(index, kept) * width)
        with f.when(index >= kept):
            f.set(pointer, f.row(operands.x, run.first + index - kept) + start)
        return pointer

    taps = [f.let("tap", f.address(tap) + start) for tap in operands.taps]
    with f.loop("row", 0, run.rows) as row:
        inputs, sums = [input_row(row + i) for i in range(len(taps))], f.array("sums", F32, width)
        for i, count in pieces(f, width, lanes):
            total = f.let("total", F32.x(lanes)(0))
            for x, tap in zip(inputs, taps, strict=True):
                f.set(total, fma((x + i).load(lanes, count), (tap + i).load(lanes, count), total))
            f.store(sums + i, total, count)
        emit_ops(Strip(f, lanes, run.first + row, start, width, {result: sums}), f.region.tensors)
    with f.when(run.committed > 0), f.loop("row", 0, kept) as row:
        source = input_row(run.committed + row)
        copy(f, run.write + row * result.width + start, source, width, lanes)


def scan_kernel(region: Region, table: InstructionTable, emit_ops: EmitOps) -> Kernel:
    """Return the kernel for a `Scan`, in which a task is one head of one sequence.

    The columns of a head's matrix do not affect each other. So all the rows pass through one *slab*
    of columns before the next, and the slab stays in the L1 cache meanwhile. Each of its vectors
    needs three registers, and a slab has an eighth as many vectors as there are registers.
    """
    (result,) = region.tensors
    heads, key_size, value_size = map(Scan.operands(result).state.dim, (1, 2, 3))
    slab = min(value_size, table.registers // 8 * table.lanes)
    f = Task("task", region)
    run, head = _find_run(f, f.index // heads), f.let("head", f.index % heads)
    for start, width in pieces(f, value_size, slab):
        _Slab(f, result, run, head, start, width, table.lanes).scan()
    return Kernel("scan", (Phase(_count_tasks(region, heads), f),), key_size * slab * F32.size)


class _Slab:
    """The generator of the scan of `width` columns of one head's matrix, from column `start`."""

    def __init__(
        self, f: Task, result: Tensor, run: _Run, head: Expr, start: Operand, width: int, lanes: int
    ) -> None:
        assert isinstance(result.op, Scan)
        self.f, self.result, self.run, self.head, self.start = f, result, run, head, start
        self.operands, self.is_delta = Scan.operands(result), result.op.is_delta
        self.key_size, self.value_size = map(self.operands.state.dim, (2, 3))
        self.width, self.lanes = width, lanes
        self.vectors = [(at, min(lanes, width - at)) for at in range(0, width, lanes)]

    def scan(self) -> None:
        """Emit the loop over the rows.

        The first row reads the slab from its block, and the last committed row writes it to its
        block. Between them it lies in the workspace, where its rows are adjacent.
        """
        f, run, tile = self.f, self.run, self.key_size * self.value_size
        work = f.let("work", f.workspace.pointing_to(F32))
        source = f.let("source", run.read + self.head * tile + self.start)
        source_stride = f.let("source_stride", I64(self.value_size))
        with f.when(run.is_start):
            _clear(f, work, self.key_size * self.width, self.lanes)
            f.set(source, work)
            f.set(source_stride, self.width)
        # In decode, the task before this one has prefetched this head, as this one does the next.
        ahead = f.let("ahead", run.read + (self.head + 1) * tile + self.start * self.key_size)
        recalled = self._zeros("recalled")  # Sᵀ key, before the decay
        if self.is_delta:
            key = self._shared(self.operands.keys, run.first)
            with f.loop("i", 0, self.key_size) as i:
                self._prefetch(ahead, i)
                for total, part in zip(
                    recalled, self._load(source + i * source_stride), strict=True
                ):
                    f.set(total, fma(part, key[i], total))

        with f.loop("row", 0, run.rows) as row:
            target, target_stride = f.let("target", work), f.let("target_stride", I64(self.width))
            with f.when(row.equals(run.committed - 1)):
                f.set(target, run.write + self.head * tile + self.start)
                f.set(target_stride, self.value_size)
            self._update(row, (source, source_stride), (target, target_stride), recalled, ahead)
            f.set(source, target)
            f.set(source_stride, target_stride)

    def _update(
        self,
        index: Expr,
        source: tuple[Expr, Expr],
        target: tuple[Expr, Expr],
        recalled: list[Expr],
        ahead: Expr,
    ) -> None:
        """Emit one row's pass over the slab, which also finds what the next row's key recalls.

        `source` and `target` are each a pointer to the slab and the distance between its rows.
        """
        f, operands, row = self.f, self.operands, self.f.let("at", self.run.first + index)
        decay = f.let("decay", F32.x(self.lanes)(f.row(operands.decays, row)[self.head]))
        strength = f.let("strength", f.row(operands.strengths, row)[self.head])
        column = self.head * self.value_size + self.start
        added = self._load(f.row(operands.values, row) + column)
        for new, old in zip(added, recalled, strict=True):
            f.set(new, (new - old * decay if self.is_delta else new) * strength)
            f.set(old, 0.0)

        next_row = self.run.first + minimum(index + 1, self.run.rows - 1)
        self._prefetch_row(row + _ROWS_AHEAD, column)
        query, key = (self._shared(x, row) for x in (operands.queries, operands.keys))
        next_key, results = self._shared(operands.keys, next_row), self._zeros("result")
        with f.loop("i", 0, self.key_size) as i:
            if not self.is_delta:  # which has no pass before the first row's
                with f.when(index.equals(0)):
                    self._prefetch(ahead, i)
            q, k, next_k = (f.let("factor", decay.type(x[i])) for x in (query, key, next_key))
            before, after = (f.let("line", at + i * stride) for at, stride in (source, target))
            for n, (at, count) in enumerate(self.vectors):
                part = f.let(
                    "part", fma(k, added[n], (before + at).load(self.lanes, count) * decay)
                )
                f.store(after + at, part, count)
                f.set(results[n], fma(part, q, results[n]))
                if self.is_delta:
                    f.set(recalled[n], fma(part, next_k, recalled[n]))
        for total, (at, count) in zip(results, self.vectors, strict=True):
            f.store(f.row(self.result, row) + column + at, total, count)

    def _shared(self, x: Tensor, row: Expr) -> Expr:
        """Return a pointer to the query or the key that this head shares with its neighbours."""
        group = self.result.dim(1) // x.dim(1)
        return self.f.let("shared", self.f.row(x, row) + self.head // group * self.key_size)

    def _prefetch_row(self, row: Expr, column: Expr) -> None:
        """Prefetch a later row's operands and result, which lie too far on for the CPU to guess."""
        f, operands = self.f, self.operands
        parts = [(self._shared(x, row), self.key_size) for x in (operands.queries, operands.keys)]
        parts += [(f.row(x, row) + column, self.width) for x in (operands.values, self.result)]
        for start, count in parts:
            for at in range(0, count, _LINE):
                f.prefetch(start + at, level=1)

    def _prefetch(self, ahead: Expr, index: Expr) -> None:
        """Prefetch as many bytes as one row of the slab has, so that all rows cover a slab's."""
        for at in range(0, self.width, _LINE):
            self.f.prefetch(ahead + (index * self.width + at))

    def _load(self, pointer: Expr) -> list[Expr]:
        return [self.f.let("part", (pointer + at).load(self.lanes, n)) for at, n in self.vectors]

    def _zeros(self, name: str) -> list[Expr]:
        return [self.f.let(name, F32.x(self.lanes)(0)) for _ in self.vectors]
