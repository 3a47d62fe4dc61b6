"""Which blocks of one kind of state each slot holds, and which are cached. Integers only."""

import heapq
from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import TypeAlias

from lmcast.runtime.sequence import GRAIN

# The key of a grain, and a block's place in its sequence.
Name: TypeAlias = tuple[bytes, int]


class Pool:
    """A slot holds a run of blocks, which `table`, the [slots, entries] that programs read, lists.

    With a `reach`, a row reads only that many positions, so the run moves on and the table wraps.
    A full block may be given a name. Any number of slots can then hold it, and none writes to it.
    When none does, it is *idle*: it keeps its values until it is needed for others.
    """

    def __init__(
        self, blocks: int, cells: int, reach: int | None, table: memoryview, kept: int
    ) -> None:
        """Untouched memory is taken only while the idle blocks have at most `kept` positions."""
        assert table.shape and GRAIN % cells == 0
        slots, self.entries = table.shape
        self.total = self.free = blocks  # idle ones count as free
        self.cells, self.reach = cells, reach
        self.held: list[deque[int]] = [deque() for _ in range(slots)]
        self.idle: OrderedDict[int, None] = OrderedDict()  # from the longest unused
        self._firsts = [0] * slots  # the place of each run's first block
        self._table, self._most_idle = table, kept // cells
        self._touched = 0
        self._returned: list[int] = []
        self._holders: dict[int, int] = {}
        self._blocks: dict[Name, int] = {}
        self._names: dict[int, Name] = {}

    def count(self, length: int) -> int:
        """The most blocks that a sequence of this length holds."""
        return min(self.entries, -(-length // self.cells))

    def lacking(self, slot: int, stop: int) -> int:
        return max(0, -(-stop // self.cells) - self._firsts[slot] - len(self.held[slot]))

    def grow(self, slot: int, stop: int) -> int:
        """Make room for the positions before `stop`. Gives how many there is room for."""
        for _ in range(self.lacking(slot, stop)):
            self._hold(slot, self._take())
        return (self._firsts[slot] + len(self.held[slot])) * self.cells

    def move_on(self, slot: int, position: int) -> None:
        """Let go of the blocks that no row from `position` on reads."""
        while self._firsts[slot] < self._first_read(position):
            self._let_go(self.held[slot].popleft())
            self._firsts[slot] += 1

    def release(self, slot: int) -> None:
        """The end goes first, so that a prefix outlasts what followed it."""
        while self.held[slot]:
            self._let_go(self.held[slot].pop())
        self._firsts[slot] = 0

    def name(self, slot: int, grain: int, key: bytes) -> None:
        """Cache what a row after this grain reads of it."""
        for place in self._read_after(grain):
            block, name = self.held[slot][place - self._firsts[slot]], (key, place)
            twin = self._blocks.get(name)
            if twin is not None and twin in self.idle:
                heapq.heappush(self._returned, self._evict(twin))
            if name not in self._blocks:
                self._blocks[name], self._names[block] = block, name

    def hits(self, keys: Sequence[bytes]) -> set[int]:
        """The lengths at which all that the next row reads is cached."""
        missing, found = -1, set()
        for grain, key in enumerate(keys):
            for place in self._read_after(grain):
                missing = missing if (key, place) in self._blocks else place
            if missing < self._first_read(length := (grain + 1) * GRAIN):
                found.add(length)
            elif self.reach is None:
                break
        return found

    def resume(self, slot: int, keys: Sequence[bytes]) -> None:
        """Hold the cached blocks of a hit that is as long as the keys."""
        self.release(slot)
        self._firsts[slot] = first = self._first_read(length := len(keys) * GRAIN)
        for place in range(first, length // self.cells):
            self._hold(slot, self._blocks[keys[place * self.cells // GRAIN], place])

    def _first_read(self, position: int) -> int:
        return max(0, position + 1 - self.reach) // self.cells if self.reach else 0

    def _read_after(self, grain: int) -> range:
        start, stop = grain * GRAIN, (grain + 1) * GRAIN
        return range(max(start // self.cells, self._first_read(stop)), stop // self.cells)

    def _take(self) -> int:
        """The lowest goes first, so that memory which is never needed is never touched."""
        if self._returned:
            return heapq.heappop(self._returned)
        if self._touched == self.total or len(self.idle) > self._most_idle:
            return self._evict(next(iter(self.idle)))
        self._touched += 1
        return self._touched - 1

    def _evict(self, block: int) -> int:
        del self.idle[block], self._blocks[self._names.pop(block)]
        return block

    def _hold(self, slot: int, block: int) -> None:
        held, holders = self.held[slot], self._holders.get(block, 0)
        self._table[slot, (self._firsts[slot] + len(held)) % self.entries] = block
        held.append(block)
        self._holders[block] = holders + 1
        if not holders:
            self.free -= 1
            self.idle.pop(block, None)

    def _let_go(self, block: int) -> None:
        if others := self._holders.pop(block) - 1:
            self._holders[block] = others
            return
        self.free += 1
        if block in self._names:
            self.idle[block] = None
        else:
            heapq.heappush(self._returned, block)
