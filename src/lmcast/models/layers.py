"""The layers from which families are built. Each takes the name of its module in the checkpoint."""

import math
from dataclasses import dataclass

import numpy as np

from lmcast.formats import F32, I32, Array, Paged
from lmcast.formats.activations import BLOCK
from lmcast.ir import ops
from lmcast.ir.leaves import Constant, Input
from lmcast.ir.paged import Attention, Convolve
from lmcast.ir.tensor import Mark, Op, Rows, Tensor, Type
from lmcast.models.rope import RopeConfig
from lmcast.models.state import CELLS, Addresses, Limits
from lmcast.models.weights import Weights


@dataclass(frozen=True)
class Cache:
    """One layer's keys and values, with this step's rows in them. Later layers may read it too."""

    keys: Tensor
    values: Tensor
    tables: Tensor
    window: int | None


class Network:
    """A step's table of rows, and the layers that can be applied to them."""

    def __init__(self, weights: Weights, limits: Limits) -> None:
        self.weights, self.at = weights, Addresses(limits)
        self.tokens = Input("tokens", Type((Rows.ALL,), I32))()
        self.wanted = Input("wanted", Type((Rows.WANTED,), I32))()
        self._angles: dict[tuple[RopeConfig, int], Tensor] = {}

    def embed(self, table: Tensor, scale: float | None = None) -> Tensor:
        x = ops.Embed()(table, self.tokens)
        return x if scale is None else ops.Scale(scale)(x)

    def logits(self, x: Tensor, head: Tensor, cap: float | None = None) -> Tensor:
        y = ops.Matmul()(ops.Select()(x, self.wanted), head)
        return y if cap is None else ops.SoftCap(cap)(y)

    def mark(self, name: str, x: Tensor) -> Tensor:
        """Name the embedding or a layer's result, for the tools."""
        return Mark(name)(x)

    def linear(self, name: str, x: Tensor, width: int, bias: bool = False) -> Tensor:
        return self.fused_linear(name, x, width, bias=bias)[0]

    def fused_linear(self, name: str, x: Tensor, *widths: int, bias: bool = False) -> list[Tensor]:
        """Several projections that the checkpoint stores as one."""
        matrices = self.weights.split(f"{name}.weight", widths, x.width)
        results = [ops.Matmul()(x, matrix) for matrix in matrices]
        return (
            list(map(ops.Add(), results, self.weights.split(f"{name}.bias", widths)))
            if bias
            else results
        )

    def rms_norm(self, name: str, x: Tensor, eps: float, offset: float = 0) -> Tensor:
        """Over a row, or over each head. `offset` is added to the weights."""
        weight = self.weights.take(f"{name}.weight", x.dim(-1), change=lambda w: w + offset)
        return ops.RmsNorm(eps)(x, weight)

    def unweighted_rms_norm(self, name: str, x: Tensor, eps: float) -> Tensor:
        return ops.RmsNorm(eps)(x, _vector(f"{name}.ones", np.ones(x.dim(-1), np.float32)))

    def gated_mlp(
        self,
        name: str,
        x: Tensor,
        width: int,
        activation: Op,
        bias: bool = False,
        parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> Tensor:
        gate, up = (self.linear(f"{name}.{part}", x, width, bias) for part in parts[:2])
        return self.linear(f"{name}.{parts[2]}", ops.Mul()(activation(gate), up), x.width, bias)

    def heads(self, name: str, x: Tensor, count: int, size: int, bias: bool = False) -> Tensor:
        return self.linear(name, x, count * size, bias).reshape(count, size)

    def qkv(
        self, name: str, x: Tensor, heads: tuple[int, int, int], bias: bool = False
    ) -> list[Tensor]:
        count, kv_heads, size = heads
        counts = {"q": count, "k": kv_heads, "v": kv_heads}
        return [self.heads(f"{name}.{part}_proj", x, n, size, bias) for part, n in counts.items()]

    def rotate(self, x: Tensor, rope: RopeConfig) -> Tensor:
        key = rope, x.dim(2)
        if key not in self._angles:
            self._angles[key] = self._new_angles(f"rope.{len(self._angles)}", *key)
        return ops.Rope()(x, self._angles[key])

    def cache(self, name: str, k: Tensor, v: Tensor, window: int | None = None) -> Cache:
        limits = self.at.limits
        window = window if window and window < limits.context else None
        tables = self.at.ring("window", window, CELLS) if window else self.at.pages()
        keys = self.at.write(f"{name}.keys", k, Paged(limits.kv, transposed=True), tables)
        return Cache(
            keys, self.at.write(f"{name}.values", v, Paged(limits.kv), tables), tables, window
        )

    def attend(self, q: Tensor, cache: Cache, scale: float | None = None) -> Tensor:
        """Causal attention. The heads come back joined."""
        op = Attention(q.dim(2) ** -0.5 if scale is None else scale, cache.window)
        return op(
            q, cache.keys, cache.values, self.at.positions, self.at.slots, cache.tables
        ).reshape(q.width)

    def convolve(self, name: str, x: Tensor, taps: int, bias: bool) -> Tensor:
        """A causal convolution of each column by itself, over a ring of earlier rows."""
        tables, size = self.at.ring("convolution", taps, cells=1), math.gcd(x.width, BLOCK)
        pieces = x.reshape(x.width // size, size)  # that a matmul's epilogue holds whole
        history = self.at.write(f"{name}.history", pieces, Paged(F32), tables)
        vectors = self.weights.taps(f"{name}.weight", x.width, taps)
        y = Convolve()(history, *vectors, self.at.positions, self.at.slots, tables)
        return ops.Add()(y, self.weights.take(f"{name}.bias", x.width)) if bias else y

    def _new_angles(self, name: str, rope: RopeConfig, head_size: int) -> Tensor:
        rotation, original = rope.rotation(head_size), rope.original_max_position_embeddings
        frequencies = _vector(f"{name}.frequencies", rotation.frequencies)
        if rotation.long_frequencies is not None and original < self.at.limits.context:
            long = _vector(f"{name}.long_frequencies", rotation.long_frequencies)
            frequencies = ops.Choose()(self.at.regimes(original), frequencies, long)
        return ops.Angles(rotation.scale)(self.at.positions, frequencies)


def _vector(name: str, values: Array) -> Tensor:
    return Constant(name, Type(values.shape), values.astype(np.float32).__getitem__)()
