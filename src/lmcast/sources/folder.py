"""The folder of a checkpoint, which keeps a list of the files that were read from it."""

import os
from pathlib import Path
from typing import Any

from lmcast.errors import SourceError
from lmcast.files import read_json, read_text
from lmcast.sources.file import SourceFile


class Folder:
    """A file is absent only if that is certain. One that cannot be read is an error."""

    def __init__(self, path: Path, name: str, revision: str | None = None) -> None:
        """`name` is the folder's path, or the id of the repository whose `revision` it holds."""
        self.path, self.name, self.revision = path, name, revision
        self.used: dict[str, SourceFile] = {}

    def has(self, name: str) -> bool:
        return os.path.lexists(self.path / name)  # a broken link is a file that cannot be read

    def matching(self, pattern: str) -> list[str]:
        return sorted(path.relative_to(self.path).as_posix() for path in self.path.glob(pattern))

    def file(self, name: str) -> SourceFile:
        if name not in self.used:
            self.used[name] = SourceFile.at(self.path / name)
        return self.used[name]

    def files(self, names: list[str]) -> list[SourceFile]:
        return [self.file(name) for name in names]

    def text(self, name: str) -> str:
        return read_text(self.file(name).path, SourceError)

    def json(self, name: str) -> dict[str, Any]:
        """The object in a file, or an empty one if the file is absent."""
        return read_json(self.file(name).path, SourceError) if self.has(name) else {}
