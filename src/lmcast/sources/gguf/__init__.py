"""Opens a GGUF file as a checkpoint, with its splits and the mmproj file of its image tower."""

import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from lmcast.errors import SourceError
from lmcast.sources.checkpoint import Checkpoint
from lmcast.sources.gguf.chat import end_tokens, sampling_of
from lmcast.sources.gguf.file import MAGIC, SPLIT, File, read_file
from lmcast.sources.gguf.pairing import projector_of, reader_for, tower_among
from lmcast.sources.gguf.pooling import read_pooling
from lmcast.sources.gguf.readers import Readers
from lmcast.sources.gguf.vocabulary import read_vocabulary

# The names of the towers' tensors, which Ollama keeps in one file with the text model.
OLLAMA_TOWER_PREFIXES = ("v.", "a.", "mm.", "model.vision_tower.")


def find_gguf(path: Path) -> Path | None:
    """Return the GGUF file that a path stands for, or None if it is another kind of source.

    The path is either the file, whatever its name, or a folder that holds one GGUF model and no
    other source.
    """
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
    path: Path,
    mmproj: Path | None,
    readers: Readers,
    read: Callable[[Path], File] = read_file,
    towers: Iterable[Path] | None = None,
) -> Checkpoint:
    """Open a model with the reader of its architecture.

    Without an `mmproj`, its tower is looked for among `towers`, which are by default the files
    beside it. `read` parses each file.
    """
    file = read(path)
    if file.get("general.type", str, "") in ("mmproj", "projector") or file.architecture == "clip":
        raise SourceError(f"{path} is an image tower; give the model, and this file with --mmproj")
    if file.get("general.type", str, "") == "adapter":
        raise SourceError(f"{path} is an adapter, and not a model; lmcast reads PEFT's adapters")
    if not (reader := readers.text.get(file.architecture)):
        file.fail(
            f"the architecture {file.architecture!r} is not supported; "
            f"lmcast reads: {', '.join(readers.text)}"
        )
    file = reader.corrected(file)
    config, tokenizer = reader.read_config(file), read_vocabulary(file, reader.tokenizer)
    stored = {n: t for n, t in file.tensors.items() if not n.startswith(OLLAMA_TOWER_PREFIXES)}
    tensors, processor = reader.read_tensors(stored, config), dict[str, Any]()
    towers = path.parent.glob("*mmproj*.gguf") if towers is None else towers
    tower = read(mmproj) if mmproj else tower_among(towers, file, readers)
    if not tower and len(stored) < len(file.tensors):
        tower = _tower_within(file, readers)
    if tower:
        if not (tower_reader := reader_for(tower, file, readers)):
            raise SourceError(
                f"{tower.paths[0]} holds a {projector_of(tower)!r} tower, which lmcast cannot use "
                f"with this {file.architecture} model; it reads these towers: "
                f"{', '.join(dict.fromkeys(projector for projector, _ in readers.towers))}"
            )
        config, processor, tower_tensors = tower_reader.read(
            tower, file.architecture, config, tokenizer
        )
        tensors |= tower_tensors
    mmproj_file = tower if tower is not file else None
    return Checkpoint(
        name=str(file.paths[0].absolute()),
        revision=None,
        config=config,
        tokenizer=tokenizer,
        end_tokens=end_tokens(file, tokenizer),
        open_tensors=lambda: tensors,
        weight_files=lambda: [*file.parts, *(mmproj_file.parts if mmproj_file else ())],
        suppressed_tokens=tuple(file.get_list("tokenizer.ggml.suppress_tokens", int, [])),
        processor=processor,
        config_name=f"the metadata of {path.name}",
        generation=sampling_of(file),
        pooling=read_pooling(file, tokenizer),
        is_converted=True,
        original_name=file.get("general.name", str, ""),
        mmproj=str(mmproj_file.paths[0].absolute()) if mmproj_file else None,
    )


def _tower_within(file: File, readers: Readers) -> File | None:
    """Return the model's file if the tower in it can be read, or else warn and return None."""
    if (reader := reader_for(file, file, readers)) and reader.in_model_file:
        return file
    warnings.warn(f"only the text model of {file.paths[0].name} is used", stacklevel=1)
    return None
