"""The form in which every kind of source is handed to the compiler."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from lmcast.bundle.pooling import Pooling
from lmcast.cache import key_of
from lmcast.formats import Stored
from lmcast.sources.file import SourceFile
from lmcast.sources.quantised import Quantised
from lmcast.text.tokenizer import Tokenizer

CONFIG_FILE, MODULES_FILE = "config.json", "modules.json"


@dataclass(frozen=True)
class Checkpoint:
    """A model's config, tokenizer and tensors, under the names that `transformers` gives them."""

    name: str  # an absolute path, or the id of a repository on the hub
    revision: str | None  # the repository's commit
    config: Mapping[str, Any]
    tokenizer: Tokenizer | None
    end_tokens: tuple[int, ...]
    open_tensors: Callable[[], Mapping[str, Stored] | None]
    weight_files: Callable[[], Sequence[SourceFile]] = tuple  # a call downloads those of the hub
    # The name of each weight file on the hub, with a text that its content decides.
    weight_tags: Callable[[], Sequence[tuple[str, str]]] = tuple
    other_files: Sequence[SourceFile] = ()  # those that gave the config and the tokenizer
    suppressed_tokens: tuple[int, ...] = ()  # that must never be sampled
    processor: Mapping[str, Any] = field(default_factory=dict)  # the image processor's settings
    config_name: str = CONFIG_FILE  # what error messages call the config
    is_converted: bool = False  # whether someone has chosen its number formats for running it
    original_name: str = ""  # of the model that it was converted from, if its files tell
    mmproj: str | None = None  # the path of the GGUF file that holds its image tower
    generation: Mapping[str, Any] = field(default_factory=dict)  # from generation_config.json
    quantised: Quantised | None = None  # finished weights, which take the place of the tensors
    pooling: Pooling | None = None  # None for a model that generates
    base: "Checkpoint | None" = None  # for an adapter, the model that it is merged into

    @cached_property
    def tensors(self) -> Mapping[str, Stored] | None:
        """The tensors by name, or None if the checkpoint is only to be planned and has none.

        They are fetched at first use, so that an unsupported config is refused before any download.
        """
        return self.open_tensors()

    @property
    def short_name(self) -> str:
        """Its id on the hub, or the last part of its path, which tells nothing of a machine."""
        return self.name if self.revision else Path(self.name).name

    @property
    def keeps_values(self) -> bool:
        """Whether a compile keeps the number formats that the tensors have, by default."""
        return self.is_converted and self.tensors is not None

    @property
    def files(self) -> list[SourceFile]:
        return [*self._own_files, *(self.base.files if self.base else ())]

    @property
    def _own_files(self) -> list[SourceFile]:
        return [*self.other_files, *self.weight_files()]

    @property
    def is_at_hand(self) -> bool:
        """Whether its weights are on this machine, so that using them starts no download."""
        model = self.base or self
        return not model.revision or model.config_name != CONFIG_FILE

    def with_quantised(self, quantised: Quantised) -> "Checkpoint":
        """Return the checkpoint with finished weights in the place of its tensors.

        The hub's weights are then not fetched again, since their download may be gone.
        """
        base = self.base and self.base.with_quantised(quantised)
        files = tuple if self.revision else self.weight_files
        return replace(
            self, open_tensors=lambda: None, weight_files=files, quantised=quantised, base=base
        )

    @cached_property
    def fingerprint(self) -> str:
        """A key that changes whenever the content of a file does. It fetches no weights."""
        files = self.other_files if self.revision else self._own_files
        tags = self.weight_tags() if self.revision else ()
        finished = [file.entry.xxh3 for file in self.quantised.files] if self.quantised else []
        return key_of(
            tags, digests(files), *finished, *([self.base.fingerprint] if self.base else [])
        )

    @cached_property
    def digests(self) -> dict[str, str]:
        """The SHA-256 of each weight file and of the config, which a bundle records.

        The config's digest is that of its values, so it does not depend on how the file was saved.
        """
        found = dict(digests(self.weight_files()))
        if self.base:
            return self.base.digests | found
        if self.config_name == CONFIG_FILE:
            found[CONFIG_FILE] = _digest_of(self.config)
            found |= {MODULES_FILE: _digest_of(self.pooling.plain())} if self.pooling else {}
        return found

    @property
    def local_paths(self) -> list[Path]:
        """The user's own files and folders, whose permissions say who may read the model."""
        if self.revision:  # only a tower may be the user's own
            paths = [Path(self.mmproj)] if self.mmproj and self.revision not in self.mmproj else []
        else:
            paths = [file.path for file in self._own_files]
        others = (part.local_paths for part in (self.quantised, self.base) if part)
        return [*{path.parent for path in paths}, *paths, *chain.from_iterable(others)]


def _digest_of(values: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def digests(files: Iterable[SourceFile]) -> list[tuple[str, str]]:
    """Return the name and the SHA-256 of each file, in the order of their names."""
    with ThreadPoolExecutor() as pool:
        return sorted(pool.map(lambda file: (file.path.name, file.digest), files))
