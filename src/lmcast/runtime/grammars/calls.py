"""The grammar of tool calls in one notation: their marks, their names and their arguments."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from lmcast.chat import schemas
from lmcast.chat.arguments import is_bare_string
from lmcast.chat.conversation import ToolUse
from lmcast.chat.notation import Keyed, Notation
from lmcast.runtime.grammars import strings
from lmcast.runtime.grammars.lark import ANY_SPACE, SPACE, Lark, either, literal, mark, without
from lmcast.runtime.grammars.members import BARE_KEY, is_plain_object, members
from lmcast.runtime.grammars.values import Values

# The limit for one answer. Without it, a small model may repeat a call until the context is full.
MAX_CALLS = 16


class Calls:
    """Adds the rules for calls of some tools to a grammar."""

    def __init__(self, lark: Lark, use: ToolUse) -> None:
        self._lark, self._use = lark, use
        self._arguments: dict[Keyed | None, dict[str, str]] = {}  # each tool's rule, by its name

    def whole(self, notation: Notation) -> str:
        """Return the expression for calls from their opening on."""
        return self._after(notation, notation.openings)

    def after_trigger(self, notation: Notation, trigger: str) -> str:
        """Return the expression for calls whose trigger has been written."""
        return self._after(notation, (text.removeprefix(trigger) for text in notation.openings))

    def head(self, notation: Notation) -> str:
        """Return the expression for all that a reader takes as the start of a first call."""
        openings, middles = (
            either(mark(text, ANY_SPACE) for text in texts)
            for texts in (notation.openings, notation.middles)
        )
        names = either(literal(tool.name) for tool in self._use.tools)
        return f" {ANY_SPACE} ".join([openings, names, middles])

    def _after(self, notation: Notation, openings: Iterable[str]) -> str:
        first = self._call(notation, f"{SPACE} {either(map(mark, openings))}")
        gap = "" if notation.keyed else " "  # a keyed value would take whitespace for its own
        closing = mark(gap + notation.closing)
        if self._use.is_single or not notation.between:
            return f"{first} {self._lark.terminal(closing)}" if notation.closing else first
        more = f"{self._call(notation, mark(gap + notation.between))}{{0,{MAX_CALLS - 1}}}"
        trailer = f"({mark(notation.trailer)})?" if notation.trailer else ""
        ending = self._lark.terminal(closing, SPACE, trailer)
        return f"{first} {more} {ending}" if notation.closing else f"{first} {more} {ending}?"

    def _call(self, notation: Notation, before: str) -> str:
        """Return the rule for one call. All that comes before its arguments is one terminal."""
        lark, keyed = self._lark, notation.keyed
        if keyed not in self._arguments:
            rules = {t.name: _arguments(Values(lark, t, keyed), keyed) for t in self._use.tools}
            self._arguments[keyed] = rules
        start, middle = lark.terminal(before), lark.terminal(either(map(mark, notation.middles)))
        named = self._arguments[keyed].items()
        return lark.rule(*(f"{lark.terminal(start, literal(n), middle)} {x}" for n, x in named))


def _arguments(values: Values, keyed: Keyed | None) -> str:
    """Return the rule for one tool's arguments."""
    tool = values.tool
    if keyed is None:
        rule = values.value(tool.schema)
    else:
        choices = schemas.choices(tool.schema, tool.schema)
        _, is_exact = schemas.flattened(tool.schema, tool.schema)
        if tool.is_strict and not (is_exact and all(map(is_plain_object, choices))):
            raise values.refusal("this model's notation takes only a plain list of properties")
        spelling = _Quoted(values, keyed) if keyed.quote else _Tagged(values, keyed)
        rule = values.lark.rule(*(members(values.lark, choice, spelling) for choice in choices))
    values.define_all()
    return rule


@dataclass(frozen=True)
class _Quoted:
    """Arguments such as `city='Oslo', days=2`."""

    values: Values
    keyed: Keyed

    @property
    def comma(self) -> str:
        return self.values.lark.terminal(mark(self.keyed.comma), SPACE) if self.keyed.comma else ""

    def key(self, name: str) -> str:
        is_bare = re.fullmatch(BARE_KEY, name)
        return self._assigned(literal(name) if is_bare else strings.exact_string(self.keyed, name))

    def any_key(self) -> str:
        return self._assigned(f"/{BARE_KEY}/")

    def value(self, schema: Any) -> str:
        return self.values.value(schema)

    def _assigned(self, key: str) -> str:
        return self.values.lark.terminal(key, literal(self.keyed.assign.strip()), SPACE)


@dataclass(frozen=True)
class _Tagged:
    """Arguments such as `<parameter=city>Oslo</parameter>`. A value's rule has its end tag."""

    values: Values
    keyed: Keyed
    comma: str = ""

    def key(self, name: str) -> str:
        return self._tagged(literal(name))

    def any_key(self) -> str:
        return self._tagged(f"/{BARE_KEY}/")

    def value(self, schema: Any) -> str:
        lark, tool, end = self.values.lark, self.values.tool, self.keyed.after.strip()
        spellings = []
        for choice in schemas.choices(schema, tool.schema):
            listed, others = schemas.listed_values(choice), choice
            if is_bare_string(choice, tool.is_strict):
                texts = [literal(value) for value in listed if isinstance(value, str)]
                if not (body := either(texts) if texts else strings.string_body(choice)):
                    return lark.terminal(without(end), literal(end), SPACE)  # it matches any value
                ending = either([literal(self.keyed.after.rstrip()), literal(end)])
                spellings.append(f"{lark.lazy(body, ending)} {lark.terminal(SPACE)}?")
                if not (types := sorted(schemas.stated_types(choice) - {"string"})):
                    continue
                rest = [value for value in listed if not isinstance(value, str)]
                others = {"enum": rest} if rest else {**choice, "type": types}
            ending = lark.terminal(SPACE, literal(end), SPACE)
            spellings.append(f"{self.values.value(others)} {ending}")
        return lark.rule(*spellings)

    def _tagged(self, key: str) -> str:
        before, assign = self.keyed.before, self.keyed.assign
        newline = r"/\n?/" if assign.endswith("\n") else ""
        return self.values.lark.terminal(mark(before), key, mark(assign.rstrip()), newline)
