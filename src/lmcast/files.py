"""Reading and writing files with errors that a user can act on, and finding the user's cache."""

import codecs
import contextlib
import errno
import io
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import xxhash

from lmcast.errors import LmcastError, UsageError

if TYPE_CHECKING:
    import numpy as np

BACKSLASH_HINT = "; put a path with backslashes in single quotes"

_BLOCK_CHARACTERS = 1 << 15

# UTF-32 comes first, because its little-endian byte-order mark begins with UTF-16's.
_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


class Stamp(NamedTuple):
    """A file's size and times, which change when it is written.

    A tool can restore the size and `modified_ns`, but cannot set `changed_ns` back.
    """

    size: int
    modified_ns: int
    changed_ns: int


def stamp_of(status: os.stat_result) -> Stamp:
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def expanded(path: str | os.PathLike[str]) -> Path:
    """Return a path with a leading `~` or `~user` expanded. An unknown user is left as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_text(path: Path, error: type[LmcastError]) -> str:
    """Return the text of a UTF-8, UTF-16 or UTF-32 file, or raise `error`.

    The byte-order mark is removed, and every line ends with LF.
    """
    try:
        data = path.read_bytes()
    except OSError as cause:
        raise error(f"cannot read {path}: {cause.strerror}") from cause
    with _decoding(path, error):
        text = _without_nul(data.decode(_encoding(data)))
    refuse_lfs_pointer(path, data, error)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_lines(stream: io.BufferedReader, name: str) -> Iterator[str]:
    """Yield each line of a stream as soon as it arrives, decoded as `read_text` does."""
    text = io.TextIOWrapper(stream, _encoding(stream.peek(4)))
    try:
        with _decoding(name, UsageError):
            yield from map(_without_nul, iter(text.readline, ""))
    finally:
        text.detach()  # or it would close the stream


class TextFile(NamedTuple):
    """A text file of any size, which is read piece by piece and decoded as by `read_text`."""

    path: Path
    name: str  # what errors call it

    def lines(self) -> Iterator[str]:
        """Yield each line with its LF. A CR ends a line only in a file that has no LF."""
        with self.path.open("rb") as stream:
            newline = "\n" if b"\n" in stream.read(_BLOCK_CHARACTERS) else None
        for line in self._pieces(io.TextIOWrapper.readline, newline):
            yield line.replace("\r\n", "\n")

    def blocks(self) -> Iterator[str]:
        return self._pieces(lambda text: text.read(_BLOCK_CHARACTERS))

    def _pieces(self, read: Callable[[Any], str], newline: str | None = None) -> Iterator[str]:
        with self.path.open("rb") as stream, _decoding(self.name, UsageError):
            refuse_lfs_pointer(self.path, head := stream.peek(64), UsageError)
            with io.TextIOWrapper(stream, _encoding(head), newline=newline) as text:
                yield from map(_without_nul, iter(lambda: read(text), ""))


@contextlib.contextmanager
def text_file(path: Path) -> Iterator[TextFile]:
    """Yield a file that can be read again and again. What comes through a pipe is saved first."""
    import shutil
    import tempfile

    try:
        stream = path.open("rb")
    except OSError as cause:
        raise UsageError(f"cannot read {path}: {cause.strerror}") from cause
    with stream, tempfile.NamedTemporaryFile(prefix="lmcast-") as copy:
        if not path.is_file():
            shutil.copyfileobj(stream, copy)
            copy.flush()
        yield TextFile(path if path.is_file() else Path(copy.name), str(path))


def _encoding(head: bytes) -> str:
    marked = (name for name, marks in _BYTE_ORDER_MARKS.items() if head.startswith(marks))
    return next(marked, "utf-8-sig")


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise UnicodeError("it holds NUL bytes")
    return text


@contextlib.contextmanager
def _decoding(name: object, error: type[LmcastError]) -> Iterator[None]:
    """Turn a UnicodeError in the block into an `error` that names the file."""
    try:
        yield
    except UnicodeError as cause:
        where: object = cause
        if isinstance(cause, UnicodeDecodeError):  # its offset may be one within a block
            where = f"at {cause.object[max(0, cause.start - 20) : cause.end]!r}"
        raise error(f"{name} is not UTF-8 text ({where}); save it as UTF-8") from cause


def read_json(path: Path, error: type[LmcastError]) -> dict[str, Any]:
    """Return the object in a JSON file, or raise `error`."""
    return parse_json(read_text(path, error), str(path), error)


def parse_json(text: str, name: str, error: type[LmcastError]) -> dict[str, Any]:
    """Return the object in a JSON text, or raise an `error` that calls the text `name`."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as cause:
        raise error(f"{name} is not valid JSON: {cause}") from cause
    if not isinstance(content, dict):
        raise error(f"{name} must hold a JSON object, not {type(content).__name__}")
    return content


def read_toml(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Return a TOML file's content, after checking and removing its optional `version` key.

    `kind` is what errors call the file, such as "recipe".
    """
    import tomllib

    text = read_text(path, UsageError)
    try:
        content = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as cause:
        hint = BACKSLASH_HINT * ("\\" in text)
        raise UsageError(f"the {kind} {path} is not valid TOML: {cause}{hint}") from cause
    if str(found := content.pop("version", version)) != str(version):
        raise UsageError(
            f"{path} is a {kind} of version {found!r}, and this lmcast reads version {version}"
        )
    return content


def refuse_lfs_pointer(path: Path, head: bytes, error: type[LmcastError]) -> None:
    """Raise `error` if `head`, the start of a file, is the stub that Git leaves without LFS."""
    if head.startswith(b"version https://git-lfs."):
        raise error(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` there")


@contextlib.contextmanager
def path_in_errors(path: Path) -> Iterator[None]:
    """Add a path to any OSError in the block that has none, such as that of a full disk."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or path
        raise


@contextlib.contextmanager
def writing(destination: Path) -> Iterator[None]:
    """Turn an OSError in the block into an LmcastError that names the file being written."""
    try:
        yield
    except OSError as cause:
        where = cause.filename or destination
        if cause.errno in (errno.ENOSPC, errno.EDQUOT):
            raise LmcastError(f"the disk is full: no space left for {where}; free some") from cause
        raise LmcastError(f"cannot write {where}: {cause.strerror or cause}") from cause


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    """Write all of `data` at an offset in a file. Several threads may share the descriptor."""
    done = 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done:], offset + done)


def save_array(file: IO[bytes], array: "np.ndarray[Any, Any]") -> None:
    """Write an array as `np.save` does. That loses the cause of a failure, such as a full disk."""
    import numpy as np

    np.save(SimpleNamespace(write=file.write), array, allow_pickle=False)


def checksum_of(path: Path) -> str:
    """Return a file's 64-bit XXH3, which detects damage and edits but not tampering."""
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()


def cache_folder() -> Path:
    """Return the folder that caches kernels and implicitly compiled bundles.

    All that is in it can be rebuilt.
    """
    import platformdirs

    chosen = os.environ.get("LMCAST_CACHE")
    return expanded(chosen).absolute() if chosen else platformdirs.user_cache_path("lmcast")


def private_cache_folder(name: str) -> Path:
    """Return a folder in the cache that only its owner can enter, for data from their models."""
    (folder := cache_folder() / name).mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_mode & 0o077:
        folder.chmod(0o700)
    return folder
