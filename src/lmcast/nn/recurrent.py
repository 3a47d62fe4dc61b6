"""The recurrent layers, Gated DeltaNet and Mamba-2, whose state has one size at any length."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import PlainValidator

from lmcast.ir.activations import Exp, Softplus
from lmcast.ir.experts import Sigmoid
from lmcast.ir.ops import Add, Clamp, Mul, RmsNorm, Silu
from lmcast.ir.recurrent import RecurrentConvolve, Scan
from lmcast.ir.tensor import Tensor
from lmcast.nn.config import FULL, LINEAR, WIDEST_HEAD, WIDEST_ROW
from lmcast.nn.layers import vector
from lmcast.nn.network import Network

# Gated DeltaNet adds this to the sum of squares when it normalises a query or a key.
LENGTH_EPS = 1e-6

NO_LIMITS = 0.0, math.inf


def _read_limits(value: object) -> tuple[float, float]:
    """Read a pair of limits. JSON has no infinity, so writers put a tagged object or a null."""
    match value:
        case [low, None | {"__float__": "Infinity"}]:
            return _read_limits([low, math.inf])
        case [int() | float() as low, int() | float() as high] if (
            0 <= low <= high and low < math.inf
        ):
            return float(low), float(high)
    raise ValueError("expected the least time step and then the greatest")


# The type of a config's field that limits Mamba-2's time steps.
StepLimits = Annotated[tuple[float, float], PlainValidator(_read_limits)]


def newer_layer_types(types: Any) -> Any:
    """Return a config's raw list of layer types, with the older names replaced."""
    newer = {"mamba": LINEAR, "attention": FULL}
    return [newer.get(str(type), type) for type in types] if isinstance(types, list) else types


@dataclass(frozen=True)
class ScanSizes:
    """The sizes of a recurrent layer. In Mamba-2's words, the keys are B and the queries are C."""

    heads: int
    value_size: int  # Mamba-2's head size
    key_heads: int  # Mamba-2's groups
    key_size: int  # Mamba-2's state size
    taps: int  # of the convolution before the scan

    def __post_init__(self) -> None:
        if self.heads % self.key_heads:
            raise ValueError(
                f"a recurrent layer's {self.heads} heads cannot share {self.key_heads} keys evenly"
            )
        if max(self.key_size, self.value_size) > WIDEST_HEAD or self.values > WIDEST_ROW:
            raise ValueError(
                f"a recurrent layer's heads may have at most {WIDEST_HEAD} values each, and "
                f"{WIDEST_ROW} in all"
            )
        if not 2 <= self.taps <= 32:
            raise ValueError(f"a recurrent layer's convolution needs 2 to 32 taps, not {self.taps}")

    @property
    def keys(self) -> int:
        """The width of all the keys of a row, and of all its queries."""
        return self.key_heads * self.key_size

    @property
    def values(self) -> int:
        """The width of all the values of a row."""
        return self.heads * self.value_size


def gated_delta_net(net: Network, name: str, x: Tensor, sizes: ScanSizes, eps: float) -> Tensor:
    """Apply a Gated DeltaNet, whose modules are `in_proj_qkv`, `in_proj_z`, `conv1d` and so on."""
    projected = net.fused_linear(f"{name}.in_proj_qkv", x, sizes.keys, sizes.keys, sizes.values)
    q, k, v = _convolved(net, f"{name}.conv1d", projected, sizes.taps, bias=False)
    q, k = (h.reshape(sizes.key_heads, sizes.key_size) for h in (q, k))
    q, k = _with_length(net, q, sizes.key_size**-0.5), _with_length(net, k, 1.0)
    steps = _steps(net, name, net.linear(f"{name}.in_proj_a", x, sizes.heads))
    strengths = Sigmoid()(net.linear(f"{name}.in_proj_b", x, sizes.heads))
    y = _scan(net, name, Scan(is_delta=True), (q, k, v), _decays(net, name, steps), strengths)
    y = net.rms_norm(f"{name}.norm", y, eps).reshape(sizes.values)
    gate = Silu()(net.linear(f"{name}.in_proj_z", x, sizes.values))
    return net.linear(f"{name}.out_proj", Mul()(y, gate), x.width)


def mamba2(
    net: Network,
    name: str,
    x: Tensor,
    sizes: ScanSizes,
    eps: float,
    bias: bool = False,
    conv_bias: bool = True,
    step_limits: tuple[float, float] = NO_LIMITS,
) -> Tensor:
    """Apply a Mamba-2 layer, whose modules are `in_proj`, `conv1d`, `norm` and `out_proj`.

    `bias` is for the two projections. Each time step is clamped to `step_limits`.
    """
    widths = sizes.values, sizes.values, sizes.keys, sizes.keys, sizes.heads
    gate, *projected, steps = net.fused_linear(f"{name}.in_proj", x, *widths, bias=bias)
    v, k, q = _convolved(net, f"{name}.conv1d", projected, sizes.taps, conv_bias)
    q, k = (h.reshape(sizes.key_heads, sizes.key_size) for h in (q, k))
    steps = _steps(net, name, steps)
    if step_limits != NO_LIMITS:
        finite = np.minimum(step_limits, np.finfo(np.float32).max)
        steps = Clamp()(steps, *(_filled(net, sizes.heads, limit) for limit in finite))
    y = _scan(net, name, Scan(is_delta=False), (q, k, v), _decays(net, name, steps), steps)

    skip = net.weights.moved(f"{name}.D", (sizes.heads,), lambda d: d.repeat(sizes.value_size))
    y = Mul()(Add()(y.reshape(v.width), Mul()(v, skip)), Silu()(gate))
    group = v.width // sizes.key_heads
    y = RmsNorm(eps)(y.reshape(sizes.key_heads, group), _filled(net, group, 1.0)).reshape(v.width)
    y = Mul()(y, net.weights.take(f"{name}.norm.weight", v.width))
    return net.linear(f"{name}.out_proj", y, x.width, bias)


def _convolved(
    net: Network, name: str, parts: Sequence[Tensor], taps: int, bias: bool
) -> list[Tensor]:
    """Apply one depthwise convolution and then SiLU to rows that are given in adjacent parts."""
    widths, results = [x.width for x in parts], []
    for index, vectors in enumerate(net.weights.split_taps(f"{name}.weight", widths, taps)):
        history = net.addresses.recurrent(f"{name}.history.{index}", 1, taps - 1, widths[index])
        addresses = net.addresses.of_recurrent
        results.append(RecurrentConvolve()(history, parts[index], *vectors, *addresses))
    if bias:
        results = list(map(Add(), results, net.weights.split(f"{name}.bias", widths)))
    return list(map(Silu(), results))


def _with_length(net: Network, x: Tensor, length: float) -> Tensor:
    """Scale each head to a Euclidean length, which is an RMS norm with equal weights."""
    size = x.dim(2)
    return RmsNorm(LENGTH_EPS / size)(x, _filled(net, size, length * size**-0.5))


def _steps(net: Network, name: str, x: Tensor) -> Tensor:
    """Return each head's time step, which is positive, from its projection."""
    return Softplus()(Add()(x, net.weights.take(f"{name}.dt_bias", x.width)))


def _decays(net: Network, name: str, steps: Tensor) -> Tensor:
    """Return the share of its state that each head keeps over its time step."""
    rates = net.weights.changed(
        f"{name}.A_log", steps.width, lambda a: -np.exp(a), lambda a: np.log(-a)
    )
    return Exp()(Mul()(steps, rates))


def _scan(
    net: Network, name: str, op: Scan, qkv: Sequence[Tensor], decays: Tensor, strengths: Tensor
) -> Tensor:
    """Declare a layer's matrices, and run the rows through them. The values have no heads yet."""
    (q, k, v), heads = qkv, decays.width
    state = net.addresses.recurrent(f"{name}.state", heads, k.dim(2), v.width // heads)
    values = v.reshape(heads, v.width // heads)
    return op(state, q, k, values, decays, strengths, *net.addresses.of_recurrent)


def _filled(net: Network, count: int, value: float) -> Tensor:
    """Return a vector of one value, which all layers share."""
    return net.addresses.once(vector(f"filled.{count}x{value:.9g}", np.full(count, value)).op)
