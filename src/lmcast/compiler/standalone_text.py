"""Writes what a library needs to read and write text: its tokenizer and the frames of its prompts.

Whatever cannot be made exact is left out, and the reason is stored for the C call to give.
"""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import product

import numpy as np

from lmcast.bundle.manifest import Manifest
from lmcast.bundle.pooling import Pooling
from lmcast.chat.dialect import Dialect
from lmcast.chat.parts import PartReader, Placeholders
from lmcast.chat.scanner import pieces
from lmcast.chat.thoughts import ThoughtMarks
from lmcast.compiler.native_data import Data
from lmcast.errors import UsageError
from lmcast.ir.entry_points import OutputName
from lmcast.native.library import Numbers
from lmcast.native.text import NotExact
from lmcast.native.text.check import check_tables
from lmcast.native.text.frames import ChatStyle, date_marker, derived_parts
from lmcast.native.text.slots import Frame, Part, Slot
from lmcast.native.text.tokenizer import tokenizer_tables
from lmcast.text.passages import passage_messages, prompt_length
from lmcast.text.streaming import Detokenizer
from lmcast.text.tokenizer import Tokenizer

_NONE = -1  # in place of a reason
_FRAMES_FIELDS = 17  # the integers in a C `ChatFrames`


class TextTables:
    """Adds a model's tables for text to `data`, and gives the fields of `Standalone` for them."""

    def __init__(self, manifest: Manifest, tokenizer: Tokenizer | None, data: Data) -> None:
        self._manifest, self._given, self._data = manifest, tokenizer, data

    def fields(self) -> dict[str, Numbers]:
        styles = product((False, True), ({}, {"enable_thinking": False}))
        frames = [self._frames_or_reason(*style) for style in styles]
        return {
            **self._unless_inexact("no_tokenizer", self._tokenizer_fields),
            **self._unless_inexact("no_embedding", self._embedding_fields),
            **(self._answer_fields() if any(record[0] == _NONE for record in frames) else {}),
            "chat_frames": self._data.add_records(frames),
        }

    def require_chat(self) -> None:
        """Raise NotExact unless the library will be able to chat."""
        self._style(False, {}).frames()

    def _unless_inexact(
        self, name: str, make: Callable[[], dict[str, Numbers]]
    ) -> dict[str, Numbers]:
        try:
            return make() | {name: _NONE}
        except NotExact as reason:
            return {name: self._reason(reason)}

    def _reason(self, reason: NotExact) -> int:
        return self._data.add_text(str(reason).encode(errors="replace").decode())

    @cached_property
    def _tables(self) -> bytes | NotExact:
        if not self._given:
            return NotExact("this model's checkpoint had no tokenizer, so it takes only token ids")
        images = self._manifest.images
        placeholders = [*self._manifest.placeholders, *([images.placeholder] if images else [])]
        try:
            check_tables(tables := tokenizer_tables(self._given, placeholders), self._given)
        except NotExact as reason:
            return NotExact(f"this model's tokenizer works only from Python, because {reason}")
        return tables

    @property
    def _tokenizer(self) -> Tokenizer:
        """The tokenizer. Raise NotExact unless it has tables."""
        if isinstance(self._tables, NotExact):
            raise self._tables
        assert self._given
        return self._given

    def _tokenizer_fields(self) -> dict[str, Numbers]:
        opening = self._tokens(self._tokenizer.opening_tokens)
        assert isinstance(self._tables, bytes)
        return {"tokenizer": self._data.add(self._tables), "opening_tokens": opening}

    @cached_property
    def _dialect(self) -> Dialect:
        if self._manifest.pooling:
            raise NotExact("this model embeds or reranks texts, and does not generate")
        try:
            return Dialect(self._tokenizer, self._manifest.end_tokens, bool(self._manifest.images))
        except UsageError as cause:
            raise NotExact(str(cause)) from cause

    def _style(self, has_system: bool, variables: dict[str, bool]) -> ChatStyle:
        reader = PartReader(self._tokenizer, Placeholders(self._tokenizer, None))
        return ChatStyle(self._dialect, reader, has_system, variables)

    def _frames_or_reason(self, has_system: bool, variables: dict[str, bool]) -> list[int]:
        """Return a C `ChatFrames`."""
        try:
            frames = (style := self._style(has_system, variables)).frames()
        except NotExact as reason:
            return [self._reason(reason)] + [0] * (_FRAMES_FIELDS - 1)
        prompt = style.prompt("a", [("a",)])
        assert prompt.form
        drops_space = self._drops_first_space(prompt.text, prompt.form.tokens)
        every = frames.alone, *frames.first, *frames.middle, frames.last, frames.triggers
        ranges = (number for frame in every for number in self._frame(frame))
        return [_NONE, prompt.form.phase.value, drops_space, *ranges]

    def _drops_first_space(self, prompt: str, marked: frozenset[int]) -> bool:
        """Return whether Python's decoding leaves out a space that begins a prompt's answer."""
        tokenizer = self._tokenizer
        spaced = (id for id in range(tokenizer.size) if tokenizer.bytes_of(id)[:2] == b" a")
        decoder = Detokenizer(tokenizer, tokenizer.encode(prompt, False), marked)
        return (token := next(spaced, None)) is not None and decoder.push(token)[:1] == "a"

    def _answer_fields(self) -> dict[str, Numbers]:
        silent = self._tokenizer.special_ids - self._dialect.marked_tokens(with_calls=False)
        marks = self._dialect.thought_marks or ThoughtMarks("", "")
        channels = marks.channels
        alternatives = (
            [marks.opening],
            [channels.speaker] if channels else [],
            channels.text_headers if channels else [],
        )
        return {
            "silent_tokens": self._tokens(sorted(silent)),
            "marks": [self._text(marks.end), *map(self._marks, alternatives)],
        }

    def _marks(self, marks: Iterable[str]) -> tuple[int, int]:
        """Add some marks, each with a space wherever a model may write white space in it."""
        spaced = ("".join(f" {piece}" for piece in pieces(mark)) for mark in marks)
        return self._data.add_records([self._text(mark) for mark in spaced])

    def _embedding_fields(self) -> dict[str, Numbers]:
        if not (pooling := self._manifest.pooling) or pooling.task != "embed":
            raise NotExact("this model is not an embedding model")
        prompts = [("", pooling.prompts.get(pooling.default_prompt or "", ""))]
        records = [
            [self._data.add_text(name), *self._embedding(pooling, prompt)]
            for name, prompt in (*prompts, *pooling.prompts.items())
        ]
        (width,) = self._manifest.row_shape(OutputName.POOLED)
        dimensions = min(pooling.dimensions or width, width)
        return {"embeddings": self._data.add_records(records), "dimensions": dimensions}

    def _embedding(self, pooling: Pooling, prompt: str) -> list[int]:
        """Return the fields of a C `Embedding` that follow its name."""
        tokenizer, form = self._tokenizer, pooling.messages
        frame, around = [Part(Slot.FIXED, text=prompt), Part(Slot.RAW)], tokenizer.frame(False)
        if form:

            def render(marker: Callable[[Slot, object], str]) -> str:
                if not tokenizer.template:
                    raise UsageError("this model reads texts through a chat template, but has none")
                turns = {"user": marker(Slot.QUESTION, "")}
                variables = form.variables | {"strftime_now": date_marker}
                messages = passage_messages(prompt, turns, form.takes_parts)
                return tokenizer.template.render_plain(messages, variables)

            try:
                frame = [part for part, _ in derived_parts(render)]
            except UsageError as cause:
                raise NotExact(str(cause)) from cause
        tokens = (
            ([], [], []) if form else (around.before, around.after, self._manifest.end_tokens[:1])
        )
        ranges = self._frame(frame), *map(self._tokens, tokens)
        pooled_from = 0 if pooling.pools_prompt else prompt_length(tokenizer, prompt)
        return [pooled_from, *(number for each in ranges for number in each)]

    def _frame(self, frame: Frame) -> tuple[int, int]:
        return self._data.add_records([(*part[:3], *self._text(part.text)) for part in frame])

    def _text(self, text: str) -> tuple[int, int]:
        return self._data.add_text(text), len(text.encode())

    def _tokens(self, ids: Iterable[int]) -> tuple[int, int]:
        return self._data.add(np.array(list(ids), np.int32))
