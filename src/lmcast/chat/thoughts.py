"""The marks with which a model sets its thought apart from its answer."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

_TAG = r"<[^<>\s]+>|\[[A-Z_/]+\]"
# A closing tag whose name speaks of thinking, such as `</think>`, `</seed:think>` or `[/THINK]`.
_CLOSING_TAG = re.compile(r"</[\w:]{0,20}(?:think|thought|thinking)>|\[/THINK\]")


class Phase(Enum):
    """The place in an answer at which its prompt ends."""

    START = auto()
    THOUGHT = auto()
    AFTER_THOUGHT = auto()  # as when the template writes an empty thought, to turn thinking off
    TEXT = auto()  # as when a message is continued


@dataclass(frozen=True)
class Channels:
    """The headers of an answer that is a series of messages, each ended as a thought is."""

    speaker: str  # begins each message but the first
    text_headers: tuple[str, ...]  # one of them follows, if the message is text for the user


@dataclass(frozen=True)
class ThoughtMarks:
    """The texts before and after a thought, with the whitespace that the template gives them."""

    opening: str
    closing: str
    channels: Channels | None = None

    @property
    def end(self) -> str:
        """The exact text that ends a thought."""
        return self.closing.strip()

    @property
    def texts(self) -> list[str]:
        headers = [self.channels.speaker, *self.channels.text_headers] if self.channels else []
        return [self.opening, self.closing, *headers]

    def phase_after(self, prompt: str) -> Phase:
        """Return where an answer starts whose prompt ends with the template's header for it."""
        if prompt.rstrip().endswith(self.opening.strip()):
            return Phase.THOUGHT
        is_closed = prompt.rstrip().endswith(self.end) and not self.channels
        return Phase.AFTER_THOUGHT if is_closed else Phase.START


# OpenAI's Harmony format.
HARMONY = ThoughtMarks(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    Channels(
        "<|start|>assistant",
        (
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
        ),
    ),
)


def marks_around(thought: str, rendered: str) -> ThoughtMarks | None:
    """Return the tags on both sides of a thought in a rendered conversation, if it has them."""
    before, _, after = rendered.partition(thought)
    opening, closing = re.search(rf"({_TAG})\w*\s*$", before), re.match(rf"\s*({_TAG})\n*", after)
    return ThoughtMarks(opening[0], closing[0]) if opening and closing else None


def marks_among(texts: Iterable[str]) -> ThoughtMarks | None:
    """Return the first tags for a thought that some texts name, such as a model's added tokens."""
    closing = next(filter(None, map(_CLOSING_TAG.search, texts)), None)
    if closing is None:
        return None
    if (tag := closing[0]).startswith("<"):  # such tags have lines of their own
        return ThoughtMarks(tag.replace("/", "") + "\n", f"\n{tag}\n\n")
    return ThoughtMarks(tag.replace("/", ""), tag)
