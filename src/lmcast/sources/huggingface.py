"""A checkpoint in the Hugging Face layout, from a folder or from the hub."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lmcast.errors import SourceError
from lmcast.files import read_json
from lmcast.sources.checkpoint import Checkpoint, StoredTensor
from lmcast.sources.safetensors import open_safetensors
from lmcast.sources.tokenizer import TOKENIZER_FILES, read_tokenizer

_INDEX = "model.safetensors.index.json"
_WEIGHTS = "model.safetensors"
_CONFIG_FILES = ("config.json", "generation_config.json")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_SMALL_FILES = (*_CONFIG_FILES, *_PROCESSOR_FILES, _INDEX, *TOKENIZER_FILES)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def open_huggingface(source: str | Path, small_files: Sequence[str] = _SMALL_FILES) -> Checkpoint:
    path = Path(source).expanduser()
    if path.is_dir() and str(source):
        return _open_folder(path, str(path.resolve()), None, lambda names: None)
    if path.exists():
        raise SourceError(
            f"{path} is a file; give the folder that holds config.json and the weights"
        )
    if isinstance(source, Path) or not _HUB_ID.fullmatch(source):
        raise SourceError(f"there is no folder {str(source)!r}, and it is not a Hugging Face id")
    folder = _download(source, None, small_files)
    return _open_folder(
        folder, source, folder.name, lambda names: _download(source, folder.name, names)
    )


def open_outline(source: str | Path) -> Checkpoint:
    """A source or a config file, to be planned. Weights are used only if they are at hand."""
    path = Path(source).expanduser()
    if path.is_file() or (path.suffix == ".json" and not path.is_dir()):
        config = read_json(path, SourceError)
        return Checkpoint(str(path.resolve()), None, "", config, None, (), lambda: None)
    checkpoint = open_huggingface(source, (*_CONFIG_FILES, *_PROCESSOR_FILES))
    try:
        tensors = checkpoint.tensors if path.is_dir() else None
    except SourceError:
        tensors = None
    return replace(checkpoint, open_tensors=lambda: tensors)


def _open_folder(
    folder: Path, name: str, revision: str | None, fetch: Callable[[Sequence[str]], object]
) -> Checkpoint:
    if not (folder / "config.json").exists():
        raise SourceError(f"{name} has no config.json, so it is neither a checkpoint nor a bundle")
    config = read_json(folder / "config.json", SourceError)
    tokenizer = read_tokenizer(folder)

    end_tokens = [id for file in _CONFIG_FILES for id in _end_tokens(folder / file)]
    if tokenizer:
        texts = (tokenizer.special_tokens.get(role) for role in ("eos_token", "eot_token"))
        end_tokens += [
            id for text in texts if text and (id := tokenizer.token_id(text)) is not None
        ]

    def open_tensors() -> Mapping[str, StoredTensor]:
        names = _weight_files(folder)
        if not all((folder / name).exists() for name in names):
            fetch(names)
        return _read_weights(folder, names)

    files = (path for path in sorted(folder.iterdir()) if path.is_file())
    stamps = [(p.name, p.stat().st_size, p.stat().st_mtime_ns) for p in files if _is_read(p.name)]
    fingerprint = revision or repr(stamps)
    ends = tuple(sorted(set(end_tokens)))
    return Checkpoint(
        name, revision, fingerprint, config, tokenizer, ends, open_tensors, _processor(folder)
    )


def _processor(folder: Path) -> dict[str, Any]:
    """Newer checkpoints nest the image processor's settings in the processor's."""
    older, newer = (
        read_json(p, SourceError) if (p := folder / name).exists() else {}
        for name in _PROCESSOR_FILES
    )
    nested = newer.get("image_processor")
    settings = newer | (nested if isinstance(nested, dict) else older)
    return {name: value for name, value in settings.items() if value is not None}


def _is_read(name: str) -> bool:
    return name in _SMALL_FILES or name.endswith(".safetensors")


def _end_tokens(path: Path) -> list[int]:
    outer = read_json(path, SourceError) if path.exists() else {}
    parts = (part for part in (outer, outer.get("text_config")) if isinstance(part, dict))
    found = (part.get("eos_token_id") for part in parts)
    ids = [id for x in found for id in (x if isinstance(x, list) else [x]) if id is not None]
    if not all(isinstance(id, int) for id in ids):
        raise SourceError(f"in {path}, eos_token_id must be a token id or a list of them")
    return ids


def _weight_files(folder: Path) -> list[str]:
    if (folder / _WEIGHTS).exists() or not (folder / _INDEX).exists():
        return [_WEIGHTS]
    files = read_json(folder / _INDEX, SourceError).get("weight_map")
    names = list(files.values()) if isinstance(files, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise SourceError(f"{folder / _INDEX} needs a weight_map that names files beside it")
    return sorted(set(names))


def _read_weights(folder: Path, names: Sequence[str]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for name in names:
        if not (folder / name).is_file():
            raise SourceError(f"the weight file {folder / name} is missing{_hint(folder, name)}")
        shard = open_safetensors(folder / name)
        if twice := shard.keys() & tensors.keys():
            raise SourceError(f"{min(twice)} is in {name} and in another weight file too")
        tensors |= shard
    return tensors


def _hint(folder: Path, name: str) -> str:
    if name == _WEIGHTS and any(folder.glob("model-*.safetensors")):
        return f", and so is {_INDEX}, which lists its shards"
    if name == _WEIGHTS and any(folder.glob("pytorch_model*.bin")):
        return ". The .bin files are pickles, which lmcast never loads; convert them to safetensors"
    return "; download it again"


def _download(repository: str, revision: str | None, names: Sequence[str]) -> Path:
    # Imported here because it is slow to import, and a folder needs none of it.
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **{**keywords, "disable": True})  # type: ignore[no-untyped-call]

    bar = None if revision else Silent  # only weights are fetched by revision
    try:
        return Path(
            snapshot_download(
                repository, revision=revision, allow_patterns=list(names), tqdm_class=bar
            )
        )
    except errors.GatedRepoError as cause:
        raise SourceError(
            f"{repository} is gated; accept its terms on huggingface.co, and run `hf auth login`"
        ) from cause
    except Exception as cause:  # the hub's client passes on its HTTP library's errors too
        reason = str(cause).strip().partition("\n")[0]
        raise SourceError(
            f"there is no folder {repository}, and fetching it from Hugging Face failed: {reason}"
        ) from cause
