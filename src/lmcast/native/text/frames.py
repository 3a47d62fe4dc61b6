"""Derives the text around each message from a chat template, by rendering markers through it."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import TypeAlias

from lmcast.chat.conversation import Conversation
from lmcast.chat.dialect import Dialect
from lmcast.chat.parts import PartReader, PromptText
from lmcast.chat.rendering import render_conversation
from lmcast.errors import UsageError
from lmcast.native.text import NotExact
from lmcast.native.text.slots import Frame, Part, Slot, Trim
from lmcast.text.template import Message
from lmcast.text.tokenizer import unescaped

# A question, a thought and an answer. The last turn of a prompt has only its question.
Turn: TypeAlias = Sequence[str]

# A marker is a slot's number, and its turn's or a date's format, between two of Unicode's
# noncharacters. Padding it with two kinds of white space shows how the template trims a message.
_MARKER = re.compile("\ufdd0(\\d)([^\ufdd1]*)\ufdd1")
_BEFORE, _AFTER = "\n\u2003", "\u2003\n"

_TURN_SLOTS = Slot.QUESTION, Slot.THOUGHT, Slot.ANSWER
_STRING = re.compile(r"""(["'])([^\s"'\\]{2,40})\1""")
_MOST_STRINGS = 500

# The system messages and the turns on which the frames are checked.
_SYSTEMS = "Be brief.", "\n Say “oui”.\n\nOr {{ not }}. \n"
_TURNS = (
    ("Hello!", "", "Hi."),
    ("  What is\n2 + 2?\t\n", "Easy:\n\nfour.", "  It is 4. \n"),
    ('\n"日本語" \\n <b>', "", "\n\nYes & no"),
    ("Go on.", "Let me", ""),
    ("And?", "", ""),
    ("Thanks. ", "Polite.", "Welcome."),
)
_CONVERSATIONS = [
    (system, (_TURNS * 2)[start : start + count])
    for system, start, count in product(_SYSTEMS, range(len(_TURNS)), (1, 2, 5))
]


@dataclass(frozen=True)
class ChatFrames:
    """The frames of one way to chat. Those of a turn are without a thought and with one."""

    alone: Frame  # the whole prompt for a first question
    first: tuple[Frame, Frame]  # the start of a longer prompt, up to the end of its first answer
    middle: tuple[Frame, Frame]  # from there to the end of the next answer
    last: Frame  # from the last answer to the prompt's end
    triggers: Frame = ()  # the texts that make the template do otherwise, if a slot holds them

    def text(self, system: str, turns: Sequence[Turn]) -> str:
        """Return a conversation's prompt, as C renders it."""
        text = ""
        for index, turn in enumerate(turns):
            if index == len(turns) - 1:
                frame = self.last if index else self.alone
            else:
                frame = (self.middle if index else self.first)[bool(turn[1])]
            slots = {Slot.SYSTEM: system, **dict(zip(_TURN_SLOTS, turn, strict=False))}
            for part in frame:
                text = part.added_to(text, slots)
        return text


@dataclass(frozen=True)
class ChatStyle:
    """One way to chat with a model: with a system message or none, and with some variables."""

    dialect: Dialect
    reader: PartReader
    has_system: bool
    variables: Mapping[str, object]

    def frames(self) -> ChatFrames:
        """Return the frames, checked against the template. Raise NotExact if there are none."""
        try:
            alone = [part for part, _ in self._parts(1, with_thoughts=False)]
            (first, middle, last), thinking = (_cut(self._parts(3, each)) for each in (False, True))
        except UsageError as cause:
            raise NotExact(str(cause)) from cause
        for variant in (thinking, list(map(_trimming_further, thinking))):
            frames = ChatFrames(alone, (first, variant[0]), (middle, variant[1]), last)
            if all(self._agrees(frames, *conversation) for conversation in _CONVERSATIONS):
                return replace(frames, triggers=list(self._triggers(frames)))
        raise NotExact("the chat template does more than put text around each message")

    def prompt(self, system: str, turns: Sequence[Turn], **variables: object) -> PromptText:
        """Return a conversation's prompt, as Python renders it."""
        messages: list[Message] = [{"role": "system", "content": system}] * self.has_system
        for question, thought, answer in turns[:-1]:
            reasoning = {"reasoning_content": thought} if thought else {}
            messages += (
                {"role": "user", "content": question},
                {"role": "assistant", "content": answer} | reasoning,
            )
        messages.append({"role": "user", "content": turns[-1][0]})
        conversation = Conversation(messages, variables={**self.variables, **variables})
        return render_conversation(conversation, self.dialect, self.reader)

    def _parts(self, count: int, with_thoughts: bool) -> list[tuple[Part, str]]:
        def render(marker: Callable[[Slot, object], str]) -> str:
            turns = [
                [
                    marker(slot, n) * (with_thoughts or slot is not Slot.THOUGHT)
                    for slot in _TURN_SLOTS
                ]
                for n in range(count)
            ]
            return self.prompt(marker(Slot.SYSTEM, ""), turns, strftime_now=date_marker).text

        return derived_parts(render)

    def _agrees(self, frames: ChatFrames, system: str, turns: Sequence[Turn]) -> bool:
        """Return whether the frames give the template's text, unless the template refuses."""
        try:  # a template may write the time, which then passes between the two
            return any(
                unescaped(self.prompt(system, turns).text) == frames.text(system, turns)
                for _ in range(2)
            )
        except UsageError:
            return True

    def _triggers(self, frames: ChatFrames) -> Iterator[Part]:
        """Yield each string of the template that has a meaning for it when a user writes it."""
        strings = dict.fromkeys(
            found[2] for found in _STRING.finditer(self.dialect.template.source)
        )
        if len(strings) > _MOST_STRINGS:
            raise NotExact(f"the chat template has more than {_MOST_STRINGS} strings to check")

        def agrees(system: str, question: str) -> bool:
            return self._agrees(frames, system, [(question, "Hm.", "Yes."), (question,)])

        every = " ".join(strings) + " ."
        if not agrees(every, every):
            for text in strings:
                if not agrees(f"{text} a {text}", "a"):
                    yield Part(Slot.SYSTEM, text=text)
                if not agrees("a", f"{text} a {text}"):
                    yield Part(Slot.QUESTION, text=text)


def date_marker(format: str) -> str:
    """Stands in for a template's `strftime_now`."""
    return _marker(Slot.DATE, format)


def derived_parts(render: Callable[[Callable[[Slot, object], str]], str]) -> list[tuple[Part, str]]:
    """Return the parts of what `render` gives for markers, each with its marker's label."""
    bare = _MARKER.split(render(_marker))
    padded = _MARKER.split(render(lambda *given: _BEFORE + _marker(*given) + _AFTER))
    if (bare[1::3], bare[2::3]) != (padded[1::3], padded[2::3]):
        raise NotExact("the chat template does more than put text around each message")
    trims = list(map(_trims, bare[::3], padded[::3]))
    parts = [(Part(Slot.FIXED, text=bare[0]), "")]
    for index, (number, label) in enumerate(zip(bare[1::3], bare[2::3], strict=True)):
        if (slot := Slot(int(number))) is Slot.DATE:
            parts.append((Part(slot, text=label), ""))
        else:
            parts.append((Part(slot, trims[index][1], trims[index + 1][0]), label))
        parts.append((Part(Slot.FIXED, text=bare[3 * index + 3]), ""))
    return parts


def _marker(slot: Slot, label: object) -> str:
    return f"\ufdd0{slot:d}{label}\ufdd1"


def _trims(bare: str, padded: str) -> tuple[Trim, Trim]:
    """Return how the messages before and after a fixed text are trimmed, on its side."""
    for end, start in product(Trim, Trim):
        if _AFTER.rstrip(end.characters) + bare + _BEFORE.lstrip(start.characters) == padded:
            return end, start
    raise NotExact("the chat template changes the white space around a message")


def _trimming_further(frame: Frame) -> Frame:
    """Return a turn's frame for a template that trims its thought and its answer as one text."""
    *before, answer = frame
    return [*before, answer._replace(end_trim=Trim.SPACE_SO_FAR)]


def _cut(parts: list[tuple[Part, str]]) -> list[Frame]:
    """Cut the parts of three turns after each answer."""
    frames: list[list[Part]] = [[]]
    for part, label in parts:
        if label not in ("", str(len(frames) - 1)):
            raise NotExact("the chat template does not write the messages in their order")
        frames[-1].append(part)
        frames += [[]] if part.slot is Slot.ANSWER else []
    if len(frames) != 3:
        raise NotExact("the chat template leaves out earlier answers")
    return list(frames)
