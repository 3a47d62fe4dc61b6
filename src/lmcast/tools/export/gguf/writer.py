"""GGUF files that appear whole or not at all, and replace nothing but other GGUF files."""

import math
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from lmcast.errors import UsageError
from lmcast.formats import Array, Stored
from lmcast.progress import Workers
from lmcast.sources import Checkpoint
from lmcast.sources.gguf.blocks import TensorType
from lmcast.sources.gguf.file import MAGIC, SPLIT

_KINDS = {
    bool: gguf.GGUFValueType.BOOL,
    int: gguf.GGUFValueType.UINT32,
    float: gguf.GGUFValueType.FLOAT32,
    str: gguf.GGUFValueType.STRING,
    list: gguf.GGUFValueType.ARRAY,
}


@dataclass(frozen=True)
class Entry:
    name: str
    values: Stored
    type: TensorType

    @property
    def size(self) -> int:
        return math.prod(self.values.shape) // self.type.size * self.type.layout.itemsize

    def pack(self, rows: slice) -> Array:
        encoded = self.values.encoded(rows, self.type.format, self.name)
        return np.ascontiguousarray(self.type.pack(encoded)).reshape(-1).view(np.uint8)


@dataclass(frozen=True)
class Contents:
    architecture: str
    metadata: Mapping[str, object]
    entries: list[Entry]


def check_destination(path: Path, source: Checkpoint) -> None:
    if path.is_dir():
        raise UsageError(f"{path} is a folder; -o takes the name of the GGUF file")
    if not path.exists():
        return
    own = (Path(name) for name in (source.name, source.mmproj) if name)
    if _unsplit(path) in map(_unsplit, own):
        raise UsageError(f"{path} is the source itself; choose another name")
    with path.open("rb") as file:
        if file.read(len(MAGIC)) not in (MAGIC, b""):
            raise UsageError(
                f"{path} exists and is not a GGUF file, so it is left alone; choose another name"
            )


def _unsplit(path: Path) -> Path:
    """The same for every split of a model."""
    return Path(SPLIT.sub("", str(path.resolve())))


def write_files(files: Mapping[Path, Contents], workers: Workers) -> None:
    """They are all in one folder."""
    (folder := next(iter(files)).parent).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".lmcast-export-", dir=folder) as drafts:
        for path, contents in files.items():
            _write(Path(drafts, path.name), contents, workers)
        for path in files:
            Path(drafts, path.name).replace(path)


def _write(path: Path, contents: Contents, workers: Workers) -> None:
    writer = gguf.GGUFWriter(path, contents.architecture)
    for key, value in contents.metadata.items():
        writer.add_key_value(key, value, _KINDS[type(value)])
    for entry in contents.entries:
        kind = gguf.GGMLQuantizationType[entry.type.name]
        writer.add_tensor_info(entry.name, entry.values.shape, np.dtype("f4"), entry.size, kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()

    quiet = Workers(workers.jobs)
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % writer.data_alignment))
        for entry in workers.each("Writing tensors", contents.entries):
            file.writelines(p.data for p in quiet.map("", entry.pack, list(entry.values.slabs())))
            file.write(bytes(-file.tell() % writer.data_alignment))
        file.flush()
        os.fsync(file.fileno())
