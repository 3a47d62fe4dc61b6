"""Scans text that arrives bit by bit, for parsers that are written as generators.

A method that needs more text yields, and goes on when the parser is resumed with more.

A *mark* is a fixed text of a model's notation, such as `<tool_call>{"name": "`. Models vary the
whitespace in them, so a mark is matched as its `pieces`, with any whitespace before each.
"""

import re
from collections.abc import Callable, Generator, Iterable
from functools import lru_cache
from typing import TypeAlias, TypeVar

Found = TypeVar("Found")
Waits: TypeAlias = Generator[None, None, Found]

SPACES = " \t\r\n"
SPACE_RUN = re.compile(f"[{SPACES}]*")


class CutOff(Exception):
    """The text has ended, or has gone astray, in the middle of something."""


@lru_cache(1024)
def pieces(mark: str) -> tuple[str, ...]:
    """Split a mark at its whitespace, around JSON's punctuation and after each tag."""
    return tuple(filter(None, re.split(r"\s+|(?<=[{},:>])|(?=[{},:])", mark)))


class Scanner:
    """The unread `text` of a stream. `is_closed` says that no more will be added to it."""

    def __init__(self, text: str = "", is_closed: bool = False) -> None:
        self.text, self.is_closed = text, is_closed

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def peek(self, at: int = 0) -> Waits[str]:
        """Return one character of the unread text, or "" if the stream ends before it."""
        while len(self.text) <= at and not self.is_closed:
            yield
        return self.text[at : at + 1]

    def run(self, pattern: re.Pattern[str], at: int = 0) -> Waits[str]:
        """Return the longest run of a class of characters, such as `[0-9]*`, without taking it."""
        while True:
            found = pattern.match(self.text, at)
            assert found
            if found.end() < len(self.text) or self.is_closed:
                return found[0]
            yield

    def skip_spaces(self) -> Waits[str]:
        """Take any whitespace, and return the character after it. Raise CutOff if there is none."""
        self.take(len((yield from self.run(SPACE_RUN))))
        if not self.text:
            raise CutOff
        return self.text[0]

    def match(self, marks: Iterable[str], at: int = 0) -> Waits[int | None]:
        """Return the end of the longest of the marks that comes at a position, or else None."""
        ends = []
        for mark in marks:
            if (end := (yield from self._end_of(mark, at))) is not None:
                ends.append(end)
        return max(ends, default=None)

    def skip(self, *marks: str) -> Waits[bool]:
        """Take the longest of the marks that comes next, and return whether any did."""
        end = yield from self.match(marks)
        self.take(end or 0)
        return end is not None

    def is_cut_in(self, marks: Iterable[str]) -> bool:
        """Return whether the stream has ended in one of the marks, after a whole tag of it."""
        rest = "".join(self.text.split())
        is_tagged = self.is_closed and ">" in rest
        return is_tagged and any("".join(pieces(mark)).startswith(rest) for mark in marks)

    def until(
        self, ends: Iterable[str], emit: Callable[[str], None], trims: bool = False
    ) -> Waits[str | None]:
        """Pass text to `emit` up to the first of some exact texts, and return that one, untaken.

        With `trims`, whitespace before it is dropped. If the stream ends first, return None, and
        leave unread what might have come just before one, or begun it.
        """
        ends = tuple(ends)
        longest, spaces = max(map(len, ends), default=0), SPACES if trims else ""
        while True:
            text = self.text
            if found := [(at, end) for end in ends if (at := text.find(end)) >= 0]:
                at, end = min(found)
                emit(self.take(at).rstrip(spaces))
                return end
            starts = range(max(0, len(text) - longest), len(text))
            held = (at for at in starts if any(end.startswith(text[at:]) for end in ends))
            emit(self.take(len(text[: next(held, None)].rstrip(spaces))))
            if self.is_closed:
                return None
            yield

    def _end_of(self, mark: str, at: int) -> Waits[int | None]:
        for piece in pieces(mark):
            at += len((yield from self.run(SPACE_RUN, at)))
            while (part := self.text[at : at + len(piece)]) != piece:
                if self.is_closed or not piece.startswith(part):
                    return None
                yield
            at += len(piece)
        return at
