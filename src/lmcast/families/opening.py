"""Opens a source of any kind, such as a hub repository or a GGUF file, as a `Checkpoint`."""

import warnings
from dataclasses import replace
from pathlib import Path

from lmcast.bundle.read import looks_like_bundle
from lmcast.errors import SourceError, UsageError
from lmcast.families.merging import merged
from lmcast.families.registry import GENAI_MAPPINGS, GGUF_READERS, TOKENIZER_RULES
from lmcast.files import expanded, read_json
from lmcast.sources.checkpoint import Checkpoint
from lmcast.sources.fine_tune import base_name, is_fine_tune, with_own_files
from lmcast.sources.folder import Folder
from lmcast.sources.gguf import find_gguf, open_gguf
from lmcast.sources.gguf.repository import holds_only_gguf, open_repository
from lmcast.sources.hub_names import hub_name
from lmcast.sources.huggingface import local_folder, open_huggingface
from lmcast.sources.identity import is_same_model
from lmcast.sources.lora import open_adapter
from lmcast.sources.onnx import is_genai_folder, open_genai


def open_source(
    source: str | Path,
    mmproj: Path | None = None,
    base: str | None = None,
    whole: bool = True,
    revision: str | None = None,
) -> Checkpoint:
    """Open a folder, a GGUF file or a repository on the hub.

    An adapter is merged into `base`, or else into the model that its config names. If the
    checkpoint need not be `whole`, the hub is not asked for its tokenizer. A repository is read at
    the commit `revision` if that is still served, and else at its latest.
    """
    folder = _folder_of(source, revision)
    if folder and is_fine_tune(folder):
        return _open_fine_tune(folder, mmproj, base, whole)
    if base:
        raise UsageError(f"--base goes with a PEFT adapter's folder, and {source} is not one")
    return _open_model(source, folder, mmproj, whole)


def open_outline(
    source: str | Path, mmproj: Path | None = None, base: str | None = None
) -> Checkpoint:
    """Open a source, or just a config file, so that a compile can be planned.

    Weights are used only if they are on this machine already. Only a GGUF file, which has
    its config within it, and an adapter are downloaded.
    """
    path = expanded(source)
    if not path.is_dir() and (path.suffix == ".json" or _is_other_file(path)):
        config = read_json(path, SourceError)
        return Checkpoint(str(path.resolve()), None, config, None, (), lambda: None)
    checkpoint = open_source(source, mmproj, base, whole=False)
    try:
        has_weights = checkpoint.is_at_hand and (checkpoint.base or checkpoint).tensors
    except SourceError:
        has_weights = False
    if has_weights:
        return checkpoint
    bare = checkpoint.base and replace(checkpoint.base, weight_files=tuple)
    return replace(checkpoint, open_tensors=lambda: None, weight_files=tuple, base=bare)


def _folder_of(source: str | Path, revision: str | None) -> Folder | None:
    """Return the folder or the repository that a source names, or None if it names neither."""
    if name := hub_name(source):
        from lmcast.sources.hub import HubFolder  # the hub's client is slow to import

        return HubFolder(name, revision)
    return local_folder(source) if str(source) and expanded(source).is_dir() else None


def _open_model(
    source: str | Path, folder: Folder | None, mmproj: Path | None, whole: bool
) -> Checkpoint:
    """Open a source that is a whole model."""
    path, name = expanded(source), hub_name(source)
    if name and folder:
        if name.tag or holds_only_gguf(folder):
            return open_repository(folder, name.tag, GGUF_READERS, mmproj)
    elif str(source) and (file := find_gguf(path)):
        return open_gguf(file, mmproj, GGUF_READERS)
    if mmproj:
        raise UsageError(f"--mmproj goes with a GGUF file, and {source} is not one")
    if str(source) and is_genai_folder(path):
        return open_genai(path, GENAI_MAPPINGS, TOKENIZER_RULES)
    return open_huggingface(folder or local_folder(source), whole, TOKENIZER_RULES)


def _open_fine_tune(
    folder: Folder, mmproj: Path | None, given: str | None, whole: bool
) -> Checkpoint:
    """Open an adapter, merged into the `given` base or else into its own."""
    adapter = open_adapter(folder.name, folder)
    named = adapter.config.base_model_name_or_path
    source = given or base_name(folder, adapter.config)
    if looks_like_bundle(expanded(source)):
        raise UsageError(
            f"{source} is a bundle, and an adapter is merged before quantising; give the bundle's "
            "source as --base, or add the adapter to the bundle unmerged, with --lora"
        )
    try:
        base = _open_model(source, _folder_of(source, None), mmproj, whole)
    except SourceError as cause:
        raise type(cause)(
            f"the base model of {folder.name} cannot be used: {cause}"
            + "; give that model, or its float original, with --base" * (not given)
        ) from cause
    if given and named and not is_same_model(replace(base, open_tensors=lambda: None), named):
        message = f"the adapter was trained on {named}, and is merged into {base.name}"
        warnings.warn(message, stacklevel=1)
    if base.is_converted:
        warnings.warn(
            f"{base.name} is converted or quantised already, and the merged matrices are rounded "
            "again; its float original, as --base, gives a better model",
            stacklevel=1,
        )
    return with_own_files(merged(base, adapter, folder.name), folder, adapter, TOKENIZER_RULES)


def _is_other_file(path: Path) -> bool:
    """Return whether the path exists, and is neither an ONNX nor a GGUF model."""
    return path.exists() and path.suffix != ".onnx" and not find_gguf(path)
