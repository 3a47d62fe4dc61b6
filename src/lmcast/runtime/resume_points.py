"""Resume points, which keep windows and recurrent state where a later prompt may branch."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from lmcast.runtime.managers.manager import StateManager

# No more resume points are kept for each slot than this, so that old ones do not fill a ring.
_MOST_PER_SLOT = 8


@dataclass
class _Point:
    """The blocks that a resume point holds, by their manager."""

    pins: dict[StateManager, list[int]] = field(default_factory=dict)
    is_turn: bool = False  # whether a conversation's next turn is expected to resume from it

    def unpin(self) -> None:
        for manager, blocks in self.pins.items():
            manager.unpin(blocks)


class ResumePoints:
    """The prefixes for which every manager that `has_resume_points` holds what the next row reads.

    Pages need none, since a sequence holds them all until it ends. A window's blocks and recurrent
    state are reused while it runs, so a long answer would lose them. A point is known by the key
    of its prefix. It is kept whole and evicted whole, the least recently used first. But the points
    of the latest turns, one for each slot, go only after all the others.
    """

    def __init__(self, managers: Sequence[StateManager], slots: int) -> None:
        self._managers = [manager for manager in managers if manager.has_resume_points]
        self._slots, self._points = slots, OrderedDict[bytes, _Point]()

    def __contains__(self, key: bytes) -> bool:
        return key in self._points

    def add(self, slot: int, keys: Sequence[bytes], length: int) -> bool:
        """Keep or refresh the point after the last of the keys. Return False if its state is gone.

        `length` is the number of tokens that the slot's recurrent state holds.
        """
        if keys[-1] in self._points:
            self._points.move_to_end(keys[-1])
            return True
        point = _Point()
        for manager in self._managers:
            if (blocks := manager.pin(slot, keys, length)) is None:
                point.unpin()
                return False
            point.pins[manager] = blocks
        self._points[keys[-1]] = point
        if len(self._points) > _MOST_PER_SLOT * self._slots:
            self.evict()
        return True

    def mark_turn(self, keys: Sequence[bytes]) -> None:
        """Note that a conversation's next turn will need the point after the last of the keys.

        The points of its earlier turns have served, and so are the first to be evicted.
        """
        if (point := self._points.get(keys[-1])) and not point.is_turn:
            for key in (key for key in keys if key in self._points and self._points[key].is_turn):
                self._points[key].is_turn = False
                self._points.move_to_end(key, last=False)
            point.is_turn = True

    def discard(self, key: bytes) -> None:
        """Give up a point if it is kept, unless a next turn needs it."""
        if key in self._points and not self._points[key].is_turn:
            self._points.pop(key).unpin()

    def evict(self) -> bool:
        """Give up the point that is needed least, and return whether there was any."""
        if not self._points:
            return False
        turns = [key for key, point in self._points.items() if point.is_turn][-self._slots :]
        self._points.pop(min(self._points, key=set(turns).__contains__)).unpin()
        return True
