"""Finds the mmproj file, among those beside a model, that holds the model's image tower."""

import warnings
from collections.abc import Iterable
from pathlib import Path

from lmcast.errors import SourceError
from lmcast.sources.gguf.file import File, read_file
from lmcast.sources.gguf.readers import Readers, TowerReader
from lmcast.sources.names import model_label

# The parts of a header that say which model a file was made from.
_IDENTITY = ("name", "basename", "finetune", "version", "base_model.0.repo_url")


def projector_of(file: File) -> str:
    """Return the projector type of a tower's file. In Ollama's files it is the architecture."""
    if file.architecture != "clip":
        return file.architecture
    return file.get("clip.vision.projector_type", str, file.get("clip.projector_type", str, ""))


def reader_for(tower: File, model: File, readers: Readers) -> TowerReader | None:
    """Return the reader of a tower, or None if it has none or suits another architecture."""
    return readers.towers.get((projector_of(tower), model.architecture))


def tower_among(paths: Iterable[Path], model: File, readers: Readers) -> File | None:
    """Return the smallest mmproj that suits the model, unless it seems to be for another one."""
    model_path, width = model.paths[0], model.get(f"{model.architecture}.embedding_length", int)
    found = (path for path in paths if path.is_file())
    labels = "", model_label(model_path.name)
    named = (path for path in found if path != model_path and model_label(path.name) in labels)
    doubts = []
    for path in sorted(
        named, key=lambda path: (not model_label(path.name), path.stat().st_size, path)
    ):
        try:
            tower = read_file(path)
        except SourceError as error:
            doubts.append(str(error))
            continue
        suits = reader_for(tower, model, readers)
        if suits and tower.get("clip.vision.projection_dim", int, width) == width:
            if not (doubt := _doubt(model, tower)):
                return tower
            doubts.append(f"{path.name} {doubt}; if it is this model's, give it with --mmproj")
    for doubt in doubts:
        warnings.warn(f"the image tower is left out: {doubt}", stacklevel=1)
    return None


def _doubt(model: File, tower: File) -> str | None:
    """Return a reason to think that a tower of the right shape is another model's, if any.

    The tower of a fine-tune, for example, has the same shape as that of its base model.
    """
    agrees = False
    for key in _IDENTITY:
        ours, theirs = (file.get(f"general.{key}", str, "") for file in (model, tower))
        if model_label(ours) and model_label(theirs):
            if model_label(ours) != model_label(theirs):
                return f"was made for {theirs!r:.80}, and the model is {ours!r:.80}"
            agrees |= key == "name"
    model_path, name = model.paths[0], tower.get("general.name", str, "")
    tower_labels = {model_label(tower.paths[0].name), model_label(name)} - {""}
    if agrees or model_label(model_path.name) in tower_labels:
        return None
    if model_label(name):
        return f"was made for {name!r:.80}"
    return "names no model, and the folder holds several" if _has_neighbours(model_path) else None


def _has_neighbours(model: Path) -> bool:
    """Return whether the folder holds another model, and not just this one in other types."""
    others = (path.name for path in model.parent.glob("*.gguf") if "mmproj" not in path.name)
    return any(model_label(name) != model_label(model.name) for name in others)
