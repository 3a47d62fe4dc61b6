"""Publishes a bundle, which appears whole or not at all, and replaces nothing but a bundle."""

import contextlib
import ctypes
import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from lmcast.bundle import manifest as entries
from lmcast.bundle.configs import (
    GENERATION_CONFIG,
    MODEL_CONFIG,
    PROCESSOR_CONFIG,
    TOKENIZER_CONFIG,
)
from lmcast.bundle.index import INDEX_FILE
from lmcast.bundle.manifest import MANIFEST_FILE, RECIPE_FILE, File, rank_folder
from lmcast.bundle.read import read_manifest
from lmcast.errors import BundleError, UsageError
from lmcast.files import checksum_of
from lmcast.outputs.drafts import drafting, sync
from lmcast.outputs.privacy import restrict

# What file browsers leave in a folder that they have shown.
_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}

# How a bundle and its files are known if its manifest cannot be read.
_MANIFEST_START = f'{{"format": "{entries.FORMAT}"'.encode()
_LIBRARY = re.compile(r"\w+-\w+-[0-9a-f]{12}\.(so|dylib|dll)")
_LINKED = re.compile(r"(lib)?lmcast(-\w+)?\.(so|dylib|dll)")
_USUAL_FILES = {
    *(MANIFEST_FILE, entries.WEIGHTS_FILE, entries.TOKENIZER_FILE, entries.TEMPLATE_FILE),
    *(entries.HEADER_FILE, entries.NATIVE_FILE, entries.DEVICE_WEIGHTS, entries.DEVICE_PROGRAMS),
    *(INDEX_FILE, MODEL_CONFIG, PROCESSOR_CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG),
}


@contextlib.contextmanager
def publishing(destination: Path, recipe: Path | None, inputs: Sequence[Path]) -> Iterator[Path]:
    """Yield an empty folder beside `destination`, which takes its place if the block succeeds.

    Its permissions are then no wider than those of the `inputs` that it was made from.
    """
    destination = destination.resolve()
    check_bundle_destination(destination, recipe)
    with drafting(destination.parent) as draft:
        yield draft
        restrict(draft, inputs, destination)
        for path in (*draft.rglob("*"), draft):
            sync(path)
        check_bundle_destination(destination, recipe)
        _replace(draft, destination)


def check_bundle_destination(destination: Path, recipe: Path | None) -> None:
    """Raise UsageError if writing a bundle to `destination` would destroy a user's files.

    It may be missing, empty, or an old bundle with nothing added. An edited recipe may be in it
    only if that is the `recipe` in use, which the new bundle keeps.
    """
    if not destination.exists():
        return
    if not destination.is_dir():
        raise UsageError(f"{destination} is a file, not a bundle; choose another output folder")
    if not (foreign := foreign_file(destination, recipe)):
        return
    if foreign == destination:
        raise UsageError(
            f"{destination} exists and is not a bundle, so it is left alone; "
            "choose another output folder, or remove this one yourself"
        )
    raise UsageError(
        f"{destination} holds {foreign.relative_to(destination)}, which is edited or not part of "
        "the bundle, and would be lost; move it away, or choose another output folder"
    )


def foreign_file(folder: Path, recipe: Path | None = None) -> Path | None:
    """Return a path in a bundle's folder that lmcast did not write, or the folder if it is none."""
    if not (names := {path.name for path in folder.iterdir()} - _LITTER):
        return None
    try:
        files, shard = (manifest := read_manifest(folder))["files"], manifest.get("shard")
        ranks = [rank_folder(rank) for rank in range(1, len(shard["ranks"]) if shard else 0)]
        own = {MANIFEST_FILE, *files, *ranks}
        if RECIPE_FILE in names & own and not holds_recipe(folder, recipe):
            is_edited = describe(folder / RECIPE_FILE).plain() != files[RECIPE_FILE]
            own -= {RECIPE_FILE} if is_edited else set()
    except (BundleError, KeyError, TypeError):
        if not _is_cut_short(folder / MANIFEST_FILE) or not any(map(_LIBRARY.fullmatch, names)):
            return folder
        ranks, own = [], {*_USUAL_FILES, *filter(_LIBRARY.fullmatch, names)}
        own |= {*filter(_LINKED.fullmatch, names)}
        own |= {RECIPE_FILE} if holds_recipe(folder, recipe) else set()
    inner = (foreign_file(folder / rank) for rank in ranks if (folder / rank).is_dir())
    return next(filter(None, (*inner, *(folder / name for name in sorted(names - own)))), None)


def _is_cut_short(manifest: Path) -> bool:
    """Return whether a file begins as lmcast's manifests do, for as far as it goes."""
    with contextlib.suppress(OSError), manifest.open("rb") as file:
        return _MANIFEST_START.startswith(file.read(len(_MANIFEST_START)))
    return False


def holds_recipe(folder: Path, recipe: Path | None) -> bool:
    """Return whether `recipe` is the recipe file of the bundle in a folder."""
    return recipe is not None and recipe.resolve() == (folder / RECIPE_FILE).resolve()


def describe(path: Path) -> File:
    """Return a file's entry for the manifest."""
    return File(size=path.stat().st_size, xxh3=checksum_of(path))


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
    sync(destination.parent)


def _exchange(a: Path, b: Path) -> bool:
    """Swap two folders atomically. Return False if the system or the file system cannot."""
    at_cwd, rename_exchange = -100, 2
    renameat2 = sys.platform == "linux" and getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(renameat2 and renameat2(at_cwd, bytes(a), at_cwd, bytes(b), rename_exchange) == 0)
