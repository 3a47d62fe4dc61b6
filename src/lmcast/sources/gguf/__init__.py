"""A GGUF file as a checkpoint, with its splits and its `mmproj`."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lmcast.errors import SourceError
from lmcast.sources.checkpoint import Checkpoint
from lmcast.sources.gguf.chat import end_tokens
from lmcast.sources.gguf.config import ROPE_TENSORS, text_config
from lmcast.sources.gguf.corrections import TOWER_PREFIXES, corrected
from lmcast.sources.gguf.file import MAGIC, SPLIT, File, read_file
from lmcast.sources.gguf.pairing import tower_beside
from lmcast.sources.gguf.tensors import from_gguf
from lmcast.sources.gguf.vision import read_tower
from lmcast.sources.gguf.vocabulary import read_vocabulary


def find_gguf(path: Path) -> Path | None:
    """The file itself, whatever its name, or the one model in a folder that has no other source."""
    try:
        if path.is_file():
            with path.open("rb") as file:
                return path if path.suffix.lower() == ".gguf" or file.read(4) == MAGIC else None
        if path.suffix.lower() == ".gguf" and not path.exists():
            raise SourceError(f"there is no file {path}")
        if not path.is_dir() or any(path.glob("*.safetensors")) or any(path.glob("*.onnx")):
            return None
        files = sorted(file for file in path.glob("*.gguf") if "mmproj" not in file.name.lower())
    except OSError as cause:
        raise SourceError(f"cannot read {path}: {cause.strerror}") from cause
    models = {SPLIT.sub("", file.name): file for file in files}
    if len(models) > 1:
        names = ", ".join(file.name for file in models.values())
        raise SourceError(f"{path} holds several GGUF models; name one of {names}")
    return files[0] if files else None


def open_gguf(
    path: Path, mmproj: Path | None, read: Callable[[Path], File] = read_file
) -> Checkpoint:
    file = read(path)
    if file.get("general.type", str, "") in ("mmproj", "projector") or file.architecture == "clip":
        raise SourceError(f"{path} is an image tower; give the model, and this file with --mmproj")
    if file.get("general.type", str, "") == "adapter":
        raise SourceError(f"{path} is an adapter, and not a model; lmcast reads PEFT's adapters")
    file = corrected(file)
    config, tokenizer = text_config(file), read_vocabulary(file)
    own = {name: tensor for name, tensor in file.tensors.items() if name not in ROPE_TENSORS}
    tower = read(mmproj) if mmproj else tower_beside(file)
    if any(name.startswith(TOWER_PREFIXES) for name in own):  # Ollama keeps all in one file
        own = {name: tensor for name, tensor in own.items() if not name.startswith(TOWER_PREFIXES)}
        if not (tower := tower or (file if file.architecture == "mllama" else None)):
            warnings.warn(f"only the text model of {path.name} is used", stacklevel=1)
    tensors, processor = from_gguf(own, file.architecture, config), dict[str, Any]()
    if tower:
        config, processor, tower_tensors = read_tower(tower, file, config, tokenizer)
        tensors |= tower_tensors
    second = tower if tower is not file else None
    return Checkpoint(
        name=str(file.paths[0].absolute()),
        revision=None,
        config=config,
        tokenizer=tokenizer,
        end_tokens=end_tokens(file, tokenizer),
        open_tensors=lambda: tensors,
        weight_files=lambda: [*file.parts, *(second.parts if second else ())],
        suppressed_tokens=tuple(file.each("tokenizer.ggml.suppress_tokens", int, [])),
        processor=processor,
        config_name=f"the metadata of {path.name}",
        is_converted=True,
        original_name=file.get("general.name", str, ""),
        mmproj=str(second.paths[0].absolute()) if second else None,
    )
