"""Prompts whose content is a list of parts, some of them images."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeAlias

from lmcast.errors import UsageError
from lmcast.text.template import ChatTemplate, Message
from lmcast.text.tokenizer import Tokenizer

Part: TypeAlias = Mapping[str, Any]

# Stands for a placeholder that a user typed, until the real ones have been found.
_TYPED = secrets.token_hex(16)


@dataclass(frozen=True)
class Slots:
    """`count` adjacent placeholders from token `start`, after `offset` earlier ones of an image."""

    image: int
    offset: int
    start: int
    count: int


class Placeholders:
    """The token that stands for an image, if the model has one. Typed as text, it stays text."""

    def __init__(self, tokenizer: Tokenizer, id: int | None) -> None:
        self.id, self._tokenizer = id, tokenizer
        self.text = "" if id is None else tokenizer.token(id) or ""

    def hide(self, content: Any) -> Any:
        """The same data, with no placeholder in any of its strings."""
        if not self.text:
            return content
        if isinstance(content, Mapping):
            return {self.hide(key): self.hide(value) for key, value in content.items()}
        if isinstance(content, list | tuple):
            return [self.hide(item) for item in content]
        return content.replace(self.text, _TYPED) if isinstance(content, str) else content

    def encode(
        self, text: str, images: Sequence[Sequence[str | int]], add_special: bool
    ) -> tuple[list[int], list[Slots]]:
        """Each placeholder in the text gives way to an image's texts and runs of placeholders."""
        pieces = text.split(self.text) if self.text else [text]
        if len(pieces) != len(images) + 1:
            raise UsageError(
                f"the chat template wrote {len(pieces) - 1} image placeholders "
                f"for {len(images)} images"
            )
        # A run is tokenized as one placeholder, and so is a typed one. `meanings` tells them apart.
        whole, meanings = "", list[tuple[int, int, int] | None]()
        for image, (piece, parts) in enumerate(zip(pieces, [*images, ()], strict=True)):
            whole, offset = whole + piece.replace(_TYPED, self.text), 0
            meanings += [None] * piece.count(_TYPED)
            for part in parts:
                whole += part if isinstance(part, str) else self.text
                if isinstance(part, int):
                    meanings.append((image, offset, part))
                    offset += part
        found = self._tokenizer.encode(whole, add_special)
        if sum(token == self.id for token in found) != len(meanings):
            raise UsageError(f"the tokenizer does not keep the image placeholder {self.text} whole")

        tokens, slots, remaining = list[int](), [], iter(meanings)
        for token in found:
            if token != self.id:
                tokens.append(token)
            elif meaning := next(remaining):
                slots.append(Slots(meaning[0], meaning[1], len(tokens), meaning[2]))
                tokens += [token] * meaning[2]
            else:
                halves = self.text[:1], self.text[1:]
                tokens += chain(*(self._tokenizer.encode(half, False) for half in halves))
        return tokens, slots


def read_parts(
    prompt: str | Sequence[Message] | Sequence[Part],
    template: ChatTemplate | None,
    marks: Placeholders,
) -> tuple[str, list[tuple[object, bool]], bool]:
    """The text, each image with whether low detail will do, and whether no template was applied."""
    images: list[tuple[object, bool]] = []

    def plain(part: object) -> Part:
        match part:
            case {"type": "text", "text": str(text)}:
                return {"type": "text", "text": marks.hide(text)}
            case {"type": "image_url", "image_url": {"url": source, **more}}:
                images.append((source, more.get("detail") == "low"))
            case (
                {"type": "image_url", "image_url": source}
                | {"type": "image", "image": source}
                | {"type": "image", "path": source}
                | {"type": "image", "url": source}
            ):
                images.append((source, False))
            case _:
                raise UsageError(
                    'a part is {"type": "text", "text": ...}, {"type": "image", "image": ...} '
                    f"or an image_url, not {part!r:.80}"
                )
        return {"type": "image"}

    def plain_message(message: object) -> Any:
        match message:
            case {"content": [*parts], **others}:
                return marks.hide(others) | {"content": [plain(part) for part in parts]}
        return marks.hide(message)

    if isinstance(prompt, str):
        return marks.hide(prompt), images, True
    if "type" in prompt[0] and "role" not in prompt[0]:
        return "".join(plain(part).get("text", marks.text) for part in prompt), images, True
    messages = [plain_message(message) for message in prompt]
    if images and marks.id is None:
        return "", images, False  # opening the first image will say why it cannot be read
    if template is None:
        raise UsageError("this model has no chat template; give it raw text")
    return template.render(messages, takes_parts=marks.id is not None), images, False


def with_images(text: str, images: Iterable[object]) -> str | list[Part]:
    """The content that puts some images, if there are any, before a text."""
    parts: list[Part] = [{"type": "image", "image": image} for image in images]
    return [*parts, {"type": "text", "text": text}] if parts else text
