"""The interface through which the scheduler handles every kind of state."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lmcast.bundle.manifest import StateEntry
from lmcast.formats import Array


class BlockUse(NamedTuple):
    """Counts of the blocks that sequences compete for."""

    total: int = 0
    used: int = 0  # held by running sequences
    cached: int = 0  # held by none, and kept for the prefix cache


class StateManager(ABC):
    """Decides which blocks of one kind of state each slot holds, and which stay cached.

    The prefix cache is looked up by `keys`. A sequence has one key for each `PREFIX_BLOCK` tokens,
    which is a hash of all that has shaped its state up to the end of those tokens.
    """

    # Whether a sequence loses this state as it runs, unless a resume point pins it.
    has_resume_points = False

    # Whether the state sums up all rows so far, so that lowering a length cannot take rows back.
    is_recurrent = False

    @abstractmethod
    def __init__(self, state: StateEntry, table: Array, cache_tokens: int) -> None:
        """Take charge of a block `table`, the input in which programs find each slot's blocks.

        Once the prefix cache holds `cache_tokens`, its blocks are reused before any new memory is
        touched.
        """

    @property
    @abstractmethod
    def use(self) -> BlockUse:
        """How many blocks there are, and how many of them are taken."""

    @abstractmethod
    def can_hold(self, lengths: Iterable[int]) -> bool:
        """Return whether sequences of these lengths fit at once, each with a block to spare."""

    @abstractmethod
    def blocks_needed(self, slot: int, stop: int) -> int:
        """Return how many more blocks a slot needs to run the positions before `stop`."""

    @abstractmethod
    def allocate(self, slot: int, stop: int, first_draft: int) -> int:
        """Give a slot its blocks up to `stop`, of which any from `first_draft` on are drafts.

        Return the length up to which it can then decode without another call.
        """

    @abstractmethod
    def release_before(self, slot: int, position: int) -> None:
        """Take back a slot's blocks that no row from `position` on will read."""

    @abstractmethod
    def release(self, slot: int) -> None:
        """Take back all of a slot's blocks. Those in the prefix cache keep their values."""

    @abstractmethod
    def keep(self, slot: int, keys: Sequence[bytes], first: int) -> None:
        """Add to the prefix cache the blocks needed to resume after each key from `first` on."""

    @abstractmethod
    def resumable_lengths(self, keys: Sequence[bytes]) -> set[int]:
        """Return the lengths at which the prefix cache has all that the next row reads."""

    @abstractmethod
    def resume(self, slot: int, keys: Sequence[bytes]) -> None:
        """Give a slot the cached blocks that it needs to go on after the last of the keys."""

    def pin(self, slot: int, keys: Sequence[bytes], length: int) -> list[int] | None:
        """Hold and return the blocks needed after the last of the keys, or None if they are gone.

        `length` is the number of tokens that the slot's recurrent state holds.
        """
        return []

    def unpin(self, blocks: Iterable[int]) -> None:  # noqa: B027
        """Let go of the blocks that `pin` or `adopt` returned."""

    def blocks_read(self, slot: int, length: int) -> list[int]:
        """Return the blocks that the next row reads, of a slot that has just run up to `length`."""
        return []

    def adopt(self, keys: Sequence[bytes]) -> list[int] | None:
        """Cache and hold such blocks for the last of the keys, or return None if too few are free.

        The caller must fill them.
        """
        return []
