"""Lazy reads from a safetensors file."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from lmcast.errors import SourceError
from lmcast.files import refuse_lfs_pointer
from lmcast.formats import FLOATS, Array, Stored

_FLOATS = ("F64", "F32", "F16", "BF16")
_LARGEST_HEADER = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class View:
    """A tensor in a file. Indexing `raw` reads a part of it, in its own type."""

    name: str
    raw: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.raw.get_shape())

    @property
    def dtype(self) -> str:
        return str(self.raw.get_dtype())

    def stored(self) -> Stored:
        return Stored(self.shape, self.floats, FLOATS.get(self.dtype.lower()))

    def floats(self, part: slice | tuple[slice, ...]) -> Array:
        if self.dtype not in _FLOATS:
            raise SourceError(
                f"{self.name} is stored as {self.dtype}; lmcast reads {', '.join(_FLOATS)}"
            )
        if self.dtype == "BF16":
            import ml_dtypes  # noqa: F401  (teaches NumPy the type)
        with np.errstate(over="ignore"):
            return np.asarray(self.raw[part if self.shape else ...], np.float32)


def open_safetensors(path: Path) -> dict[str, View]:
    try:
        file: Any = safe_open(path, framework="numpy")
    except SafetensorError as cause:
        raise SourceError(f"{path} {_diagnose(path, cause)}; download it again") from cause
    except OSError as cause:
        raise SourceError(f"cannot read {path}: {cause}") from cause
    return {name: View(name, file.get_slice(name)) for name in file.keys()}  # noqa: SIM118


def _diagnose(path: Path, cause: SafetensorError) -> str:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(64)
        refuse_lfs_pointer(path, start, SourceError)
        length = int.from_bytes(start[:8], "little")
        if size <= 8 or (start[8:9] == b"{" and size < 8 + length <= _LARGEST_HEADER):
            return f"is cut off: it ends inside its header, after {size:,} bytes"
        try:
            file.seek(8)
            header = json.loads(file.read(min(length, _LARGEST_HEADER)))
            ends = (entry["data_offsets"][1] for k, entry in header.items() if k != "__metadata__")
            whole = 8 + length + max(ends)
        except (ValueError, LookupError, TypeError, AttributeError):
            whole = 0
    if size < whole:
        return f"is cut off: it has {size:,} of {whole:,} bytes"
    return f"is not a valid safetensors file ({cause})"
