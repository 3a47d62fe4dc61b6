"""The manager of a paged KV cache, in which a row reads every earlier position."""

from collections import deque
from collections.abc import Iterable, Sequence

from lmcast.bundle.manifest import StateEntry
from lmcast.formats import Array
from lmcast.runtime.managers.manager import BlockUse, StateManager
from lmcast.runtime.managers.pool import BlockName, BlockPool
from lmcast.runtime.sequence import PREFIX_BLOCK


class PageManager(StateManager):
    """Manages a paged KV cache, whose blocks all sequences take from one pool.

    A slot holds consecutive blocks of its sequence, from the first that a row still reads. Here
    that is always the sequence's first block, but a subclass may slide it forward.
    """

    def __init__(self, state: StateEntry, table: Array, cache_tokens: int) -> None:
        assert PREFIX_BLOCK % state.block_size == 0
        self._block_size, (slots, self._entries) = state.block_size, table.shape
        self._pool = BlockPool(state.blocks, cache_tokens // state.block_size)
        self._table = table.data  # a memoryview takes one integer faster than an array does
        self._held: list[deque[int]] = [deque() for _ in range(slots)]
        self._starts = [0] * slots  # the index, within its sequence, of each slot's first block

    @property
    def use(self) -> BlockUse:
        return self._pool.use

    def can_hold(self, lengths: Iterable[int]) -> bool:
        blocks = (min(self._entries, -(-length // self._block_size) + 1) for length in lengths)
        return sum(blocks) <= self._pool.total

    def blocks_needed(self, slot: int, stop: int) -> int:
        return max(0, -(-stop // self._block_size) - self._end(slot))

    def allocate(self, slot: int, stop: int, first_draft: int) -> int:
        for _ in range(self.blocks_needed(slot, stop)):
            self._append(slot, self._pool.take())
        return self._end(slot) * self._block_size

    def release_before(self, slot: int, position: int) -> None:
        while self._starts[slot] < self._first_block_read(position):
            self._pool.give_back(self._held[slot].popleft())
            self._starts[slot] += 1

    def release(self, slot: int) -> None:
        # The last block goes first, so that a prefix stays cached longer than what followed it.
        while self._held[slot]:
            self._pool.give_back(self._held[slot].pop())
        self._starts[slot] = 0

    def keep(self, slot: int, keys: Sequence[bytes], first: int) -> None:
        for number in range(first, len(keys)):
            for index in self._blocks_to_keep(number):
                block = self._held[slot][index - self._starts[slot]]
                self._pool.cache(block, (keys[number], index))

    def resumable_lengths(self, keys: Sequence[bytes]) -> set[int]:
        last_missing, lengths = -1, set()
        for number, key in enumerate(keys):
            for index in self._blocks_to_keep(number):
                last_missing = last_missing if (key, index) in self._pool.cached else index
            if last_missing < self._first_block_read(length := (number + 1) * PREFIX_BLOCK):
                lengths.add(length)
            elif last_missing >= self._first_block_read(len(keys) * PREFIX_BLOCK):
                break  # every longer prefix needs the missing block too
        return lengths

    def resume(self, slot: int, keys: Sequence[bytes]) -> None:
        self.release(slot)
        self._starts[slot] = self._first_block_read(len(keys) * PREFIX_BLOCK)
        for name in self._names_read(keys):
            self._append(slot, self._pool.share(name))

    def unpin(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._pool.give_back(block)

    def blocks_read(self, slot: int, length: int) -> list[int]:
        indices = range(self._first_block_read(length), length // self._block_size)
        return [self._held[slot][index - self._starts[slot]] for index in indices]

    def adopt(self, keys: Sequence[bytes]) -> list[int] | None:
        return self._pool.adopt(self._names_read(keys))

    def _names_read(self, keys: Sequence[bytes]) -> list[BlockName]:
        """Return the names of the blocks that the row after the last of the keys reads."""
        length = len(keys) * PREFIX_BLOCK
        indices = range(self._first_block_read(length), length // self._block_size)
        return [(keys[index * self._block_size // PREFIX_BLOCK], index) for index in indices]

    def _first_block_read(self, position: int) -> int:
        """Return the index, within its sequence, of the first block that a row reads."""
        return 0

    def _blocks_to_keep(self, number: int) -> range:
        """Return the indices of the blocks within a prefix-cache block that the next row reads."""
        start, stop = number * PREFIX_BLOCK, (number + 1) * PREFIX_BLOCK
        first = max(start // self._block_size, self._first_block_read(stop))
        return range(first, stop // self._block_size)

    def _end(self, slot: int) -> int:
        """Return the index, within its sequence, that a slot's next block will have."""
        return self._starts[slot] + len(self._held[slot])

    def _append(self, slot: int, block: int) -> None:
        self._table[slot, self._end(slot) % self._entries] = block
        self._held[slot].append(block)
