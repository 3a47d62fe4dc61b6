"""The layers that have no state, which text models and image towers share."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from lmcast.formats import Array, Stored
from lmcast.ir import ops
from lmcast.ir.leaves import BALANCE_SUFFIX, constant
from lmcast.ir.tensor import Op, Tensor
from lmcast.nn.weights import Weights, kept_float


class Layers:
    """Builds layers out of ops and a checkpoint's weights.

    Most methods take the name of a module in the checkpoint, and add `.weight` or `.bias` to it.
    """

    def __init__(self, weights: Weights) -> None:
        self.weights = weights

    def linear(self, name: str, x: Tensor, width: int, bias: bool = False) -> Tensor:
        """Project each row of `x` to `width` values."""
        return self.fused_linear(name, x, width, bias=bias)[0]

    def exact_linear(self, name: str, x: Tensor, width: int, bias: bool = False) -> Tensor:
        """Project each row of `x` to `width` values, with a matrix that is not quantised."""
        y = ops.Matmul()(x, kept_float(self.weights.take(f"{name}.weight", width, x.width)))
        return ops.Add()(y, self.weights.take(f"{name}.bias", width)) if bias else y

    def fused_linear(self, name: str, x: Tensor, *widths: int, bias: bool = False) -> list[Tensor]:
        """Apply several projections whose matrices the checkpoint stores one below another."""
        matrices = self.weights.split(f"{name}.weight", widths, x.width)
        results = [ops.Matmul()(x, matrix) for matrix in matrices]
        if bias:
            return list(map(ops.Add(), results, self.weights.split(f"{name}.bias", widths)))
        return results

    def balanced(self, name: str, x: Tensor) -> Tensor:
        """Return a layer norm's result for one matrix, which may rescale its columns for rounding.

        The factors are ones, until `quantise.rescaling.balanced_columns` has chosen them.
        """
        return ops.Mul()(x, vector(name + BALANCE_SUFFIX, np.ones(x.width)))

    def heads(self, name: str, x: Tensor, count: int, size: int, bias: bool = False) -> Tensor:
        """Project each row of `x` to `count` heads of `size` values."""
        return self.linear(name, x, count * size, bias).reshape(count, size)

    def qkv(
        self, name: str, x: Tensor, heads: tuple[int, int, int], bias: bool = False
    ) -> list[Tensor]:
        """Return the heads of `q_proj`, `k_proj` and `v_proj`, shaped as `Config.heads` says."""
        count, kv_heads, size = heads
        counts = {"q": count, "k": kv_heads, "v": kv_heads}
        return [self.heads(f"{name}.{part}_proj", x, n, size, bias) for part, n in counts.items()]

    def rms_norm(self, name: str, x: Tensor, eps: float, offset: float = 0) -> Tensor:
        """Normalise each row, or each head if `x` has heads. `offset` is added to the weights."""
        weight = self.weights.changed(
            f"{name}.weight", x.dim(-1), lambda w: w + offset, lambda w: w - offset
        )
        return ops.RmsNorm(eps)(x, weight)

    def unweighted_rms_norm(self, name: str, x: Tensor, eps: float) -> Tensor:
        """Apply an RMS norm that has no weights in the checkpoint."""
        return ops.RmsNorm(eps)(x, vector(f"{name}.ones", np.ones(x.dim(-1))))

    def layer_norm(self, name: str, x: Tensor, eps: float) -> Tensor:
        """Apply a layer norm, with its weight and its bias."""
        y = self.rms_norm(name, ops.Centre()(x), eps)
        return ops.Add()(y, self.weights.take(f"{name}.bias", x.width))

    def mlp(self, name: str, x: Tensor, width: int, activation: Op) -> Tensor:
        """Apply `fc1`, the activation and `fc2`, both with biases."""
        h = activation(self.linear(f"{name}.fc1", x, width, bias=True))
        return self.linear(f"{name}.fc2", h, x.width, bias=True)

    def gated_mlp(
        self,
        name: str,
        x: Tensor,
        width: int,
        activation: Op,
        bias: bool = False,
        parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> Tensor:
        """Return down(activation(gate(x)) × up(x)). `parts` names the three projections."""
        gate, up = (self.linear(f"{name}.{part}", x, width, bias) for part in parts[:2])
        return self.linear(f"{name}.{parts[2]}", ops.Mul()(activation(gate), up), x.width, bias)

    def tanh_gate(self, name: str, x: Tensor) -> Tensor:
        """Multiply `x` by the tanh of the one number that is stored under `name`."""
        return ops.Mul()(x, self.weights.spread(name, x.width, change=np.tanh, undo=np.arctanh))


def angles_by_axis(name: str, angles: Sequence[Tensor], axes: Array) -> Tensor:
    """Combine RoPE's angles along several axes, so that pair i has those of the axis `axes[i]`."""
    return _pick_columns(name, angles, np.tile(axes, 2))


def side_by_side(name: str, parts: Sequence[Tensor]) -> Tensor:
    """Concatenate the rows of tensors that have one width."""
    if len(parts) == 1:
        return parts[0]
    owners, columns = np.divmod(np.arange(len(parts) * parts[0].width), parts[0].width)
    order = vector(f"{name}.order", columns)
    return _pick_columns(name, [ops.Reorder()(part, order) for part in parts], owners)


def _pick_columns(name: str, options: Sequence[Tensor], choices: Array) -> Tensor:
    """Take column i from the option `choices[i]`. Masks do so exactly, and on every device."""
    masks = (vector(f"{name}.mask_{index}", choices == index) for index in range(len(options)))
    return reduce(ops.Add(), map(ops.Mul(), options, masks))


def vector(name: str, values: Array) -> Tensor:
    """Return a constant that is computed, and is not in the checkpoint."""
    return constant(name, Stored.of(values))
