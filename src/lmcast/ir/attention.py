"""Variants of `paged.Attention`, and the row ops that they need, for the CPU and the GPUs.

Each has a label of its own, so that no device takes it for plain attention.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lmcast.formats import Array
from lmcast.ir.ops import RowOp, require_activations, require_indices
from lmcast.ir.paged import Attention, AttentionOperands, PartialAttention
from lmcast.ir.tensor import T, Tensor, Type, require


@dataclass(frozen=True)
class SinkAttention(Attention):
    """Attention in which each query head has a *sink*: one more score, whose value is zero.

    The vector of sinks is the first operand, and those of `Attention` follow it.
    """

    def named(self, inputs: Sequence[T]) -> AttentionOperands[T]:
        return AttentionOperands.of(inputs[1:])

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        heads = self.named(inputs).queries.dim(1)
        require(inputs[0].type == Type((heads,)), "there is a sink for each head")
        return super().infer(inputs)

    def scored(self, inputs: list[Array]) -> Iterator[tuple[int, Array, Array]]:
        operands = self.named(inputs)
        _, heads, _, size = operands.values.shape
        sinks, zeros = inputs[0].reshape(heads, -1, 1), np.zeros((heads, 1, size), np.float32)
        blind = set(range(len(operands.queries)))
        for row, scores, values in super().scored(inputs):
            blind.remove(row)
            yield row, np.concatenate([sinks, scores], 2), np.concatenate([zeros, values], 1)
        yield from ((row, sinks, zeros) for row in blind)


@dataclass(frozen=True)
class PartialSinkAttention(SinkAttention, PartialAttention):
    """The part of a `SinkAttention` that has the sinks, of those that ranks divide by position."""


@dataclass(frozen=True)
class LatentAttention(Attention):
    """Attention over one cache, which is given as both the keys and the values.

    A position's key is all that the cache holds for it, and its value is the first `value_size`
    numbers of that.
    """

    value_size: int = 0

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        (rows, heads, _), operands = super().infer(inputs).shape, self.named(inputs)
        require(operands.keys is operands.values, "there is one cache")
        require(0 < self.value_size <= operands.keys.dim(3), "a value is a part of a key")
        return Type((rows, heads, self.value_size))

    def evaluate(self, inputs: list[Array]) -> Array:
        return super().evaluate(inputs)[..., : self.value_size]


@dataclass(frozen=True)
class MeanOfRows(Attention):
    """The mean of the values that a row sees, which is attention whose scores are all zero."""

    scale: float = 0.0


@dataclass(frozen=True)
class JoinHeads(RowOp):
    """Gives each head the first `count` values of one operand's, and then all of the other's."""

    count: int

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        a, b = inputs
        require_activations(a, b)
        require(len(a.shape) == len(b.shape) == 3, "both are [rows, heads, size]")
        require(a.shape[:2] == b.shape[:2] and self.count <= a.dim(2), "the heads must match")
        return Type((*a.shape[:2], self.count + b.dim(2)))

    def evaluate(self, inputs: list[Array]) -> Array:
        a, b = inputs
        return np.concatenate([a[..., : self.count], b], axis=2)


@dataclass(frozen=True)
class ScaleByPosition(RowOp):
    """Multiplies a row by 1 + `strength` × ln(1 + ⌊position ÷ `period`⌋).

    On the queries, it keeps attention sharp in a context that is many periods long.
    """

    strength: float
    period: int

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        x, positions = inputs
        require_activations(x)
        require_indices(x, positions)
        require(len(x.shape) == 2, "x is [rows, width]")
        return x.type

    def evaluate(self, inputs: list[Array]) -> Array:
        x, positions = inputs
        return np.asarray(x * (1 + self.strength * np.log1p(positions // self.period))[:, None])
