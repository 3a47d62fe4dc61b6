"""Separates an answer into its thought, its text and its tool calls, while it is being written."""

import contextlib
import re
from dataclasses import dataclass, field

from lmcast.chat.arguments import ArgumentsReader
from lmcast.chat.conversation import NAME, Tool, ToolUse
from lmcast.chat.notation import Notation
from lmcast.chat.scanner import SPACE_RUN, CutOff, Scanner, Waits, pieces
from lmcast.chat.thoughts import Phase, ThoughtMarks

_NAME_RUN, _LINE_BREAKS = re.compile(f"{NAME}*"), re.compile("\n*")


@dataclass(frozen=True)
class AnswerForm:
    """What the answer to one conversation may hold, and the marks by which that is known."""

    marks: ThoughtMarks | None = None
    phase: Phase = Phase.START
    tool_use: ToolUse = field(default_factory=ToolUse)
    notations: tuple[Notation, ...] = ()  # empty if there are no tools
    tokens: frozenset[int] = frozenset()  # the added tokens that occur in the marks
    begun: str = ""  # the text that the answer continues
    may_think: bool = True  # if not, a thought is closed as soon as it opens
    inlines_thought: bool = False  # whether the thought counts as text, with its marks

    @property
    def triggers(self) -> list[str]:
        """The tags that open a call in the middle of free text."""
        return sorted({notation.trigger for notation in self.notations if notation.trigger})


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call that the model has written or, in a `Piece`, the part of it that one step adds.

    - `index` counts the calls of one answer from 0.
    - `name` is the function's name.
    - `arguments` is a JSON object as text. It is unfinished if the answer was cut off.
    """

    index: int
    name: str
    arguments: str


@dataclass(slots=True)
class Reading:
    """What some more of an answer has added to its parts, which come in this order."""

    reasoning: str = ""
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class AnswerReader:
    """An incremental parser of one answer. It holds back only what may be the start of a mark.

    Whitespace around a thought, and before a call, is dropped. Unless the text `is_free`, it is
    structured output, and no mark within it opens a call.
    """

    def __init__(self, form: AnswerForm, is_free: bool = True) -> None:
        self._form, self._marks, self._is_free = form, form.marks, is_free
        self._channels = form.marks.channels if form.marks else None
        self._scanner, self._reading, self._count = Scanner(), Reading(), 0
        self._name = ""  # that of the latest call
        self.is_thinking = form.phase is Phase.THOUGHT
        self._is_calling = False
        self._parser = self._answer()

    @property
    def held(self) -> int:
        """The number of characters that are not yet known to belong to any part."""
        return len(self._scanner.text)

    @property
    def is_in_free_text(self) -> bool:
        """Whether the answer is at a place where no grammar says what must come."""
        is_forced = self._is_calling or self._form.tool_use.is_required or not self._is_free
        return self.is_thinking or not is_forced

    def push(self, text: str, is_last: bool = False) -> Reading:
        """Take more of the answer, and return what is now known of it."""
        self._scanner.text += text
        self._scanner.is_closed, self._reading = is_last, Reading()
        next(self._parser, None)
        return self._reading

    def _answer(self) -> Waits[None]:
        phase = self._form.phase
        with contextlib.suppress(CutOff, RecursionError):
            if phase is Phase.THOUGHT:
                yield from self._thought()
            elif phase is not Phase.TEXT and not self._channels:
                yield from self._optional_thought()
            has_more = phase is not Phase.TEXT or (yield from self._text())
            while has_more:
                has_more = yield from self._message()

    def _message(self) -> Waits[bool]:
        """Read calls or text or, with channels, one message. Return whether another follows."""
        scanner, channels = self._scanner, self._channels
        if channels:
            yield from scanner.skip(channels.speaker)
            if (yield from self._optional_thought()):
                return True
        if (yield from self._calls()):
            return False
        has_header = channels and (yield from scanner.skip(*channels.text_headers))
        if scanner.is_closed and not has_header and self._is_in_a_header():
            return False
        return (yield from self._text())

    def _is_in_a_header(self) -> bool:
        """Return whether the answer was cut off before a thought, a text or a call could begin."""
        is_headed = self._form.tool_use.is_required or (self._channels and self._form.notations)
        return bool(is_headed or (self._marks and self._scanner.is_cut_in(self._marks.texts)))

    def _optional_thought(self) -> Waits[bool]:
        if not (self._marks and (yield from self._scanner.skip(self._marks.opening))):
            return False
        yield from self._thought()
        return True

    def _thought(self) -> Waits[None]:
        """Read a thought from after its opening, and the whitespace after its end."""
        assert self._marks
        scanner, marks, self.is_thinking = self._scanner, self._marks, True
        if is_inline := self._form.inlines_thought:
            self._add_text(marks.opening)
        scanner.take(len((yield from scanner.run(SPACE_RUN))))
        emit = self._add_text if is_inline else self._add_reasoning
        if not (yield from scanner.until([marks.end], emit, trims=True)):
            raise CutOff
        scanner.take(len(marks.end))
        self.is_thinking = False
        if is_inline:
            self._add_text(marks.closing.rstrip())
        elif self._is_free:  # the answer's first line keeps its indentation
            spaces = yield from scanner.run(SPACE_RUN)
            scanner.take(spaces.rfind("\n") + 1 or len(spaces))
        else:  # any other whitespace belongs to the format
            scanner.take(len((yield from scanner.run(_LINE_BREAKS))))

    def _text(self) -> Waits[bool]:
        """Read text, and any calls that follow it. Return whether another message follows."""
        scanner, triggers = self._scanner, self._form.triggers if self._is_free else []
        ends = [self._marks.end] if self._marks and self._channels else triggers
        found = yield from scanner.until(ends, self._add_text, trims=bool(triggers))
        if not found:
            self._add_text(scanner.take(len(scanner.text)))
        elif self._channels:
            scanner.take(len(found))
        else:
            self._is_calling = True
            yield from self._calls()
        return bool(found and self._channels)

    def _calls(self) -> Waits[bool]:
        """Read calls if they come next, in any of the notations, and return whether they did."""
        for notation in self._form.notations:
            if tool := (yield from self._head(notation, notation.openings)):
                break
        else:
            return False
        self._is_calling = True
        ends = [pieces(mark)[0] for mark in (notation.between, notation.closing) if mark]
        while tool:
            self._reading.calls.append(ToolCall(self._count, tool.name, ""))
            self._name, self._count = tool.name, self._count + 1
            reader = ArgumentsReader(self._scanner, notation.keyed, self._add_arguments)
            yield from reader.arguments(tool, ends)
            tool = yield from self._head(notation, (notation.between,) if notation.between else ())
        return True

    def _head(self, notation: Notation, openings: tuple[str, ...]) -> Waits[Tool | None]:
        """Take all that comes before a call's arguments if that is next, and return the tool."""
        scanner = self._scanner
        for opening in openings:
            if (start := (yield from scanner.match([opening]))) is None:
                continue
            start += len((yield from scanner.run(SPACE_RUN, start)))
            word = yield from scanner.run(_NAME_RUN, start)
            tools = [tool for tool in self._form.tool_use.tools if word.startswith(tool.name)]
            for tool in sorted(tools, key=lambda tool: -len(tool.name)):
                if end := (yield from scanner.match(notation.middles, start + len(tool.name))):
                    scanner.take(end)
                    return tool
        return None

    def _add_reasoning(self, text: str) -> None:
        self._reading.reasoning += text

    def _add_text(self, text: str) -> None:
        self._reading.text += text

    def _add_arguments(self, text: str) -> None:
        calls = self._reading.calls
        if text:
            before = calls.pop().arguments if calls else ""
            calls.append(ToolCall(self._count - 1, self._name, before + text))
