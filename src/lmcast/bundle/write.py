"""Publishing a bundle: it appears whole or not at all, and replaces nothing but a bundle."""

import contextlib
import ctypes
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock
import xxhash

from lmcast.bundle.manifest import MANIFEST_FILE, RECIPE_FILE, File, rank_folder
from lmcast.bundle.read import read_manifest
from lmcast.errors import BundleError, UsageError

_DRAFTS = ".lmcast-draft-"

# What file browsers leave in a folder that they have shown.
_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


@contextlib.contextmanager
def publishing(destination: Path, recipe: Path | None = None) -> Iterator[Path]:
    """Gives an empty folder beside `destination`, which takes its place if the block succeeds."""
    destination = destination.resolve()
    check_destination(destination, recipe)
    destination.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_drafts(destination.parent)
    draft = Path(tempfile.mkdtemp(prefix=_DRAFTS, dir=destination.parent))
    try:
        with filelock.FileLock(draft / "lock"):
            (draft / "new").mkdir()
            yield draft / "new"
            for path in (*(draft / "new").rglob("*"), draft / "new"):
                _sync(path)
            check_destination(destination, recipe)
            _replace(draft / "new", destination)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def check_destination(destination: Path, recipe: Path | None) -> None:
    """An edited recipe may be in it only if that is the one in use, which the new bundle keeps."""
    if not destination.exists():
        return
    if not destination.is_dir():
        raise UsageError(f"{destination} is a file, not a bundle; choose another output folder")
    names = {path.name for path in destination.iterdir()} - _LITTER
    if not names:
        return
    try:
        files, shard = (manifest := read_manifest(destination))["files"], manifest.get("shard")
        ranks = [rank_folder(rank) for rank in range(1, len(shard["ranks"]) if shard else 0)]
        own = {MANIFEST_FILE, *files, *ranks}
        if RECIPE_FILE in names & own and not holds_recipe(destination, recipe):
            is_edited = describe(destination / RECIPE_FILE).plain() != files[RECIPE_FILE]
            own -= {RECIPE_FILE} if is_edited else set()
    except (BundleError, KeyError, TypeError):
        raise UsageError(
            f"{destination} exists and is not a bundle, so it is left alone; "
            "choose another output folder, or remove this one yourself"
        ) from None
    for rank in ranks:
        check_destination(destination / rank, None)
    if foreign := sorted(names - own):
        raise UsageError(
            f"{destination} holds {foreign[0]}, which is edited or not part of the bundle, and "
            "would be lost; move it away, or choose another output folder"
        )


def holds_recipe(folder: Path, recipe: Path | None) -> bool:
    return recipe is not None and recipe.resolve() == (folder / RECIPE_FILE).resolve()


def describe(path: Path) -> File:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return File(size=path.stat().st_size, xxh3=digest.hexdigest())


def _replace(new: Path, destination: Path) -> None:
    if not destination.exists():
        new.rename(destination)
    elif not _exchange(new, destination):
        old = destination.rename(destination.with_name(f"{destination.name}.old-{os.getpid()}"))
        try:
            new.rename(destination)
        except BaseException:
            old.rename(destination)
            raise
        shutil.rmtree(old, ignore_errors=True)
    _sync(destination.parent)


def _exchange(a: Path, b: Path) -> bool:
    """Swap two folders in one step, where the system and the file system can."""
    at_cwd, rename_exchange = -100, 2
    renameat2 = sys.platform == "linux" and getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(renameat2 and renameat2(at_cwd, bytes(a), at_cwd, bytes(b), rename_exchange) == 0)


def _remove_abandoned_drafts(parent: Path) -> None:
    """A compile that was killed leaves its draft behind, and no longer holds the lock in it."""
    for new in parent.glob(f"{_DRAFTS}*/new"):
        with contextlib.suppress(OSError), filelock.FileLock(new.parent / "lock", timeout=0):
            shutil.rmtree(new.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
