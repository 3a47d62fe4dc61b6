"""The content of `native.bin`, which holds the arrays and the texts that the C runtime reads."""

from collections.abc import Iterable, Sequence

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
