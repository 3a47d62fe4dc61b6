"""A pool of blocks with a prefix cache: which are free, which are shared, and which to evict."""

import heapq
from collections import OrderedDict
from collections.abc import Sequence
from typing import TypeAlias

from lmcast.runtime.managers.manager import BlockUse

# What a cached block holds: the key of a prefix, and the block's index within its sequence.
BlockName: TypeAlias = tuple[bytes, int]


class BlockPool:
    """Hands out numbered blocks, and counts the slots that hold each.

    A full block may be cached under a name. Any number of slots can then hold it, and none writes
    to it. While none holds it, it is *idle*: it keeps its values until the pool needs it again.
    """

    def __init__(self, total: int, most_idle: int) -> None:
        """Make a pool of `total` free blocks.

        While more than `most_idle` are idle, it evicts one of those before it touches a new block.
        """
        self.total, self._most_idle = total, most_idle
        self.cached: dict[BlockName, int] = {}
        self._names: dict[int, BlockName] = {}
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # from the least recently used
        self._returned: list[int] = []  # a heap of free blocks that were used before
        self._touched = 0  # the blocks from this one on were never used

    @property
    def use(self) -> BlockUse:
        return BlockUse(self.total, len(self._holders), len(self._idle))

    def take(self) -> int:
        """Return a block for one slot to write. The lowest goes first, to touch little memory."""
        if self._returned:
            block = heapq.heappop(self._returned)
        elif self._touched == self.total or len(self._idle) > self._most_idle:
            block = self._evict(next(iter(self._idle)))
        else:
            block, self._touched = self._touched, self._touched + 1
        self._holders[block] = 1
        return block

    def share(self, name: BlockName) -> int:
        """Return a cached block for one more slot to hold."""
        block = self.cached[name]
        self._holders[block] = self._holders.get(block, 0) + 1
        self._idle.pop(block, None)
        return block

    def adopt(self, names: Sequence[BlockName]) -> list[int] | None:
        """Hold a cached block for each name, new if need be, or return None if too few are free."""
        needed = sum(self.cached.get(name) not in self._holders for name in names)
        if needed > self.total - len(self._holders):
            return None
        blocks = {name: self.share(name) for name in names if name in self.cached}
        for name in (name for name in names if name not in blocks):
            blocks[name] = self.take()
            self.cache(blocks[name], name)
        return [blocks[name] for name in names]

    def give_back(self, block: int) -> None:
        """Note that one slot no longer holds a block."""
        if others := self._holders.pop(block) - 1:
            self._holders[block] = others
        elif block in self._names:
            self._idle[block] = None
        else:
            heapq.heappush(self._returned, block)

    def cache(self, block: int, name: BlockName) -> None:
        """Cache a block that a slot holds. It replaces an idle one that has the same name."""
        if (duplicate := self.cached.get(name)) is not None and duplicate in self._idle:
            heapq.heappush(self._returned, self._evict(duplicate))
        if name not in self.cached:
            self.cached[name], self._names[block] = block, name

    def _evict(self, block: int) -> int:
        del self._idle[block], self.cached[self._names.pop(block)]
        return block
