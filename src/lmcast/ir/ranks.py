"""The ops of a sharded graph. The host runs them between native calls.

Every rank has the same collectives, and they run in the order of their `number`.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from lmcast.formats import I32, Array
from lmcast.ir.ops import require_activations, require_indices
from lmcast.ir.tensor import Op, Tensor, Type, require


@dataclass(frozen=True)
class HostOp(Op):
    pass


@dataclass(frozen=True)
class Collective(HostOp):
    number: int


@dataclass(frozen=True)
class AllSum(Collective):
    """The sum of all the ranks' operands, from the first rank to the last."""

    @staticmethod
    def is_scattered(ranks: int, size: int) -> bool:
        """Whether so many bytes go in two rounds, in which each rank sums only a piece."""
        return ranks > 2 and size * (ranks - 2) >= 1 << 16

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        (x,) = inputs
        require_activations(x)
        require(x.base is x.origin, "x's rows must be adjacent")
        return x.type


@dataclass(frozen=True)
class Join(Collective):
    """On the first rank, all the ranks' columns side by side. The others get no values."""

    widths: tuple[int, ...]
    is_first: bool

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        (x,) = inputs
        require_activations(x)
        return Type((x.shape[0], sum(self.widths) if self.is_first else 1))


@dataclass(frozen=True)
class Merge(Collective):
    """This rank's share of an attention, from its `PartialAttention` and those of its team.

    The shares add up to the whole. Only peaks and totals travel: a later `AllSum` does the rest.
    """

    first: int  # the team's ranks
    count: int

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        (x,) = inputs
        require_activations(x)
        return Type((x.shape[0], x.dim(1), x.dim(2) - 2))

    def share(self, partial: Array, everyones: Array) -> Array:
        """`everyones` is the last two values of each rank's heads."""
        peaks, totals = np.moveaxis(everyones[self.first : self.first + self.count], -1, 0)
        top = np.where(totals > 0, peaks, -np.inf).max(axis=0)
        top[top == -np.inf] = 0
        whole = (np.exp2(np.minimum(peaks - top, 0)) * totals).sum(axis=0)
        own = np.exp2(np.minimum(partial[..., -2] - top, 0)) / np.maximum(whole, 1)
        return np.asarray(partial[..., :-2] * own[..., None])


@dataclass(frozen=True)
class Within(HostOp):
    """For each index, its place in a range or 0 if it has none; or else whether it has one."""

    start: int
    stop: int
    gives: Literal["place", "whether"]

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        (indices,) = inputs
        require_indices(indices, indices)
        return indices.type

    def evaluate(self, inputs: list[Array]) -> Array:
        (indices,) = inputs
        is_inside = (self.start <= indices) & (indices < self.stop)
        return np.asarray(
            is_inside if self.gives == "whether" else (indices - self.start) * is_inside
        )


@dataclass(frozen=True)
class Deal(HostOp):
    """Addresses in a cache that is dealt out: member b mod team has block b, as its b ÷ team.

    A member sees a sequence as only its own blocks, one after another. The `table` lists those,
    and then a spare block, to which the `written` positions of others' rows point. `firsts` and
    `lasts` are what each row sees of them. It takes (firsts, lasts, positions, slots, tables).
    """

    gives: Literal["table", "written", "firsts", "lasts"]
    team: int
    member: int
    cells: int
    spare: int
    is_ring: bool
    window: int | None = None
    has_firsts: bool = False  # or else that input is not read

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        *columns, tables = inputs
        require_indices(columns[0], *columns)
        return (
            Type((tables.dim(0), tables.width + 1), I32)
            if self.gives == "table"
            else columns[0].type
        )

    def evaluate(self, inputs: list[Array]) -> Array:
        firsts, lasts, positions, slots, tables = inputs
        entries = tables.shape[1]
        shape = (len(tables), entries + 1) if self.gives == "table" else slots.shape
        result = np.full(shape, self.spare, np.int32)
        for slot in set(slots.tolist()):
            rows = slots == slot
            end = max(0, int(np.maximum(lasts, positions)[rows].max())) // self.cells + 1
            start = max(0, end - entries) if self.is_ring else 0
            blocks = tables[slot, np.arange(start, end) % entries]
            is_own = blocks % self.team == self.member
            if self.gives == "table":
                result[slot, : is_own.sum()] = blocks[is_own] // self.team
            else:
                columns = (column[rows] for column in (firsts, lasts, positions))
                result[rows] = self._places(is_own, start * self.cells, entries, *columns)
        return result

    def _places(
        self, is_own: Array, start: int, entries: int, firsts: Array, lasts: Array, positions: Array
    ) -> Array:
        is_own = np.append(is_own, False)
        earlier = np.cumsum(is_own) - is_own

        def own_before(position: Array) -> Array:
            block, cell = np.divmod(position - start, self.cells)
            return np.asarray(earlier[block] * self.cells + is_own[block] * cell)

        if self.gives == "written":
            place, elsewhere = own_before(positions), entries * self.cells + positions % self.cells
            return np.where(own_before(positions + 1) > place, place, elsewhere)
        first = np.maximum(firsts * self.has_firsts, lasts + 1 - self.window if self.window else 0)
        first, end = own_before(np.clip(first, start, lasts + 1)), own_before(lasts + 1)
        return (
            np.where(first < end, first, 1) if self.gives == "firsts" else (end - 1) * (first < end)
        )
