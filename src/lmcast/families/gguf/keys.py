"""Rules that translate between the metadata keys of a GGUF file and the fields of a config.

Rules name a key without the prefix that all of a model's keys share: "block_count" stands for
"llama.block_count" in a Llama's file, and for "clip.vision.block_count" in an mmproj file.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NoReturn, Protocol, TypeAlias

from lmcast.errors import UsageError
from lmcast.formats import Array
from lmcast.sources.gguf.file import File

# Config fields or GGUF keys, by name.
Values: TypeAlias = dict[str, Any]

_MOST_LAYERS = 1024


class Keys:
    """Typed access to the keys of a file that have one prefix, and to its tensors.

    A key that is missing and has no default, or that has the wrong type, raises SourceError.
    """

    def __init__(self, file: File, prefix: str) -> None:
        self.file, self._prefix = file, prefix
        self.used: set[str] = set()  # the keys that have been asked for

    def integer(self, key: str, *default: int) -> int:
        return self.file.get(self._use(key), int, *default)

    def number(self, key: str, *default: float) -> float:
        return self.file.get(self._use(key), float, *default)

    def text(self, key: str, default: str) -> str:
        return self.file.get(self._use(key), str, default)

    def integers(self, key: str) -> list[int]:
        return self.file.get_list(self._use(key), int)

    def numbers(self, key: str) -> list[float]:
        return self.file.get_list(self._use(key), float)

    def has(self, key: str, kind: type = object) -> bool:
        """Return whether the file has the key, with a value of this type."""
        return self.file.has(self._prefix + key, kind)

    def fail(self, finding: str) -> NoReturn:
        """Refuse the file, by raising SourceError with a clause about its metadata."""
        self.file.fail(finding)

    def _use(self, key: str) -> str:
        self.used.add(key)
        return self._prefix + key


class TextKeys(Keys):
    """The keys of a text model, and the sizes that most rules need."""

    def __init__(self, file: File) -> None:
        super().__init__(file, f"{file.architecture}.")
        self.layers = self.integer("block_count")
        if not 0 < self.layers <= _MOST_LAYERS:
            file.fail(f"block_count is {self.layers}, and not from 1 to {_MOST_LAYERS}")
        self.width, self.context = self.integer("embedding_length"), self.integer("context_length")
        self.heads = max(1, *self.by_layer("attention.head_count"))
        self.head_size = max(1, self.integer("attention.key_length", self.width // self.heads))

    def number(self, key: str, *default: float) -> float:
        """Return a float32 key, rounded to seven digits to recover the config's decimal value."""
        return float(f"{super().number(key, *default):.7g}")

    def by_layer(self, key: str, *default: int) -> list[int]:
        """Return a value for each layer, from a key that holds either a list or one for all."""
        if not self.has(key, list):
            return [self.integer(key, *default)] * self.layers
        if len(values := self.integers(key)) != self.layers:
            self.fail(f"{key} lists {len(values)} layers of {self.layers}")
        return values

    def layer_has(self, layer: int, start: str) -> bool:
        """Return whether a layer has a tensor whose GGUF name starts in this way within it."""
        return any(name.startswith(f"blk.{layer}.{start}") for name in self.file.tensors)

    def any_layer_has(self, ending: str) -> bool:
        """Return whether some layer has a tensor whose GGUF name ends in this way."""
        return any(name.startswith("blk.") and name.endswith(ending) for name in self.file.tensors)


@dataclass
class Export:
    """The keys and tensors that a mapping's rules have produced so far for an exported file."""

    architecture: str
    prefix: str  # of the keys
    context: int = 0  # the longest sequence that the file is for
    keys: Values = field(default_factory=dict)
    tensors: dict[str, Array] = field(default_factory=dict)  # extra ones, such as RoPE's factors
    padding_token: int | None = None  # in place of the tokenizer's

    # The ways in which llama.cpp would run the file differently from the source. Each is a clause
    # with llama.cpp for its subject, such as "ignores the sliding window". If there are any, the
    # export needs --inexact.
    differences: list[str] = field(default_factory=list)

    @property
    def metadata(self) -> dict[str, object]:
        """The keys, under their full names."""
        return {self.prefix + key: value for key, value in self.keys.items()}

    def refuse(self, clause: str) -> NoReturn:
        """Raise UsageError with a clause about the architecture, such as "has no biases"."""
        raise UsageError(f"this model cannot be exported: llama.cpp's {self.architecture} {clause}")


class KeyRule(Protocol):
    """Translates some keys in both directions. A later rule overrides what an earlier one gave."""

    def read(self, keys: Any, fields: Values, /) -> Values:
        """Return config fields, given the file's `Keys` and the fields of the earlier rules."""

    def write(self, config: Any, export: Export, /) -> Values:
        """Return keys for a validated config. Each value's Python type decides its GGUF type."""


@dataclass(frozen=True)
class Key:
    """A rule for one key that holds the value of one config field."""

    key: str
    field: str
    kind: type[int] | type[float] = int
    default: Any = None  # for a file that lacks the key. If None, the key is required

    def read(self, keys: Keys, fields: Values) -> Values:
        default = () if self.default is None else (self.default,)
        return {self.field: (keys.integer if self.kind is int else keys.number)(self.key, *default)}

    def write(self, config: Any, export: Export) -> Values:
        return {self.key: self.kind(attrgetter(self.field)(config))}


@dataclass(frozen=True)
class TensorFlag:
    """A rule for a config field that has no key, and is true if some layer has a certain tensor."""

    field: str
    ending: str  # of the tensor's GGUF name

    def read(self, keys: TextKeys, fields: Values) -> Values:
        return {self.field: keys.any_layer_has(self.ending)}

    def write(self, config: Any, export: Export) -> Values:
        return {}


def _nothing(source: object, target: object) -> Values:
    return {}


@dataclass(frozen=True)
class Rule:
    """A rule that is made of a function for each direction. Either one may be left out."""

    read: Callable[[Any, Values], Values] = _nothing
    write: Callable[[Any, Export], Values] = _nothing
