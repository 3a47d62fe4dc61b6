"""The parts of a frame, which is a prompt's text with slots for messages. See `c/frames.h`."""

from collections.abc import Mapping, Sequence
from enum import IntEnum, auto
from typing import NamedTuple, TypeAlias

from lmcast.text.template import strftime_now


class Slot(IntEnum):
    """What a part of a frame holds."""

    FIXED = 0  # its own text
    DATE = auto()  # the time, in the format that its text gives
    RAW = auto()  # a text that may spell special tokens
    SYSTEM = auto()
    QUESTION = auto()
    THOUGHT = auto()
    ANSWER = auto()


class Trim(IntEnum):
    """What a template takes off one end of a message."""

    NOTHING = 0
    NEWLINES = auto()
    SPACE = auto()
    SPACE_SO_FAR = auto()  # at its end: if it is blank, the white space before it goes too

    @property
    def characters(self) -> str | None:
        """The argument of `str.strip` that does this."""
        return ("", "\n", None, None)[self]


class Part(NamedTuple):
    slot: Slot
    start_trim: Trim = Trim.NOTHING
    end_trim: Trim = Trim.NOTHING
    text: str = ""

    def added_to(self, before: str, texts: Mapping[Slot, str]) -> str:
        """Return a text with this part after it, given the text of each slot."""
        if self.slot in (Slot.FIXED, Slot.DATE):
            return before + (self.text if self.slot is Slot.FIXED else strftime_now(self.text))
        text = texts[self.slot].lstrip(self.start_trim.characters).rstrip(self.end_trim.characters)
        return (before + text).rstrip() if self.end_trim is Trim.SPACE_SO_FAR else before + text


Frame: TypeAlias = Sequence[Part]
