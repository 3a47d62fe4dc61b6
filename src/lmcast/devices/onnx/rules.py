"""The ONNX nodes for each op. An op that has no entry in `RULES` stays on the CPU.

Planning asks which ops have a rule, and must work without the `onnx` package. So this module
imports none of it, and adds nodes only through the translator that it is given.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from lmcast.devices.onnx.weights import bits_of
from lmcast.formats import F16, F32, Grouped, Paged
from lmcast.ir import ops
from lmcast.ir.memory import shape_of
from lmcast.ir.paged import Attention, CacheWrite, Convolve, StateOp
from lmcast.ir.tensor import Op, Tensor

if TYPE_CHECKING:
    from lmcast.devices.onnx.builder import Builder
    from lmcast.devices.onnx.translator import Translator

    # Adds the nodes that compute a tensor, and returns the name of its value.
    Rule = Callable[[Translator, Tensor], str]

# The domain of ONNX Runtime's contributed operators.
MICROSOFT = "com.microsoft"


def refusal(op: Tensor) -> str | None:
    """Return why an op cannot be translated to ONNX, or None if it can."""
    if type(op.op) not in RULES:
        return "it has no translation to ONNX"
    for format in (state.format for state in StateOp.states(op)):
        if isinstance(format, Paged) and format.element not in (F16, F32):
            return f"its cache is {format.element.name}"
    return None


def _node(kind: str, **attributes: object) -> Rule:
    """Return the rule of an op that is one node on the same operands."""
    return lambda t, tensor: t.builder(kind, *t.operands(tensor), **attributes)


def _scale(t: Translator, tensor: Tensor) -> str:
    assert isinstance(tensor.op, ops.Scale)
    (x,) = t.operands(tensor)
    return t.builder("Mul", x, float(tensor.op.factor))


def _silu(t: Translator, tensor: Tensor) -> str:
    b, (x,) = t.builder, t.operands(tensor)
    return b("Mul", x, b("Sigmoid", x))


def _clamp(t: Translator, tensor: Tensor) -> str:
    b, clamp = t.builder, ops.Clamp.operands(tensor)
    return b("Min", b("Max", t.values[clamp.x], t.values[clamp.low]), t.values[clamp.high])


def _soft_cap(t: Translator, tensor: Tensor) -> str:
    assert isinstance(tensor.op, ops.SoftCap)
    b, (x,), limit = t.builder, t.operands(tensor), float(tensor.op.limit)
    return b("Mul", b("Tanh", b("Div", x, limit)), limit)


def _rms_norm(t: Translator, tensor: Tensor) -> str:
    assert isinstance(tensor.op, ops.RmsNorm)
    b, norm = t.builder, ops.RmsNorm.operands(tensor)
    mean = b("ReduceMean", b("Pow", t.values[norm.x], 2.0), [-1], keepdims=1)
    rms = b("Sqrt", b("Add", mean, float(tensor.op.eps)))
    return b("Mul", b("Div", t.values[norm.x], rms), t.values[norm.weight])


def _centre(t: Translator, tensor: Tensor) -> str:
    b, (x,) = t.builder, t.operands(tensor)
    return b("Sub", x, b("ReduceMean", x, [-1], keepdims=1))


def _mean(t: Translator, tensor: Tensor) -> str:
    (x,) = t.operands(tensor)
    return t.builder("ReduceMean", x, [1], keepdims=0)


def _reorder(t: Translator, tensor: Tensor) -> str:
    b, reorder = t.builder, ops.Reorder.operands(tensor)
    return b("Gather", t.values[reorder.x], b.cast(t.values[reorder.order], np.int64), axis=1)


def _embed(t: Translator, tensor: Tensor) -> str:
    """Gather the tokens' rows of the table, and dequantise only those."""
    b, embed = t.builder, ops.Embed.operands(tensor)
    table, format = embed.table, embed.table.format
    rows, *factors = (b("Gather", array, t.values[embed.indices]) for array in b.weights(table))
    rows = b.cast(rows, np.float32)
    if not isinstance(format, Grouped):
        return rows
    groups = math.ceil(table.width / format.group)
    if bits_of(format) == 4:  # a byte holds two codes, the first in its low half
        rows = b("Unsqueeze", rows, [3])
        high = b("Floor", b("Mul", rows, 1 / 16))
        pairs = b("Concat", b("Sub", rows, b("Mul", high, 16.0)), high, axis=3)
        rows = b("Reshape", pairs, [-1, groups, format.group])
    rows = b("Sub", rows, float(1 << bits_of(format) - 1))
    for kind, factor in zip(("Mul", "Add"), factors, strict=False):  # the scales, and any bases
        rows = b(kind, rows, b("Unsqueeze", factor, [2]))
    return b.slice(b("Reshape", rows, [-1, groups * format.group]), 0, table.width)


def _choose(t: Translator, tensor: Tensor) -> str:
    b, choose = t.builder, ops.Choose.operands(tensor)
    result, *others = (t.values[option] for option in choose.options)
    for index, option in enumerate(others, 1):
        result = b("Where", _equals(b, t.values[choose.indices], index), option, result)
    return result


def _angles(t: Translator, tensor: Tensor) -> str:
    assert isinstance(tensor.op, ops.Angles)
    b, operands = t.builder, ops.Angles.operands(tensor)
    positions = b("Unsqueeze", b.cast(t.values[operands.positions], np.float32), [1])
    angles = b("Mul", positions, t.values[operands.frequencies])
    return b("Mul", b("Concat", b("Cos", angles), b("Sin", angles), axis=1), float(tensor.op.scale))


def _rope(t: Translator, tensor: Tensor) -> str:
    assert isinstance(tensor.op, ops.Rope)
    b, rope, start, size = t.builder, ops.Rope.operands(tensor), tensor.op.start, tensor.dim(2)
    x, angles, half = t.values[rope.x], t.values[rope.angles], rope.angles.width // 2
    cos, sin = b.several(2, "Split", b("Unsqueeze", angles, [1]), [half, half], axis=2)
    low, high = (b.slice(x, at, at + half) for at in (start, start + half))
    rotated = (
        b("Sub", b("Mul", low, cos), b("Mul", high, sin)),
        b("Add", b("Mul", high, cos), b("Mul", low, sin)),
    )
    before = [b.slice(x, 0, start)] * (start > 0)
    after = [b.slice(x, start + 2 * half, size)] * (start + 2 * half < size)
    return b("Concat", *before, *rotated, *after, axis=2)


def _adapt(t: Translator, tensor: Tensor) -> str:
    """Multiply by all the adapters' matrices, and keep for each row its adapter's columns."""
    assert isinstance(tensor.op, ops.Adapt)
    b, op, adapt = t.builder, tensor.op, ops.Adapt.operands(tensor)
    products = _product(t, t.values[adapt.x], adapt.weights)
    result = b("Mul", b.slice(products, 0, op.width), 0.0)
    for index in range(op.count):
        product = b.slice(products, index * op.stride, index * op.stride + op.width)
        result = b("Where", _equals(b, t.values[adapt.adapters], index + 1), product, result)
    return result


def _matmul(t: Translator, tensor: Tensor) -> str:
    matmul = ops.Matmul.operands(tensor)
    return t.finish_matmul(tensor, _product(t, t.values[matmul.x], matmul.weights))


def _convolve(t: Translator, tensor: Tensor) -> str:
    b, terms = t.builder, zip(t.history(tensor), Convolve.operands(tensor).taps, strict=True)
    return b("Sum", *(b("Mul", rows, t.values[tap]) for rows, tap in terms))


def _product(t: Translator, x: str, matrix: Tensor) -> str:
    """Return x × matrixᵀ, for a matrix in any format."""
    b, format = t.builder, matrix.format
    values, *factors = b.weights(matrix)
    if not isinstance(format, Grouped):
        return b("Gemm", x, b.cast(values, np.float32) if format == F16 else values, transB=1)
    (count, depth), (scales, *optional_bases) = shape_of(matrix), factors
    if padding := -depth % format.group:
        x = b("Pad", x, [0, 0, 0, padding])
    shape = {"K": depth + padding, "N": count, "bits": bits_of(format), "block_size": format.group}
    level = 4 if t.segment.int8_activations else 0  # 4 lets it round activations to int8
    result = b("MatMulNBits", x, values, scales, domain=MICROSOFT, accuracy_level=level, **shape)
    for bases in optional_bases:  # a group's base multiplies the sum of that group's activations
        groups = b("Reshape", x, [-1, (depth + padding) // format.group, format.group])
        result = b("Gemm", b("ReduceSum", groups, [2], keepdims=0), bases, result, transB=1)
    return result


def _equals(b: Builder, indices: str, index: int) -> str:
    """Return [rows, 1] booleans that say which rows have this index."""
    return b("Unsqueeze", b("Equal", indices, np.array(index, np.int32)), [1])


RULES: dict[type[Op], Rule] = {
    ops.Add: _node("Add"),
    ops.Mul: _node("Mul"),
    ops.Scale: _scale,
    ops.Silu: _silu,
    ops.Gelu: _node("Gelu", approximate="none"),
    ops.GeluTanh: _node("Gelu", approximate="tanh"),
    ops.Clamp: _clamp,
    ops.SoftCap: _soft_cap,
    ops.RmsNorm: _rms_norm,
    ops.Centre: _centre,
    ops.Mean: _mean,
    ops.Reorder: _reorder,
    ops.Select: _node("Gather"),
    ops.Embed: _embed,
    ops.Choose: _choose,
    ops.Angles: _angles,
    ops.Rope: _rope,
    ops.Adapt: _adapt,
    ops.Matmul: _matmul,
    # The device and each export hold state in their own way, so these ask the translator.
    CacheWrite: lambda t, tensor: t.write(tensor),
    Attention: lambda t, tensor: t.attend(tensor),
    Convolve: _convolve,
}
