"""Tells whether a name refers to a checkpoint's model, or to a mirror or quantised copy of it."""

import contextlib
import re
from pathlib import Path

import numpy as np

from lmcast.errors import SourceError
from lmcast.formats import Array, Grouped, Stored
from lmcast.sources.checkpoint import CONFIG_FILE, Checkpoint
from lmcast.sources.huggingface import local_folder, open_huggingface
from lmcast.sources.names import model_label

# The names that trainers give to folders. One identifies nothing without the folder above it.
_TRAINERS_FOLDER = re.compile(r"(checkpoint|step|epoch|final|best|last|merged|outputs?|base)\d*")

# Rounding to bfloat16 moves a value by at most 2^-8 of itself. Rounding to float16 moves a tiny
# (subnormal) value by at most 2^-25.
_RELATIVE, _ABSOLUTE = 2.0**-8, 2.0**-25


def is_same_model(checkpoint: Checkpoint, name: str) -> bool:
    """Return whether `name`, a hub id or a path, refers to the same model as a checkpoint.

    The weights are compared if both are at hand as floats, and otherwise the names are.
    """
    with contextlib.suppress(SourceError, OSError, ValueError):
        if (verdict := _has_weights_of(checkpoint, Path(name))) is not None:
            return verdict
    if checkpoint.quantised and Path(name).name == checkpoint.name and not Path(name).exists():
        return True  # a bundle knows only the last part of its source's path
    return bool(_labels(name) & (_labels(checkpoint.name) | _labels(checkpoint.original_name)))


def is_rounded_copy(matrix: Stored, original: Stored) -> bool:
    """Return whether a matrix differs from `original` by no more than rounding, row by row."""

    def is_near(found: Array, exact: Array) -> bool:
        allowed = _RELATIVE * _norms(exact) + _ABSOLUTE * exact.shape[1] ** 0.5
        if isinstance(matrix.format, Grouped):  # another quantiser may round less well than ours
            allowed += 2 * _norms(matrix.format.round(exact) - exact)
        return bool((_norms(found - exact) <= allowed).all())

    return (
        len(matrix.shape) == 2
        and matrix.shape == original.shape
        and all(is_near(matrix.read(rows), original.read(rows)) for rows in matrix.slabs())
    )


def _norms(rows: Array) -> Array:
    return np.asarray(np.linalg.norm(rows, axis=1))


def _has_weights_of(checkpoint: Checkpoint, folder: Path) -> bool | None:
    """Return whether a checkpoint has the same matrices as a folder, up to rounding.

    Return None if the two have no float matrices to compare. For weights that are quantised
    already, the digests of their source can tell only that it is the same.
    """
    if not (folder / CONFIG_FILE).is_file():
        return None
    other = open_huggingface(local_folder(folder), with_tokenizer=False, rules={})
    if other.name == checkpoint.name:
        return True
    if checkpoint.quantised and checkpoint.quantised.index.source.digests == other.digests:
        return True
    if checkpoint.is_converted or not checkpoint.tensors:
        return None
    ours, theirs = checkpoint.tensors, other.tensors or {}
    shared = [name for name in ours if name in theirs and len(ours[name].shape) == 2]
    if other.is_converted or not shared:
        return None
    return all(is_rounded_copy(ours[name], theirs[name]) for name in shared)


def _labels(name: str) -> set[str]:
    """Return the labels by which an id or a path may be known: its last part, and its last two.

    Some copies have the owner in their file's name, as in google_gemma-3-1b-it-Q8_0.gguf.
    """
    name = re.sub(r"[/\\]snapshots[/\\]\w+(?=[/\\]|$)", "", name)  # in the hub's cache
    parts = list(filter(None, map(model_label, re.split(r"[/\\]|--", name))))
    if not parts:
        return set()
    with_owner = "".join(parts[-2:])
    return {with_owner} if _TRAINERS_FOLDER.fullmatch(parts[-1]) else {with_owner, parts[-1]}
