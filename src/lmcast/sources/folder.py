"""A checkpoint's folder, which records the files that were read from it."""

import os
from pathlib import Path
from typing import Any

from lmcast.errors import SourceError
from lmcast.files import read_json, read_text
from lmcast.sources.file import SourceFile


class Folder:
    """The files of a checkpoint. Those that have been asked for are listed in `used`.

    `name` is the folder's path, or the id of the hub repository whose `revision` it holds. A file
    counts as absent only if that is certain, and one that cannot be read is an error.
    """

    def __init__(self, path: Path, name: str, revision: str | None = None) -> None:
        self.path, self.name, self.revision = path, name, revision
        self.used: dict[str, SourceFile] = {}

    @property
    def is_listed(self) -> bool:
        """Whether `matching` knows all its files."""
        return True

    def has(self, name: str) -> bool:
        return os.path.lexists(self.path / name)  # a broken link is a file that cannot be read

    def matching(self, pattern: str) -> list[str]:
        """Return the sorted names of the files that match a glob."""
        return sorted(path.relative_to(self.path).as_posix() for path in self.path.glob(pattern))

    def file(self, name: str) -> SourceFile:
        """Return a file, and record it as used. Raise SourceError if it is missing."""
        if name not in self.used:
            self.used[name] = SourceFile.at(self.path / name)
        return self.used[name]

    def files(self, names: list[str]) -> list[SourceFile]:
        return [self.file(name) for name in names]

    def tag_of(self, name: str) -> str:
        """Return a text that changes whenever a file's content does."""
        return self.file(name).digest

    def text(self, name: str) -> str:
        return read_text(self.file(name).path, SourceError)

    def json(self, name: str) -> dict[str, Any]:
        """Return the object in a JSON file, or an empty one if the file is absent."""
        return read_json(self.file(name).path, SourceError) if self.has(name) else {}
