"""Writes single files, such as a GGUF export, so that they overwrite only what lmcast wrote.

Each file holds a *seal* near its start: a checksum of the whole file, computed while the seal is
still blank. So lmcast recognises its unedited files wherever they have been moved.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import xxhash

from lmcast.errors import UsageError
from lmcast.files import writing
from lmcast.outputs.drafts import drafting, sync
from lmcast.outputs.privacy import restrict

_MARK = "lmcast-checksum-"
BLANK_SEAL = _MARK + "0" * 32

_SEAL = re.compile(_MARK.encode() + b"([0-9a-f]{32})")
_HEAD_BYTES = 4096  # a seal must lie within this many bytes of the start
_READ_BYTES = 1 << 20
_WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".onnx", ".bin")


def check_destination(path: Path, force: bool, inputs: Iterable[Path] = ()) -> None:
    """Raise UsageError unless `path` is new, empty, or an unedited file that lmcast wrote.

    `force` allows any other file too, except for the `inputs` that the output is made from.
    """
    if path.is_dir():
        raise UsageError(f"{path} is a folder; give the name of a file")
    if not path.is_file():
        return
    if any(map(path.samefile, inputs)):
        raise UsageError(f"{path} is the source itself, or a part of it; choose another name")
    if not (force or path.stat().st_size == 0 or _is_sealed(path)):
        raise UsageError(
            f"{path} exists, and was edited or not written by lmcast, so it is left alone; "
            "choose another name, or replace it with --force"
        )


def check_report_destination(path: Path, force: bool, model: Path) -> None:
    """Raise UsageError unless a plan's page or a trace may be written to `path`.

    It may lie in the model's folder, but never replaces a file of the model, or any weights.
    """
    if path.is_file() and (path.suffix in _WEIGHT_SUFFIXES or path.name == "config.json"):
        raise UsageError(f"{path} is the source itself, or a part of a model; choose another name")
    if path.is_file() and not (path.suffix in (".html", ".json") and _is_sealed(path)):
        files = model.rglob("*") if model.is_dir() else [model]
        check_destination(path, force, (file for file in files if file.is_file()))
    check_destination(path, force)


@contextlib.contextmanager
def replacing(paths: Sequence[Path], force: bool, inputs: Sequence[Path]) -> Iterator[list[Path]]:
    """Yield a temporary path for each file. Write `BLANK_SEAL` near the start of each.

    The files are sealed and moved into place only if the whole block succeeds.
    """
    targets = [path.resolve() for path in paths]
    for path in (path for path in paths if path.exists() and not path.is_file()):
        raise UsageError(f"{path} is not a regular file; give the name of one")
    with contextlib.ExitStack() as stack:
        drafts = [stack.enter_context(drafting(target.parent)) / target.name for target in targets]
        yield drafts
        for draft, target in zip(drafts, targets, strict=True):
            _seal(draft)
            restrict(draft, inputs, target)
            sync(draft)
            check_destination(target, force, inputs)
        for draft, target in zip(drafts, targets, strict=True):
            draft.replace(target)


def write_text(path: Path, text: str, force: bool) -> None:
    """Write and seal a text that has `BLANK_SEAL` near its start.

    A pipe or a device is written to directly.
    """
    with writing(path):
        if (path.exists() and not path.is_file()) or path.is_relative_to("/dev/fd"):
            path.write_text(text, encoding="utf-8")
            return
        with replacing([path], force, ()) as (draft,):
            draft.write_text(text, encoding="utf-8")


def _seal(path: Path) -> None:
    with path.open("r+b") as file:
        found = _find_seal(file)
        assert found, "the file has no blank seal"
        file.seek(found[0].start(1))
        file.write(found[1])


def _is_sealed(path: Path) -> bool:
    with path.open("rb") as file:
        found = _find_seal(file)
    return found is not None and found[0][1] == found[1]


def _find_seal(file: BinaryIO) -> tuple[re.Match[bytes], bytes] | None:
    """Return the seal in a file and the checksum that belongs in it, or None if it has none."""
    if not (seal := _SEAL.search(head := file.read(_HEAD_BYTES))):
        return None
    digest = xxhash.xxh3_128(head[: seal.start()] + BLANK_SEAL.encode() + head[seal.end() :])
    while piece := file.read(_READ_BYTES):
        digest.update(piece)
    return seal, digest.hexdigest().encode()
