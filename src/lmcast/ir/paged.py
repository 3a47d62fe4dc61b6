"""The ops on state, through which rows meet.

State is [blocks, heads, cells, size]. Position p of the sequence in a slot lies in cell p mod cells
of block `tables[slot][p ÷ cells mod the table's length]`. So a table that is shorter than the
context is a ring. Every op here takes (positions, slots, tables) as its last three inputs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from lmcast.formats import I32, Array, Paged
from lmcast.ir.leaves import State
from lmcast.ir.ops import Matmul, Quantise, RowOp, require_activations, require_indices
from lmcast.ir.tensor import Op, Tensor, Type, label_of, require


@dataclass(frozen=True)
class CacheWrite(RowOp):
    """Stores each row at its position. The result is the cache, in place."""

    def span(self, result: Tensor) -> int | None:
        return result.dim(3)

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        cache, x, *where = inputs
        require_activations(x)
        _require_addresses(x, *where)
        require(isinstance(cache.op, State), "only state is written")
        require(x.shape[1:] == _heads(cache), "the heads must match the cache")
        return cache.type

    def evaluate(self, inputs: list[Array]) -> Array:
        cache, x, positions, slots, tables = inputs
        block, cell = _locate(cache, positions, slots, tables)
        cache[block, :, cell] = x
        return cache


@dataclass(frozen=True)
class Attention(Op):
    """Each row attends to its own sequence, up to and including its position.

    With a `window` it sees at most that many positions. A column after the caches may give each
    row a first position too, and a row that then sees nothing gives zeros. Adjacent query heads
    share a KV head.
    """

    scale: float
    window: int | None = None

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        q, keys, values, *firsts, positions, slots, tables = inputs
        require_activations(q)
        require_indices(q, *firsts)
        _require_addresses(q, positions, slots, tables)
        require(len(firsts) <= 1, "a row has one first position")
        heads, size = _heads(keys)
        require(values.shape == keys.shape, "the caches must match")
        require(q.shape[2:] == (size,) and q.dim(1) % heads == 0, "the heads must match")
        require(q.base is q.origin, "the queries' rows must be adjacent")
        return q.type

    def evaluate(self, inputs: list[Array]) -> Array:
        result = np.zeros_like(inputs[0])
        for row, scores, values in self.scored(inputs):
            weights = np.exp(scores - scores.max(axis=2, keepdims=True))
            weights /= weights.sum(axis=2, keepdims=True)
            result[row] = (weights @ values).reshape(result.shape[1:])
        return result

    def scored(self, inputs: list[Array]) -> Iterator[tuple[int, Array, Array]]:
        """Each row that sees something, with its scores and the values, by KV head."""
        q, keys, values, *firsts, positions, slots, tables = inputs
        (_, heads, _, size), seen = values.shape, None
        for row, (position, slot) in enumerate(zip(positions, slots, strict=True)):
            first = max(0, position + 1 - self.window) if self.window else 0
            first = max(first, firsts[0][row]) if firsts else first
            if first > position:
                continue
            if seen != (slot, first, position):  # in a tower, all rows see the same
                block, cell = _locate(values, np.arange(first, position + 1), slot, tables)
                seen, k, v = (slot, first, position), keys[block, :, cell], values[block, :, cell]
            scores = q[row].reshape(heads, -1, size) @ k.transpose(1, 2, 0) * self.scale
            yield row, scores, v.transpose(1, 0, 2)


@dataclass(frozen=True)
class PartialAttention(Attention):
    """For each head: Σ p × value, the peak score × log₂ e, and Σ p, with p = e^(score − peak)."""

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        return Type((*super().infer(inputs).shape[:2], inputs[0].dim(2) + 2))

    def evaluate(self, inputs: list[Array]) -> Array:
        result = np.zeros(np.add(inputs[0].shape, (0, 0, 2)), np.float32)
        for row, scores, values in self.scored(inputs):
            p = np.exp(scores - (peak := scores.max(axis=2, keepdims=True)))
            parts = p @ values, peak * np.log2(np.e), p.sum(axis=2, keepdims=True)
            result[row] = np.concatenate(parts, axis=2).reshape(result.shape[1:])
        return result


@dataclass(frozen=True)
class Convolve(RowOp):
    """A causal convolution of each column by itself: Σ tap × an earlier row of the history.

    The inputs are the history, one vector for each tap, and the addresses. The last tap meets the
    row's own position, and positions before the sequence count as zeros.
    """

    reads_other_rows: ClassVar[bool] = True

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        history, *taps, positions, slots, tables = inputs
        _require_addresses(positions, positions, slots, tables)
        heads, size = _heads(history)
        require(history.dim(2) == 1, "a history has one position in a block")
        require(taps and all(tap.type == Type((heads * size,)) for tap in taps), "taps are vectors")
        return Type((positions.shape[0], heads * size))

    def evaluate(self, inputs: list[Array]) -> Array:
        history, *taps, positions, slots, tables = inputs
        result = np.zeros((len(positions), len(taps[0])), np.float32)
        for back, tap in enumerate(reversed(taps)):
            rows = positions >= back
            block, _ = _locate(history, positions[rows] - back, slots[rows], tables)
            result[rows] += history[block].reshape(-1, len(tap)) * tap
        return result


def op_kinds() -> list[str]:
    """The labels of the ops that a device may be offered."""
    kinds, found = list[type[Op]]([RowOp]), list[type[Op]]([Matmul, Attention])
    while kinds:
        kinds += (children := (kind := kinds.pop()).__subclasses__())
        found += [] if children or kind is Quantise else [kind]
    return sorted(label_of(kind) for kind in found)


def reach(tensor: Tensor) -> int | None:
    """How many positions an op on state touches for a row, its own included; None for all."""
    match tensor.op:
        case Attention(window=window):
            return window
        case Convolve():
            return len(tensor.inputs) - 4
    return 1


def table_of(op: Tensor) -> Tensor:
    """The scheduler's table behind an op on state. A rank may work its own out from that."""
    tables = op.inputs[-1]
    return tables.inputs[-1] if tables.inputs else tables


def storage(tensor: Tensor) -> Tensor:
    """The tensor that owns the memory: views and cache writes own none."""
    origin = tensor.origin
    return origin.inputs[0] if isinstance(origin.op, CacheWrite) else origin


def _locate(cache: Array, positions: Array, slots: Array, tables: Array) -> tuple[Array, Array]:
    entry, cell = np.divmod(positions, cache.shape[2])
    return tables[slots, entry % tables.shape[1]], cell


def _heads(cache: Tensor) -> tuple[int, int]:
    require(isinstance(cache.format, Paged) and len(cache.shape) == 4, "a cache is paged and 4-D")
    return cache.dim(1), cache.dim(3)


def _require_addresses(x: Tensor, positions: Tensor, slots: Tensor, tables: Tensor) -> None:
    require_indices(x, positions, slots)
    require(tables.format == I32 and len(tables.shape) == 2, "tables are i32 [slots, blocks]")
