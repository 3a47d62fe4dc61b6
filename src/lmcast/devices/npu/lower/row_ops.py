"""Emits one pass of each row op, on the vector unit. Each function returns its result's box."""

from lmcast.devices.addresses import Addressing
from lmcast.devices.npu.isa import Function as F
from lmcast.devices.npu.isa import Narrow
from lmcast.devices.npu.lower.kernel_pass import Emit, KernelPass
from lmcast.devices.npu.memory import Box
from lmcast.devices.npu.precision import Narrowing
from lmcast.devices.npu.stream import BoxView, ListSlice
from lmcast.devices.npu.table import IndexList
from lmcast.formats import F32, Paged
from lmcast.ir import ops
from lmcast.ir.paged import CacheWrite, Convolve
from lmcast.ir.segment import name_of
from lmcast.ir.tensor import Tensor


def unary(function: F) -> Emit:
    """Return the emitter of an op that is one function of one operand."""
    return lambda part, op: _map(part, op, function)


def binary(function: F) -> Emit:
    """Return the emitter of an op that is one function of two operands."""

    def emit(part: KernelPass, op: Tensor) -> Box:
        x, other = op.inputs
        a, y = part.operand_and_result(x)
        _combine(part, function, y, a, other)
        part.release(x, y.box)
        return y.box

    return emit


def scale(part: KernelPass, op: Tensor) -> Box:
    assert isinstance(op.op, ops.Scale)
    return _map(part, op, F.SCALE, p=op.op.factor)


def soft_cap(part: KernelPass, op: Tensor) -> Box:
    assert isinstance(op.op, ops.SoftCap)
    return _map(part, op, F.TANH, p=1 / op.op.limit, q=op.op.limit)


def clamp(part: KernelPass, op: Tensor) -> Box:
    operands = ops.Clamp.operands(op)
    a, y = part.operand_and_result(operands.x)
    _combine(part, F.MAX, y, a, operands.low)
    _combine(part, F.MIN, y, y, operands.high)
    part.release(operands.x, y.box)
    return y.box


def rms_norm(part: KernelPass, op: Tensor) -> Box:
    assert isinstance(op.op, ops.RmsNorm)
    s, norm = part.stream, ops.RmsNorm.operands(op)
    shape, a, y, factors = _by_head(part, norm.x, size := op.dim(-1))
    s.map(F.SQUARES, shape, factors, a)
    s.map(F.RSQRT, (*shape[:2], 1), factors, factors, p=1 / size, q=op.op.eps)
    s.map(F.MUL, shape, y, a, factors)
    weight = part.load_whole_rows(norm.weight, 1, size)
    s.map(F.MUL, shape, y, y, BoxView(weight, (0, 0, 1)))
    s.arena.free(weight, factors.box)
    part.release(norm.x, y.box)
    return y.box


def centre(part: KernelPass, op: Tensor) -> Box:
    s, (x,) = part.stream, op.inputs
    shape, a, y, means = _by_head(part, x, size := op.dim(-1))
    s.map(F.SUM, shape, means, a)
    s.map(F.SCALE, (*shape[:2], 1), means, means, p=1 / size)
    s.map(F.SUB, shape, y, a, means)
    s.arena.free(means.box)
    part.release(x, y.box)
    return y.box


def rope(part: KernelPass, op: Tensor) -> Box:
    assert isinstance(op.op, ops.Rope)
    s, t, operands, start = part.stream, part.tiling, ops.Rope.operands(op), op.op.start
    size, half, heads = op.dim(2), operands.angles.width // 2, t.columns // op.dim(2)
    a, y = part.operand_and_result(operands.x)
    if y != a:  # the rotation works in place, so it needs a copy
        s.map(F.SCALE, part.shape, y, a, p=1)
    shape, angles = (t.rows, heads, half), part.load_whole_rows(operands.angles, t.rows, 2 * half)
    cos, sin = (BoxView(angles, (2 * half, 0, 1), at) for at in (0, half))
    low, high = (BoxView(y.box, (t.columns, size, 1), at) for at in (start, start + half))
    low_sin, high_sin = (
        BoxView(s.new_box(4 * t.rows * heads * half), (heads * half, half, 1)) for _ in range(2)
    )
    for values, times_sin in ((low, low_sin), (high, high_sin)):
        s.map(F.MUL, shape, times_sin, values, sin)
        s.map(F.MUL, shape, values, values, cos)
    s.map(F.SUB, shape, low, low, high_sin)
    s.map(F.ADD, shape, high, high, low_sin)
    s.arena.free(angles, low_sin.box, high_sin.box)
    part.release(operands.x, y.box)
    return y.box


def narrow(part: KernelPass, op: Tensor) -> Box:
    assert isinstance(op.op, Narrowing)
    (x,), t = op.inputs, part.tiling
    box = part.stream.convert(part.operand(x).box, t.rows, t.columns, op.op.type)
    part.release(x)
    return box


def select(part: KernelPass, op: Tensor) -> Box:
    operands = ops.Select.operands(op)
    entry = part.stream.table_entry(IndexList("select", name_of(operands.indices), part.capacity))
    return part.load(operands.table, ListSlice(entry, 0, part.capacity)).box


def convolve(part: KernelPass, op: Tensor) -> Box:
    s, operands, total = part.stream, Convolve.operands(op), None
    entry = s.table_entry(IndexList("history", Addressing.of(op), part.capacity))
    for index, tap in enumerate(operands.taps):
        rows = part.load(operands.history, ListSlice(entry, index * part.capacity, part.capacity))
        _combine(part, F.MUL, rows, rows, tap)
        if total:
            s.map(F.ADD, part.shape, total, total, rows)
            s.arena.free(rows.box)
        total = total or rows
    assert total
    return total.box


def cache_write(part: KernelPass, op: Tensor) -> None:
    """Store the rows at their positions in the cache. No box holds a result."""
    assert isinstance(op.format, Paged)
    s, t, x, element = part.stream, part.tiling, CacheWrite.operands(op).x, op.format.element
    box = part.operand(x).box
    stored = (
        box if element == F32 else s.convert(box, t.rows, t.columns, Narrow[element.name.upper()])
    )
    entry = s.table_entry(IndexList("write", Addressing.of(op), part.capacity))
    part.save(op, stored, element.row_bytes, ListSlice(entry, 0, part.capacity))
    s.arena.free(*{stored} - {box})
    part.release(x)


def _map(part: KernelPass, op: Tensor, function: F, p: float = 0, q: float = 0) -> Box:
    (x,) = op.inputs
    a, y = part.operand_and_result(x)
    part.stream.map(function, part.shape, y, a, p=p, q=q)
    part.release(x, y.box)
    return y.box


def _combine(part: KernelPass, function: F, y: BoxView, a: BoxView, other: Tensor) -> None:
    """Emit y = function(a, other)."""
    part.stream.map(function, part.shape, y, a, part.operand(other))
    part.release(other)


def _by_head(
    part: KernelPass, x: Tensor, size: int
) -> tuple[tuple[int, int, int], BoxView, BoxView, BoxView]:
    """Return the shape [rows, heads, size] of a norm, and views of three boxes.

    They hold its operand, its result, and one float for each head's statistic.
    """
    t, heads = part.tiling, part.tiling.columns // size
    a, y = (BoxView(view.box, (t.columns, size, 1)) for view in part.operand_and_result(x))
    statistics = BoxView(part.stream.new_box(4 * t.rows * heads), (heads, 1, 0))
    return (t.rows, heads, size), a, y, statistics
