"""The GPU's code for each row op. The modules of `ir` define what each one computes."""

import operator

from lmcast.formats.activations import BLOCK, SMALLEST
from lmcast.formats.panels import QUAD, QUADS
from lmcast.ir import attention, ops, paged
from lmcast.ir.hadamard import DISTANCES, GAIN
from lmcast.ir.tensor import Tensor
from lmcast.kernels.arithmetic import maximum
from lmcast.kernels.gpu.angles import cos_or_sin
from lmcast.kernels.gpu.cache import Cache, magnitude_bits, packed_bytes, rounded
from lmcast.kernels.gpu.group import KernelSpec, WorkGroup, power_of_two_below
from lmcast.kernels.gpu.layout import RECORD, RECORD_SCALE, RECORD_SUMS
from lmcast.kernels.gpu.strip import Strip, by_column
from lmcast.kernels.gpu.weights import PanelReader
from lmcast.kernels.language.expression import F32, I64, Expr, math_call, where
from lmcast.kernels.pointwise import pointwise_value


@by_column
def pointwise(s: Strip, tensor: Tensor, column: Expr) -> Expr:
    return pointwise_value(tensor.op, *(s.row(x)[column] for x in tensor.inputs))


def rms_norm(s: Strip, tensor: Tensor) -> None:
    assert isinstance(tensor.op, ops.RmsNorm)
    g, operands, size = s.g, ops.RmsNorm.operands(tensor), tensor.dim(-1)
    team = min(g.size, power_of_two_below(size))
    with s.teams(tensor.width, size, team) as (head, member, is_live):
        x, result = (s.row(t) + head * size for t in (operands.x, tensor))
        squares = s.sum_of(size, lambda i: x[i] * x[i], member, team)
        mean_square = g.reduce("squares", squares, operator.add, team) * (1 / size)
        rms = g.let("rms", math_call("sqrt", mean_square + tensor.op.eps))
        with g.when(is_live), g.loop("i", member, size, team) as i:
            g.set(result[i], x[i] / rms * s.row(operands.weight)[i])


def centre(s: Strip, tensor: Tensor) -> None:
    g, x = s.g, s.row(*tensor.inputs)
    total = g.reduce("total", s.sum_of(tensor.width, x.__getitem__, g.item, g.size), operator.add)
    with s.each("column", tensor.width) as column:
        g.set(s.row(tensor)[column], x[column] - total * (1 / tensor.width))


@by_column
def hadamard(s: Strip, tensor: Tensor, column: Expr) -> Expr:
    g, x = s.g, s.row(*tensor.inputs)

    def after(distances: tuple[int, ...], index: Expr) -> Expr:
        if not distances:
            return g.let("value", x[index] * GAIN)
        earlier, distance = distances[:-1], distances[-1]
        first = g.let("first", index - (index & distance))
        a, b = after(earlier, first), after(earlier, first + distance)
        return g.let("value", where(index.equals(first), a + b, a - b))

    value = g.let("value", x[column])
    with g.when(column < tensor.width // BLOCK * BLOCK):
        g.set(value, after(DISTANCES, column))
    return value


def quantise(s: Strip, tensor: Tensor) -> None:
    """Round a row to the records of `layout`. A team takes a block, with a quad for each member."""
    g, (x,) = s.g, tensor.inputs
    with s.teams(tensor.width, BLOCK, QUADS) as (block, quad, is_live):
        values = g.floats(s.row(x), block * BLOCK + quad * QUAD, tensor.width, BLOCK)
        a, b, c, d = map(magnitude_bits, values)
        bits = g.reduce("largest", maximum(maximum(a, b), maximum(c, d)), maximum, QUADS)
        largest = bits.bits_as(F32)
        inverse = g.let("inverse", where(largest > SMALLEST, 127.0 / largest, 0.0))
        a, b, c, d = codes = [rounded(g, value * inverse) for value in values]
        half = g.reduce("half_sum", a + b + c + d, operator.add, QUADS // 2)
        record, scale = s.row(tensor) + block * RECORD, largest * (1 / 127)
        with g.when(is_live):
            g.set(record[quad], packed_bytes(codes))
            numbers = record.pointing_to(F32)
            with g.when((quad % (QUADS // 2)).equals(0)):
                g.set(numbers[RECORD_SUMS + quad // (QUADS // 2)], half.to(F32) * scale)
            with g.when(quad.equals(1)):
                g.set(numbers[RECORD_SCALE], scale)


@by_column
def mean(s: Strip, tensor: Tensor, column: Expr) -> Expr:
    (x,) = tensor.inputs
    return s.sum_of(x.width, s.row(x).__getitem__, column, tensor.width) * (1 / x.dim(1))


@by_column
def select(s: Strip, tensor: Tensor, column: Expr) -> Expr:
    x, indices = ops.Select.operands(tensor)
    return s.g.row(x, s.row(indices)[column // x.width].to(I64))[column % x.width]


def embed_kernel(spec: KernelSpec) -> WorkGroup:
    """Return the kernel for a lookup, which is no row op here, as its table may be in pieces."""
    (tensor,) = spec.region.tensors
    table, tokens = ops.Embed.operands(tensor)
    piece = spec.piece or range(table.dim(0))
    g = WorkGroup("embed", spec, -(-tensor.width // spec.table.group_size))
    token, column = g.index(tokens, g.y), g.let("column", g.x * g.size + g.item)
    with g.when((token >= piece.start) & (token < piece.stop) & (column < tensor.width)):
        (value,) = PanelReader.of(g, table, token - piece.start).weights(column, 1)
        g.set(g.row(tensor, g.y)[column], value)
    return g


def adapt(s: Strip, tensor: Tensor) -> None:
    """Give each output to a team, so that the few outputs of a first factor keep the group busy."""
    op = tensor.op
    assert isinstance(op, ops.Adapt)
    g, (x, matrices, adapters) = s.g, ops.Adapt.operands(tensor)
    adapter, team = g.index(adapters, g.y), power_of_two_below(max(1, g.size // op.width))
    with s.teams(op.width, 1, team) as (column, member, is_live):
        total = g.let("total", F32(0.0))
        with g.when(adapter > 0):
            weights = PanelReader.of(g, matrices, (adapter - 1) * op.stride + column)
            g.set(
                total, s.sum_of(x.width, lambda k: weights.floats(k)[0] * s.row(x)[k], member, team)
            )
        total = g.reduce("total", total, operator.add, team)
        with g.when(is_live & member.equals(0)):
            g.set(s.row(tensor)[column], total)


@by_column
def reorder(s: Strip, tensor: Tensor, column: Expr) -> Expr:
    x, order = ops.Reorder.operands(tensor)
    return s.row(x)[s.row(order)[column].to(I64)]


@by_column
def choose(s: Strip, tensor: Tensor, column: Expr) -> Expr:
    indices, (first, *others) = ops.Choose.operands(tensor)
    index, value = s.g.index(indices, s.g.y), s.row(first)[column]
    for choice, option in enumerate(others, 1):
        value = where(index.equals(choice), s.row(option)[column], value)
    return value


@by_column
def angles(s: Strip, tensor: Tensor, column: Expr) -> Expr:
    assert isinstance(tensor.op, ops.Angles)
    (positions, frequencies), half = ops.Angles.operands(tensor), tensor.width // 2
    angle = s.row(positions)[0].to(F32) * s.row(frequencies)[column % half]
    return cos_or_sin(s.g, angle, column < half) * tensor.op.scale


@by_column
def rope(s: Strip, tensor: Tensor, column: Expr) -> Expr:
    assert isinstance(tensor.op, ops.Rope)
    g, operands = s.g, ops.Rope.operands(tensor)
    x, cos_sin, half = s.row(operands.x), s.row(operands.angles), operands.angles.width // 2
    value = g.let("value", x[column])
    i = g.let("i", column % tensor.dim(-1) - tensor.op.start)
    with g.when((i >= 0) & (i < half)):
        g.set(value, value * cos_sin[i] - x[column + half] * cos_sin[i + half])
    with g.when((i >= half) & (i < 2 * half)):
        g.set(value, value * cos_sin[i - half] + x[column - half] * cos_sin[i])
    return value


@by_column
def join_heads(s: Strip, tensor: Tensor, column: Expr) -> Expr:
    assert isinstance(tensor.op, attention.JoinHeads)
    g, (a, b), count = s.g, tensor.inputs, tensor.op.count
    head, i, value = column // tensor.dim(2), column % tensor.dim(2), s.g.let("value", F32(0.0))
    with g.when(i < count):
        g.set(value, s.row(a)[head * a.dim(2) + i])
    with g.otherwise():
        g.set(value, s.row(b)[head * b.dim(2) + i - count])
    return value


@by_column
def scale_by_position(s: Strip, tensor: Tensor, column: Expr) -> Expr:
    op = tensor.op
    assert isinstance(op, attention.ScaleByPosition)
    x, positions = tensor.inputs
    periods = s.g.index(positions, s.g.y) // op.period
    return s.row(x)[column] * (1.0 + math_call("log", (periods + 1).to(F32)) * op.strength)


def cache_write(s: Strip, tensor: Tensor) -> None:
    g, operands = s.g, paged.CacheWrite.operands(tensor)
    cache, x, size = Cache(g, operands.cache, tensor, g.y), operands.x, operands.x.dim(2)
    position, words = (
        g.index(operands.positions, g.y),
        cache.layout.words // cache.layout.block_size,
    )
    with s.each("task", x.width, size, words) as task:
        head = g.let("head", task // words)
        cache.find(head, position).write(g.let("word", task % words), s.row(x) + head * size)


@by_column
def convolve(s: Strip, tensor: Tensor, column: Expr) -> Expr:
    g, operands = s.g, paged.Convolve.operands(tensor)
    history, total = Cache(g, operands.history, tensor, g.y), g.let("total", F32(0.0))
    position, size = g.index(operands.positions, g.y), history.layout.head_size
    for back, tap in enumerate(reversed(operands.taps)):
        with g.when(position >= back):
            earlier = history.find(column // size, position - back).value(column % size)
            g.set(total, total + earlier * s.row(tap)[column])
    return total
