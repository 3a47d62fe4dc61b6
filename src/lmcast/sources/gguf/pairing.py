"""Which `mmproj` file, of those beside a model, is that model's image tower."""

import re
import warnings
from pathlib import Path

from lmcast.errors import SourceError
from lmcast.sources.gguf.file import SPLIT, File, read_file
from lmcast.sources.gguf.vision import PROJECTORS, projector_of

# What the names of a model and of its mmproj need not share.
_NOISE = re.compile(
    r"mmproj|model|gguf|(?<![a-z0-9])(b?fp?16|fp?32|i?q\d(_[a-z0-9]{1,3}(?![a-z0-9]))*|ud)(?![a-z0-9])"
)

# The parts of a header that say which model a file was made from.
_IDENTITY = ("name", "basename", "finetune", "version", "base_model.0.repo_url")


def tower_beside(model: File) -> File | None:
    """The smallest mmproj that suits the model, and whose name and header point to no other."""
    own, width = model.paths[0], model.get(f"{model.architecture}.embedding_length", int)
    found = (path for path in own.parent.glob("*mmproj*.gguf") if path.is_file() and path != own)
    named = (path for path in found if _label(path.name) in ("", _label(own.name)))
    doubts = []
    for path in sorted(named, key=lambda path: (not _label(path.name), path.stat().st_size, path)):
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
        if _label(ours) and _label(theirs):
            if _label(ours) != _label(theirs):
                return f"was made for {theirs!r:.80}, and the model is {ours!r:.80}"
            agrees |= key == "name"
    own, name = model.paths[0], tower.get("general.name", str, "")
    if agrees or _label(own.name) in {_label(tower.paths[0].name), _label(name)} - {""}:
        return None
    if _label(name):
        return f"was made for {name!r:.80}"
    return "names no model, and the folder holds several" if _has_neighbours(own) else None


def _has_neighbours(model: Path) -> bool:
    """Whether the folder holds another model, and not just this one in other types."""
    others = (path.name for path in model.parent.glob("*.gguf") if "mmproj" not in path.name)
    return any(_label(name) != _label(model.name) for name in others)


def _label(name: str) -> str:
    return re.sub(r"[\W_]", "", _NOISE.sub("", SPLIT.sub("", name.lower())))
