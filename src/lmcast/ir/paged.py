"""The ops on state, such as the KV cache. They are the only way in which rows affect each other.

A state tensor is [blocks, heads, block size, head size]. A block table lists the blocks of the
sequence in each slot: position p lies at offset p mod the block size, in the block
`tables[slot][p ÷ the block size mod the table's length]`. So a table that is shorter than the
context is a ring buffer.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple

import numpy as np

from lmcast.formats import I32, Array, Paged
from lmcast.ir.leaves import State
from lmcast.ir.ops import RowOp, require_activations, require_indices
from lmcast.ir.ranks import LocalAddresses
from lmcast.ir.tensor import MODEL_OPS, Op, T, Tensor, Type, model_op, require

# Positions in a block of the KV cache: two of the widest vectors, or a cache line of float16.
BLOCK_SIZE = 32


class Addresses(NamedTuple, Generic[T]):
    """The last three operands of every op on state, which say where each row's state lies."""

    positions: T
    slots: T
    tables: T


@dataclass(frozen=True)
class StateOp(Op):
    """An op that reads or writes state. Its last three operands are its `Addresses`."""

    reads_other_rows: ClassVar[bool] = True

    # Whether it stores rows in its first state operand, in place, and has that state as its result.
    writes_state: ClassVar[bool] = False

    # Whether it changes that state in place, and has rows as its result.
    updates_state: ClassVar[bool] = False

    @staticmethod
    def addresses(tensor: Tensor) -> Addresses[Tensor]:
        """Return the operands that say where each row's state lies."""
        return Addresses(*tensor.inputs[-3:])

    @staticmethod
    def states(tensor: Tensor) -> tuple[Tensor, ...]:
        """Return the operands that are state. An op that is no `StateOp` has none."""
        return tuple(x for x in tensor.inputs if isinstance(x.format, Paged))

    def positions_touched(self, tensor: Tensor) -> int | None:
        """Return how many positions a row reads or writes, its own included, or None for all."""
        raise NotImplementedError

    def stored_operand(self, tensor: Tensor) -> Tensor:
        """Return the operand whose rows the op stores. Only an op that `writes_state` has one."""
        raise NotImplementedError


class CacheWriteOperands(NamedTuple, Generic[T]):
    """The operands of `CacheWrite`."""

    cache: T
    x: T
    positions: T
    slots: T
    tables: T


@model_op
@dataclass(frozen=True)
class CacheWrite(RowOp, StateOp):
    """Stores each row at its position in a cache. The result is that cache, changed in place."""

    reads_other_rows: ClassVar[bool] = False
    writes_state: ClassVar[bool] = True

    @staticmethod
    def operands(tensor: Tensor) -> CacheWriteOperands[Tensor]:
        return CacheWriteOperands(*tensor.inputs)

    def positions_touched(self, tensor: Tensor) -> int | None:
        return 1

    def stored_operand(self, tensor: Tensor) -> Tensor:
        return CacheWrite.operands(tensor).x

    def fusion_width(self, result: Tensor) -> int | None:
        return result.dim(3)

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        cache, x, positions, slots, tables = inputs
        require_activations(x)
        require_addresses(x, positions, slots, tables)
        require(isinstance(cache.op, State), "only state is written")
        require(x.shape[1:] == heads_of(cache), "the heads must match the cache")
        return cache.type

    def evaluate(self, inputs: list[Array]) -> Array:
        cache, x, positions, slots, tables = inputs
        block, offset = locate(cache, positions, slots, tables)
        cache[block, :, offset] = x
        return cache


class AttentionOperands(NamedTuple, Generic[T]):
    """The operands of `Attention`."""

    queries: T
    keys: T
    values: T
    firsts: T | None  # the first position that each row attends to, if the op is given one
    positions: T  # the last position that each row attends to, which is usually its own
    slots: T
    tables: T

    @staticmethod
    def of(inputs: Sequence[T]) -> "AttentionOperands[T]":
        queries, keys, values, *optional, positions, slots, tables = inputs
        require(len(optional) <= 1, "a row has one first position")
        firsts = optional[0] if optional else None
        return AttentionOperands(queries, keys, values, firsts, positions, slots, tables)


@model_op
@dataclass(frozen=True)
class Attention(StateOp):
    """Each row attends to its own sequence, up to and including its position.

    With a `window` it sees at most that many positions. An optional operand gives each row a first
    position too, and a row that then sees nothing gives zeros. Adjacent query heads share a KV
    head.
    """

    scale: float
    window: int | None = None

    @staticmethod
    def operands(tensor: Tensor) -> AttentionOperands[Tensor]:
        assert isinstance(tensor.op, Attention)
        return tensor.op.named(tensor.inputs)

    def named(self, inputs: Sequence[T]) -> AttentionOperands[T]:
        """Return the op's inputs, or their values, by name."""
        return AttentionOperands.of(inputs)

    def positions_touched(self, tensor: Tensor) -> int | None:
        return self.window

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        q, keys, values, firsts, positions, slots, tables = self.named(inputs)
        require_activations(q)
        require_indices(q, firsts or positions)
        require_addresses(q, positions, slots, tables)
        heads, size = heads_of(keys)
        require(values.shape == keys.shape, "the caches must match")
        require(q.shape[2:] == (size,) and q.dim(1) % heads == 0, "the heads must match")
        require(q.base is q.origin, "the queries' rows must be adjacent")
        return q.type

    def evaluate(self, inputs: list[Array]) -> Array:
        result = np.zeros_like(self.named(inputs).queries)
        for row, scores, values in self.scored(inputs):
            weights = np.exp(scores - scores.max(axis=2, keepdims=True))
            weights /= weights.sum(axis=2, keepdims=True)
            result[row] = (weights @ values).reshape(result.shape[1:])
        return result

    def scored(self, inputs: list[Array]) -> Iterator[tuple[int, Array, Array]]:
        """Yield each row that sees something, with its scores and the values, by KV head."""
        q, keys, values, firsts, positions, slots, tables = self.named(inputs)
        (_, heads, _, size), seen = values.shape, None
        for row, (last, slot) in enumerate(zip(positions, slots, strict=True)):
            first = max(0, last + 1 - self.window) if self.window else 0
            first = first if firsts is None else max(first, firsts[row])
            if first > last:
                continue
            if seen != (slot, first, last):  # in a tower, all rows see the same positions
                block, offset = locate(values, np.arange(first, last + 1), slot, tables)
                seen, k, v = (slot, first, last), keys[block, :, offset], values[block, :, offset]
            scores = q[row].reshape(heads, -1, size) @ k.transpose(1, 2, 0) * self.scale
            yield row, scores, v.transpose(1, 0, 2)


@model_op
@dataclass(frozen=True)
class PartialAttention(Attention):
    """Attention over a part of the positions, before the softmax is normalised.

    With p = e^(score − peak), each head gives Σ p × value, then the peak score × log₂ e, then Σ p.
    A row that sees nothing gives zeros for all of them.
    """

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        rows, heads, _ = super().infer(inputs).shape
        return Type((rows, heads, self.named(inputs).queries.dim(2) + 2))

    def evaluate(self, inputs: list[Array]) -> Array:
        result = np.zeros(np.add(self.named(inputs).queries.shape, (0, 0, 2)), np.float32)
        for row, scores, values in self.scored(inputs):
            p = np.exp(scores - (peak := scores.max(axis=2, keepdims=True)))
            parts = p @ values, peak * np.log2(np.e), p.sum(axis=2, keepdims=True)
            result[row] = np.concatenate(parts, axis=2).reshape(result.shape[1:])
        return result


class ConvolveOperands(NamedTuple, Generic[T]):
    """The operands of `Convolve`."""

    history: T  # the state that holds the convolution's inputs, this step's included
    taps: tuple[T, ...]  # a vector of weights for each position, from the oldest
    positions: T
    slots: T
    tables: T

    @staticmethod
    def of(inputs: Sequence[T]) -> "ConvolveOperands[T]":
        history, *taps, positions, slots, tables = inputs
        return ConvolveOperands(history, tuple(taps), positions, slots, tables)


@model_op
@dataclass(frozen=True)
class Convolve(RowOp, StateOp):
    """A causal depthwise convolution: Σ tap × an earlier row of the history, for each column.

    The last tap meets the row's own position, and positions before the sequence count as zeros.
    """

    @staticmethod
    def operands(tensor: Tensor) -> ConvolveOperands[Tensor]:
        return ConvolveOperands.of(tensor.inputs)

    def positions_touched(self, tensor: Tensor) -> int | None:
        return len(Convolve.operands(tensor).taps)

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        history, taps, positions, slots, tables = ConvolveOperands.of(inputs)
        require_addresses(positions, positions, slots, tables)
        heads, size = heads_of(history)
        require(history.dim(2) == 1, "a history has one position in a block")
        require(taps and all(tap.type == Type((heads * size,)) for tap in taps), "taps are vectors")
        return Type((positions.shape[0], heads * size))

    def evaluate(self, inputs: list[Array]) -> Array:
        history, taps, positions, slots, tables = ConvolveOperands.of(inputs)
        result = np.zeros((len(positions), len(taps[0])), np.float32)
        for back, tap in enumerate(reversed(taps)):
            rows = positions >= back
            block, _ = locate(history, positions[rows] - back, slots[rows], tables)
            result[rows] += history[block].reshape(-1, len(tap)) * tap
        return result


def offered_ops() -> list[str]:
    """Return the labels of the ops that a device may be offered."""
    return sorted(MODEL_OPS)


def window_of(tensor: Tensor) -> int | None:
    """Return how many positions an op on state touches for a row, or None if it may touch all."""
    assert isinstance(tensor.op, StateOp)
    return tensor.op.positions_touched(tensor)


def writes_state(tensor: Tensor) -> bool:
    """Return whether a tensor is the result of an op that writes to state in place."""
    return isinstance(tensor.op, StateOp) and tensor.op.writes_state


def changes_state(tensor: Tensor) -> bool:
    """Return whether a tensor's op writes to its first state operand, or updates it."""
    return isinstance(op := tensor.op, StateOp) and (op.writes_state or op.updates_state)


def reads_state(tensor: Tensor) -> bool:
    """Return whether a tensor is computed from state, as the result of attention is."""
    return isinstance(tensor.op, StateOp) and not tensor.op.writes_state


def stored_rows(write: Tensor) -> Tensor:
    """Return the rows that a write to state stores."""
    assert isinstance(write.op, StateOp)
    return write.op.stored_operand(write)


def table_of(tensor: Tensor) -> Tensor:
    """Return the scheduler's block table for an op on state. A rank may derive its own from it."""
    tables = StateOp.addresses(tensor).tables
    is_derived = isinstance(tables.op, LocalAddresses)
    return LocalAddresses.operands(tables).tables if is_derived else tables


def storage(tensor: Tensor) -> Tensor:
    """Return the tensor that owns another's memory. Views and writes to state own none."""
    origin = tensor.origin
    return StateOp.states(origin)[0] if writes_state(origin) else origin


def locate(state: Array, positions: Array, slots: Array, tables: Array) -> tuple[Array, Array]:
    """Return the block of each position, and its offset in that block."""
    entry, offset = np.divmod(positions, state.shape[2])
    return tables[slots, entry % tables.shape[1]], offset


def heads_of(state: Tensor) -> tuple[int, int]:
    """Return the number and the size of a state tensor's heads."""
    require(isinstance(state.format, Paged) and len(state.shape) == 4, "a cache is paged and 4-D")
    return state.dim(1), state.dim(3)


def require_addresses(x: Tensor, positions: Tensor, slots: Tensor, tables: Tensor) -> None:
    """Raise GraphError unless the three give an address for each row of `x`."""
    require_indices(x, positions, slots)
    require(tables.format == I32 and len(tables.shape) == 2, "tables are i32 [slots, blocks]")
