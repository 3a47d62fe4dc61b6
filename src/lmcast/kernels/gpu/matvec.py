"""The GPU's matmul for a few rows, which is bound by reading the weights.

A work-group computes one panel. Each work-item takes as many of its outputs as one 16-byte load
covers, so a few adjacent work-items read a whole line of it. The group forms many such *slices*,
which take turns along the depth, and whose sums are then added in a fixed order.
"""

import operator
from collections.abc import Sequence
from functools import reduce

from lmcast.formats import BlockedInt8, Grouped, Plain
from lmcast.formats.activations import BLOCK
from lmcast.formats.panels import PANEL, QUAD, QUADS, parts
from lmcast.ir.graph import clusters
from lmcast.ir.ops import Product
from lmcast.ir.tensor import Tensor
from lmcast.kernels.arithmetic import minimum
from lmcast.kernels.gpu.cluster import ABSENT, Cluster
from lmcast.kernels.gpu.group import KernelSpec, WorkGroup
from lmcast.kernels.gpu.layout import RECORD, RECORD_SCALE, VECTOR, WORD
from lmcast.kernels.gpu.pointer import Pointer
from lmcast.kernels.gpu.weights import PanelReader, signed_bytes, signed_floor
from lmcast.kernels.language.expression import F32, I32, I64, Expr, where
from lmcast.kernels.unpack import WeightBlock, byte_of

# A work-item's sums, as [row][lane].
_Sums = list[list[Expr]]


def matvec_kernel(spec: KernelSpec, rows: int) -> WorkGroup:
    """Return the kernel in which a work-group takes up to so many rows, which share its loads."""
    found = [Cluster(region, spec.piece) for region in clusters(spec.region)]
    rows = min(rows, spec.table.group_size // PANEL)
    counts = [cluster.slots * -(-len(cluster.outputs) // PANEL) for cluster in found]
    g = WorkGroup("matvec", spec, sum(counts), rows)
    for cluster, x in g.divided(found, counts):
        slot = g.let("slot", x % cluster.slots)
        first = g.let("first", x // cluster.slots * PANEL + cluster.outputs.start)
        choice = g.let("choice", cluster.choice(g, g.y, slot))
        is_here = (choice >= cluster.matrices.start) & (choice < cluster.matrices.stop)
        sums = {}
        for matmul in cluster.matmuls:
            inputs = [
                cluster.input(g, matmul, minimum(g.y * rows + row, g.rows - 1), slot)
                for row in range(rows)
            ]
            panel = cluster.weights_row(choice, first)
            sums[matmul] = _add_slices(g, _slice_sums(g, matmul, inputs, panel, is_here))
        row, output = g.y * rows + g.item // PANEL, first + g.item % PANEL
        exists = (g.item < rows * PANEL) & (row < g.rows) & (output < cluster.outputs.stop)
        with g.when(exists & (is_here | choice.equals(ABSENT))):
            cluster.finish(g, sums, choice, row, slot, output)
    return g


def _slice_sums(
    g: WorkGroup, matmul: Tensor, inputs: Sequence[Pointer], panel: Expr, is_here: Expr
) -> _Sums:
    """Return this work-item's sums over its slice of the depth, or zeros unless `is_here`."""
    x, matrix = Product.factors(matmul)
    format, depth = matrix.format, matrix.width
    lanes = VECTOR * WORD // format.row_bytes(1) if isinstance(format, Plain) else VECTOR
    slice, slices = g.item * lanes // PANEL, g.size * lanes // PANEL
    reader = PanelReader.of(g, matrix, panel + g.item * lanes % PANEL, lanes)
    sums = [[g.let("sum", F32(0.0)) for _ in range(lanes)] for _ in inputs]
    steps = depth if isinstance(format, Plain) else -(-depth // BLOCK)
    stop = g.let("stop", where(is_here, I64(steps), 0))
    g.unroll(4 if len(inputs) == 1 else 1)  # one row leaves registers for more loads in flight
    with g.loop("k", slice, stop, slices) as k:
        if isinstance(format, Plain):
            weights = reader.floats(k)
            for row, totals in zip(inputs, sums, strict=True):
                value = g.let("value", row[k])
                for total, weight in zip(totals, weights, strict=True):
                    g.set(total, total + weight * value)
        elif isinstance(x.format, BlockedInt8):
            _add_rounded_block(g, sums, reader.block(k), [row + k * RECORD for row in inputs])
        else:
            _add_float_block(g, sums, reader.block(k), inputs, k * BLOCK, depth)
    return sums


def _add_rounded_block(
    g: WorkGroup, sums: _Sums, blocks: Sequence[WeightBlock], records: Sequence[Pointer]
) -> None:
    """Add a block's products with int8 activations: step × scale × Σ byte × code + floor × Σ x."""
    codes = [g.load(record, VECTOR) + g.load(record + VECTOR, VECTOR) for record in records]
    numbers = [g.load((record + RECORD_SCALE).pointing_to(F32), VECTOR) for record in records]
    for lane, block in enumerate(blocks):
        for part, quads in enumerate(part_quads(block.format)):
            dots = [g.let("dot", I32(0)) for _ in records]
            for quad in quads:
                word = g.let("word", signed_bytes(block, quad))
                for dot, row in zip(dots, codes, strict=True):
                    g.set(dot, g.builtin("dot", I32, word, row[quad], dot))
            step, floor = g.let("level_step", block.step(part)), signed_floor(block, part)
            floor = g.let("lowest", floor)
            for totals, dot, (scale, *halves) in zip(sums, dots, numbers, strict=True):
                offset = floor * part_sum(block.format, halves, part)
                g.set(totals[lane], totals[lane] + dot.to(F32) * (step * scale) + offset)


def _add_float_block(
    g: WorkGroup,
    sums: _Sums,
    blocks: Sequence[WeightBlock],
    inputs: Sequence[Pointer],
    start: Expr,
    depth: int,
) -> None:
    """Add a block's products with float activations: step × Σ byte × x + floor × Σ x."""
    for part, quads in enumerate(part_quads(blocks[0].format)):
        dots = [[g.let("dot", F32(0.0)) for _ in blocks] for _ in inputs]
        x_sums = [g.let("x_sum", F32(0.0)) for _ in inputs]
        g.unroll(len(quads))
        with g.loop("quad", quads.start, quads.stop) as quad:
            words = [g.let("word", block.bytes(quad)) for block in blocks]
            levels = [[g.let("level", byte_of(word, i)) for i in range(QUAD)] for word in words]
            for row, row_dots, x_sum in zip(inputs, dots, x_sums, strict=True):
                values = g.floats(row, start + quad * QUAD, depth, BLOCK)
                g.set(x_sum, reduce(operator.add, values, x_sum))
                for dot, weights in zip(row_dots, levels, strict=True):
                    g.set(dot, reduce(operator.add, map(operator.mul, weights, values), dot))
        for lane, block in enumerate(blocks):
            step, floor = g.let("level_step", block.step(part)), g.let("lowest", block.floor(part))
            for totals, row_dots, x_sum in zip(sums, dots, x_sums, strict=True):
                g.set(totals[lane], totals[lane] + row_dots[lane] * step + floor * x_sum)


def part_quads(format: Grouped) -> list[range]:
    """Return the quads of each part of a block, which is the whole block or a group of 16."""
    count = QUADS // parts(format)
    return [range(start, start + count) for start in range(0, QUADS, count)]


def part_sum(format: Grouped, halves: Sequence[Expr], part: int) -> Expr:
    """Return the sum of a part's rounded activations, given the sums of the block's halves."""
    return halves[part] if parts(format) == 2 else halves[0] + halves[1]


def _add_slices(g: WorkGroup, sums: _Sums) -> Expr:
    """Add up the slices. Work-item number row × 16 + output gets that row's and output's total."""
    lanes, count = len(sums[0]), len(sums) * PANEL
    across = PANEL // lanes
    (span,) = {g.exchange(total, operator.add, across, g.size) for row in sums for total in row}
    partial = g.shared("slice_sums", F32, g.size // span * count)
    with g.when(g.item % span < across):
        start = g.let("start", g.item // span * count + g.item % across * lanes)
        for row, totals in enumerate(sums):
            for lane, total in enumerate(totals):
                g.set(partial[start + (row * PANEL + lane)], total)
    g.barrier()
    total = g.let("total", F32(0.0))
    with g.when(g.item < count), g.loop("i", g.item, g.size // span * count, count) as i:
        g.set(total, total + partial[i])
    g.barrier()
    return total
