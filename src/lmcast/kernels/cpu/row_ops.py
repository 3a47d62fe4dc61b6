"""The CPU's code for each row op. `ir.ops` and `ir.paged` define what each one computes.

Each function emits one op on a strip, as a short loop from pointers to a pointer. So any list of
ops can be fused, into the epilogue of a matmul or an attention or into a row kernel, and a value is
the same whichever kernel computes it.
"""

import operator

from lmcast.formats import BlockedInt8, Grouped, Plain
from lmcast.formats.activations import BLOCK, SMALLEST, WEIGHT_ZERO
from lmcast.formats.panels import PANEL, QUAD, Panels
from lmcast.ir import attention, ops, paged
from lmcast.ir.hadamard import DISTANCES, GAIN
from lmcast.ir.tensor import Tensor
from lmcast.kernels import arithmetic
from lmcast.kernels.arithmetic import ROUNDER, fma, reduce_lanes, widen
from lmcast.kernels.cpu.cache import Cache
from lmcast.kernels.cpu.loops import add_outer_product, copy, fold, largest_magnitude, pieces, zeros
from lmcast.kernels.cpu.strip import Strip
from lmcast.kernels.language.expression import F32, I8, I32, I64, U8, Expr, math_call, where
from lmcast.kernels.layout import PackedBlock, record_fields
from lmcast.kernels.pointwise import pointwise_value
from lmcast.kernels.unpack import byte_of


def pointwise(s: Strip, tensor: Tensor) -> None:
    operands, result = [s.read(x) for x in tensor.inputs], s.write(tensor)
    for i, count in s.vectors(s.width_of(tensor)):
        values = [(operand + i).load(s.lanes, count) for operand in operands]
        s.f.store(result + i, pointwise_value(tensor.op, *values), count)


def rms_norm(s: Strip, tensor: Tensor) -> None:
    assert isinstance(tensor.op, ops.RmsNorm)
    f, size, operands = s.f, tensor.dim(-1), ops.RmsNorm.operands(tensor)
    weight, operand, result = s.whole(operands.weight), s.read(operands.x), s.write(tensor)
    for head, _ in pieces(f, s.width_of(tensor), size):
        x, squares = f.let("x", operand + head), f.let("squares", F32.x(s.lanes)(0))
        for i, count in s.vectors(size):
            value = f.let("value", (x + i).load(s.lanes, count))
            f.set(squares, fma(value, value, squares))
        mean_square = reduce_lanes(f, "total", squares, operator.add) / float(size)
        scale = f.let("scale", 1.0 / math_call("sqrt", mean_square + tensor.op.eps))
        for i, count in s.vectors(size):
            value = (x + i).load(s.lanes, count) * scale
            f.store(result + head + i, value * (weight + i).load(s.lanes, count), count)


def centre(s: Strip, tensor: Tensor) -> None:
    (operand,) = tensor.inputs
    f, x, result = s.f, s.read(operand), s.write(tensor)
    sums = f.let("sums", F32.x(s.lanes)(0))
    for i, count in s.vectors(tensor.width):
        f.set(sums, sums + (x + i).load(s.lanes, count))
    average = f.let("mean", reduce_lanes(f, "total", sums, operator.add) / float(tensor.width))
    for i, count in s.vectors(tensor.width):
        f.store(result + i, (x + i).load(s.lanes, count) - average, count)


def mean(s: Strip, tensor: Tensor) -> None:
    f, (parts,), result = s.f, tensor.inputs, s.write(tensor)
    x = s.read(parts)
    for i, count in s.vectors(tensor.width):
        total = f.let("total", F32.x(s.lanes)(0))
        with f.loop("part", 0, parts.width, tensor.width) as part:
            f.set(total, total + (x + part + i).load(s.lanes, count))
        f.store(result + i, total / float(parts.dim(1)), count)


def hadamard(s: Strip, tensor: Tensor) -> None:
    f, x, result, starts = s.f, s.read(*tensor.inputs), s.write(tensor), range(0, BLOCK, s.lanes)

    def stage(vectors: dict[int, Expr], start: int, distance: int) -> Expr:
        own, lanes = vectors[start], range(s.lanes)
        if distance >= s.lanes:
            other = vectors[start ^ distance]
            return other - own if start & distance else other + own
        other = f.let("other", own.shuffle([lane ^ distance for lane in lanes]))
        return (other + own).shuffle([n + s.lanes * bool(n & distance) for n in lanes], other - own)

    for i, count in pieces(f, s.width_of(tensor), BLOCK):
        if count < BLOCK:
            copy(f, result + i, x + i, count, s.lanes)
            continue
        vectors = {at: f.let("value", (x + i + at).load(s.lanes) * GAIN) for at in starts}
        for distance in DISTANCES:
            vectors = {at: f.let("value", stage(vectors, at, distance)) for at in starts}
        for at, vector in vectors.items():
            f.store(result + i + at, vector)


def quantise(s: Strip, tensor: Tensor) -> None:
    """Round each block of 32 columns to an int8 record, as `formats.activations` defines it."""
    assert isinstance(tensor.format, BlockedInt8)
    (operand,) = tensor.inputs
    f, x, size = s.f, s.read(operand), tensor.format.record.itemsize
    records = f.let("records", f.row(tensor, s.row) + s.start // BLOCK * size)
    for i, count in pieces(f, s.width_of(tensor), BLOCK):
        starts = range(0, BLOCK, s.lanes)
        counts = [max(0, min(s.lanes, count - start)) for start in starts]
        values = [
            f.let("value", (x + i + start).load(s.lanes, n) if n else F32.x(s.lanes)(0))
            for start, n in zip(starts, counts, strict=True)
        ]
        largest = largest_magnitude(f, values)
        inverse = f.let("inverse", where(largest > SMALLEST, 127.0 / largest, 0.0))
        shifted = [f.let("shifted", value * inverse + ROUNDER) for value in values]
        codes, scale, offset, first = record_fields(f.let("record", records + i // BLOCK * size))
        for start, value in zip(starts, shifted, strict=True):
            f.store(
                codes.pointing_to(I8) + start, value.bits_as(I32).to(I8)
            )  # the low byte is the code
        f.set(scale, largest * (1 / 127))
        sums = [(offset, shifted), (first, shifted[: len(shifted) // 2])]
        for target, vectors in sums[: 1 + tensor.format.halves]:
            # Summed as floats, so that a NaN reaches the offset and is not lost.
            total = fold([vector - ROUNDER for vector in vectors], operator.add)
            f.set(
                target, reduce_lanes(f, "total", total, operator.add) * float(-WEIGHT_ZERO) * scale
            )


def select(s: Strip, tensor: Tensor) -> None:
    f, (x, indices), result = s.f, ops.Select.operands(tensor), s.write(tensor)
    for part, _ in pieces(f, indices.width, 1):
        source = f.let("source", f.row(x, f.row(indices, s.row)[part].to(I64)))
        copy(f, result + part * x.width, source, x.width, s.lanes)


def embed(s: Strip, tensor: Tensor) -> None:
    """Unpack the token's lane of its panel, so that a tied output head can share the matrix."""
    f, (table, tokens) = s.f, ops.Embed.operands(tensor)
    format = table.format
    assert isinstance(format, Plain | Grouped)
    layout, token, result = Panels(format, tensor.width), s.index("token", tokens), s.write(tensor)
    first = f.address(table).pointing_to(U8) + token // PANEL * layout.panel_bytes
    panel, lane = f.let("panel", first), f.let("lane", token % PANEL)
    if isinstance(format, Plain):
        stored = panel.pointing_to(arithmetic.stored_type(format))
        with f.loop("i", 0, tensor.width) as i:
            f.set(result[i], widen(format, stored[i * PANEL + lane]))
        return
    for start, count in pieces(f, tensor.width, BLOCK):
        block = PackedBlock.find(f, format, panel, I64(start // BLOCK)).lane(lane)
        for k in range(count):
            if k % format.group == 0:
                part = k // format.group
                step, floor = f.let("step", block.step(part)), f.let("floor", block.floor(part))
            if k % QUAD == 0:
                word = f.let("bytes", block.bytes(k // QUAD))
            f.set(result[start + k], byte_of(word, k % QUAD) * step + floor)


def adapt(s: Strip, tensor: Tensor) -> None:
    """Multiply by the row's LoRA matrix, a panel at a time.

    Up to four chains of sums take turns along the depth, so that no FMA waits for the one before.
    """
    f, (x, weights, indices), op = s.f, ops.Adapt.operands(tensor), tensor.op
    assert isinstance(op, ops.Adapt)
    index, source, result = s.index("adapter", indices), s.read(x), s.write(tensor)
    chains, starts = min(x.width, 4), range(0, PANEL, s.lanes)
    for column, count in pieces(f, op.width, PANEL):
        sums = zeros(f, chains, len(starts), s.lanes)
        with f.when(index > 0):
            panel = f.let(
                "panel", f.address(weights) + ((index - 1) * op.stride + column) * x.width
            )
            for k, depth in pieces(f, x.width, chains):
                for chain in range(depth):
                    line = panel + (k + chain) * PANEL
                    vectors = [widen(weights.format, (line + at).load(s.lanes)) for at in starts]
                    add_outer_product(f, [sums[chain]], [source[k + chain]], vectors)
        for at, parts in zip(range(0, count, s.lanes), zip(*sums, strict=True), strict=False):
            f.store(result + column + at, fold(parts, operator.add), min(s.lanes, count - at))


def reorder(s: Strip, tensor: Tensor) -> None:
    operands = ops.Reorder.operands(tensor)
    x, order, result = s.read(operands.x), s.whole(operands.order), s.write(tensor)
    with s.f.loop("i", 0, tensor.width) as i:
        s.f.set(result[i], x[order[i].to(I64)])


def choose(s: Strip, tensor: Tensor) -> None:
    indices, options = ops.Choose.operands(tensor)
    index, result = s.index("choice", indices), s.write(tensor)
    for choice, option in enumerate(options):
        with s.f.when(index.equals(choice)):
            copy(s.f, result, s.read(option), tensor.width, s.lanes)


def angles(s: Strip, tensor: Tensor) -> None:
    assert isinstance(tensor.op, ops.Angles)
    f, half, scale = s.f, tensor.width // 2, tensor.op.scale
    positions, frequencies = ops.Angles.operands(tensor)
    position, rates, result = s.index("position", positions), s.read(frequencies), s.write(tensor)
    with f.loop("i", 0, half) as i:
        angle = f.let("angle", position.to(F32) * rates[i])
        f.set(result[i], math_call("cos", angle) * scale)
        f.set(result[i + half], math_call("sin", angle) * scale)


def rope(s: Strip, tensor: Tensor) -> None:
    assert isinstance(tensor.op, ops.Rope)
    f, operands = s.f, ops.Rope.operands(tensor)
    size, start, half = tensor.dim(2), tensor.op.start, operands.angles.width // 2
    operand, cos_sin, result = s.read(operands.x), s.whole(operands.angles), s.write(tensor)
    with f.loop("head", 0, s.width_of(tensor), size) as head:
        x, y = f.let("x", operand + head + start), f.let("y", result + head + start)
        copy(f, result + head, operand + head, start, s.lanes)
        copy(f, y + 2 * half, x + 2 * half, size - start - 2 * half, s.lanes)
        for i, count in s.vectors(half):
            first, second = (f.let("value", (x + i + at).load(s.lanes, count)) for at in (0, half))
            cos = f.let("cosine", (cos_sin + i).load(s.lanes, count))
            sin = f.let("sine", (cos_sin + i + half).load(s.lanes, count))
            f.store(y + i, first * cos - second * sin, count)
            f.store(y + i + half, second * cos + first * sin, count)


def join_heads(s: Strip, tensor: Tensor) -> None:
    assert isinstance(tensor.op, attention.JoinHeads)
    f, (a, b), count, result = s.f, tensor.inputs, tensor.op.count, s.write(tensor)
    first, second = s.read(a), s.read(b)
    with f.loop("head", 0, tensor.dim(1)) as head:
        y = f.let("y", result + head * tensor.dim(2))
        copy(f, y, first + head * a.dim(2), count, s.lanes)
        copy(f, y + count, second + head * b.dim(2), b.dim(2), s.lanes)


def scale_by_position(s: Strip, tensor: Tensor) -> None:
    op = tensor.op
    assert isinstance(op, attention.ScaleByPosition)
    f, (operand, positions), result = s.f, tensor.inputs, s.write(tensor)
    x, periods = s.read(operand), s.index("position", positions) // op.period
    scale = f.let("scale", 1.0 + math_call("log", (periods + 1).to(F32)) * op.strength)
    for i, count in s.vectors(tensor.width):
        f.store(result + i, (x + i).load(s.lanes, count) * scale, count)


def cache_write(s: Strip, tensor: Tensor) -> None:
    f, operands = s.f, paged.CacheWrite.operands(tensor)
    state, x = operands.cache, operands.x
    cache, source = Cache.of(state, operands.tables), s.read(x)
    position = s.index("position", operands.positions)
    block = f.let("block", cache.tile(f.address(state), _table(s, tensor), position))
    offset = f.let("offset", position % cache.block_size)
    with f.loop("head", 0, s.width_of(x), cache.head_size) as head:
        tile = f.let("tile", block + (head + s.start) // cache.head_size * cache.tile_bytes)
        cache.write(f, tile, offset, source + head, s.lanes)


def convolve(s: Strip, tensor: Tensor) -> None:
    f, operands = s.f, paged.Convolve.operands(tensor)
    state, table, result = operands.history, _table(s, tensor), s.write(tensor)
    history, position = Cache.of(state, operands.tables), s.index("position", operands.positions)
    for i, count in s.vectors(tensor.width):
        f.store(result + i, F32.x(s.lanes)(0), count)
    for back, tap in enumerate(reversed(operands.taps)):
        with f.when(position >= back):
            row = history.tile(f.address(state), table, position - back).pointing_to(F32)
            terms = f.let("earlier", row), s.read(tap), result
            for i, count in s.vectors(tensor.width):
                f.store(result + i, fma(*((x + i).load(s.lanes, count) for x in terms)), count)


def _table(s: Strip, tensor: Tensor) -> Expr:
    """Return a pointer to the block table of this row's sequence, for an op on state."""
    _, slots, tables = paged.StateOp.addresses(tensor)
    return s.f.let("table", s.f.address(tables) + s.index("slot", slots) * tables.width)
