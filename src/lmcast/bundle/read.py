"""Opens a bundle and reads its files. Nothing is used before its checksum has matched."""

import contextlib
import io
import mmap
import os
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from lmcast.bundle import manifest as entries
from lmcast.bundle.manifest import FORMAT, MANIFEST_FILE, VERSION, Manifest
from lmcast.bundle.v1.devices import translate_programs
from lmcast.bundle.v1.manifest import translate_manifest
from lmcast.errors import BundleError
from lmcast.files import Stamp, read_json, refuse_lfs_pointer, stamp_of
from lmcast.text.template import ChatTemplate
from lmcast.text.tokenizer import Tokenizer

# Files are read in chunks that are small enough to be still in cache when they are hashed.
_CHUNK = 1 << 20

_SOURCE_FILES = ("config.json", "genai_config.json", "adapter_config.json")
_SOURCE_SUFFIXES = (".gguf", ".safetensors", ".onnx", ".pt", ".pth")


class DamagedBundle(BundleError):
    """A bundle's files are missing, malformed, or differ from what its manifest says."""

    def __init__(self, folder: Path, cause: str) -> None:
        remedy = "Copy it again, or delete it and compile it again"
        super().__init__(f"the bundle {folder} is damaged: {cause}. {remedy}")


class ChangedBundle(BundleError):
    """A bundle's file was written to while it was in use."""

    def __init__(self, folder: Path) -> None:
        super().__init__(
            f"the bundle {folder} changed while lmcast was using it; "
            "wait until nothing writes to it, and try again"
        )


@dataclass(frozen=True)
class Bundle:
    """A bundle's folder with its manifest. Its methods read files and check their checksums."""

    folder: Path
    manifest: Manifest
    layout: int  # the checksum that its library must have

    @property
    def identity(self) -> str:
        """A string that is equal for bundles that compute the same, wherever they were made."""
        return entries.identity_of(self.layout, self.manifest.files)

    @property
    def local_paths(self) -> list[Path]:
        """The folder and its files, whose permissions say who may read the model."""
        paths = (self.folder / name for name in (MANIFEST_FILE, *self.manifest.files))
        return [self.folder, *filter(Path.exists, paths)]  # the user may have removed the recipe

    def of_rank(self, rank: int) -> "Bundle":
        """Open another rank's part of a sharded bundle, and check that it belongs to this one."""
        assert self.manifest.shard
        part = open_bundle(self.folder / entries.rank_folder(rank))
        if part.identity != self.manifest.shard.ranks[rank].identity:
            raise DamagedBundle(self.folder, f"{part.folder.name} is from another bundle")
        return part

    def read(self, name: str) -> bytes:
        """Return a file's content, once it has matched its checksum."""
        content = bytearray(self.manifest.files[name].size)
        self.read_into(name, memoryview(content))
        return bytes(content)

    def read_into(self, name: str, target: memoryview) -> None:
        """Read a file into memory of its size, and raise DamagedBundle if its checksum differs."""
        self._read(name, (target[at : at + _CHUNK] for at in range(0, len(target), _CHUNK)))

    def check(self, name: str) -> None:
        """Raise DamagedBundle unless a file matches its checksum."""
        buffer = memoryview(bytearray(_CHUNK))
        self._read(name, (buffer for _ in range(0, self.manifest.files[name].size, _CHUNK)))

    def check_all(self) -> list[str]:
        """Check every file but the recipe, of every rank, and return their names."""
        names = [name for name in self.manifest.files if name != entries.RECIPE_FILE]
        for name in names:
            self.check(name)
        for rank, folder in enumerate(self.manifest.rank_folders, 1):
            names += [f"{folder}/{name}" for name in self.of_rank(rank).check_all()]
        return [MANIFEST_FILE, *names]

    @contextlib.contextmanager
    def checked(self, name: str) -> Iterator[Path]:
        """Check a file, and yield its path for other code to read within the block.

        If the file changes meanwhile, ChangedBundle is raised in place of any error from that code.
        """
        stamp = self._stamp(name)
        self.check(name)
        try:
            yield self.folder.absolute() / name
        finally:
            if not self._is_unchanged(name, stamp):
                raise ChangedBundle(self.folder)

    def _is_unchanged(self, name: str, before: Stamp) -> bool:
        """Return whether a file is as it was. A new hard link moves only its time of change."""
        if (now := self._stamp(name)) == before:
            return True
        if now._replace(changed_ns=before.changed_ns) == before:
            with contextlib.suppress(BundleError):
                self.check(name)
                return True
        return False

    def _stamp(self, name: str) -> Stamp:
        with self.opened(name) as file:
            return stamp_of(os.fstat(file.fileno()))

    def _read(self, name: str, chunks: Iterable[memoryview]) -> None:
        with self.opened(name) as file:
            self.compare(name, checksum(chunk[: file.readinto(chunk)] for chunk in chunks))

    @contextlib.contextmanager
    def opened(self, name: str) -> Iterator[io.BufferedReader]:
        """Open a file without checking it. An OSError in the block becomes a BundleError."""
        try:
            with (self.folder / name).open("rb") as file:
                yield file
        except OSError as cause:
            raise BundleError(f"cannot read {self.folder / name}: {cause.strerror}") from cause

    def compare(self, name: str, digest: str) -> None:
        """Raise DamagedBundle unless a digest is the one that the manifest has for a file."""
        if digest != self.manifest.files[name].xxh3:
            raise DamagedBundle(self.folder, f"{name} does not match its checksum")

    def device_programs(self) -> dict[str, dict[str, bytes]]:
        """Return the files of each of the device's programs, by the name of its folder."""
        with zipfile.ZipFile(io.BytesIO(self.read(entries.DEVICE_PROGRAMS))) as archive:
            programs = {
                folder: {n.partition("/")[2]: archive.read(n) for n in names if n[-1] != "/"}
                for folder, names in groupby(archive.namelist(), lambda n: n.partition("/")[0])
            }
        return translate_programs(self.manifest, programs)

    def tokenizer(self) -> Tokenizer | None:
        """Return the bundle's tokenizer with its chat template, or None if it has no tokenizer."""
        files, special_tokens = self.manifest.files, self.manifest.special_tokens
        if entries.TOKENIZER_FILE not in files:
            return None
        template = None
        if entries.TEMPLATE_FILE in files:
            template = ChatTemplate(self.read(entries.TEMPLATE_FILE).decode(), special_tokens)
        return Tokenizer(self.read(entries.TOKENIZER_FILE).decode(), special_tokens, template)


def checksum(chunks: Iterable[memoryview | mmap.mmap]) -> str:
    """Return the XXH3 digest of some chunks of bytes, as a manifest records it."""
    digest = xxhash.xxh3_64()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def open_bundle(folder: Path) -> Bundle:
    """Read a bundle's manifest, and check that its files are there, with the right sizes."""
    content = read_manifest(folder)
    if (version := content.get("version")) not in (1, VERSION):
        raise BundleError(
            f"{folder} is a bundle of format version {version}, and this lmcast "
            f"reads versions 1 to {VERSION}; upgrade lmcast, or compile the bundle again"
        )
    try:
        current = content if version == VERSION else translate_manifest(content)
        manifest = msgspec.convert(current, Manifest)
    except (msgspec.ValidationError, UnicodeError) as cause:
        raise DamagedBundle(folder, f"in {MANIFEST_FILE}: {cause}") from cause
    layout, whole = entries.checksums(content)
    if content.get("xxh3") != f"{whole:016x}":
        raise DamagedBundle(folder, f"{MANIFEST_FILE} does not match its checksum")
    needed = {entries.WEIGHTS_FILE, *(library.file for library in manifest.libraries)}
    needed |= {entries.DEVICE_WEIGHTS, entries.DEVICE_PROGRAMS} if manifest.device else set()
    if not (manifest.libraries and manifest.files.keys() >= needed):
        raise DamagedBundle(folder, f"{MANIFEST_FILE} leaves some of its files out")
    for name, entry in manifest.files.items():
        if name == entries.RECIPE_FILE:  # the user's to edit
            continue
        if not (path := folder / name).is_file():
            raise DamagedBundle(folder, f"{name} is missing")
        if (size := path.stat().st_size) != entry.size:
            with path.open("rb") as file:
                refuse_lfs_pointer(path, file.read(64), BundleError)
            raise DamagedBundle(folder, f"{name} has {size:,} bytes, not {entry.size:,}")
    return Bundle(folder, manifest, layout)


def read_manifest(folder: Path) -> dict[str, Any]:
    """Return a bundle's manifest as plain JSON, checked only to be lmcast's."""
    if not (folder / MANIFEST_FILE).is_file():
        raise DamagedBundle(folder, f"{MANIFEST_FILE} is missing")
    try:
        content = read_json(folder / MANIFEST_FILE, BundleError)
    except BundleError as cause:
        raise DamagedBundle(folder, str(cause)) from cause
    if content.get("format") != FORMAT:
        raise BundleError(f"{folder} is not a bundle: its {MANIFEST_FILE} is not lmcast's")
    return content


def looks_like_bundle(path: Path) -> bool:
    """Return whether a path is meant as a bundle, sound or not, and not as a checkpoint.

    A bundle's code is run. Whoever fetches a source expects none to be, so a folder that holds any
    part of a source is never taken for a bundle.
    """
    try:
        has_part = any((path / name).exists() for name in (MANIFEST_FILE, entries.WEIGHTS_FILE))
        return has_part and not any(map(_is_part_of_source, path.rglob("*")))
    except OSError:
        return False


def _is_part_of_source(path: Path) -> bool:
    name = path.name.lower()
    if name in _SOURCE_FILES or name.startswith("pytorch_model") or name.endswith(_SOURCE_SUFFIXES):
        return True
    if not path.is_file():
        return False
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"GGUF"  # Ollama's blobs have no suffix
    return False
