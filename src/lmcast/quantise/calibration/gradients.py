"""Backpropagates through the stateless model. Only activations get gradients, and weights none."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lmcast.formats import Array
from lmcast.ir import ops
from lmcast.ir.attention import JoinHeads
from lmcast.ir.experts import Combine, StackedMatmul, StackedOperands, padded
from lmcast.ir.tensor import Columns, Op, Tensor, View, rule_for
from lmcast.quantise.calibration.stateless import cannot_calibrate
from lmcast.quantise.calibration.stateless_op import StatelessOp

# Gradients end at these ops, which are computed from tokens and positions.
_FROM_INTEGERS = ops.Embed, ops.Angles


def backpropagate(
    tensors: Sequence[Tensor], values: Mapping[Tensor, Array], known: Mapping[Tensor, Array]
) -> dict[Tensor, Array]:
    """Return the `known` gradients, with those that follow for `tensors` and their inputs.

    `tensors` are in the order in which they ran, and `values` has what they and their inputs were.
    """
    gradients = dict(known)
    for tensor in reversed(tensors):
        if tensor not in gradients or isinstance(tensor.op, _FROM_INTEGERS):
            continue
        if not (rule := rule_for(tensor.op, _RULES)):
            raise cannot_calibrate(tensor.op)
        found = rule(tensor.op, [values[x] for x in tensor.inputs], gradients[tensor])
        for x, gradient in zip(tensor.inputs, found, strict=False):
            if x.rows:
                gradients[x] = gradients[x] + gradient if x in gradients else gradient
    return gradients


def _view(op: View, inputs: list[Array], gradient: Array) -> list[Array]:
    (x,) = inputs
    return [gradient.reshape(x.shape)]


def _columns(op: Columns, inputs: list[Array], gradient: Array) -> list[Array]:
    (x,) = inputs
    return [np.pad(gradient, ((0, 0), (op.start, x.shape[1] - op.start - op.count)))]


def _product(op: ops.Mul, inputs: list[Array], gradient: Array) -> list[Array]:
    a, b = inputs
    return [gradient * b, gradient * a]


def _pointwise(op: ops.Pointwise, inputs: list[Array], gradient: Array) -> list[Array]:
    """Differentiate any pointwise op that has one operand, by a central difference."""
    x, *others = inputs
    if others:
        raise cannot_calibrate(op)
    step = (1 + np.abs(x)) * np.float32(0.01)
    return [gradient * (op.evaluate([x + step]) - op.evaluate([x - step])) / (2 * step)]


def _rms_norm(op: ops.RmsNorm, inputs: list[Array], gradient: Array) -> list[Array]:
    x, weight = ops.RmsNormOperands(*inputs)
    square = np.vecdot(x, x)[..., None] / x.shape[-1] + op.eps
    scaled = gradient * weight
    along = np.vecdot(scaled, x)[..., None] / x.shape[-1] / square
    return [(scaled - x * along) / np.sqrt(square)]


def _rope(op: ops.Rope, inputs: list[Array], gradient: Array) -> list[Array]:
    """Rotate the gradient by the opposite angles."""
    cos, sin = np.split(ops.RopeOperands(*inputs).angles, 2, axis=1)
    return [op.evaluate([gradient, np.concatenate([cos, -sin], axis=1)])]


def _clamp(op: ops.Clamp, inputs: list[Array], gradient: Array) -> list[Array]:
    x, low, high = inputs
    return [gradient * ((low < x) & (x < high))]


def _reorder(op: ops.Reorder, inputs: list[Array], gradient: Array) -> list[Array]:
    x, order = inputs
    found = np.zeros(x.shape[::-1], np.float32)
    np.add.at(found, order.astype(int), gradient.T)
    return [found.T]


def _join_heads(op: JoinHeads, inputs: list[Array], gradient: Array) -> list[Array]:
    first, second = np.split(gradient, [op.count], axis=2)
    return [np.pad(first, ((0, 0), (0, 0), (0, inputs[0].shape[2] - op.count))), second]


def _stacked_matmul(op: StackedMatmul, inputs: list[Array], gradient: Array) -> list[Array]:
    operands = StackedOperands(*inputs)
    x, weights, slots = operands.x, operands.weights, op.choices(operands).shape
    by_slot, found = gradient.reshape(*slots, -1), np.zeros((*slots, weights.shape[1]), np.float32)
    for rows, places, _ in op.uses(operands):
        found[places] = by_slot[places] @ weights[rows]
    return [found.sum(axis=1) if x.shape[1] == weights.shape[1] else found.reshape(x.shape)]


def _combine(op: Combine, inputs: list[Array], gradient: Array) -> list[Array]:
    """Hold the routing constant: the experts' results get a gradient, and their weights none."""
    results, weights = inputs
    spread = np.pad(gradient, ((0, 0), (0, padded(op.width) - op.width)))
    return [(weights[..., None] * spread[:, None]).reshape(results.shape)]


# A rule takes an op, the values of its operands and the gradient of its result. It returns the
# gradients of the leading operands, and may leave out later ones that depend on no matmul.
_RULES: dict[type[Op], Callable[[Any, list[Array], Array], list[Array]]] = {
    View: _view,
    Columns: _columns,
    ops.Matmul: lambda op, inputs, gradient: [gradient @ ops.MatmulOperands(*inputs).weights],
    ops.Add: lambda op, inputs, gradient: [gradient, gradient],
    ops.Mul: _product,
    ops.Pointwise: _pointwise,
    ops.RmsNorm: _rms_norm,
    ops.Rope: _rope,
    ops.Clamp: _clamp,
    ops.Reorder: _reorder,
    JoinHeads: _join_heads,
    StackedMatmul: _stacked_matmul,
    Combine: _combine,
    StatelessOp: lambda op, inputs, gradient: op.backward(inputs, gradient),
}
