"""Turns the texts for an embedder or a reranker into token ids, as `sentence-transformers` does."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from os.path import commonprefix
from typing import TypeAlias

import numpy as np

from lmcast.bundle.manifest import Manifest
from lmcast.bundle.pooling import Pooling, Task
from lmcast.errors import UsageError, naming
from lmcast.formats import Array
from lmcast.runtime.prompts import Prompts, require_task
from lmcast.text.passages import passage_messages, prompt_length
from lmcast.text.tokenizer import Tokenizer

# A long text's beginning is tokenized first, with this many characters for each token that fits. If
# that gives too few tokens, as white space does, more is read, but never more than `_MOST_READ`.
_PER_TOKEN, _LEAST_READ, _MOST_READ = 16, 4096, 1 << 20
_TOKENS_PER_CUT = 128  # the most that cutting a text short is taken to change, at its end
_BATCH = 64  # the texts that are tokenized together

# A text as it was given, and what an error calls it.
Named: TypeAlias = tuple[object, str]


@dataclass(frozen=True, slots=True)
class EncodedText:
    """The checked token ids of a text, or of a query with a document."""

    tokens: Array
    pooled_from: int = 0  # the first position that counts in the pooling
    second_from: int | None = None  # the first position of token type 1, if there is one


class TextTooLong(UsageError):
    """The error for a text that has more tokens than the model takes."""


@dataclass(frozen=True)
class Texts:
    """Encodes texts for one model, with one of its prompts.

    Each text comes with the name that an error calls it. One that is too long is cut only with
    `truncate`, and otherwise the error says that `cutting` is the way to ask for that.
    """

    prompts: Prompts
    task: Task
    prompt_name: str | None = None
    truncate: bool = False
    cutting: str = "truncate=True"

    def __post_init__(self) -> None:
        require_task(self.manifest, self.task)
        if self.prompt_name not in (None, *(known := self._pooling.prompts)):
            others = f"it has {', '.join(known)}" if known else "it has none"
            raise UsageError(f"this model has no prompt {self.prompt_name!r:.80}; {others}")

    @property
    def manifest(self) -> Manifest:
        return self.prompts.manifest

    def passages(self, texts: Iterable[Named]) -> Iterator[EncodedText]:
        """Yield the encoding of each text, which is a str or a list of token ids."""
        pending = iter(texts)
        while batch := list(islice(pending, _BATCH)):
            words = [(text, name) for text, name in batch if not isinstance(text, list)]
            found = self._passages([_checked(*item) for item in words], [n for _, n in words])
            for text, name in batch:
                yield self._given_ids(text, name) if isinstance(text, list) else next(found)

    def pairs(
        self, query: object, documents: Iterable[Named], most: int | None = None
    ) -> Iterator[EncodedText]:
        """Yield the encoding of a query with each document, or with its first `most` tokens."""
        asked, is_rendered = _checked(query, "the query"), bool(self._pooling.messages)
        (first,) = self._heads([asked if is_rendered else self._prompt + asked], ["the query"])
        for document, name in documents:
            text, both = _checked(document, name), f"the query with {name}"
            (second,) = self._heads([text], [name])
            if is_rendered:
                yield self._rendered_pair((asked, text), [first, second], most, both)
            else:
                yield self._framed_pair([first, second[:most]], both)

    def _framed_pair(self, parts: list[list[int]], name: str) -> EncodedText:
        frame = self._tokenizer.frame(is_pair=True)
        a, b = self._fitted(parts, len(frame), name)
        tokens = [*frame.before, *a, *frame.between, *b, *frame.after]
        has_types = self._pooling.has_token_types and frame.second_type_at is not None
        second_from = len(frame.before) + len(a) + (frame.second_type_at or 0)
        return self._encoded(tokens, name, second_from if has_types else None)

    def _rendered_pair(
        self, texts: tuple[str, str], parts: list[list[int]], most: int | None, name: str
    ) -> EncodedText:
        """Encode a pair through the template. The query is cut too if it would fill over half."""
        (query, document), (first, second), decode = texts, parts, self._tokenizer.decode
        if most and len(second) > most:
            document = decode(second := second[:most])
        if self.truncate:
            added = len(self._template_tokens({"query": "", "document": ""}, name))
            kept, _ = self._fitted([first, second], added, name)
            query = decode(kept) if len(kept) < len(first) else query
        return self._rendered({"query": query, "document": document}, name)

    def _passages(self, texts: list[str], names: list[str]) -> Iterator[EncodedText]:
        if self._pooling.messages:
            yield from (self._rendered({"user": t}, n) for t, n in zip(texts, names, strict=True))
        elif texts:
            frame, prompted = (
                self._tokenizer.frame(is_pair=False),
                [self._prompt + t for t in texts],
            )
            for ids, name in zip(self._heads(prompted, names), names, strict=True):
                (kept,) = self._fitted([ids], len(frame), name)
                yield self._encoded([*frame.before, *kept, *frame.after] or self._empty, name)

    def _given_ids(self, ids: list[object], name: str) -> EncodedText:
        """Encode token ids, which get no prompt and no special tokens."""
        with naming(name):
            checked = self.prompts.checked_ids(ids[: self._longest + 1])
        (kept,) = self._fitted([checked], 0, name)
        if not kept:
            raise UsageError(f"{name} is an empty list of token ids")
        return EncodedText(np.array(kept, np.int32))

    def _rendered(self, turns: dict[str, str], name: str) -> EncodedText:
        """Encode texts through the chat template. A cut keeps what the template ends with."""
        tokens = self._template_tokens(turns, name)
        if len(tokens) > self._longest:
            self._require_truncation(name)
            probes = (self._template_tokens(dict.fromkeys(turns, x), name)[::-1] for x in "a1")
            ending = list(commonprefix(list(probes)))[::-1]  # noqa: RUF071
            tokens = (tokens[: max(0, self._longest - len(ending))] + ending)[-self._longest :]
        return self._encoded(tokens, name)

    def _template_tokens(self, turns: dict[str, str], name: str) -> list[int]:
        tokenizer, form = self._tokenizer, self._pooling.messages
        assert form
        if not tokenizer.template:
            raise UsageError("this model reads texts through a chat template, but has none")
        most = max(_LEAST_READ, _PER_TOKEN * self._longest)
        if any(len(text) > most for text in turns.values()):
            self._require_truncation(name)
        shown = {role: tokenizer.escape(text[:most]) for role, text in turns.items()}
        messages = passage_messages(self._prompt, shown, form.takes_parts)
        return tokenizer.encode(tokenizer.template.render_plain(messages, form.variables), False)

    def _heads(self, texts: list[str], names: list[str]) -> list[list[int]]:
        """Return each text's tokens or, for a very long one, more of its first than can fit."""
        size = max(_LEAST_READ, _PER_TOKEN * self._longest)
        found = self._tokenizer.encode_many([text[:size] for text in texts])
        for index, text in enumerate(texts):
            read = size
            while read < len(text) and len(found[index]) <= self._longest + _TOKENS_PER_CUT:
                if read >= _MOST_READ:
                    self._require_truncation(names[index], f"{read:,} characters")
                    break
                (found[index],) = self._tokenizer.encode_many([text[: (read := read * 16)]])
        return found

    def _fitted(self, parts: list[list[int]], added: int, name: str) -> list[list[int]]:
        """Cut one text or two, the longer first, so that they fit with the `added` tokens."""
        room = self._longest - added
        if sum(map(len, parts)) <= room:
            return parts
        self._require_truncation(name)
        if room < 0:
            raise TextTooLong(f"a --context of {self._longest} leaves no room for a text")
        if len(parts) == 1:
            return [parts[0][:room]]
        a, b = parts
        shorter = min(len(a), len(b), room // 2)
        counts = (room - shorter, shorter) if len(a) > len(b) else (shorter, room - shorter)
        return [a[: counts[0]], b[: counts[1]]]

    def _require_truncation(self, name: str, limit: str | None = None) -> None:
        if not self.truncate:
            raise TextTooLong(
                f"{name} is too long: the model takes at most {limit or f'{self._longest} tokens'}"
                f"; split it, or give {self.cutting} to keep only its beginning"
            )

    def _encoded(self, tokens: list[int], name: str, second: int | None = None) -> EncodedText:
        if not tokens:
            raise UsageError(f"{name} gives no tokens, and this model has none to put in its place")
        self.prompts.require_ids([max(tokens)])
        pooled_from = min(self._prompt_length, len(tokens) - 1)
        return EncodedText(np.array(tokens, np.int32), pooled_from, second)

    @property
    def _empty(self) -> list[int]:
        """What stands for a text of no tokens, where the tokenizer adds none: an end token."""
        return self.manifest.end_tokens[:1]

    @cached_property
    def _prompt(self) -> str:
        pooling = self._pooling
        return pooling.prompts.get(self.prompt_name or pooling.default_prompt or "", "")

    @cached_property
    def _prompt_length(self) -> int:
        """The tokens at a text's start that the pooling leaves out."""
        return 0 if self._pooling.pools_prompt else prompt_length(self._tokenizer, self._prompt)

    @property
    def _longest(self) -> int:
        return self.manifest.settings.context

    @property
    def _pooling(self) -> Pooling:
        assert self.manifest.pooling
        return self.manifest.pooling

    @property
    def _tokenizer(self) -> Tokenizer:
        return self.prompts.text_tokenizer


def indexed(name: str, texts: Iterable[object]) -> Iterator[Named]:
    """Yield each item of a list with a name for it, such as `texts[3]`."""
    return ((text, f"{name}[{index}]") for index, text in enumerate(texts))


def _checked(text: object, name: str) -> str:
    if not isinstance(text, str):
        raise UsageError(f"{name} must be a str, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as cause:
        raise UsageError(f"{name} is not valid Unicode at character {cause.start}") from cause
    return text
