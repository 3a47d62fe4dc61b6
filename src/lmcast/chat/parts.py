"""Turns a prompt whose content is a list of text and image parts into text and tokens."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from lmcast.chat.reader import AnswerForm
from lmcast.errors import UsageError
from lmcast.text.template import Message
from lmcast.text.tokenizer import Tokenizer

Part: TypeAlias = Mapping[str, Any]

# The fields of a message in which other APIs put media. A chat template would silently ignore them.
MEDIA_FIELDS = ("image", "images", "image_url", "audio", "video", "videos")


@dataclass(frozen=True)
class PlaceholderRun:
    """A run of adjacent placeholder tokens in a prompt, which all belong to one image."""

    image: int  # the image's index in the prompt
    offset: int  # how many of that image's placeholders come before this run
    start: int  # the position of the run's first token
    count: int


class Placeholders:
    """Handles the placeholder token that stands for an image. `id` is None for a text model.

    If a user types the token's text, it is encoded as ordinary text. So are the `others`, which are
    placeholders for media that the model cannot be given.

    `text` is what stands for a whole image in a prompt's text. That is the placeholder too, unless
    the model has another token as a `marker`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        id: int | None,
        others: Iterable[int] = (),
        marker: str | None = None,
    ) -> None:
        self.id, self._tokenizer = id, tokenizer
        self._token = "" if id is None else tokenizer.token(id) or ""
        self.text = marker or self._token
        media = (tokenizer.token(other) or "" for other in others)
        self._hidden = frozenset([self.text, self._token, *media])

    def escape(self, text: str) -> str:
        """Escape any placeholders in a text, so that they are encoded as ordinary text."""
        return self._tokenizer.escape(text, self._hidden)

    def encode(
        self, text: str, images: Sequence[Sequence[str | int]], add_special: bool
    ) -> tuple[list[int], list[PlaceholderRun]]:
        """Return a text's tokens with each placeholder expanded, and where the runs of them lie.

        Each item of `images` is the expansion of one placeholder: a string in it is text, and an
        integer is a run of that many placeholder tokens.
        """
        pieces = text.split(self.text) if self.text else [text]
        if len(pieces) != len(images) + 1:
            raise UsageError(
                f"the chat template wrote {len(pieces) - 1} image placeholders "
                f"for {len(images)} images"
            )
        # Each run is tokenized as a single placeholder, and is repeated afterwards.
        whole, runs = "", list[tuple[int, int, int]]()
        for image, (piece, parts) in enumerate(zip(pieces, [*images, ()], strict=True)):
            whole, offset = whole + piece, 0
            for part in parts:
                whole += part if isinstance(part, str) else self._token
                if isinstance(part, int):
                    runs.append((image, offset, part))
                    offset += part
        found = self._tokenizer.encode(whole, add_special)
        if sum(token == self.id for token in found) != len(runs):
            raise UsageError(
                f"the tokenizer does not keep the image placeholder {self._token} whole"
            )

        tokens, placed, remaining = list[int](), [], iter(runs)
        for token in found:
            count = 1
            if token == self.id:
                image, offset, count = next(remaining)
                placed.append(PlaceholderRun(image, offset, len(tokens), count))
            tokens += [token] * count
        return tokens, placed

    def shared_length(
        self, prefix: str, images: Sequence[Sequence[str | int]], tokens: Sequence[int]
    ) -> int:
        """Return how many of a rendered conversation's `tokens` a prefix of its text has too."""
        own, _ = self.encode(prefix, images[: prefix.count(self.text)], add_special=False)
        pairs = enumerate(zip(own, tokens, strict=False))
        return next((index for index, (a, b) in pairs if a != b), len(own))


class PromptText(NamedTuple):
    """A prompt as text, with a placeholder for each image."""

    text: str
    images: list[tuple[object, bool]]  # each with whether the prompt asks for low detail
    form: AnswerForm | None = None  # None for a raw prompt, to which no template was applied
    shared_prefixes: Callable[[], set[str]] = set  # see `branches.shared_prefixes`


class PartReader:
    """Takes the images out of one prompt's parts, and keeps its text from spelling tokens."""

    def __init__(self, tokenizer: Tokenizer, placeholders: Placeholders) -> None:
        self._tokenizer, self._placeholders = tokenizer, placeholders
        self.images: list[tuple[object, bool]] = []

    def raw(self, prompt: str | Sequence[Part]) -> PromptText:
        """Return a prompt that has no template. The text of a special token is that token."""
        parts = [{"text": prompt}] if isinstance(prompt, str) else map(self._part, prompt)
        escape, image = self._placeholders.escape, self._placeholders.text
        texts = (part.get("text", part.get("thinking")) for part in parts)
        return PromptText("".join(image if t is None else escape(t) for t in texts), self.images)

    def message(self, message: Message) -> dict[str, Any]:
        """Return a message in which all text is escaped, and an image is `{"type": "image"}`."""
        if beside := next(filter(message.get, MEDIA_FIELDS), None):
            raise UsageError(f"a message's {beside} is not read; put images in its content")
        others = {name: value for name, value in message.items() if name != "content"}
        if not isinstance(given := message.get("content"), list | tuple):
            return dict(self.escape(message))
        parts = self.escape([self._part(part) for part in given])
        # A template joins the parts, perhaps trimmed, which might form a special token.
        if self.escape(joined := "".join(p.get("text", " ").strip() for p in parts)) != joined:
            for part in (part for part in parts if "text" in part):
                part["text"] = self._tokenizer.escape(part["text"], closed=True)
        return {**self.escape(others), "content": parts}

    def escape(self, content: Any) -> Any:
        """Return a copy of any JSON value, in which the text of a special token stays text."""
        if isinstance(content, Mapping):
            return {self.escape(key): self.escape(value) for key, value in content.items()}
        if isinstance(content, list | tuple):
            return [self.escape(item) for item in content]
        if isinstance(content, str):
            return self._placeholders.escape(self._tokenizer.escape(content))
        return content

    def _part(self, part: object) -> Part:
        match part:
            case {"type": "text", "text": str(text)}:
                return {"type": "text", "text": text}
            case {"type": "thinking", "thinking": str(thought)}:
                return {"type": "thinking", "thinking": thought}
            case {"type": "image_url", "image_url": {"url": source, **more}}:
                self.images.append((source, more.get("detail") == "low"))
            case (
                {"type": "image_url", "image_url": source}
                | {"type": "image", "image": source}
                | {"type": "image", "path": source}
                | {"type": "image", "url": source}
            ):
                self.images.append((source, False))
            case {"type": "video" | "video_url"}:
                raise UsageError("videos are not supported; give some of the frames as images")
            case _:
                raise UsageError(
                    'a part must be {"type": "text", "text": ...}, {"type": "image", "image": ...} '
                    f"or an image_url, not {part!r:.80}"
                )
        return {"type": "image"}


def with_images(text: str, images: Iterable[object]) -> str | list[Part]:
    """Return a message's content with the images before the text, or just the text if none."""
    parts: list[Part] = [{"type": "image", "image": image} for image in images]
    return [*parts, {"type": "text", "text": text}] if parts else text
