"""Reads tensors from a safetensors file, only when their values are needed."""

import json
import math
from dataclasses import dataclass, replace
from io import BufferedReader
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from lmcast.errors import SourceError
from lmcast.files import refuse_lfs_pointer
from lmcast.formats import FLOATS, Array, Stored
from lmcast.sources.file import FileArray, SourceFile

_FLOATS: dict[str, Any] = {"F64": "f8", "F32": "f4", "F16": "f2", "BF16": "u2"} | {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
_INTEGERS = {"I64": "i8", "I32": "i4", "I16": "i2", "I8": "i1", "U32": "u4", "U8": "u1"}
_LARGEST_HEADER = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class TensorView:
    """The place of one tensor in a safetensors file."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    file: SourceFile
    offset: int

    def stored(self) -> Stored:
        """Return the tensor as lazily read floats."""
        flat = self.flattened(2).stored() if len(self.shape) == 3 else None
        return Stored(self.shape, self.floats, FLOATS.get(self.dtype.lower()), flat=flat)

    def flattened(self, axes: int) -> "TensorView":
        """Return the tensor as a matrix, whose rows are its first `axes` axes."""
        return self.reshaped(math.prod(self.shape[:axes]), math.prod(self.shape[axes:]))

    def reshaped(self, *shape: int) -> "TensorView":
        return replace(self, shape=shape)

    def floats(self, part: slice | tuple[slice, slice]) -> Array:
        """Read a part of a floating-point tensor, as float32."""
        values = self._array(_FLOATS)[part]
        if self.dtype == "BF16":  # a bfloat16 is the upper half of a float32
            return np.asarray(np.left_shift(values, 16, dtype=np.uint32)).view(np.float32)
        with np.errstate(over="ignore"):
            return values.astype(np.float32, copy=False)

    def integers(self, part: slice | tuple[slice, slice]) -> Array:
        """Read a part of an integer tensor."""
        return self._array(_INTEGERS)[part]

    def _array(self, types: dict[str, Any]) -> FileArray:
        if self.dtype not in types:
            raise SourceError(
                f"{self.name} is stored as {self.dtype}; lmcast reads {', '.join(types)}"
            )
        return FileArray(self.file, self.offset, np.dtype(types[self.dtype]), self.shape)


def open_safetensors(source: SourceFile) -> dict[str, TensorView]:
    """Return a view of each tensor in a file. Raise SourceError if the file is damaged."""
    with source.opened() as file:
        try:
            # The library only validates the header here, because it would memory-map the tensors.
            safe_open(source.path, framework="numpy")
        except SafetensorError as cause:
            finding = _diagnose(source, file, cause)
            raise SourceError(f"{source.path} {finding}; download it again") from cause
        first, entries = _header(file)
        return {
            name: TensorView(
                name, e["dtype"], tuple(e["shape"]), source, first + e["data_offsets"][0]
            )
            for name, e in sorted(entries.items())
        }


def _header(file: BufferedReader) -> tuple[int, dict[str, Any]]:
    """Return the offset at which the data begin, and the header's entry for each tensor."""
    file.seek(0)
    length = int.from_bytes(file.read(8), "little")
    entries = json.loads(file.read(min(length, _LARGEST_HEADER)))
    entries.pop("__metadata__", None)
    return 8 + length, entries


def _diagnose(source: SourceFile, file: BufferedReader, cause: SafetensorError) -> str:
    """Describe what is wrong with a file that the safetensors library has rejected."""
    size, start = source.size, file.read(64)
    refuse_lfs_pointer(source.path, start, SourceError)
    length = int.from_bytes(start[:8], "little")
    if size <= 8 or (start[8:9] == b"{" and size < 8 + length <= _LARGEST_HEADER):
        return f"is cut off: it ends inside its header, after {size:,} bytes"
    try:
        first, entries = _header(file)
        whole = first + max(entry["data_offsets"][1] for entry in entries.values())
    except (ValueError, LookupError, TypeError, AttributeError):
        whole = 0
    if size < whole:
        return f"is cut off: it has {size:,} of {whole:,} bytes"
    return f"is not a valid safetensors file ({cause})"
