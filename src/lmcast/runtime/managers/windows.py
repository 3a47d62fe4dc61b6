"""The manager of windowed state, where a row reads only the latest positions."""

from collections.abc import Sequence

from lmcast.bundle.manifest import StateEntry
from lmcast.formats import Array
from lmcast.runtime.managers.pages import PageManager


class WindowManager(PageManager):
    """Manages a sliding window's cache, or a convolution's history, as a ring buffer of blocks.

    A slot gives back the blocks that its window has passed, and its table wraps around. To resume,
    it needs only the blocks within the window.
    """

    has_resume_points = True

    def __init__(self, state: StateEntry, table: Array, cache_tokens: int) -> None:
        super().__init__(state, table, cache_tokens)
        assert state.window
        self._window = state.window

    def pin(self, slot: int, keys: Sequence[bytes], length: int) -> list[int] | None:
        names = self._names_read(keys)
        is_cached = all(name in self._pool.cached for name in names)
        return list(map(self._pool.share, names)) if is_cached else None

    def _first_block_read(self, position: int) -> int:
        return max(0, position + 1 - self._window) // self._block_size
