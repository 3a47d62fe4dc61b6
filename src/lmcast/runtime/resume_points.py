"""Resume points, which keep windows and recurrent state where a later prompt may branch."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import TypeAlias

from lmcast.runtime.managers.manager import StateManager

# The blocks that a resume point holds, by their manager.
_Pins: TypeAlias = dict[StateManager, list[int]]


class ResumePoints:
    """The prefixes for which every manager that `has_resume_points` holds what the next row reads.

    Pages need none, since a sequence holds them all until it ends. A window's blocks and recurrent
    state are reused while it runs, so a long answer would lose them. A point is known by the key
    of its prefix. It is kept whole and evicted whole, the least recently used first.
    """

    def __init__(self, managers: Sequence[StateManager], most: int) -> None:
        self._managers = [manager for manager in managers if manager.has_resume_points]
        self._most, self._points = most, OrderedDict[bytes, _Pins]()

    def __contains__(self, key: bytes) -> bool:
        return key in self._points

    def add(self, slot: int, keys: Sequence[bytes], length: int) -> bool:
        """Keep or refresh the point after the last of the keys. Return False if its state is gone.

        `length` is the number of tokens that the slot's recurrent state holds.
        """
        if keys[-1] in self._points:
            self._points.move_to_end(keys[-1])
            return True
        pins: _Pins = {}
        for manager in self._managers:
            if (blocks := manager.pin(slot, keys, length)) is None:
                _unpin(pins)
                return False
            pins[manager] = blocks
        self._points[keys[-1]] = pins
        if len(self._points) > self._most:
            self.evict()
        return True

    def discard(self, key: bytes) -> None:
        """Give up a point if it is kept."""
        _unpin(self._points.pop(key, {}))

    def evict(self) -> bool:
        """Give up the least recently used point, and return whether there was any."""
        if not self._points:
            return False
        self.discard(next(iter(self._points)))
        return True


def _unpin(pins: _Pins) -> None:
    for manager, blocks in pins.items():
        manager.unpin(blocks)
