"""The checksum by which the C runtime checks its files. `c/files.h` defines it."""

from pathlib import Path

import numpy as np

_READ_SIZE = 1 << 18


class Checksum:
    """A running checksum. Each part that is added is padded with zeros to whole 64-bit words."""

    def __init__(self) -> None:
        self.sum, self._words = 0, 0

    def add(self, part: bytes) -> bytes:
        """Add a part, and return it with its padding."""
        words = np.frombuffer(padded := part + bytes(-len(part) % 8), "<u8")
        first, self._words = 2 * self._words + 1, self._words + len(words)
        factors = np.arange(first, 2 * self._words, 2, dtype=np.uint64)
        self.sum = (self.sum + int((words ^ words >> np.uint64(32)) @ factors)) % 2**64
        return padded


def checked_file(path: Path) -> tuple[int, int]:
    """Return a C `CheckedFile`: a file's size and its checksum."""
    checksum = Checksum()
    with path.open("rb") as file:
        while part := file.read(_READ_SIZE):
            checksum.add(part)
    return path.stat().st_size, checksum.sum
