"""Which `mmproj` file, of those beside a model, is that model's image tower."""

import warnings
from pathlib import Path

from lmcast.errors import SourceError
from lmcast.sources.gguf.file import File, read_file
from lmcast.sources.gguf.vision import PROJECTORS, projector_of
from lmcast.sources.names import model_label

# The parts of a header that say which model a file was made from.
_IDENTITY = ("name", "basename", "finetune", "version", "base_model.0.repo_url")


def tower_beside(model: File) -> File | None:
    """The smallest mmproj that suits the model, and whose name and header point to no other."""
    own, width = model.paths[0], model.get(f"{model.architecture}.embedding_length", int)
    found = (path for path in own.parent.glob("*mmproj*.gguf") if path.is_file() and path != own)
    named = (path for path in found if model_label(path.name) in ("", model_label(own.name)))
    doubts = []
    for path in sorted(
        named, key=lambda path: (not model_label(path.name), path.stat().st_size, path)
    ):
        try:
            tower = read_file(path)
        except SourceError as error:
            doubts.append(str(error))
            continue
        suits = PROJECTORS.get(projector_of(tower)) == model.architecture
        if suits and tower.get("clip.vision.projection_dim", int, width) == width:
            if not (doubt := _doubt(model, tower)):
                return tower
            doubts.append(f"{path.name} {doubt}; if it is this model's, give it with --mmproj")
    for doubt in doubts:
        warnings.warn(f"the image tower is left out: {doubt}", stacklevel=1)
    return None


def _doubt(model: File, tower: File) -> str | None:
    """Why a tower of the right shape may be another model's, as a fine-tune's would be."""
    agrees = False
    for key in _IDENTITY:
        ours, theirs = (file.get(f"general.{key}", str, "") for file in (model, tower))
        if model_label(ours) and model_label(theirs):
            if model_label(ours) != model_label(theirs):
                return f"was made for {theirs!r:.80}, and the model is {ours!r:.80}"
            agrees |= key == "name"
    own, name = model.paths[0], tower.get("general.name", str, "")
    tower_labels = {model_label(tower.paths[0].name), model_label(name)} - {""}
    if agrees or model_label(own.name) in tower_labels:
        return None
    if model_label(name):
        return f"was made for {name!r:.80}"
    return "names no model, and the folder holds several" if _has_neighbours(own) else None


def _has_neighbours(model: Path) -> bool:
    """Whether the folder holds another model, and not just this one in other types."""
    others = (path.name for path in model.parent.glob("*.gguf") if "mmproj" not in path.name)
    return any(model_label(name) != model_label(model.name) for name in others)
