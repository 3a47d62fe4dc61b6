"""The content of `native.bin`, and the checksum by which the C runtime checks a bundle's files."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from lmcast.formats import Array


class Data(bytearray):
    """The content of `native.bin`, as it is built up. Equal parts are stored once."""

    def __init__(self) -> None:
        self._starts: dict[bytes, int] = {}

    def add(self, content: bytes | Array) -> tuple[int, int]:
        """Add some bytes, padded to a whole 64-bit word, and return their start and size."""
        raw = content if isinstance(content, bytes) else content.tobytes()
        if raw not in self._starts:
            self._starts[raw] = len(self)
            self.extend(raw + bytes(-len(raw) % 8))
        return self._starts[raw], len(raw)

    def add_records(self, records: Iterable[Sequence[int]]) -> tuple[int, int]:
        """Add an array of C structs whose fields are all 64-bit integers."""
        return self.add(np.array(list(records), np.int64))

    def add_text(self, text: str) -> int:
        """Add a C string, and return its start."""
        return self.add(text.encode() + b"\0")[0]


def checked_file(path: Path) -> tuple[int, int]:
    """Return a C `CheckedFile`: a file's size, and its checksum as `files.h` defines that."""
    total, factors = 0, np.arange(1, 1 << 16, 2, dtype=np.uint64)
    with path.open("rb") as file:
        while content := file.read(factors.nbytes):
            words = np.frombuffer(content, np.uint64, len(content) // 8)
            total += int((words * factors[: len(words)]).sum())
            factors += np.uint64(2 * len(factors))
    return path.stat().st_size, total % 2**64
