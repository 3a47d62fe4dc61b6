"""What opening a GGUF file needs to be told about each model family.

This package reads the container and its vocabulary. A family's mapping, which has these
interfaces, turns the other keys and the tensors into those of `transformers`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from lmcast.formats import Stored
from lmcast.sources.gguf.file import File
from lmcast.sources.gguf.vocabulary import TokenizerQuirks
from lmcast.text.tokenizer import Tokenizer


class TextReader(Protocol):
    """Reads the text model in the files of one GGUF architecture."""

    @property
    def tokenizer(self) -> TokenizerQuirks: ...

    def corrected(self, file: File) -> File:
        """Return the file with the known mistakes of converters put right."""

    def read_config(self, file: File) -> dict[str, Any]:
        """Return the fields of the model's config.json."""

    def read_tensors(
        self, tensors: Mapping[str, Stored], config: Mapping[str, Any]
    ) -> dict[str, Stored]:
        """Return the tensors with the names and the layout that `transformers` gives them."""


class Multimodal(NamedTuple):
    """What an image tower adds to a text model."""

    config: dict[str, Any]  # of the whole model, with a `text_config` and a `vision_config`
    processor: dict[str, Any]  # the image processor's settings
    tensors: dict[str, Stored]  # of the tower and its projector


class TowerReader(Protocol):
    """Reads the image towers of one projector type."""

    @property
    def in_model_file(self) -> bool:
        """Whether the tower may lie in the text model's file, in place of an mmproj file."""

    def read(
        self, file: File, architecture: str, text: dict[str, Any], tokenizer: Tokenizer | None
    ) -> Multimodal:
        """Read the tower in `file`, for a text model of this architecture, config and tokenizer."""


class Readers(NamedTuple):
    """The readers of all supported families."""

    text: Mapping[str, TextReader]  # by `general.architecture`
    towers: Mapping[tuple[str, str], TowerReader]  # by projector type and the text's architecture
