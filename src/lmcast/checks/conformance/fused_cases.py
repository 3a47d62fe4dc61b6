"""The cases in which a device's fused kernels are looked for: one layer of each usual kind."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lmcast.checks.conformance.case import Case, LeafFactory, Step
from lmcast.checks.conformance.state_cases import SEQUENCES
from lmcast.formats import F32, Paged, Stored
from lmcast.ir import ops
from lmcast.ir.paged import BLOCK_SIZE, Attention, Convolve
from lmcast.ir.samples import faint, outlying
from lmcast.ir.tensor import Op, Tensor

_STEPS = *SEQUENCES, Step.of(9, outlying), Step.of(9, faint)


@dataclass(frozen=True)
class _Layer:
    """A kind of layer, and the building of its ops on random weights."""

    make: LeafFactory
    quant: str
    head_size: int
    activation: Op
    window: int | None = None
    has_biases: bool = False
    has_head_norms: bool = False
    has_post_norms: bool = False
    is_plain: bool = False  # with layer norms and no gate, as in an image tower
    convolves: bool = False  # in place of attention

    def result(self) -> Tensor:
        """Return the result of the norm after the layer, which also has the add before it."""
        width = 3 * self.head_size
        x = ops.Add()(self.make.rows(width), self.make.rows(width))
        for block in (self._convolution if self.convolves else self._attention, self._feed_forward):
            y = self._linear(block(self._norm(x)), width)
            x = ops.Add()(x, self._norm(y) if self.has_post_norms else y)
        return self._norm(x)

    def _attention(self, x: Tensor) -> Tensor:
        make, size = self.make, self.head_size
        q, k, v = (self._linear(x, count * size).reshape(count, size) for count in (4, 2, 2))
        angles = ops.Angles()(make.positions, make.constant(values=0.8 ** np.arange(size // 2)))
        q, k = (ops.Rope()(self._norm(h) if self.has_head_norms else h, angles) for h in (q, k))
        table = make.table(BLOCK_SIZE, 6, self.window)
        caches = (make.written(h, Paged(make.cache, h is k), table) for h in (k, v))
        op = Attention(size**-0.5, self.window)
        return op(q, *caches, make.positions, make.slots, table).reshape(4 * size)

    def _convolution(self, x: Tensor) -> Tensor:
        make, table = self.make, self.make.table(1, 72, 3)
        before, after, rows = (self._linear(x, x.width) for _ in range(3))
        history = make.written(
            ops.Mul()(before, rows).reshape(x.width // 32, 32), Paged(F32), table
        )
        taps = (make.constant(x.width) for _ in range(3))
        return ops.Mul()(after, Convolve()(history, *taps, make.positions, make.slots, table))

    def _feed_forward(self, x: Tensor) -> Tensor:
        gate = self.activation(self._linear(x, 5 * self.head_size))
        return gate if self.is_plain else ops.Mul()(gate, self._linear(x, gate.width))

    def _linear(self, x: Tensor, outputs: int) -> Tensor:
        values = self.make.random.standard_normal((outputs, x.width)) * x.width**-0.5
        product = ops.Matmul()(x, self.make.stored(Stored.of(values), self.make.format(self.quant)))
        return ops.Add()(product, self.make.constant(outputs)) if self.has_biases else product

    def _norm(self, x: Tensor) -> Tensor:
        weight = self.make.constant(values=self.make.random.uniform(0.5, 1.5, x.dim(-1)))
        if not self.is_plain:
            return ops.RmsNorm(1e-5)(x, weight)
        return ops.Add()(ops.RmsNorm(1e-5)(ops.Centre()(x), weight), self.make.constant(x.width))


def fused_cases(make: LeafFactory) -> Iterator[Case]:
    """Yield a case for each kind of layer."""
    silu, gelu = ops.Silu(), ops.GeluTanh()
    layers = {
        "int8": _Layer(make, "int8", 64, silu),
        "int4": _Layer(make, "int4", 128, silu),
        "float": _Layer(make, "f16", 64, silu),
        "biases": _Layer(make, "int8", 64, silu, has_biases=True),
        "head norms": _Layer(make, "int8", 128, silu, has_head_norms=True),
        "window": _Layer(make, "int8", 64, gelu, 37, has_head_norms=True, has_post_norms=True),
        "convolution": _Layer(make, "int8", 64, silu, convolves=True),
        "tower": _Layer(make, "int8", 64, gelu, has_biases=True, is_plain=True),
        "tower with exact GELU": _Layer(
            make, "int8", 64, ops.Gelu(), has_biases=True, is_plain=True
        ),
    }
    for name, layer in layers.items():
        yield Case({name: layer.result()}, _STEPS, int8_activations=True)
