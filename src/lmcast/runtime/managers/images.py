"""The manager of the keys and values that cross-attention takes from a sequence's images."""

import sys
from collections.abc import Iterable, Sequence

import numpy as np

from lmcast.bundle.manifest import StateEntry
from lmcast.formats import Array
from lmcast.runtime.managers.manager import BlockUse, StateManager
from lmcast.runtime.sequence import PREFIX_BLOCK


class ImageManager(StateManager):
    """Manages cross-attention's cache, in which each slot has fixed blocks.

    So there is nothing to allocate or to cache. The engine fills the blocks whenever a sequence
    takes the slot, so the sequence can resume at any length.
    """

    def __init__(self, state: StateEntry, table: Array, cache_tokens: int) -> None:
        table[:] = np.arange(state.blocks).reshape(table.shape)

    @property
    def use(self) -> BlockUse:
        return BlockUse()

    def can_hold(self, lengths: Iterable[int]) -> bool:
        return True

    def blocks_needed(self, slot: int, stop: int) -> int:
        return 0

    def allocate(self, slot: int, stop: int, first_draft: int) -> int:
        return sys.maxsize

    def release_before(self, slot: int, position: int) -> None:
        pass

    def release(self, slot: int) -> None:
        pass

    def keep(self, slot: int, keys: Sequence[bytes], first: int) -> None:
        pass

    def resumable_lengths(self, keys: Sequence[bytes]) -> set[int]:
        return {(number + 1) * PREFIX_BLOCK for number in range(len(keys))}

    def resume(self, slot: int, keys: Sequence[bytes]) -> None:
        pass
