"""Opens a source of any kind, such as a hub repository or a GGUF file, as a `Checkpoint`."""

from dataclasses import replace
from pathlib import Path

from lmcast.errors import SourceError, UsageError
from lmcast.families.registry import GENAI_MAPPINGS, GGUF_READERS, TOKENIZER_RULES
from lmcast.files import expanded, read_json
from lmcast.sources.checkpoint import CONFIG_FILE, Checkpoint
from lmcast.sources.gguf import find_gguf, open_gguf
from lmcast.sources.gguf.repository import holds_only_gguf, open_repository
from lmcast.sources.hub_names import hub_name
from lmcast.sources.huggingface import local_folder, open_huggingface
from lmcast.sources.onnx import is_genai_folder, open_genai


def open_source(
    source: str | Path, mmproj: Path | None = None, whole: bool = True, revision: str | None = None
) -> Checkpoint:
    """Open a folder, a GGUF file or a repository on the hub.

    If the checkpoint need not be `whole`, the hub is not asked for its tokenizer. A repository is
    read at the commit `revision` if that is still served, and else at its latest.
    """
    path, folder = expanded(source), None
    if name := hub_name(source):
        from lmcast.sources.hub import HubFolder  # the hub's client is slow to import

        folder = HubFolder(name, revision)
        if name.tag or holds_only_gguf(folder):
            return open_repository(folder, name.tag, GGUF_READERS, mmproj)
    elif str(source) and (file := find_gguf(path)):
        return open_gguf(file, mmproj, GGUF_READERS)
    if mmproj:
        raise UsageError(f"--mmproj goes with a GGUF file, and {source} is not one")
    if str(source) and is_genai_folder(path):
        return open_genai(path, GENAI_MAPPINGS, TOKENIZER_RULES)
    return open_huggingface(folder or local_folder(source), whole, TOKENIZER_RULES)


def open_outline(source: str | Path, mmproj: Path | None = None) -> Checkpoint:
    """Open a source, or just a config file, so that a compile can be planned.

    Weights are used only if they are on this machine already. Only a GGUF file, which has
    its config within it, is downloaded.
    """
    path = expanded(source)
    if not path.is_dir() and (path.suffix == ".json" or _is_other_file(path)):
        config = read_json(path, SourceError)
        return Checkpoint(str(path.resolve()), None, config, None, (), lambda: None)
    checkpoint = open_source(source, mmproj, whole=False)
    try:
        tensors = (
            checkpoint.tensors if path.exists() or checkpoint.config_name != CONFIG_FILE else None
        )
    except SourceError:
        tensors = None
    if tensors is None:
        checkpoint = replace(checkpoint, weight_files=tuple)
    return replace(checkpoint, open_tensors=lambda: tensors)


def _is_other_file(path: Path) -> bool:
    """Return whether the path exists, and is neither an ONNX nor a GGUF model."""
    return path.exists() and path.suffix != ".onnx" and not find_gguf(path)
