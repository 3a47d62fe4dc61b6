"""Parses the GGUF container, checking every count, size and offset against the file's size.

The `gguf` package's reader checks none of them, and takes many seconds over a large vocabulary.
"""

import math
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from io import BufferedReader
from pathlib import Path
from typing import Any, NoReturn, TypeAlias, TypeVar, cast

import numpy as np

from lmcast.errors import SourceError
from lmcast.files import refuse_lfs_pointer
from lmcast.formats import Array, Coded, Stored
from lmcast.formats.stored import Widened
from lmcast.sources.file import FileArray, SourceFile
from lmcast.sources.gguf.blocks import TYPES, TensorType, type_name
from lmcast.sources.gguf.recoded import RECODED, Recoded

MAGIC = b"GGUF"
SPLIT = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")

# These limits are many times what the largest vocabularies need.
_LARGEST_HEADER = 1 << 28
_LONGEST_LIST, _LONGEST_USED_LIST = 1 << 23, 1 << 21
_MOST_ENTRIES = 1 << 17  # of keys, and of tensors

_Type: TypeAlias = TensorType | Recoded
_TYPES: Mapping[int, _Type] = {**TYPES, **RECODED}

# The `struct` code of each numeric type of value, by its number in a file.
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _LIST = 8, 9
_REQUIRED: Any = object()

Value = TypeVar("Value")


@dataclass(frozen=True)
class _List:
    """A list's bytes. As Python's objects it takes many times as much, so that waits for a use."""

    kind: int
    count: int
    data: bytes

    @cached_property
    def items(self) -> list[Any]:
        if self.kind != _STRING:
            return list(struct.unpack(f"<{self.count}{_NUMBERS[self.kind]}", self.data))
        texts, end = [], 0
        for _ in range(self.count):
            start = end + 8
            end = start + int.from_bytes(self.data[end:start], "little")
            texts.append(self.data[start:end].decode(errors="replace"))
        return texts


@dataclass(frozen=True)
class File:
    """The metadata and the tensors of a GGUF file, or of all the splits of one."""

    parts: tuple[SourceFile, ...]
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Stored]

    @property
    def paths(self) -> list[Path]:
        return [part.path for part in self.parts]

    @property
    def architecture(self) -> str:
        return self.get("general.architecture", str)

    def get(self, key: str, kind: type[Value], default: Value = _REQUIRED) -> Value:
        """Return a key's value. Raise SourceError for a wrong type, or a missing required key."""
        value = self.metadata.get(key, default)
        if value is _REQUIRED:
            self.fail(f"{key} is missing")
        if isinstance(value, _List):
            if value.count > _LONGEST_USED_LIST:
                self.fail(f"{key} has more than the limit of {_LONGEST_USED_LIST:,} items")
            value = value.items
        if not isinstance(value, int | float if kind is float else kind):
            self.fail(f"{key} is {value!r:.60}, and not of type {kind.__name__}")
        return cast(Value, value)

    def has(self, key: str, kind: type = object) -> bool:
        """Return whether the file has a key, with a value of this type."""
        return key in self.metadata and isinstance(self.get(key, object), kind)

    def get_list(
        self, key: str, kind: type[Value], default: list[Value] = _REQUIRED
    ) -> list[Value]:
        """Return the value of a key that holds a list of items of this type."""
        values = self.get(key, list, default)
        if values and not isinstance(values[0], kind):
            self.fail(f"{key} is not a list of {kind.__name__}")
        return values

    def shape(self, name: str, rank: int = 2) -> tuple[int, ...]:
        """Return the shape of a tensor, or raise SourceError unless it has `rank` axes."""
        if name not in self.tensors or len(self.tensors[name].shape) != rank:
            raise SourceError(f"{self.paths[0]} has no tensor {name} with {rank} axes")
        return self.tensors[name].shape

    def amended(self, defaults: Mapping[str, Any], changes: Mapping[str, Any]) -> "File":
        """Return the file with `defaults` for keys that it lacks, and `changes` over its own."""
        return replace(self, metadata={**defaults, **self.metadata, **changes})

    def renamed(self, renames: Mapping[str, str]) -> "File":
        """Return the file with each regular expression replaced in its keys and tensors' names."""

        def rename(name: str) -> str:
            for pattern, replacement in renames.items():
                name = re.sub(pattern, replacement, name)
            return name

        metadata = {rename(key): value for key, value in self.metadata.items()}
        return File(self.parts, metadata, {rename(n): t for n, t in self.tensors.items()})

    def fail(self, finding: str) -> NoReturn:
        """Raise SourceError with a clause about the metadata."""
        raise SourceError(f"in the metadata of {self.paths[0].name}, {finding}")


def read_file(path: Path) -> File:
    """Read the header of a GGUF file. If it is any one of several splits, read them all."""
    named = _read_one(path)
    if (count := named.get("split.count", int, 1)) <= 1:
        return named
    if not SPLIT.search(path.name):
        raise SourceError(
            f"{path} is one of {count} splits; give them their names back, "
            f"which end in -00001-of-{count:05}.gguf and so on"
        )
    parts: list[File] = []
    tensors: dict[str, Stored] = {}
    for index in range(count):
        other = path.with_name(SPLIT.sub(f"-{index + 1:05}-of-{count:05}", path.name))
        if not other.is_file():
            raise SourceError(f"split {index + 1} of {count}, {other}, is missing; download it")
        parts.append(part := named if other == path else _read_one(other))
        if part.get("split.no", int) != index or part.tensors.keys() & tensors.keys():
            raise SourceError(f"{other} is not split {index + 1} of this model; download it again")
        tensors |= part.tensors
    if len(tensors) != (whole := parts[0].get("split.tensors.count", int, len(tensors))):
        raise SourceError(f"the splits of {path} hold {len(tensors)} of its {whole} tensors")
    return File(tuple(part.parts[0] for part in parts), parts[0].metadata, tensors)


def _read_one(path: Path) -> File:
    with (source := SourceFile.at(path)).opened() as file:
        refuse_lfs_pointer(path, start := file.peek(64), SourceError)
        if not MAGIC.startswith(start[:4]):
            raise SourceError(f"{path} is not a GGUF file: it does not begin with GGUF")
        return _parse(source, _Header(source, file))


def _parse(source: SourceFile, header: "_Header") -> File:
    path = source.path
    if (version := header.numbers("I", 2)[1]) not in (2, 3):
        kind = "big-endian" if version >> 16 else f"of version {version}"
        raise SourceError(f"{path} is a GGUF {kind}; lmcast reads little-endian versions 2 and 3")
    tensors, keys = header.count(24, _MOST_ENTRIES), header.count(13, _MOST_ENTRIES)
    metadata = {header.text(): header.value(header.numbers("I")[0]) for _ in range(keys)}
    entries = [header.tensor() for _ in range(tensors)]

    alignment = File((source,), metadata, {}).get("general.alignment", int, 32)
    if alignment <= 0 or alignment & (alignment - 1):
        header.fail(f"its alignment, {alignment}, is not a power of two")
    first, found = header.at + -header.at % alignment, dict[str, Stored]()
    for name, shape, type, offset in entries:
        size = math.prod(shape) // type.size * type.layout.itemsize
        if (end := first + offset + size) > source.size:
            raise SourceError(
                f"{path} is cut off or damaged: {name} would end at byte {end:,}, "
                f"and the file has {source.size:,}; download it again"
            )
        if offset % alignment or name in found:
            header.fail(f"{name} is misaligned, or there twice")
        found[name] = _stored(
            FileArray(source, first + offset, np.dtype("u1"), (size,)), type, shape
        )
    return File((source,), metadata, found)


def _stored(data: FileArray, type: _Type, shape: tuple[int, ...]) -> Stored:
    """Return the tensor in some bytes. A matrix keeps its format, and so does a stack of them."""
    if len(shape) == 3:
        return Stored.stack(_stored(data, type, (shape[0] * shape[1], shape[2])), shape[0])
    rows = data.reshape(shape[0], data.size // shape[0])
    fetch = partial(_fetch, rows, type, shape)
    if len(shape) != 2:
        return Stored(shape, fetch)
    widened = Widened(type.name, 8 * type.length / type.size) if isinstance(type, Recoded) else None
    return Stored(shape, fetch, type.format, widened=widened)


def _fetch(data: FileArray, type: _Type, shape: tuple[int, ...], rows: slice) -> Array | Coded:
    if len(shape) == 2:
        return type.unpack(data[rows])
    found = type.unpack(data[rows])
    return (found.decode() if isinstance(found, Coded) else found).reshape(-1, *shape[1:])


class _Header:
    """A cursor over a file's header, which never reads past the end of the file."""

    def __init__(self, source: SourceFile, file: BufferedReader) -> None:
        self.path, self.size, self.file, self.at = source.path, source.size, file, 0

    def fail(self, finding: str) -> NoReturn:
        raise SourceError(f"{self.path} is damaged: {finding}; download it again")

    def require(self, size: int) -> None:
        """Raise SourceError unless the header can have `size` more bytes."""
        if self.at + size > self.size:
            raise SourceError(
                f"{self.path} is cut off or damaged: its header claims {size:,} more bytes at "
                f"byte {self.at:,}, and the file has {self.size:,}; download it again"
            )
        if self.at + size > _LARGEST_HEADER:
            self.fail(f"its header is longer than {_LARGEST_HEADER:,} bytes")

    def take(self, size: int) -> bytes:
        self.require(size)
        self.at += size
        return self.file.read(size)

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(f"<{code}")))

    def count(self, least: int, most: int = _LONGEST_LIST) -> int:
        """Read a number of items, each of which takes at least `least` bytes."""
        self.require(least * (count := int.from_bytes(self.take(8), "little")))
        if count > most:
            self.fail(f"it claims a list of {count:,} items")
        return count

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _LIST:
            (kind,) = self.numbers("I")
            if kind in _NUMBERS:
                count = self.count(size := struct.calcsize(f"<{_NUMBERS[kind]}"))
                return _List(kind, count, self.take(count * size))
            if kind == _STRING:
                return self._texts()
        elif kind in _NUMBERS:
            return self.numbers(_NUMBERS[kind])[0]
        elif kind == _STRING:
            return self.text()
        self.fail(f"its metadata has a value of type {kind} at byte {self.at:,}")

    def _texts(self) -> _List:
        count, start = self.count(8), self.at
        for _ in range(count):
            self.take(int.from_bytes(self.take(8), "little"))
        self.file.seek(start)
        return _List(_STRING, count, self.file.read(self.at - start))

    def tensor(self) -> tuple[str, tuple[int, ...], _Type, int]:
        """Read a tensor's name, shape, type and offset."""
        name, (rank,) = self.text(), self.numbers("I")
        if rank > 4:
            self.fail(f"{name:.80} claims {rank} axes")
        shape = self.numbers("Q", rank)[::-1] or (1,)
        (id,), (offset,) = self.numbers("I"), self.numbers("Q")
        if id not in _TYPES:
            known = ", ".join(type.name for type in _TYPES.values())
            raise SourceError(
                f"in {self.path}, {name:.80} has the type {type_name(id)}, which is not "
                f"supported; lmcast reads {known}"
            )
        if not all(shape) or shape[-1] % _TYPES[id].size or (rank == 1 and _TYPES[id].size > 1):
            self.fail(
                f"{name:.80} has the shape {list(shape)}, which {_TYPES[id].name} cannot hold"
            )
        return name, shape, _TYPES[id], offset
