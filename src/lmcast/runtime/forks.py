"""Tells objects when their process has been forked, since the child has no other thread.

A lock that one of those threads held would otherwise never be released.
"""

import os
import weakref
from typing import Protocol


class Watcher(Protocol):
    """An object with a lock."""

    def after_fork(self) -> None:
        """Put itself in order. This is called in the child, before anything else."""


_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()


def watch(watcher: Watcher) -> None:
    _watchers.add(watcher)


def _tell_watchers() -> None:
    for watcher in _watchers:
        watcher.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_tell_watchers)
