"""Which blocks of the KV pool each sequence slot holds. Integers only."""

import heapq


class BlockManager:
    """Hands out the lowest free block, so that memory which is never needed is never touched."""

    def __init__(self, blocks: int, cells: int, slots: int) -> None:
        self.cells = cells
        self.tables: list[list[int]] = [[] for _ in range(slots)]
        self._unused = iter(range(blocks))
        self._returned: list[int] = []
        self.free = blocks

    def grow(self, slot: int, length: int) -> range:
        """Make room for `length` positions. Returns the entries of the table that are new."""
        table = self.tables[slot]
        added = range(len(table), -(-length // self.cells))
        if len(added) > self.free:
            raise MemoryError(
                f"slot {slot} needs {len(added)} more blocks, and {self.free} are free"
            )
        for _ in added:
            table.append(heapq.heappop(self._returned) if self._returned else next(self._unused))
        self.free -= len(added)
        return added

    def shrink(self, slot: int, length: int) -> None:
        """Give back the blocks that `length` positions do not need."""
        table = self.tables[slot]
        while len(table) > -(-length // self.cells):
            heapq.heappush(self._returned, table.pop())
            self.free += 1
