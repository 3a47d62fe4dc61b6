"""Which blocks of the KV pool each sequence slot holds. Integers only."""

import heapq


class BlockManager:
    """Hands out the lowest free block, so that memory which is never needed is never touched.

    It keeps `shared`, the [slots, blocks] table that programs read, up to date.
    """

    def __init__(self, blocks: int, cells: int, shared: memoryview) -> None:
        assert shared.shape
        slots, self._longest = shared.shape
        self.total = self.free = blocks
        self.cells = cells
        self.tables: list[list[int]] = [[] for _ in range(slots)]
        self._shared = shared
        self._unused = iter(range(blocks))
        self._returned: list[int] = []

    def count(self, length: int) -> int:
        """The blocks that hold `length` positions, or the whole context if that is shorter."""
        return min(self._longest, -(-length // self.cells))

    def grow(self, slot: int, length: int) -> None:
        """Make room for `length` positions."""
        table = self.tables[slot]
        added = range(len(table), self.count(length))
        if len(added) > self.free:
            raise MemoryError(
                f"slot {slot} needs {len(added)} more blocks, and {self.free} are free"
            )
        for entry in added:
            table.append(heapq.heappop(self._returned) if self._returned else next(self._unused))
            self._shared[slot, entry] = table[entry]
            self.free -= 1

    def shrink(self, slot: int, length: int) -> None:
        """Give back the blocks that `length` positions do not need."""
        table = self.tables[slot]
        while len(table) > self.count(length):
            heapq.heappush(self._returned, table.pop())
            self.free += 1
