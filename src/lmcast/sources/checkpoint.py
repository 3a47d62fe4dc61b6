"""What every kind of source becomes. Names of tensors and config fields are Hugging Face's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from lmcast.formats import Array
from lmcast.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    read: Callable[[slice], Array]  # a range of the first axis, as float32


@dataclass(frozen=True)
class Checkpoint:
    name: str
    revision: str | None
    fingerprint: str  # changes whenever the files do
    config: Mapping[str, Any]
    tokenizer: Tokenizer | None
    end_tokens: tuple[int, ...]
    open_tensors: Callable[[], Mapping[str, StoredTensor] | None]
    processor: Mapping[str, Any] = field(default_factory=dict)  # the image processor's settings

    @cached_property
    def tensors(self) -> Mapping[str, StoredTensor] | None:
        """Fetched at first use, so that an unsupported config is refused before any download.

        None if the checkpoint is only to be planned, and its weights are not at hand.
        """
        return self.open_tensors()
