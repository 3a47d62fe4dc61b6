"""The ops on recurrent state, which has one fixed size however long a sequence is.

A block of such state sums up a whole sequence so far, and each row changes it. The block table has
the three `Column`s for each slot. A sequence's rows must be adjacent in a step, and in order. Its
state is zero before position zero, whatever the block to read holds.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise
from typing import ClassVar, Generic, NamedTuple

import numpy as np

from lmcast.formats import F32, Array, Paged
from lmcast.ir.leaves import State
from lmcast.ir.ops import require_activations
from lmcast.ir.paged import StateOp, require_addresses
from lmcast.ir.tensor import T, Tensor, Type, require


class Column(IntEnum):
    """An entry in a slot's row of a recurrent block table."""

    READ = 0  # the block that has the state before the step's first row
    WRITE = 1  # the block that gets the new state, which is usually the same one
    FIRST_DRAFT = 2  # rows from this position on get results, but do not reach that block


# The value of `Column.FIRST_DRAFT` for a sequence that has no draft tokens.
NO_DRAFTS = 2**31 - 1


def first_slot(kind: str, width: int) -> Array:
    """Return the row of any kind of block table for a lone sequence, which has the first blocks."""
    return np.array([0, 0, NO_DRAFTS]) if kind == "recurrent" else np.arange(width)


class Run(NamedTuple):
    """The rows of one sequence in a step."""

    rows: slice
    committed: int  # how many of them reach the new state; with none, no block is written
    read: int | None  # the block to read, or None at the start of the sequence
    write: int

    def state_before(self, state: Array) -> Array:
        """Return a copy of the sequence's state before these rows."""
        return np.zeros_like(state[0]) if self.read is None else np.array(state[self.read])


def runs_of(positions: Array, slots: Array, tables: Array) -> Iterator[Run]:
    """Yield the run of rows of each sequence in a step."""
    starts = np.flatnonzero(np.diff(slots, prepend=-1)).tolist()
    for start, stop in pairwise([*starts, len(slots)]):
        (read, write, first_draft), position = tables[slots[start]].tolist(), int(positions[start])
        committed = max(0, min(stop - start, first_draft - position))
        yield Run(slice(start, stop), committed, read if position else None, write)


@dataclass(frozen=True)
class RecurrentOp(StateOp):
    """An op that reads its first operand, which is recurrent state, and updates it in place."""

    updates_state: ClassVar[bool] = True

    def positions_touched(self, tensor: Tensor) -> int | None:
        return None


def _require_state(state: Tensor, shape: tuple[int, int, int], tables: Tensor) -> None:
    require(isinstance(state.op, State) and state.format == Paged(F32), "the state is float32")
    require(state.shape[1:] == shape, "the state must match the operands")
    require(tables.width == len(Column), "a recurrent table has three columns")


class RecurrentConvolveOperands(NamedTuple, Generic[T]):
    """The operands of `RecurrentConvolve`."""

    history: T  # [blocks, 1, taps − 1, width]: the last rows of `x`, from the oldest
    x: T
    taps: tuple[T, ...]  # a vector of weights for each position, from the oldest
    positions: T
    slots: T
    tables: T

    @staticmethod
    def of(inputs: Sequence[T]) -> "RecurrentConvolveOperands[T]":
        history, x, *taps, positions, slots, tables = inputs
        return RecurrentConvolveOperands(history, x, tuple(taps), positions, slots, tables)


@dataclass(frozen=True)
class RecurrentConvolve(RecurrentOp):
    """A causal depthwise convolution, as `paged.Convolve`, that keeps only its last inputs."""

    @staticmethod
    def operands(tensor: Tensor) -> RecurrentConvolveOperands[Tensor]:
        return RecurrentConvolveOperands.of(tensor.inputs)

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        history, x, taps, positions, slots, tables = RecurrentConvolveOperands.of(inputs)
        require_activations(x)
        require_addresses(x, positions, slots, tables)
        require(
            len(taps) > 1 and all(t.type == Type(x.shape[1:]) for t in taps), "taps are vectors"
        )
        _require_state(history, (1, len(taps) - 1, x.width), tables)
        return x.type

    def evaluate(self, inputs: list[Array]) -> Array:
        history, x, taps, *addresses = RecurrentConvolveOperands.of(inputs)
        result = np.zeros(x.shape, np.float32)
        for run in runs_of(*addresses):
            rows = np.concatenate([run.state_before(history)[0], x[run.rows]])
            for index, tap in enumerate(taps):
                result[run.rows] += rows[index:][: len(x[run.rows])] * tap
            if run.committed:
                history[run.write, 0] = rows[run.committed :][: len(taps) - 1]
        return result


class ScanOperands(NamedTuple, Generic[T]):
    """The operands of `Scan`."""

    state: T  # [blocks, heads, key size, value size]
    queries: T  # [rows, key heads, key size]; adjacent heads share a query and a key
    keys: T
    values: T  # [rows, heads, value size]
    decays: T  # [rows, heads]
    strengths: T  # [rows, heads]
    positions: T
    slots: T
    tables: T


@dataclass(frozen=True)
class Scan(RecurrentOp):
    """Linear attention with decay. Each head has a matrix S, and each row in turn computes:

        S = decay × S
        S = S + key × strength × (value − Sᵀ key)ᵀ
        result = Sᵀ query

    That is Gated DeltaNet. Without `is_delta` the term Sᵀ key is left out, which gives Mamba-2.
    """

    is_delta: bool

    @staticmethod
    def operands(tensor: Tensor) -> ScanOperands[Tensor]:
        return ScanOperands(*tensor.inputs)

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        state, q, k, v, decays, strengths, positions, slots, tables = inputs
        require_activations(q, k, v, decays, strengths)
        require_addresses(v, positions, slots, tables)
        require(q.type == k.type and len(k.shape) == len(v.shape) == 3, "q, k and v have heads")
        require(v.dim(1) % k.dim(1) == 0, "the heads must match")
        require(decays.shape == strengths.shape == v.shape[:2], "each head has its two gates")
        _require_state(state, (v.dim(1), k.dim(2), v.dim(2)), tables)
        return v.type

    def evaluate(self, inputs: list[Array]) -> Array:
        state, q, k, v, decays, strengths, *addresses = inputs
        q, k = (np.repeat(x, v.shape[1] // x.shape[1], axis=1) for x in (q, k))
        result = np.empty(v.shape, np.float32)
        for run in runs_of(*addresses):
            matrices = run.state_before(state)
            for count, row in enumerate(range(len(v))[run.rows], 1):
                self.update(matrices, k[row], v[row], decays[row], strengths[row])
                result[row] = (q[row, :, None] @ matrices)[:, 0]
                if count == run.committed:
                    state[run.write] = matrices
        return result

    def update(self, matrices: Array, k: Array, v: Array, decay: Array, strength: Array) -> None:
        """Pass one row through the heads' matrices, in place. Each head has its own key here."""
        matrices *= decay[:, None, None]
        new = v - (k[:, None] @ matrices)[:, 0] if self.is_delta else v
        matrices += k[:, :, None] * (new * strength[:, None])[:, None]
