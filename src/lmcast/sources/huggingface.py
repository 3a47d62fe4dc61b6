"""A checkpoint in the Hugging Face layout, from a folder or from the hub."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lmcast.errors import SourceError
from lmcast.files import expanded, read_json
from lmcast.formats import Stored
from lmcast.sources.checkpoint import Checkpoint, stamps
from lmcast.sources.packed import Packing, read_packing, unpacked
from lmcast.sources.safetensors import View, open_safetensors
from lmcast.sources.tokenizer import TOKENIZER_FILES, end_tokens, read_tokenizer

_INDEX = "model.safetensors.index.json"
_WEIGHTS = "model.safetensors"
_CONFIG_FILES = ("config.json", "generation_config.json")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_PACKING_FILES = ("quantize_config.json", "quant_config.json")
_OUTLINE_FILES = (*_CONFIG_FILES, *_PROCESSOR_FILES, *_PACKING_FILES)
_SMALL_FILES = (*_OUTLINE_FILES, _INDEX, *TOKENIZER_FILES)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def open_huggingface(source: str | Path, with_tokenizer: bool) -> Checkpoint:
    path = expanded(source)
    if path.is_dir() and str(source):
        return _open_folder(path, str(path.resolve()), None, lambda names: None)
    if path.exists():
        raise SourceError(
            f"{path} is a file, and not a GGUF; give the folder that holds config.json"
        )
    if isinstance(source, Path) or not _HUB_ID.fullmatch(source):
        raise SourceError(f"there is no folder {str(source)!r}, and it is not a Hugging Face id")
    folder = _download(source, None, _SMALL_FILES if with_tokenizer else _OUTLINE_FILES)
    return _open_folder(
        folder, source, folder.name, lambda names: _download(source, folder.name, names)
    )


def _open_folder(
    folder: Path, name: str, revision: str | None, fetch: Callable[[Sequence[str]], object]
) -> Checkpoint:
    if not (folder / "config.json").exists():
        raise SourceError(f"{name} has no config.json, so it is neither a checkpoint nor a bundle")
    config = read_json(folder / "config.json", SourceError)
    tokenizer, packing = read_tokenizer(folder), _packing(folder, config)
    configs = {p: read_json(p, SourceError) for n in _CONFIG_FILES if (p := folder / n).exists()}

    def open_tensors() -> Mapping[str, Stored]:
        names = _weight_files(folder, packing)
        if not all((folder / name).exists() for name in names):
            fetch(names)
        views = _read_weights(folder, names)
        return unpacked(views, packing) if packing else {k: v.stored() for k, v in views.items()}

    return Checkpoint(
        name=name,
        revision=revision,
        fingerprint=revision
        or stamps(p for p in folder.iterdir() if _is_read(p.name) and p.is_file()),
        config=config,
        tokenizer=tokenizer,
        end_tokens=end_tokens(configs, tokenizer),
        open_tensors=open_tensors,
        processor=_processor(folder),
        is_converted=packing is not None,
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


def _packing(folder: Path, config: dict[str, Any]) -> Packing | None:
    """It takes the settings out of the config, which then describes the float model."""
    if (fields := config.pop("quantization_config", None)) is not None:
        return read_packing(fields, "config.json's quantization_config")
    older = next((name for name in _PACKING_FILES if (folder / name).exists()), None)
    return read_packing(read_json(folder / older, SourceError), older) if older else None


def _weight_files(folder: Path, packing: Packing | None) -> list[str]:
    if packing and len(found := list(folder.glob("gptq_model-*.safetensors"))) == 1:
        return [found[0].name]
    if (folder / _WEIGHTS).exists() or not (folder / _INDEX).exists():
        return [_WEIGHTS]
    files = read_json(folder / _INDEX, SourceError).get("weight_map")
    names = list(files.values()) if isinstance(files, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise SourceError(f"{folder / _INDEX} needs a weight_map that names files beside it")
    return sorted(set(names))


def _read_weights(folder: Path, names: Sequence[str]) -> dict[str, View]:
    tensors: dict[str, View] = {}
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
