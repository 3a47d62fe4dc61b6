"""The grammars of a whole answer: perhaps a thought, and then text, tool calls or both.

They match what `AnswerReader` reads, so the two change together.
"""

import json
from dataclasses import replace

from lmcast.chat.reader import AnswerForm
from lmcast.chat.thoughts import Channels, Phase
from lmcast.runtime.grammars.calls import Calls
from lmcast.runtime.grammars.formats import format_grammar
from lmcast.runtime.grammars.lark import ANY, ANY_SPACE, EMPTY, Lark, either, literal, mark, without
from lmcast.runtime.sampling import Sampling


def grammars_of(form: AnswerForm, sampling: Sampling) -> list[str]:
    """Return grammars in llguidance's JSON, one of which an answer with a format or tools must fit.

    A user's format may begin as a thought or a call does. In one grammar, the greedy lexer would
    then take it for that, so each way to begin has its own.
    """
    if sampling.grammar and form.marks and form.marks.end in sampling.grammar:
        form = replace(form, marks=None)  # the user's grammar has the thought in it
    text = None if form.tool_use.is_required else format_grammar(sampling)
    if text is None:
        return [_in_json(_Builder(form).with_tools())]
    grammars = [_in_json(_Builder(form).only_calls())] if form.notations else []
    has_headers = bool(form.marks and form.marks.channels)
    if form.phase is Phase.TEXT or not form.marks:
        return [*grammars, _in_json(text)]
    if form.phase is not Phase.AFTER_THOUGHT:
        grammars.append(_in_json(_Builder(form).before_text(has_thought=True), text))
    if form.phase is not Phase.THOUGHT:
        header = _Builder(form).before_text(has_thought=False) if has_headers else None
        grammars.append(_in_json(header, text) if header else _in_json(text))
    return grammars


def _in_json(lark: str, text: str | None = None) -> str:
    """Return a Lark grammar as llguidance takes it. It may refer to another one as `@text`."""
    inner = [{"name": "text", "lark_grammar": text}] if text else []
    return json.dumps({"grammars": [{"lark_grammar": lark}, *inner]})


class _Builder:
    """Builds one Lark grammar for an answer of some form."""

    def __init__(self, form: AnswerForm) -> None:
        self._form, self._lark = form, Lark()
        self._calls = Calls(self._lark, form.tool_use)
        self._channels = form.marks.channels if form.marks else None
        self._is_in_text = form.phase is Phase.TEXT

    def with_tools(self) -> str:
        """Return the grammar of an answer that has tools, and no format for its text."""
        if self._form.tool_use.is_required and not self._is_in_text:
            return self.only_calls()
        body = self._messages(self._channels) if self._channels else self._free_text()
        return self._lark.text(f"{self._optional_thought(ANY_SPACE)} {body}")

    def only_calls(self) -> str:
        is_closed = self._form.phase is Phase.AFTER_THOUGHT
        calls = self._lark.rule(*map(self._calls.whole, self._form.notations))
        return self._lark.text(calls if is_closed else f"{self._optional_thought()} {calls}")

    def before_text(self, has_thought: bool) -> str:
        """Return the grammar of an answer whose text is the grammar `@text`."""
        thought = self._thought() if has_thought else ""
        header = self._lark.terminal(_text_header(self._channels)) if self._channels else ""
        return self._lark.text(f"{thought} {header} @text")

    def _optional_thought(self, space: str = "") -> str:
        if not self._form.marks or self._is_in_text:
            return ""
        return self._thought() if self._form.phase is Phase.THOUGHT else f"{self._thought(space)}?"

    def _thought(self, space: str = "") -> str:
        """Return the terminal for a thought after some `space`, or for the rest of an open one.

        The line breaks after it are its own, since the reader drops those before any text.
        """
        marks = self._form.marks
        assert marks
        opening = "" if self._form.phase is Phase.THOUGHT else f"{space} {mark(marks.opening)}"
        after = mark(marks.channels.speaker) if marks.channels else r"/\n{0,4}/"
        return self._lark.terminal(opening, without(marks.end), literal(marks.end), after)

    def _free_text(self) -> str:
        """Return the rule for calls, or for any text that calls may follow. With one trigger:

        TEXT | "" | LEAD calls_after_the_trigger | calls_that_have_no_trigger

        TEXT has no trigger in it, and LEAD is such a text and the trigger.
        """
        form, lark = self._form, self._lark
        untagged = [notation for notation in form.notations if not notation.trigger]
        # Text does not begin as a thought or a call does. Within a message, any beginning is text.
        starts = [self._calls.head(notation) for notation in untagged]
        if form.marks:
            starts.append(mark(form.marks.opening, ANY_SPACE))
        text = without(*form.triggers)
        begins_otherwise = f"& ~({ANY_SPACE} {either(starts)} {ANY})"
        start = begins_otherwise if starts and not self._is_in_text else ""

        choices = []
        if not form.tool_use.is_required:
            choices += [lark.terminal(f"/(?s:.+)/ & {text}", start), EMPTY]
        for notation in form.notations:
            if trigger := notation.trigger:
                lead = lark.terminal(f"({text} {literal(trigger)})", start)
                choices.append(f"{lead} {self._calls.after_trigger(notation, trigger)}")
        if form.tool_use.is_required or not self._is_in_text:
            choices += map(self._calls.whole, untagged)
        return lark.rule(*choices)

    def _messages(self, channels: Channels) -> str:
        """Return the expression for perhaps one message of text, and then a call or a last text."""
        form, lark = self._form, self._lark
        assert form.marks
        header, text = _text_header(channels), without(form.marks.end)
        end = f"{literal(form.marks.end)} {mark(channels.speaker)}"
        last = list(map(self._calls.whole, form.notations))
        if not form.tool_use.is_required:
            last.append(lark.terminal(header, text))
        messages = f"{lark.terminal(header, text, end)}? {lark.rule(*last)}"
        if not self._is_in_text:
            return messages
        more = f"{lark.terminal(text, end)} {messages}"
        return more if form.tool_use.is_required else lark.rule(more, lark.terminal(text), EMPTY)


def _text_header(channels: Channels) -> str:
    return either(map(mark, channels.text_headers))
