"""The plain ops. Each states its type rule and, in NumPy, its meaning.

Activations are [rows, ...] and every op treats rows apart, so one graph serves prefill, decode
and any mix of sequences. Rows meet only through the KV cache.
"""

from dataclasses import dataclass

import numpy as np

from lmcast.formats import F32, I32, Q8, Array, Grouped, Plain
from lmcast.formats.activations import BLOCK
from lmcast.ir.leaves import Constant, State
from lmcast.ir.tensor import Op, Tensor, Type, require


def _activations(*tensors: Tensor) -> None:
    require(all(x.rows and x.format == F32 for x in tensors), "activations are f32 rows")


def _columns(rows: Tensor, *columns: Tensor) -> None:
    expected = Type(rows.shape[:1], I32)
    require(rows.rows and all(c.type == expected for c in columns), "an index is one i32 a row")


def _vector(vector: Tensor, x: Tensor) -> None:
    require(vector.type == Type(x.shape[-1:]), "the vector must match the last axis")


def _matrix(weights: Tensor) -> None:
    require(isinstance(weights.op, Constant), "weights are constant")
    require(len(weights.shape) == 2, "weights are a matrix")


@dataclass(frozen=True)
class RowOp(Op):
    """An op that is cheap enough to run on a row, or a piece of one, while that is in cache."""

    def span(self, result: Tensor) -> int | None:
        """How many adjacent columns it must see together; None for the whole row."""
        return None


@dataclass(frozen=True)
class Pointwise(RowOp):
    def span(self, result: Tensor) -> int | None:
        return 1

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        x, *others = inputs
        _activations(x)
        for other in others:
            is_vector = len(x.shape) == 2 and other.type == Type(x.shape[1:])
            require(other.type == x.type or is_vector, "operands match, or one is a row vector")
        return x.type


@dataclass(frozen=True)
class Add(Pointwise):
    def evaluate(self, inputs: list[Array]) -> Array:
        a, b = inputs
        return np.asarray(a + b)


@dataclass(frozen=True)
class Mul(Pointwise):
    def evaluate(self, inputs: list[Array]) -> Array:
        a, b = inputs
        return np.asarray(a * b)


@dataclass(frozen=True)
class Silu(Pointwise):
    def evaluate(self, inputs: list[Array]) -> Array:
        (x,) = inputs
        with np.errstate(over="ignore"):
            return np.asarray(x / (1 + np.exp(-x)))


@dataclass(frozen=True)
class RmsNorm(RowOp):
    """x / √(mean(x²) + eps) × weight, over each row."""

    eps: float

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        x, weight = inputs
        _activations(x)
        _vector(weight, x)
        require(len(x.shape) == 2, "x is [rows, width]")
        return x.type

    def evaluate(self, inputs: list[Array]) -> Array:
        x, weight = inputs
        return np.asarray(x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + self.eps) * weight)


@dataclass(frozen=True)
class Quantise(RowOp):
    """The same values, rounded to int8 blocks."""

    def span(self, result: Tensor) -> int | None:
        return BLOCK

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        (x,) = inputs
        _activations(x)
        require(len(x.shape) == 2, "x is [rows, width]")
        return Type(x.shape, Q8)

    def evaluate(self, inputs: list[Array]) -> Array:
        return inputs[0]


@dataclass(frozen=True)
class Gather(RowOp):
    """Rows of the first input, picked by the second."""

    def evaluate(self, inputs: list[Array]) -> Array:
        table, indices = inputs
        return np.asarray(table[indices])


@dataclass(frozen=True)
class Embed(Gather):
    """Each token's row of a weight matrix."""

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        table, tokens = inputs
        _matrix(table)
        _columns(tokens, tokens)
        return Type((tokens.shape[0], table.dim(1)))


@dataclass(frozen=True)
class Select(Gather):
    """Some of the step's rows."""

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        x, indices = inputs
        _activations(x)
        _columns(indices, indices)
        return Type((indices.shape[0], *x.shape[1:]))


@dataclass(frozen=True)
class Angles(RowOp):
    """The cosines and then the sines of position × frequency."""

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        positions, frequencies = inputs
        _columns(positions, positions)
        _vector(frequencies, frequencies)
        return Type((positions.shape[0], 2 * frequencies.dim(0)))

    def evaluate(self, inputs: list[Array]) -> Array:
        positions, frequencies = inputs
        angles = positions.astype(np.float32)[:, None] * frequencies
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)


@dataclass(frozen=True)
class Rope(RowOp):
    """Rotates value i of each head with value i + size / 2, by the row's i-th angle."""

    def span(self, result: Tensor) -> int | None:
        return result.dim(2)

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        x, angles = inputs
        _activations(x, angles)
        require(len(x.shape) == 3 and x.dim(2) % 2 == 0, "x is [rows, heads, an even size]")
        require(angles.shape == (x.shape[0], x.dim(2)), "the angles must match a head")
        return x.type

    def evaluate(self, inputs: list[Array]) -> Array:
        x, angles = inputs
        first, second = np.split(x, 2, axis=2)
        cos, sin = np.split(angles[:, None], 2, axis=2)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=2)


@dataclass(frozen=True)
class Matmul(Op):
    """x × weightsᵀ. Integer weights take int8 activations, and float weights take f32."""

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        x, weights = inputs
        _matrix(weights)
        require(x.rows and x.shape[1:] == weights.shape[1:], "the depths must match")
        suited = Q8 if isinstance(weights.format, Grouped) else F32
        require(x.format == suited, f"these weights take {suited.name} activations")
        return Type((x.shape[0], weights.dim(0)))

    def evaluate(self, inputs: list[Array]) -> Array:
        x, weights = inputs
        return np.asarray(x @ weights.T)


@dataclass(frozen=True)
class CacheWrite(RowOp):
    """Stores each row at its position in its slot's pages. The result is the cache, in place.

    A cache is [blocks, heads, positions, size], or [blocks, heads, size, positions] if it is
    `transposed`. `tables[slot]` lists a sequence's blocks in order. Values saturate at the
    largest that the cache's format holds.
    """

    transposed: bool

    def span(self, result: Tensor) -> int | None:
        return result.inputs[1].dim(2)

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        cache, x, positions, slots, tables = inputs
        _activations(x)
        _paged(x, positions, slots, tables)
        require(isinstance(cache.op, State) and len(cache.shape) == 4, "a cache is 4-D state")
        require(isinstance(cache.format, Plain), "a cache holds floats")
        size = cache.dim(2 if self.transposed else 3)
        require(x.shape[1:] == (cache.dim(1), size), "the heads must match the cache")
        return cache.type

    def evaluate(self, inputs: list[Array]) -> Array:
        cache, x, positions, slots, tables = inputs
        pages = cache.swapaxes(2, 3) if self.transposed else cache
        block, cell = np.divmod(positions, pages.shape[2])
        limit = np.finfo(cache.dtype).max
        pages[tables[slots, block], :, cell] = np.clip(x, -limit, limit)
        return cache


@dataclass(frozen=True)
class Attention(Op):
    """Each row attends to its own sequence, up to and including its position.

    The keys' cache is transposed. Adjacent query heads share a KV head.
    """

    scale: float

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        q, keys, values, positions, slots, tables = inputs
        _activations(q)
        _paged(q, positions, slots, tables)
        blocks, heads, size, cells = keys.shape
        require(values.type == Type((blocks, heads, cells, size), keys.format), "caches must match")
        require(q.shape[2:] == (size,) and q.dim(1) % keys.dim(1) == 0, "the heads must match")
        return q.type

    def evaluate(self, inputs: list[Array]) -> Array:
        q, keys, values, positions, slots, tables = inputs
        _, heads, cells, size = values.shape
        result = np.empty_like(q)
        for row, (position, slot) in enumerate(zip(positions, slots, strict=True)):
            block, cell = np.divmod(np.arange(position + 1), cells)
            k = keys[tables[slot, block], :, :, cell].astype(np.float32)
            v = values[tables[slot, block], :, cell].astype(np.float32)
            scores = q[row].reshape(heads, -1, size) @ k.transpose(1, 2, 0) * self.scale
            weights = np.exp(scores - scores.max(axis=2, keepdims=True))
            weights /= weights.sum(axis=2, keepdims=True)
            result[row] = (weights @ v.transpose(1, 0, 2)).reshape(-1, size)
        return result


def _paged(x: Tensor, positions: Tensor, slots: Tensor, tables: Tensor) -> None:
    _columns(x, positions, slots)
    require(tables.format == I32 and len(tables.shape) == 2, "tables are i32 [slots, blocks]")


def storage(tensor: Tensor) -> Tensor:
    """The tensor that owns the memory: views and cache writes own none."""
    origin = tensor.origin
    return origin.inputs[0] if isinstance(origin.op, CacheWrite) else origin
