"""The manager of recurrent state, of which a sequence has one block that each step changes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lmcast.bundle.manifest import StateEntry
from lmcast.formats import Array
from lmcast.ir.recurrent import NO_DRAFTS, Column
from lmcast.runtime.managers.manager import BlockUse, StateManager
from lmcast.runtime.managers.pool import BlockPool
from lmcast.runtime.sequence import PREFIX_BLOCK


@dataclass
class _Held:
    """The blocks that one slot holds."""

    snapshot: int | None = None  # a cached block, which it reads until it has run past `length`
    length: int = 0  # that of the snapshot
    own: int | None = None  # the block that it writes


class RecurrentManager(StateManager):
    """Manages recurrent state, which can resume only from a *snapshot*.

    A snapshot is a slot's own block, which is cached and so never written again. The slot's next
    step reads it and writes a new block, so no state is ever copied. That takes two blocks for each
    slot. With fewer, there are no snapshots.
    """

    has_resume_points = is_recurrent = True

    def __init__(self, state: StateEntry, table: Array, cache_tokens: int) -> None:
        self._pool, self._table = BlockPool(state.blocks, most_idle=0), table
        self._held = [_Held() for _ in table]
        self._has_snapshots = state.blocks >= 2 * len(table)

    @property
    def use(self) -> BlockUse:
        return self._pool.use

    def can_hold(self, lengths: Iterable[int]) -> bool:
        return True

    def blocks_needed(self, slot: int, stop: int) -> int:
        return int(self._held[slot].own is None)

    def allocate(self, slot: int, stop: int, first_draft: int) -> int:
        held, row = self._held[slot], self._table[slot]
        held.own = self._pool.take() if held.own is None else held.own
        row[Column.READ] = held.own if held.snapshot is None else held.snapshot
        row[Column.WRITE] = held.own
        row[Column.FIRST_DRAFT] = first_draft if first_draft < stop else NO_DRAFTS
        is_for_one_step = held.snapshot is not None or first_draft < stop
        return 0 if is_for_one_step else stop + -stop % PREFIX_BLOCK

    def release_before(self, slot: int, position: int) -> None:
        held = self._held[slot]
        if held.snapshot is not None and position > held.length:
            self._pool.give_back(held.snapshot)
            held.snapshot = None

    def release(self, slot: int) -> None:
        held, self._held[slot] = self._held[slot], _Held()
        self.unpin(block for block in (held.snapshot, held.own) if block is not None)

    def keep(self, slot: int, keys: Sequence[bytes], first: int) -> None:
        pass

    def resumable_lengths(self, keys: Sequence[bytes]) -> set[int]:
        return {n * PREFIX_BLOCK for n, key in enumerate(keys, 1) if (key, 0) in self._pool.cached}

    def resume(self, slot: int, keys: Sequence[bytes]) -> None:
        self.release(slot)
        self._held[slot] = _Held(self._pool.share((keys[-1], 0)), len(keys) * PREFIX_BLOCK)

    def pin(self, slot: int, keys: Sequence[bytes], length: int) -> list[int] | None:
        name, own = (keys[-1], 0), self._held[slot].own
        is_here = own is not None and length == len(keys) * PREFIX_BLOCK
        if is_here and name not in self._pool.cached and self._has_snapshots:
            assert own is not None
            self._pool.cache(own, name)
            self.resume(slot, keys)
        return [self._pool.share(name)] if name in self._pool.cached else None

    def blocks_read(self, slot: int, length: int) -> list[int]:
        return [int(self._table[slot, Column.WRITE])]

    def adopt(self, keys: Sequence[bytes]) -> list[int] | None:
        return self._pool.adopt([(keys[-1], 0)]) if self._has_snapshots else None

    def unpin(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._pool.give_back(block)
