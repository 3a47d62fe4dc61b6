"""Works out a program's statistics on its chip. Every cycle here is simulated."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np

from lmcast.devices.npu.check import runs_at
from lmcast.devices.npu.compiler import Compilation, size_in_dram
from lmcast.devices.npu.isa import Engine, Instruction
from lmcast.devices.npu.precision import Narrowing, packing_of
from lmcast.devices.npu.program import DepthTime, NpuProgram, Statistics
from lmcast.devices.npu.schedule import estimate
from lmcast.devices.npu.table import fill_table
from lmcast.formats import Array
from lmcast.ir.leaves import BlockTable
from lmcast.ir.paged import Attention
from lmcast.ir.samples import sample_step
from lmcast.ir.segment import Segment, name_of
from lmcast.plan.work import work_of

# A program with attention is also timed after a usual prompt and, if it decodes, with a full cache.
_USUAL_DEPTH, _FULL_DEPTH = 512, 1 << 24


def statistics(
    compilation: Compilation,
    program: NpuProgram,
    instructions: Sequence[Instruction],
    depth: int = 0,
) -> Statistics:
    """Return the statistics of a step at full capacity, with `depth` positions in the cache.

    A program for attention of a fixed length runs at that length. Each row is a sequence of its own
    if there are slots enough, as in decode, and else all are of one sequence.
    """
    segment, chip, machine = compilation.segment, compilation.chip, compilation.chip.machine
    runs, inputs = _step_at(segment, depth)
    result = program.time(inputs, ends := np.zeros(len(instructions), np.int64))
    times = {runs[0][1].start: _depth_time(compilation, instructions, runs[0][1].start, ends)}
    for deeper in _further_depths(segment):
        ((_, run), *_), deeper_inputs = _step_at(segment, deeper)
        if run.start not in times:
            program.time(deeper_inputs, ends)
            times[run.start] = _depth_time(compilation, instructions, run.start, ends)

    min_bytes = min_macs = 0
    for op in segment.ops:
        work = work_of([op], partial(size_in_dram, chip))
        attended = [[min(p + 1, work.window or p + 1) for p in run] for _, run in runs]
        min_bytes += work.weight_bytes + work.position_bytes * sum(run[-1] for run in attended)
        min_macs += segment.capacity.of(op) * work.row_macs + work.position_macs * sum(
            map(sum, attended)
        )
    matrices = {m: packing_of(chip, m) for m in segment.constants.values() if len(m.shape) == 2}
    widened = sum(m.dim(0) * packing.widened(m.width) for m, packing in matrices.items())
    stored = sum(size_in_dram(chip, matrix) for matrix in matrices)
    rooflines = {
        "dram": min_bytes // machine.dram_bandwidth,
        "compute": min_macs // (machine.tiles * machine.depth * machine.width),
    }
    return {
        "simulated": True,
        "chip": chip.name,
        "depth": runs[0][1].start,
        "cycles": result.cycles,
        "seconds": result.cycles / machine.clock_mhz / 1e6,
        "estimated_cycles": estimate(
            machine, instructions, fill_table(program.manifest.lists, inputs)[0]
        ),
        "roofline_cycles": rooflines,
        "share_of_roofline": round(max(rooflines.values()) / result.cycles, 4),
        "utilisation": {e.name.lower(): round(result.busy[e] / result.cycles, 4) for e in Engine},
        "instructions": len(instructions),
        "waits": sum(len(instruction.waits) for instruction in instructions),
        "dram_read": result.dram_read,
        "dram_written": result.dram_written,
        "spilled": compilation.allocation.spilled,
        "peak_l1": result.peak_l1,
        "peak_l2": result.peak_l2,
        "compression": round(widened / stored, 4) if stored else 1,
        "timeline": {e.name.lower(): [round(100 * x) for x in result.timeline[e]] for e in Engine},
        "depths": [times[key] for key in sorted(times)],
        "bandwidth": machine.dram_bandwidth * machine.clock_mhz * 1e6,
    }


def _step_at(segment: Segment, depth: int) -> tuple[list[tuple[int, range]], dict[str, Array]]:
    """Return the sequences and the inputs of a step in which each row sees all that it may."""
    rows = segment.capacity.rows
    runs = runs_at(segment, segment.length or depth, rows)
    runs = runs if len(runs) == rows else runs_at(segment, segment.length or depth, 1)
    inputs = sample_step(segment.graph, runs, segment.capacity.wanted, np.random.default_rng(0))
    for operands in (Attention.operands(op) for op in segment.ops if isinstance(op.op, Attention)):
        if operands.firsts:
            table, lasts = operands.tables.op, inputs[name_of(operands.positions)]
            window = table.window if isinstance(table, BlockTable) else None
            inputs[name_of(operands.firsts)] = (lasts + 1 - window).clip(0) if window else 0 * lasts
    return runs, inputs


def _further_depths(segment: Segment) -> tuple[int, ...]:
    reads_cache = segment.state and any(isinstance(op.op, Attention) for op in segment.ops)
    if segment.length or not reads_cache:
        return ()
    return (_USUAL_DEPTH, _FULL_DEPTH) if segment.capacity.rows == 1 else (_USUAL_DEPTH,)


def _depth_time(
    compilation: Compilation, instructions: Sequence[Instruction], depth: int, ends: Array
) -> DepthTime:
    """Divide a run's cycles among its kernels, given when each instruction has finished.

    Kernels overlap, so each gets the cycles by which it finishes after all those before it. It
    counts under its first op.
    """
    finishes = [0] * len(compilation.kernels)
    for instruction, end in zip(instructions, ends.tolist(), strict=True):
        if instruction.kernel is not None:
            finishes[instruction.kernel] = max(end, finishes[instruction.kernel])
    cycles = Counter[str]()
    for kernel, end in zip(compilation.kernels, finishes, strict=True):
        first = kernel.tensors[0].op
        cycles["matmul" if isinstance(first, Narrowing) else first.label] += max(
            0, end - cycles.total()
        )
    seconds = cycles.total() / compilation.chip.clock_mhz / 1e6
    return {"depth": depth, "seconds": seconds, "cycles_by_op": dict(cycles)}
