"""Turns block tables into plain indices, for devices that keep each state tensor as a pool.

A pool is [blocks × block size, heads, head size]. A position's index in it is its block × the
block size + its offset in that block. The host works out the indices before each call, so a
device's program needs no block table.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from lmcast.formats import Array
from lmcast.ir.ops import Select
from lmcast.ir.paged import Attention, StateOp, window_of
from lmcast.ir.segment import name_of
from lmcast.ir.tensor import Tensor


class IndexInput(Struct, frozen=True):
    """An integer operand that the host can work out: an input, or a selection of its rows."""

    name: str
    selected_by: tuple[str, ...] = ()  # the inputs that select from it, one after another

    @classmethod
    def of(cls, tensor: Tensor) -> "IndexInput":
        """Describe a tensor that is an input, or the result of `Select`s on one."""
        if tensor.op != Select():
            return cls(name_of(tensor))
        operands = Select.operands(tensor)
        source = cls.of(operands.table)
        return cls(source.name, (*source.selected_by, name_of(operands.indices)))

    def read(self, inputs: Mapping[str, Array]) -> Array:
        """Return the operand's values, given a call's inputs."""
        values = inputs[self.name]
        for name in self.selected_by:
            values = values[inputs[name]]
        return values


class Addressing(Struct, frozen=True, kw_only=True):
    """How an op finds its state from a call's inputs. A device's stored files hold these."""

    firsts: IndexInput | None  # the first position that each row attends to, if the op has one
    positions: IndexInput
    slots: IndexInput
    tables: IndexInput
    block_size: int  # in positions
    window: int | None  # how many positions a row touches, or None for all up to its own

    @classmethod
    def of(cls, op: Tensor) -> "Addressing":
        """Describe an op on state."""
        addresses = StateOp.addresses(op)
        firsts = Attention.operands(op).firsts if isinstance(op.op, Attention) else None
        return cls(
            firsts=IndexInput.of(firsts) if firsts else None,
            positions=IndexInput.of(addresses.positions),
            slots=IndexInput.of(addresses.slots),
            tables=IndexInput.of(addresses.tables),
            block_size=StateOp.states(op)[0].dim(2),
            window=window_of(op),
        )

    def rows(self, inputs: Mapping[str, Array], which: slice = slice(None)) -> "AddressedRows":
        """Return the addresses of a call's rows, or of a slice of them."""
        positions, slots = self.positions.read(inputs)[which], self.slots.read(inputs)[which]
        firsts = np.maximum(0, positions + 1 - self.window) if self.window else 0 * positions
        if self.firsts:
            firsts = np.maximum(firsts, self.firsts.read(inputs)[which])
        return AddressedRows(self, firsts, positions, slots, self.tables.read(inputs))


@dataclass(frozen=True)
class AddressedRows:
    """Some rows of a call. Each touches its sequence's state from `firsts` to `positions`."""

    addressing: Addressing
    firsts: Array
    positions: Array
    slots: Array
    tables: Array

    def indices(self) -> Array:
        """Return the pool index of each row's position."""
        return self._locate(self.positions, self.slots)

    def history(self) -> Array:
        """Return each row's window as [rows, window] pool indices, with −1 before position 0."""
        assert self.addressing.window
        positions = self.positions[:, None] + np.arange(1 - self.addressing.window, 1)
        return np.where(positions < 0, -1, self._locate(positions.clip(0), self.slots[:, None]))

    def visible(self) -> tuple[Array, Array]:
        """Return a list of the pool indices that any row reads, and each row's bounds in that list.

        The bounds are [rows, 2]: the first and the last entry that the row reads. A row that reads
        nothing has its first past its last.
        """
        indices, bounds = [np.zeros(0, np.int64)], np.stack([self.firsts, self.positions], axis=1)
        for slot in dict.fromkeys(self.slots.tolist()):
            if not (in_slot := (self.slots == slot) & (self.firsts <= self.positions)).any():
                continue
            first, last = self.firsts[in_slot].min(), self.positions[in_slot].max()
            bounds[in_slot] += sum(map(len, indices)) - first
            indices.append(self._locate(np.arange(first, last + 1), slot))
        return np.concatenate(indices), bounds

    def _locate(self, positions: Array, slots: Array | int) -> Array:
        entry, offset = np.divmod(positions, self.addressing.block_size)
        blocks = self.tables[slots, entry % self.tables.shape[1]].astype(np.int64)
        return np.asarray(blocks * self.addressing.block_size + offset)


def read_pool(state: Array, indices: Array) -> Array:
    """Return the interpreter's state at some pool indices, as [indices, heads, head size]."""
    block, offset = np.divmod(indices, state.shape[2])
    return state[block, :, offset]


def padded(array: Array, rows: int, value: int = 0) -> Array:
    """Return the array, extended to `rows` rows with `value`."""
    if len(array) == rows:
        return array
    return np.concatenate(
        [array, np.full((rows - len(array), *array.shape[1:]), value, array.dtype)]
    )
