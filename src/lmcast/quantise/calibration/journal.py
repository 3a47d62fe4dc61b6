"""Keeps calibration's results on disk, so that an interrupted run can resume."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import filelock
import numpy as np

from lmcast.files import path_in_errors, save_array
from lmcast.formats import Array


@dataclass(frozen=True)
class Journal:
    """A folder of entries, each a set of named arrays. An entry appears whole or not at all."""

    folder: Path

    def __contains__(self, entry: str) -> bool:
        return (self.folder / entry).is_dir()

    def inside(self, entry: str) -> "Journal":
        """Return a journal that is nested in this one, as one of its entries."""
        return Journal(self.folder / entry)

    def save(self, entry: str, arrays: Mapping[str, Array]) -> None:
        """Write an entry, in place of any that has its name."""
        self.drop(entry)
        self.drop("draft")
        (draft := self.folder / "draft").mkdir(parents=True)
        for key, array in arrays.items():
            with path_in_errors(draft), (draft / key).open("wb") as file:
                save_array(file, array)
                file.flush()
                os.fsync(file.fileno())
        draft.rename(self.folder / entry)

    def load(self, entry: str) -> dict[str, Array]:
        """Return an entry's arrays by name, memory-mapped so that only what is used is read."""
        return {path.name: self.array(entry, path.name) for path in (self.folder / entry).iterdir()}

    def array(self, entry: str, key: str) -> Array:
        """Return one array of an entry, memory-mapped."""
        return np.asarray(np.load(self.folder / entry / key, mmap_mode="r"))

    def drop(self, entry: str) -> None:
        """Delete an entry, if any. It is renamed first, so an interruption leaves no half of it."""
        shutil.rmtree(dropped := self.folder / "dropped", ignore_errors=True)
        if entry in self:
            shutil.rmtree((self.folder / entry).rename(dropped))


@contextlib.contextmanager
def open_journal(folder: Path) -> Iterator[Journal]:
    """Yield a folder's journal, locked. A second process waits, and finds the first's results."""
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / "lock"):
        yield Journal(folder)
