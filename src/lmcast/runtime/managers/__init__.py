"""State managers, which give sequences the blocks of one kind of state each.

They hold only integers. The state itself stays wherever the executor keeps it.
"""

from lmcast.bundle.manifest import StateEntry
from lmcast.formats import Array
from lmcast.runtime.managers.images import ImageManager
from lmcast.runtime.managers.manager import StateManager
from lmcast.runtime.managers.pages import PageManager
from lmcast.runtime.managers.recurrent import RecurrentManager
from lmcast.runtime.managers.windows import WindowManager

# A convolution's history is a short window over blocks of one position.
_MANAGERS: dict[str, type[StateManager]] = {
    "pages": PageManager,
    "window": WindowManager,
    "convolution": WindowManager,
    "images": ImageManager,
    "recurrent": RecurrentManager,
}


def open_manager(state: StateEntry, table: Array, cache_tokens: int) -> StateManager:
    """Return the manager for a kind of state, which will keep its block `table` up to date."""
    return _MANAGERS[state.kind](state, table, cache_tokens)
