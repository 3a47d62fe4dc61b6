"""What every kind of source becomes. Names of tensors and config fields are Hugging Face's."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from lmcast.formats import Stored
from lmcast.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Checkpoint:
    name: str
    revision: str | None
    fingerprint: str  # changes whenever the files do
    config: Mapping[str, Any]
    tokenizer: Tokenizer | None
    end_tokens: tuple[int, ...]
    open_tensors: Callable[[], Mapping[str, Stored] | None]
    processor: Mapping[str, Any] = field(default_factory=dict)  # the image processor's settings
    config_name: str = "config.json"  # for messages
    is_converted: bool = False  # whether someone has chosen its number formats for running it
    mmproj: str | None = None

    @cached_property
    def tensors(self) -> Mapping[str, Stored] | None:
        """Fetched at first use, so that an unsupported config is refused before any download.

        None if the checkpoint is only to be planned, and its weights are not at hand.
        """
        return self.open_tensors()

    @property
    def keeps_values(self) -> bool:
        return self.is_converted and self.tensors is not None


def stamps(paths: Iterable[Path]) -> str:
    """A fingerprint of some files."""
    return repr([(p.name, p.stat().st_size, p.stat().st_mtime_ns) for p in sorted(paths)])
