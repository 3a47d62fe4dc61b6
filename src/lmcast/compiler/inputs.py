"""The files that a compile or an export reads."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from lmcast.bundle.origin import Origin
from lmcast.compiler.options import Options
from lmcast.sources import Checkpoint
from lmcast.sources.file import SourceFile
from lmcast.sources.lora import open_adapter


@dataclass(frozen=True)
class Inputs:
    """A checkpoint, with the files of each of its LoRA adapters."""

    checkpoint: Checkpoint
    adapter_files: dict[str, list[SourceFile]]
    origin: Origin | None = None  # if the checkpoint is a bundle, what that was compiled from

    @classmethod
    def of(cls, checkpoint: Checkpoint, options: Options) -> "Inputs":
        return cls(checkpoint, adapter_files(options))

    @property
    def fingerprint(self) -> object:
        """A value that changes whenever the content of one of the files does."""
        adapters = [(n, [f.digest for f in files]) for n, files in self.adapter_files.items()]
        return self.checkpoint.fingerprint, adapters

    @property
    def local_paths(self) -> list[Path]:
        """The files and folders whose permissions decide who may read the output."""
        adapters = (file for files in self.adapter_files.values() for file in files)
        return self.checkpoint.local_paths + paths_of(adapters)

    def require_unchanged(self) -> None:
        """Raise an error if one of the files has changed since it was opened.

        Call this just before publishing an output, since each file was read at another time.
        """
        for files in (self.checkpoint.files, *self.adapter_files.values()):
            for file in files:
                file.require_unchanged()
        for packed in self.checkpoint.quantised.files if self.checkpoint.quantised else ():
            packed.require_unchanged()


def adapter_files(options: Options) -> dict[str, list[SourceFile]]:
    """Return the files of each `--lora` adapter, by its name."""
    return {name: list(open_adapter(name, path).files) for name, path in options.lora.items()}


def paths_of(files: Iterable[SourceFile]) -> list[Path]:
    """Return the paths of some files and of their folders."""
    return [path for file in files for path in (file.path, file.path.parent)]
