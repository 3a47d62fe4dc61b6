"""The grammar of a whole answer: perhaps a thought, and then text, tool calls or both.

It matches what `AnswerReader` reads, so the two change together.
"""

from functools import cache

from lmcast.chat.notation import Keyed, Notation
from lmcast.chat.reader import AnswerForm
from lmcast.chat.scanner import pieces
from lmcast.chat.thoughts import Phase
from lmcast.runtime.grammars.arguments import ArgumentsGrammar
from lmcast.runtime.grammars.lark import (
    ANY,
    ANY_SPACE,
    EMPTY,
    SPACE,
    Lark,
    either,
    literal,
    mark,
    without,
)

# The limit for one answer. Without it, a small model may repeat a call until the context is full.
MAX_CALLS = 16


def answer_grammar(form: AnswerForm, text: str | None) -> str:
    """Return an answer's grammar in Lark. `text` is the expression for its text, if not free."""
    return _AnswerGrammar(form).lark(text)


class _AnswerGrammar:
    def __init__(self, form: AnswerForm) -> None:
        self._form, self._lark, self._use = form, Lark(), form.tool_use
        self._channels = form.marks.channels if form.marks else None
        self._is_in_text = form.phase is Phase.TEXT
        self._arguments = cache(self._new_arguments)
        self._tools = {tool.name: tool for tool in self._use.tools}

    def lark(self, text: str | None) -> str:
        notations, lark = self._form.notations, self._lark
        if self._use.is_required and self._is_in_text:  # the text has begun, and calls follow it
            body = self._free_text(must_call=True)
        elif self._use.is_required:
            body = lark.rule(*map(self._opened_calls, notations))
        elif text is None:
            body = self._free_text(must_call=False)
        else:
            calls = map(self._calls_beside_json, notations * (not self._is_in_text))
            header = lark.terminal(self._header) if self._channels and not self._is_in_text else ""
            body = lark.rule(f"{header} {text}", *calls)
        return lark.text(f"{self._thought(is_free=text is None)} {body}")

    def _thought(self, is_free: bool) -> str:
        """Return the expression for the thought, or for the rest of one that the prompt opened."""
        marks, phase = self._form.marks, self._form.phase
        is_free = is_free and not self._use.is_required
        if not marks or self._is_in_text or (phase is Phase.AFTER_THOUGHT and not is_free):
            return ""
        after = mark(marks.channels.speaker) if marks.channels else r"/[ \n]{0,4}/"
        rest = without(marks.end), literal(marks.end), after
        if phase is Phase.THOUGHT:
            return self._lark.terminal(*rest)
        return self._lark.terminal(ANY_SPACE * is_free, mark(marks.opening), *rest) + "?"

    def _free_text(self, must_call: bool) -> str:
        """Return the expression for calls, or for any text that calls may follow."""
        form, lark = self._form, self._lark
        untagged = [notation for notation in form.notations if not notation.trigger]
        if form.marks and (channels := form.marks.channels):
            body, end = without(form.marks.end), (literal(form.marks.end), mark(channels.speaker))
            calls = [*map(self._opened_calls, untagged)]
            last = lark.rule(*calls, *[lark.terminal(self._header, body)] * (not must_call))
            messages = f"{lark.terminal(self._header, body, *end)}? {last}"
            if not self._is_in_text:
                return messages
            more = f"{lark.terminal(body, *end)} {messages}"
            return more if must_call else lark.rule(more, lark.terminal(body), EMPTY)

        # Text does not begin as a thought or a call does. Within a message, any beginning is text.
        starts = [] if self._is_in_text else [self._head(n, ANY_SPACE) for n in untagged]
        if form.marks and not self._is_in_text:
            starts.append(mark(form.marks.opening, ANY_SPACE))
        others = f"& ~({ANY_SPACE} {either(starts)} {ANY})" if starts else ""
        text = without(*form.triggers)
        choices = [] if must_call else [lark.terminal(f"/(?s:.+)/ & {text}", others), EMPTY]
        for notation in form.notations:
            if trigger := notation.trigger:
                lead = lark.terminal(f"({text} {literal(trigger)})", others)
                openings = (mark(opening.removeprefix(trigger)) for opening in notation.openings)
                space = SPACE * any(pieces(o)[0] == trigger for o in notation.openings)
                choices.append(f"{lead} {self._calls(notation, f'{space} {either(openings)}')}")
            elif must_call or not self._is_in_text:
                choices.append(self._opened_calls(notation))
        return lark.rule(*choices)

    def _opened_calls(self, notation: Notation) -> str:
        return self._calls(notation, f"{SPACE} {either(map(mark, notation.openings))}")

    def _calls_beside_json(self, notation: Notation) -> str:
        """Return the rule for calls that open as JSON does, with terminals that suit both."""
        if not (opening := notation.openings[0]).startswith("{"):
            return self._opened_calls(notation)
        *first, last = map(literal, pieces(opening))
        return f"{' '.join(first)} {self._calls(notation, f'{SPACE} {last}')}"

    def _calls(self, notation: Notation, opening: str) -> str:
        """Return the rule for some calls, the first of which follows the expression `opening`."""
        lark, middle = self._lark, self._lark.terminal(either(map(mark, notation.middles)))

        def call(before: str) -> str:
            first = lark.terminal(before)
            return lark.rule(
                *(
                    f"{lark.terminal(first, literal(name), middle)} "
                    + self._arguments(name, notation.keyed)
                    for name in self._tools
                )
            )

        gap = " " * (not notation.keyed)  # a keyed value would take whitespace for its own
        closing = mark(gap + notation.closing)
        if self._use.is_single or not notation.between:
            return f"{call(opening)} {lark.terminal(closing) if notation.closing else ''}"
        more = f"{call(mark(gap + notation.between))}{{0,{MAX_CALLS - 1}}}"
        trailer = f"({mark(notation.trailer)})?" * bool(notation.trailer)
        ending = lark.terminal(closing, SPACE, trailer) + "?" * (not notation.closing)
        return f"{call(opening)} {more} {ending}"

    def _head(self, notation: Notation, space: str) -> str:
        """Return the expression for all that comes before the arguments of a first call."""
        openings, middles = (
            either(mark(text, space) for text in texts)
            for texts in (notation.openings, notation.middles)
        )
        return f"{openings} {space} {either(map(literal, self._tools))} {space} {middles}"

    @property
    def _header(self) -> str:
        assert self._channels
        return either(map(mark, self._channels.text_headers))

    def _new_arguments(self, name: str, keyed: Keyed | None) -> str:
        return ArgumentsGrammar(self._lark, self._tools[name], keyed).arguments()
