"""Lazy reads from a safetensors file."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from lmcast.errors import SourceError
from lmcast.files import refuse_lfs_pointer
from lmcast.formats import Array
from lmcast.sources.checkpoint import StoredTensor

_FLOATS = ("F64", "F32", "F16", "BF16")
_LARGEST_HEADER = 100_000_000  # the format's own limit


def open_safetensors(path: Path) -> dict[str, StoredTensor]:
    try:
        file: Any = safe_open(path, framework="numpy")
    except SafetensorError as cause:
        raise SourceError(f"{path} {_diagnose(path, cause)}; download it again") from cause
    except OSError as cause:
        raise SourceError(f"cannot read {path}: {cause}") from cause
    views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    return {
        name: StoredTensor(tuple(view.get_shape()), partial(_read, name, view))
        for name, view in views.items()
    }


def _read(name: str, view: Any, rows: slice) -> Array:
    if view.get_dtype() not in _FLOATS:
        raise SourceError(
            f"{name} is stored as {view.get_dtype()}; lmcast reads {', '.join(_FLOATS)}"
        )
    if view.get_dtype() == "BF16":
        import ml_dtypes  # noqa: F401  (teaches NumPy the type)
    with np.errstate(over="ignore"):
        return np.asarray(view[rows if view.get_shape() else ...], np.float32)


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
