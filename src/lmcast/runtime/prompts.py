"""Turns any kind of prompt into token ids and embeddings that are safe to hand to native code."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from lmcast.bundle.manifest import Manifest
from lmcast.bundle.pooling import Task
from lmcast.chat.conversation import Conversation
from lmcast.chat.dialect import Dialect
from lmcast.chat.infill import Infill, infill_ends
from lmcast.chat.parts import Part, PartReader, Placeholders
from lmcast.chat.reader import AnswerForm
from lmcast.chat.rendering import render_conversation
from lmcast.errors import UsageError
from lmcast.formats import Array
from lmcast.ir.filler import Conditioning, CrossImage, GivenRows
from lmcast.runtime import sequence as sequences
from lmcast.runtime.embeddings import EmbeddingSource, PlacedEmbeddings, checked_rows, digest_of
from lmcast.runtime.lengths import PromptTooLong, require_short_input, require_short_text
from lmcast.runtime.sequence import PREFIX_BLOCK, ImageRange
from lmcast.text.template import Message
from lmcast.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from lmcast.runtime.images import ImageEncoder, PromptImage

Prompt: TypeAlias = (
    str | Sequence[int] | Sequence[Message] | Sequence[Part] | Array | Conversation | Infill
)

# For each task: a model that does it, what such a model does, and the ways to ask it.
_TASKS: dict[Task, tuple[str, str, str]] = {
    "generate": ("a language model", "chat or generate", "run, generate() or /v1/chat/completions"),
    "embed": ("an embedding model", "embed texts", "embed, embed() or /v1/embeddings"),
    "rerank": ("a reranker", "rerank documents", "rerank, rerank() or /v1/rerank"),
}


def is_messages(prompt: object) -> bool:
    """Return whether a prompt is a list of messages, and not of content parts or of token ids."""
    first = prompt[0] if isinstance(prompt, list | tuple) and prompt else None
    return isinstance(first, Mapping) and ("role" in first or "type" not in first)


class TooManyImages(UsageError):
    """The error for a prompt with more images than cross-attention's cache has room for."""


@dataclass(frozen=True)
class EncodedPrompt:
    """A checked prompt: its token ids, and the embeddings that take the place of some of them."""

    tokens: list[int]
    placed: tuple[PlacedEmbeddings, ...] = ()
    images: tuple[PromptImage, ...] = ()
    adapter: int = 0  # counted from 1, or 0 for none
    salt: bytes = b""  # no cache is shared between prompts whose salts differ
    # The lengths at which later prompts are likely to branch. By default, that is its end.
    branches: frozenset[int] = frozenset()
    form: AnswerForm | None = None  # None for a raw prompt, whose answer is all text
    ends: frozenset[int] = frozenset()  # the tokens that end its answer, beside the model's own

    def sequence(self, manifest: Manifest) -> sequences.Sequence:
        """Return a new sequence of this prompt's tokens, for the scheduler."""
        attention = self._image_attention(manifest)
        if attention == "cross":  # every row sees the images
            ranges = [ImageRange(0, 1, image.digest) for image in self.images]
        else:
            ranges = [
                ImageRange(
                    p.start, p.start + p.count, p.source.digest, attention == "bidirectional"
                )
                for p in self.placed
            ]
        # The last token before a branch may merge with whatever follows it there.
        lengths = (max(n - 1, 0) for n in self.branches or [len(self.tokens)])
        points = tuple(sorted({n - n % PREFIX_BLOCK for n in lengths} - {0}))
        return sequences.Sequence(list(self.tokens), tuple(ranges), self.adapter, self.salt, points)

    def conditioning(self, manifest: Manifest) -> Conditioning:
        """Return the prompt's adapter and embeddings. Its images must have been encoded."""
        attention = self._image_attention(manifest)
        if attention == "cross":
            images = [
                CrossImage(placed.start, image.embeddings, image.layout.tokens - image.layout.empty)
                for placed, image in zip(self.placed, self.images, strict=True)
            ]
            return Conditioning(self.adapter, cross_images=images)
        given = [
            GivenRows(p.start, p.embeddings, attention == "bidirectional", p.source.columns)
            for p in self.placed
        ]
        return Conditioning(self.adapter, given)

    def _image_attention(self, manifest: Manifest) -> str:
        """Return how the prompt's embeddings are attended to, which is causal without images."""
        return manifest.images.attention if manifest.images and self.images else "causal"


@dataclass(frozen=True)
class Prompts:
    """Encodes and checks prompts for one model."""

    manifest: Manifest
    tokenizer: Tokenizer | None
    images: ImageEncoder | None

    @cached_property
    def dialect(self) -> Dialect:
        """How the model writes a conversation. Raise UsageError if it has no chat template."""
        return Dialect(self.text_tokenizer, self.manifest.end_tokens, bool(self.manifest.images))

    @property
    def text_tokenizer(self) -> Tokenizer:
        """The tokenizer. Raise UsageError if the model has none."""
        if self.tokenizer is None:
            raise UsageError("this model's checkpoint had no tokenizer, so it takes only token ids")
        return self.tokenizer

    def encode(
        self,
        prompt: Prompt | EncodedPrompt,
        context: int | None,
        adapter: str | None = None,
        salt: bytes = b"",
    ) -> EncodedPrompt:
        """Tokenize a prompt, and check it against the vocabulary and any given context.

        Its images are decoded, but the tower does not run.
        """
        if isinstance(prompt, EncodedPrompt):
            return prompt
        require_task(self.manifest, "generate")
        chosen = self.adapter(adapter)
        if context and self.tokenizer:
            require_short_input(_texts_of(prompt), self.tokenizer, context)
        if isinstance(prompt, Infill):
            encoded = self._text(prompt.text(self.text_tokenizer), context)
            encoded = replace(encoded, ends=infill_ends(self.text_tokenizer))
        elif isinstance(prompt, Conversation):
            encoded = self._text(prompt, context)
        else:
            encoded = self._sequence(prompt, context)
        if context is not None and len(encoded.tokens) > context:
            remedy = "lower --image-max-tokens" if encoded.images else "shorten it"
            raise PromptTooLong(f"{len(encoded.tokens)} tokens", context, remedy)
        return replace(encoded, adapter=chosen, salt=salt)

    def _sequence(self, prompt: object, context: int | None) -> EncodedPrompt:
        """Encode raw text, or a list or an array of anything."""
        is_matrix = (
            isinstance(prompt, np.ndarray) and prompt.ndim == 2 and prompt.dtype.kind not in "iu"
        )
        items: Any = prompt.tolist() if isinstance(prompt, np.ndarray) and not is_matrix else prompt
        if not (is_matrix or isinstance(items, str | list | tuple | range)):
            raise UsageError(
                "a prompt is a str, a list of token ids, a list of messages or an array of "
                f"embeddings, not {type(items).__name__}"
            )
        if not len(items):
            raise UsageError("the prompt is empty")
        if isinstance(items, str) or isinstance(items[0], Mapping):
            return self._text(Conversation(items) if is_messages(items) else items, context)
        if context is not None and len(items) > context:
            raise PromptTooLong(f"{len(items)} tokens", context)
        return self._embeddings(items) if is_matrix else EncodedPrompt(self.checked_ids(items))

    def adapter(self, name: str | None) -> int:
        """Return an adapter's number, counted from 1, or 0 for None."""
        return adapter_number(self.manifest, name)

    def open_image(self, source: object, low_detail: bool = False) -> PromptImage:
        """Decode an image and choose its tiling. Raise UsageError if the model reads only text."""
        if self.images is None:
            is_left_out = not self.manifest.settings.images
            reason = "was compiled with --images 0" if is_left_out else "has no image tower"
            raise UsageError(f"this model {reason}, so it reads only text")
        return self.images.open(source, low_detail)

    def require_ids(self, ids: Iterable[int]) -> None:
        """Raise UsageError if a token id is outside the vocabulary."""
        last = self.manifest.vocabulary - 1
        for id in (id for id in ids if not 0 <= id <= last):
            raise UsageError(f"token id {id} is out of range: the vocabulary has 0 to {last}")

    def checked_ids(self, items: Sequence[Any]) -> list[int]:
        """Return token ids as integers, or raise UsageError if the model cannot take one."""
        for id in items:
            if not isinstance(id, int | np.integer) or isinstance(id, bool):
                raise UsageError(
                    f"the prompt holds {id!r}, which is neither a token id nor a message"
                )
        images = self.manifest.images
        placeholders = {*self.manifest.placeholders, *([images.placeholder] if images else [])}
        for id in sorted(placeholders.intersection(items)):
            raise UsageError(
                f"token id {id} stands for a part of an image or other media, which token ids "
                "cannot carry; "
                + ("send images in messages" if images else "this model reads only text")
            )
        self.require_ids(items)
        return [int(id) for id in items]

    def _embeddings(self, values: Array) -> EncodedPrompt:
        if self.manifest.needs_tokens:
            raise UsageError(
                "this model's layers look up each token, so it takes no bare embeddings"
            )
        rows = checked_rows(values, self.manifest.width)
        source = EmbeddingSource(digest_of("embeddings", rows.data), rows)
        return EncodedPrompt([0] * len(rows), (PlacedEmbeddings(0, len(rows), source),))

    def _text(
        self, prompt: str | Sequence[Part] | Conversation, context: int | None
    ) -> EncodedPrompt:
        """Encode raw text, content parts or a conversation."""
        tokenizer, images = self.text_tokenizer, self.manifest.images
        image_token = images.placeholder if images else None
        marker = self.images.tiler.marker if self.images else None
        placeholders = Placeholders(tokenizer, image_token, self.manifest.placeholders, marker)
        reader, is_raw = PartReader(tokenizer, placeholders), not isinstance(prompt, Conversation)
        text, sources, form, render_prefixes = (
            render_conversation(prompt, self.dialect, reader)
            if isinstance(prompt, Conversation)
            else reader.raw(prompt)
        )
        if images and images.attention == "cross" and len(sources) > self.manifest.settings.images:
            raise TooManyImages(
                f"the prompt has {len(sources)} images, and the model has room for "
                f"{self.manifest.settings.images}; compile it with a larger --images"
            )
        if context:
            require_short_text(text, tokenizer, context)

        opened: list[PromptImage] = []
        least = 0
        for source in sources:  # one by one, so that too many are refused before all are decoded
            opened.append(self.open_image(*source))
            least += opened[-1].layout.placeholders
            if context and least > context:
                raise PromptTooLong(
                    f"{least} tokens of images", context, "lower --image-max-tokens"
                )
        bos = tokenizer.special_tokens.get("bos_token")
        if is_raw and bos and opened and images and images.attention == "cross":
            text, is_raw = _bos_after_images(text, placeholders.text, bos), False
        # A template writes its own special tokens.
        parts = [image.layout.parts for image in opened]
        tokens, runs = placeholders.encode(text, parts, is_raw)
        if not tokens:
            raise UsageError("the prompt is empty: its text gives no tokens")
        self.require_ids(token for token in tokens if token != placeholders.id)
        placed = (
            PlacedEmbeddings(run.start, run.count, opened[run.image], run.offset) for run in runs
        )
        prefixes = render_prefixes() if self.manifest.has_resume_points else ()
        branches = (placeholders.shared_length(prefix, parts, tokens) for prefix in prefixes)
        return EncodedPrompt(
            tokens, tuple(placed), tuple(opened), branches=frozenset(branches), form=form
        )


def require_task(manifest: Manifest, task: Task) -> None:
    """Raise UsageError if a model is asked for what it does not do."""
    if task != manifest.task:
        kind, _, use = _TASKS[manifest.task]
        hint = " (a checkpoint is known as one by its modules.json)" * (not manifest.pooling)
        raise UsageError(
            f"{manifest.source.name} is {kind}, and cannot {_TASKS[task][1]}; use it with {use}, "
            f"or choose {_TASKS[task][0]}{hint}"
        )


def adapter_number(manifest: Manifest, name: str | None) -> int:
    """Return the number of one of a bundle's adapters, or raise UsageError if it lacks that."""
    if name is None:
        return 0
    if name not in (known := manifest.settings.lora):
        others = f"it has {', '.join(known)}" if known else "compile it with --lora NAME=PATH"
        raise UsageError(f"this model has no adapter {name!r:.80}; {others}")
    return known.index(name) + 1


def _texts_of(prompt: Prompt) -> object:
    """Return a JSON value with all of a prompt's texts."""
    if isinstance(prompt, Conversation):
        tools = [tool.declaration for tool in prompt.tool_use.tools]
        return list(map(_without_images, prompt.messages)), prompt.variables, tools
    if isinstance(prompt, list | tuple) and not isinstance(next(iter(prompt), None), Mapping):
        return ()  # token ids
    if isinstance(prompt, Infill):
        return prompt.prefix, prompt.suffix
    return list(map(_without_images, prompt)) if is_messages(prompt) else _text_parts(prompt)


def _without_images(message: Any) -> object:
    """Return a message without its images, which may be long data URLs but are no text."""
    is_whole = isinstance(message, Mapping) and "content" in message
    return {**message, "content": _text_parts(message["content"])} if is_whole else message


def _text_parts(content: object) -> object:
    if not isinstance(content, list | tuple):
        return content
    images = "image", "image_url"
    return [p for p in content if not (isinstance(p, Mapping) and p.get("type") in images)]


def _bos_after_images(text: str, placeholder: str, bos: str) -> str:
    """Put BOS after the images that open a raw prompt, as the model's processor does.

    BOS then attends to those images. A text that has a BOS already is left alone.
    """
    rest = text
    while rest.startswith(placeholder):
        rest = rest.removeprefix(placeholder)
    return text if bos in text else text.removesuffix(rest) + bos + rest
