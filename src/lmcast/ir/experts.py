"""The ops of a mixture of experts, in which each row goes through a few of many small MLPs.

`Route` picks a row's experts, and each of those is one *slot* of the row. The experts' matmuls and
the ops between them work on [rows, slots × width]. `Combine` then sums the slots in their order, so
no result depends on the other rows of a step. Only the CPU and the GPUs run these ops.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np

from lmcast.formats import F32, I32, Array
from lmcast.formats.panels import PADDING
from lmcast.ir.ops import Pointwise, Product, RowOp, require_activations, require_factors
from lmcast.ir.tensor import T, Tensor, Type, require


def padded(width: int) -> int:
    """Return the width of a slot that holds `width` values. It is whole panels and int8 blocks."""
    return width + -width % PADDING


def _require_flat(*tensors: Tensor) -> None:
    require_activations(*tensors)
    require(all(len(x.shape) == 2 for x in tensors), "activations are [rows, width]")


def _best(scores: Array, count: int) -> Array:
    """Return the indices of each row's highest scores. Of two that tie, the lower index wins."""
    return np.argsort(-scores, axis=1, kind="stable")[:, :count]


@dataclass(frozen=True)
class Route(RowOp):
    """Gives the indices of the `count` experts with the highest scores, from the highest.

    The experts may be in `groups` of adjacent ones. Only those of the `kept_groups` best groups can
    then be picked, and a group is judged by the sum of its two highest scores.
    """

    count: int
    groups: int = 1
    kept_groups: int = 1

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        (scores,) = inputs
        _require_flat(scores)
        size, rest = divmod(scores.width, self.groups)
        require(not rest and 0 < self.kept_groups <= self.groups, "the groups must be equal")
        require(0 < self.count <= size * self.kept_groups, "there must be enough experts")
        return Type((scores.shape[0], self.count), I32)

    def evaluate(self, inputs: list[Array]) -> Array:
        (scores,) = inputs
        size = scores.shape[1] // self.groups
        merits = np.sort(scores.reshape(-1, self.groups, size))[..., -2:].sum(axis=2)
        is_kept = np.zeros(merits.shape, bool)
        np.put_along_axis(is_kept, _best(merits, self.kept_groups), True, axis=1)
        return _best(np.where(is_kept.repeat(size, axis=1), scores, -np.inf), self.count)


class PickOperands(NamedTuple, Generic[T]):
    """The operands of `Pick`."""

    x: T
    experts: T


@dataclass(frozen=True)
class Pick(RowOp):
    """Gives the value that `x` has for each of a row's experts. A vector serves for every row."""

    @staticmethod
    def operands(tensor: Tensor) -> PickOperands[Tensor]:
        return PickOperands(*tensor.inputs)

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        x, experts = inputs
        require(experts.rows and experts.format == I32, "the experts are i32 rows")
        require(x.format == F32 and x.shape[:-1] in ((), experts.shape[:1]), "x is f32 rows")
        return Type(experts.shape)

    def evaluate(self, inputs: list[Array]) -> Array:
        x, experts = inputs
        return np.take_along_axis(np.atleast_2d(x), experts, axis=1)


@dataclass(frozen=True)
class Sigmoid(Pointwise):
    """The logistic function: 1 ÷ (1 + e⁻ˣ)."""

    def evaluate(self, inputs: list[Array]) -> Array:
        (x,) = inputs
        with np.errstate(over="ignore"):
            return np.asarray(1 / (1 + np.exp(-x)))


@dataclass(frozen=True)
class Normalise(RowOp):
    """Divides a row by the sum of its magnitudes, plus `eps`."""

    eps: float = 0.0

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        (x,) = inputs
        _require_flat(x)
        return x.type

    def evaluate(self, inputs: list[Array]) -> Array:
        (x,) = inputs
        return np.asarray(x / (np.abs(x).sum(axis=1, keepdims=True) + self.eps))


@dataclass(frozen=True)
class Softmax(Normalise):
    """Gives eˣ divided by its sum over the row."""

    def evaluate(self, inputs: list[Array]) -> Array:
        (x,) = inputs
        return super().evaluate([np.exp(x - x.max(axis=1, keepdims=True))])


class StackedOperands(NamedTuple, Generic[T]):
    """The operands of a `StackedMatmul`."""

    x: T  # one input for all of a row's slots, or one for each
    weights: T
    experts: T | None = None
    bias: T | None = None  # a value for each row of the weights


@dataclass(frozen=True)
class StackedMatmul(Product):
    """Multiplies each slot of a row by one of `count` matrices, which lie one below another.

    Each matrix's rows are `padded`. A subclass says which matrix a slot takes.
    """

    count: int

    @staticmethod
    def operands(tensor: Tensor) -> StackedOperands[Tensor]:
        return StackedOperands(*tensor.inputs)

    def choices(self, operands: StackedOperands[Array]) -> Array:
        """Return each slot's matrix, as [rows, slots]. One that does not exist gives zeros."""
        raise NotImplementedError

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        x, weights, experts, bias = StackedOperands(*inputs)
        require_factors(x, weights)
        slots, stride = experts.width if experts else self.count, weights.dim(0) // self.count
        require(weights.dim(0) == self.count * padded(stride), "each matrix is padded")
        depths = (weights.width,), (slots * padded(weights.width),)
        is_whole = x.width in (weights.width, slots * weights.width)
        require(x.rows and x.shape[1:] in depths and is_whole, "the depths must match")
        require(not experts or experts.type == Type((x.shape[0], slots), I32), "experts are i32")
        require(not bias or bias.type == Type(weights.shape[:1]), "the bias is a vector")
        return Type((x.shape[0], slots * stride))

    def evaluate(self, inputs: list[Array]) -> Array:
        operands = StackedOperands(*inputs)
        weights, (count, slots) = operands.weights, self.choices(operands).shape
        result = np.zeros((count, slots, weights.shape[0] // self.count), np.float32)
        for rows, places, x in self.uses(operands):
            result[places] = x @ weights[rows].T
            if operands.bias is not None:
                result[places] += operands.bias[rows]
        return result.reshape(count, slots * result.shape[2])

    def uses(self, operands: StackedOperands[Array]) -> Iterator[tuple[slice, Array, Array]]:
        """Yield each used matrix's rows, a mask of the slots that take it, and their inputs."""
        choices, (height, depth) = self.choices(operands), operands.weights.shape
        parts = operands.x.reshape(len(choices), operands.x.shape[1] // depth, depth)
        parts, stride = np.broadcast_to(parts, (*choices.shape, depth)), height // self.count
        for index in np.intersect1d(choices, range(self.count)).tolist():
            places = choices == index
            yield slice(index * stride, (index + 1) * stride), places, parts[places]


@dataclass(frozen=True)
class ExpertMatmul(StackedMatmul):
    """Multiplies each slot by the matrix of its expert, which is one of `total`.

    A rank of a sharded model holds only the `count` experts from number `first`.
    """

    total: int
    first: int = 0

    def choices(self, operands: StackedOperands[Array]) -> Array:
        assert operands.experts is not None
        return operands.experts - self.first


@dataclass(frozen=True)
class HeadMatmul(StackedMatmul):
    """Multiplies each head by a matrix of its own, as latent attention does."""

    def choices(self, operands: StackedOperands[Array]) -> Array:
        return np.broadcast_to(np.arange(self.count), (len(operands.x), self.count))


class CombineOperands(NamedTuple, Generic[T]):
    """The operands of `Combine`."""

    results: T
    weights: T  # one for each slot


@dataclass(frozen=True)
class Combine(RowOp):
    """Sums the first `width` values of a row's slots, each multiplied by its weight."""

    width: int

    @staticmethod
    def operands(tensor: Tensor) -> CombineOperands[Tensor]:
        return CombineOperands(*tensor.inputs)

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        results, weights = inputs
        _require_flat(results, weights)
        expected = weights.shape[0], weights.width * padded(self.width)
        require(results.shape == expected, "there is a padded result for each weight")
        return Type((results.shape[0], self.width))

    def evaluate(self, inputs: list[Array]) -> Array:
        results, weights = inputs
        slots = results.reshape(*weights.shape, padded(self.width))[..., : self.width]
        return np.asarray((slots * weights[..., None]).sum(axis=1))
