"""Chooses one model among the GGUF files of a repository on the hub, and opens it."""

import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from lmcast.errors import SourceError
from lmcast.sources.checkpoint import Checkpoint, digests
from lmcast.sources.folder import Folder
from lmcast.sources.gguf import open_gguf
from lmcast.sources.gguf.file import SPLIT
from lmcast.sources.gguf.readers import Readers
from lmcast.sources.names import model_label

# With no tag, the first of these that a repository has is taken. Ollama's default is the same.
_PREFERRED = "Q4_K_M Q4_K_S Q4_K_XL IQ4_XS IQ4_NL Q4_0 MXFP4 Q5_K_M".split()  # noqa: SIM905
_PREFERRED_TOWERS = "F16", "BF16", "Q8_0"
_TYPE = re.compile(
    r"(?<![a-z0-9])(?:[it]?q\d(?:_[a-z0-9]+)*|b?f\d\d|(?:mx|nv)fp4(?:_moe)?)\b", re.I
)
_NOT_A_MODEL = re.compile(r"mmproj|(^|[._-])imatrix\.gguf$|^mtp[_-]", re.I)


def holds_only_gguf(folder: Folder) -> bool:
    """Return whether a repository's weights are GGUF files. It may have a config.json as well."""
    return bool(folder.matching("*.gguf")) and not folder.matching("*.safetensors")


def open_repository(
    folder: Folder, tag: str | None, readers: Readers, mmproj: Path | None
) -> Checkpoint:
    """Download the model that a tag names, with its parts and its tower, and open it."""
    if not folder.is_listed:
        raise SourceError(
            f"the files of {folder.name} cannot be listed, so its GGUF files are not known; "
            "fetch one with `hf download`, and give its path"
        )
    files, models = folder.matching("*.gguf"), dict[str, list[str]]()
    for file in (file for file in files if not _NOT_A_MODEL.search(PurePosixPath(file).name)):
        models.setdefault(SPLIT.sub("", file), []).append(file)
    chosen = _chosen(folder.name, list(models), None if tag == "latest" else tag)
    towers = [] if mmproj else _towers_for(chosen, files)
    first, *others = folder.files([*models[chosen], *towers])
    found = [file.path for file in others[len(others) - len(towers) :]]
    checkpoint = open_gguf(first.path, mmproj, readers, towers=found)
    return replace(
        checkpoint,
        name=f"{folder.name}:{_tag_of(chosen, list(models))}",
        revision=folder.revision,
        weight_tags=lambda: digests(checkpoint.weight_files()),
    )


def _chosen(repository: str, models: list[str], tag: str | None) -> str:
    if not models:
        raise SourceError(f"{repository} has no GGUF model; leave out the tag after its name")
    tags = ", ".join(_tag_of(model, models) for model in models)
    if tag:
        if len(found := _tagged(models, tag)) != 1:
            count = "several GGUF files" if found else "no GGUF file"
            raise SourceError(f"{repository} has {count} for the tag {tag}; give one of: {tags}")
        return found[0]
    chosen = _preferred(models, _PREFERRED)
    others = f"; for another, add a colon and one of: {tags}" * (len(models) > 1)
    warnings.warn(f"{repository} holds GGUF files, and {chosen} is taken{others}", stacklevel=1)
    return chosen


def _tagged(files: list[str], tag: str) -> list[str]:
    """Return the files that a tag names: as their path, or else as whole words of that.

    Unsloth's files have `UD-` before their type, so they count only if no other does.
    """
    tag = SPLIT.sub("", tag)
    word = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", re.I)
    found = [file for file in files if file == tag] or list(filter(word.search, files))
    found = [file for file in found if _type_of(file) == tag.upper()] or found
    return [file for file in found if f"ud-{tag}".lower() not in file.lower()] or found


def _preferred(files: list[str], types: Sequence[str]) -> str:
    """Return a file of the first of some types that any has, or else the one nearest to 4 bits."""

    def rank(file: str) -> tuple[int, float, bool]:
        type = _type_of(file)
        bits = int(found[0]) if (found := re.search(r"\d+", type)) else math.inf
        distance = 2 * (4 - bits) if bits < 4 else bits - 4  # too few bits cost more than too many
        return [*types, type].index(type), distance, "ud-" in file.lower()

    return min(files, key=rank)


def _type_of(file: str) -> str:
    """Return a file's type, which is the last that its name has, or "" if that has none."""
    return "".join(_TYPE.findall(PurePosixPath(file).name)[-1:]).upper()


def _tag_of(model: str, models: list[str]) -> str:
    """Return the shortest usual tag that names only this model."""
    own = _type_of(model)
    tags = (own, f"UD-{own}") if own else ()
    return next((tag for tag in tags if _tagged(models, tag) == [model]), model)


def _towers_for(model: str, files: list[str]) -> list[str]:
    """Return the one `mmproj` to download for a model, or none."""
    labels = "", model_label(PurePosixPath(model).name)
    names = {file: PurePosixPath(file).name for file in files}
    towers = [f for f, name in names.items() if "mmproj" in name and model_label(name) in labels]
    others = {model_label(name) for name in names.values() if "mmproj" not in name} - {labels[1]}
    if not (towers or others):  # in a repository of one model, a tower of any name is that one's
        towers = [file for file, name in names.items() if "mmproj" in name]
    return [_preferred(towers, _PREFERRED_TOWERS)] if towers else []
