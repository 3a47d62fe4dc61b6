"""The ops of a sharded graph, which the host runs in Python between native calls.

Every rank has the same collectives, and runs them in the order of their `number`. A device that has
links of its own may run them in place of the host.
"""

from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple

import numpy as np

from lmcast.formats import I32, Array
from lmcast.ir.ops import require_activations, require_indices
from lmcast.ir.tensor import Op, T, Tensor, Type, label_of, require


@dataclass(frozen=True)
class HostOp(Op):
    """An op that no kernel runs. On the host, it is a launch of its own."""


@dataclass(frozen=True)
class Collective(HostOp):
    """An op in which all the ranks take part."""

    number: int


@dataclass(frozen=True)
class AllReduce(Collective):
    """The sum of all the ranks' operands, added from the first rank to the last."""

    @staticmethod
    def is_scattered(ranks: int, size: int) -> bool:
        """Return whether to sum `size` bytes by a reduce-scatter and then an all-gather."""
        return ranks > 2 and size * (ranks - 2) >= 1 << 16

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        (x,) = inputs
        require_activations(x)
        require(x.base is x.origin, "x's rows must be adjacent")
        return x.type


@dataclass(frozen=True)
class GatherColumns(Collective):
    """Puts all the ranks' columns side by side on the first rank. The others get no values."""

    widths: tuple[int, ...]
    is_first: bool

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        (x,) = inputs
        require_activations(x)
        return Type((x.shape[0], sum(self.widths) if self.is_first else 1))


@dataclass(frozen=True)
class MergeAttention(Collective):
    """Normalises this rank's `PartialAttention` by the softmax of its context-parallel group.

    The group's results add up to the whole attention. Only each head's peak and total are sent
    here, and the `AllReduce` after the output projection does the adding.
    """

    first: int  # the group's first rank
    count: int  # the number of its ranks

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        (x,) = inputs
        require_activations(x)
        return Type((x.shape[0], x.dim(1), x.dim(2) - 2))

    def normalised(self, partial: Array, statistics: Array) -> Array:
        """Return this rank's term. `statistics` has the peak and the total of each rank's heads."""
        peaks, totals = np.moveaxis(statistics[self.first : self.first + self.count], -1, 0)
        top = np.where(totals > 0, peaks, -np.inf).max(axis=0)
        top[top == -np.inf] = 0
        whole = (np.exp2(np.minimum(peaks - top, 0)) * totals).sum(axis=0)
        factors = np.exp2(np.minimum(partial[..., -2] - top, 0)) / np.maximum(whole, 1)
        return np.asarray(partial[..., :-2] * factors[..., None])


@dataclass(frozen=True)
class InRange(HostOp):
    """Tells which indices lie in a range, such as this rank's part of the vocabulary.

    It gives either a `mask` of those, or each one's `offset` from the start, with 0 for the others.
    """

    start: int
    stop: int
    gives: Literal["offset", "mask"]

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        (indices,) = inputs
        require_indices(indices, indices)
        return indices.type

    def evaluate(self, inputs: list[Array]) -> Array:
        (indices,) = inputs
        mask = (self.start <= indices) & (indices < self.stop)
        return np.asarray(mask if self.gives == "mask" else (indices - self.start) * mask)


class LocalAddressesOperands(NamedTuple, Generic[T]):
    """The operands of `LocalAddresses`, which address the whole cache."""

    firsts: T
    lasts: T
    positions: T
    slots: T
    tables: T


@dataclass(frozen=True)
class LocalAddresses(HostOp):
    """Translates addresses to this rank's part of a cache that is split by context parallelism.

    Block b lies on rank b mod `group_size` of the group, as its block b ÷ `group_size`. A rank sees
    a sequence as only its local blocks, one after another. The op `gives` one of these:

    - `table`: the local blocks of each slot, and then a spare block;
    - `written`: each row's local position, which is in the spare block if another rank holds it;
    - `firsts` and `lasts`: the local positions that each row attends to.
    """

    gives: Literal["table", "written", "firsts", "lasts"]
    group_size: int
    group_rank: int
    block_size: int
    spare_block: int
    is_ring: bool
    window: int | None = None
    has_firsts: bool = False  # without it, the operand `firsts` is not read

    @staticmethod
    def operands(tensor: Tensor) -> LocalAddressesOperands[Tensor]:
        return LocalAddressesOperands(*tensor.inputs)

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        firsts, lasts, positions, slots, tables = inputs
        require_indices(positions, firsts, lasts, positions, slots)
        if self.gives == "table":
            return Type((tables.dim(0), tables.width + 1), I32)
        return positions.type

    def evaluate(self, inputs: list[Array]) -> Array:
        firsts, lasts, positions, slots, tables = LocalAddressesOperands(*inputs)
        entries = tables.shape[1]
        shape = (len(tables), entries + 1) if self.gives == "table" else slots.shape
        result = np.full(shape, self.spare_block, np.int32)
        for slot in set(slots.tolist()):
            rows = slots == slot
            end = max(0, int(np.maximum(lasts, positions)[rows].max())) // self.block_size + 1
            start = max(0, end - entries) if self.is_ring else 0
            blocks = tables[slot, np.arange(start, end) % entries]
            is_local = blocks % self.group_size == self.group_rank
            if self.gives == "table":
                result[slot, : is_local.sum()] = blocks[is_local] // self.group_size
            else:
                columns = (column[rows] for column in (firsts, lasts, positions))
                result[rows] = self._positions(is_local, start * self.block_size, entries, *columns)
        return result

    def _positions(
        self,
        is_local: Array,
        start: int,
        entries: int,
        firsts: Array,
        lasts: Array,
        positions: Array,
    ) -> Array:
        """Return the local positions for one sequence's rows.

        `is_local` says which of the sequence's blocks, from position `start`, this rank holds.
        """
        is_local = np.append(is_local, False)
        local_blocks_before = np.cumsum(is_local) - is_local

        def local_before(position: Array) -> Array:
            block, offset = np.divmod(position - start, self.block_size)
            return np.asarray(
                local_blocks_before[block] * self.block_size + is_local[block] * offset
            )

        if self.gives == "written":
            local = local_before(positions)
            spare = entries * self.block_size + positions % self.block_size
            return np.where(local_before(positions + 1) > local, local, spare)
        first = np.maximum(firsts * self.has_firsts, lasts + 1 - self.window if self.window else 0)
        first, end = local_before(np.clip(first, start, lasts + 1)), local_before(lasts + 1)
        if self.gives == "firsts":  # a row that sees nothing gets the empty range from 1 to 0
            return np.where(first < end, first, 1)
        return np.asarray((end - 1) * (first < end))


# The host ops by label, which is how a manifest names them.
HOST_OPS: dict[str, type[HostOp]] = {
    label_of(kind): kind
    for kind in (AllReduce, GatherColumns, MergeAttention, InRange, LocalAddresses)
}
