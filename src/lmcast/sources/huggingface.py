"""Reads a checkpoint in the Hugging Face layout, from a folder or from the hub."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from lmcast.errors import SourceError
from lmcast.files import expanded
from lmcast.formats import Stored
from lmcast.sources import lora
from lmcast.sources.checkpoint import CONFIG_FILE, Checkpoint
from lmcast.sources.file import SourceFile
from lmcast.sources.folder import Folder
from lmcast.sources.packed import Packing, read_packing
from lmcast.sources.packed.gptq import Gptq
from lmcast.sources.pooling import with_pooling
from lmcast.sources.safetensors import TensorView, open_safetensors
from lmcast.sources.tokenizer import end_tokens, read_tokenizer
from lmcast.sources.tokenizer.classes import AutoTokenizerRules

GENERATION_FILE = "generation_config.json"
_INDEX = "model.safetensors.index.json"
_WEIGHTS = "model.safetensors"
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")


def open_huggingface(folder: Folder, with_tokenizer: bool, rules: AutoTokenizerRules) -> Checkpoint:
    """Open the checkpoint in a folder. The weights are not fetched until they are used.

    Without `with_tokenizer`, the tokenizer of a hub repository is not fetched.
    """
    if not folder.has(CONFIG_FILE):
        raise SourceError(
            f"{folder.name} has no config.json, so it is neither a checkpoint nor a bundle"
        )
    config = folder.json(CONFIG_FILE)
    _refuse_adapter(folder)
    reads_tokenizer = with_tokenizer or not folder.revision
    tokenizer = read_tokenizer(folder, config, rules) if reads_tokenizer else None
    packing = read_packing(folder, config)
    configs = {folder.path / n: folder.json(n) for n in (CONFIG_FILE, GENERATION_FILE)}
    processor = _processor(folder) if "vision_config" in config else {}

    @cache
    def weight_files() -> list[SourceFile]:
        return folder.files(_weight_names(folder, config, packing))

    @cache
    def weight_tags() -> list[tuple[str, str]]:
        return [(name, folder.tag_of(name)) for name in _weight_names(folder, config, packing)]

    def open_tensors() -> Mapping[str, Stored]:
        views = _read_weights(weight_files())
        return packing.unpacked(views) if packing else {k: v.stored() for k, v in views.items()}

    checkpoint = Checkpoint(
        name=folder.name,
        revision=folder.revision,
        config=config,
        tokenizer=tokenizer,
        end_tokens=end_tokens(configs, tokenizer),
        open_tensors=open_tensors,
        weight_files=weight_files,
        weight_tags=weight_tags,
        other_files=list(folder.used.values()),
        suppressed_tokens=_suppressed_tokens(folder),
        processor=processor,
        generation=configs[folder.path / GENERATION_FILE],
        is_converted=packing is not None,
        original_name=str(config.get("_name_or_path") or "") if packing else "",
    )
    return with_pooling(checkpoint, folder)


def holds_weights(folder: Folder) -> bool:
    """Return whether a folder has a whole model's weights, in any of their usual files."""
    return any(map(folder.has, (_WEIGHTS, _INDEX, *_PICKLES)))


def local_folder(source: str | Path) -> Folder:
    """Return the folder at a path, or raise SourceError."""
    path = expanded(source)
    if path.is_dir() and str(source):
        return Folder(path, str(path.resolve()))
    if path.exists():
        raise SourceError(
            f"{path} is a file, and not a GGUF; give the folder that holds config.json, "
            "or adapter_config.json"
        )
    raise SourceError(f"there is no folder {str(source)!r}, and it is not a Hugging Face id")


def _suppressed_tokens(folder: Folder) -> tuple[int, ...]:
    ids = folder.json(GENERATION_FILE).get("suppress_tokens") or []
    if not (isinstance(ids, list) and all(isinstance(id, int) for id in ids)):
        raise SourceError(
            f"in {folder.path / GENERATION_FILE}, suppress_tokens must be a list of token ids"
        )
    return tuple(ids)


def _processor(folder: Folder) -> dict[str, Any]:
    """Return the image processor's settings, which newer checkpoints nest in the processor's."""
    newer = folder.json("processor_config.json")
    nested = newer.get("image_processor")
    image = nested if isinstance(nested, dict) else folder.json("preprocessor_config.json")
    return {name: value for name, value in (newer | image).items() if value is not None}


def _refuse_adapter(folder: Folder) -> None:
    """Raise SourceError if an adapter lies beside the weights.

    Such a folder is ambiguous: `transformers` applies the adapter only if PEFT is installed.
    """
    if lora.holds_adapter(folder):
        raise SourceError(
            f"{folder.name} holds both a model and an adapter, and the weights may or may not "
            "include it; move the adapter's files to another folder, and if the weights lack it, "
            "compile that folder with this one as --base"
        )


def _weight_names(folder: Folder, config: Mapping[str, Any], packing: Packing | None) -> list[str]:
    """Return the names of the safetensors files that hold the weights, or raise SourceError."""
    if name := str(config.get("transformers_weights") or ""):
        if Path(name).name != name or not folder.has(name):
            raise SourceError(
                f"{folder.name} has no file {name!r:.80}, which transformers_weights in its "
                "config.json names"
            )
        return _shard_names(folder, name) if name.endswith(".index.json") else [name]
    if folder.has(_WEIGHTS):
        return [_WEIGHTS]
    if folder.has(_INDEX):
        return _shard_names(folder, _INDEX)
    if isinstance(packing, Gptq):
        usual = f"gptq_model-{packing.bits}bit-{packing.group_size}g.safetensors"
        found = [usual] if folder.has(usual) else folder.matching("gptq_model-*.safetensors")
        if len(found) == 1:
            return found
    if folder.matching("model-*.safetensors"):
        hint = f", and so is {_INDEX}, which lists its shards"
    elif folder.matching("pytorch_model*.bin") or any(map(folder.has, _PICKLES)):
        hint = (
            ". The .bin files are pickles, which lmcast never loads; convert them to "
            "safetensors, as `save_pretrained` in transformers does"
        )
    else:
        hint = "; it holds no weights that lmcast reads" if folder.revision else "; download it"
    raise SourceError(f"in {folder.name}, the weight file {_WEIGHTS} is missing{hint}")


def _shard_names(folder: Folder, index: str) -> list[str]:
    """Return the names of the weight files that an index lists, all of which must exist."""
    files = folder.json(index).get("weight_map")
    names = list(files.values()) if isinstance(files, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise SourceError(f"{folder.path / index} needs a weight_map that names files beside it")
    for name in (name for name in sorted(set(names)) if not folder.has(name)):
        raise SourceError(f"in {folder.name}, the weight file {name} is missing; download it again")
    return sorted(set(names))


def _read_weights(files: Sequence[SourceFile]) -> dict[str, TensorView]:
    tensors: dict[str, TensorView] = {}
    for file in files:
        shard = open_safetensors(file)
        if twice := shard.keys() & tensors.keys():
            raise SourceError(f"{min(twice)} is in {file.path.name} and in another weight file too")
        tensors |= shard
    return tensors
