"""The files that an output is made from."""

from dataclasses import dataclass
from pathlib import Path

from lmcast.compiler.options import Options
from lmcast.sources import Checkpoint
from lmcast.sources.file import SourceFile
from lmcast.sources.lora import open_adapter


@dataclass(frozen=True)
class Inputs:
    checkpoint: Checkpoint
    adapter_files: dict[str, list[SourceFile]]

    @classmethod
    def of(cls, checkpoint: Checkpoint, options: Options) -> "Inputs":
        adapters = {name: open_adapter(name, path) for name, path in options.lora.items()}
        return cls(checkpoint, {name: list(each.files) for name, each in adapters.items()})

    @property
    def fingerprint(self) -> object:
        """It changes whenever the content of one of the files does."""
        adapters = [(n, [f.digest for f in files]) for n, files in self.adapter_files.items()]
        return self.checkpoint.fingerprint, adapters

    @property
    def local_paths(self) -> list[Path]:
        """Those whose permissions say who may read the output."""
        adapters = (file.path for files in self.adapter_files.values() for file in files)
        return self.checkpoint.local_paths + [p for path in adapters for p in (path, path.parent)]

    def require_unchanged(self) -> None:
        """Comes last before an output is published, since each file was read at another time."""
        for files in (self.checkpoint.files, *self.adapter_files.values()):
            for file in files:
                file.require_unchanged()
