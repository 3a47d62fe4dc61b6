"""The rules for the values among one tool's arguments, with one notation's quotes and constants.

Objects and arrays have rules of their own, so that members may come in any order at every level.
llguidance's rule for a JSON schema serves for the rest, such as a number with bounds.
"""

import json
import re
from collections import deque
from collections.abc import Iterator
from typing import Any

from lmcast.chat import schemas
from lmcast.chat.arguments import is_bare_string
from lmcast.chat.conversation import Tool
from lmcast.chat.notation import Keyed
from lmcast.chat.schemas import DEFINITIONS, Schema, keyword
from lmcast.errors import UsageError
from lmcast.runtime.grammars import strings
from lmcast.runtime.grammars.formats import closed, json_rule
from lmcast.runtime.grammars.lark import (
    EMPTY,
    SPACE,
    Lark,
    either,
    fault_of,
    literal,
)
from lmcast.runtime.grammars.members import BARE_KEY, is_plain_object, members

# The most rules that all the tools' grammars may have together.
MOST_RULES = 50_000

_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")


class Values:
    """Adds the rules for one tool's values to a grammar. With no `keyed`, they are plain JSON.

    It is also the `Spelling` of the members of an object among them.
    """

    def __init__(self, lark: Lark, tool: Tool, keyed: Keyed | None) -> None:
        """Raise UsageError if the tool is strict, and its schema cannot be enforced."""
        self.lark, self.tool, self._keyed = lark, tool, keyed
        self._is_python = bool(keyed and keyed.is_python)
        self._has_bare_keys = bool(keyed and keyed.assign == ":")
        self._rules: dict[str, str] = {}  # each schema's, by the schema's text
        self._pending: deque[tuple[str, Any]] = deque()  # a queue, since schemas may be recursive
        schemas.require_compilable(tool.schema)
        if tool.is_strict and (fault := fault_of(json_rule(closed(tool.schema)))):
            raise self.refusal(fault)

    def value(self, schema: Any) -> str:
        """Return the name of the rule for a schema's values, which `define_all` defines."""
        if (text := json.dumps(schemas.constraints(schema))) not in self._rules:
            self._rules[text] = self.lark.reserve()
            self._pending.append((self._rules[text], schema))
        return self._rules[text]

    def define_all(self) -> None:
        while self._pending:
            if len(self.lark) > MOST_RULES:
                raise UsageError(
                    f"the tools' schemas need more than the limit of {MOST_RULES:,} rules"
                )
            name, schema = self._pending.popleft()
            self.lark.define(name, *dict.fromkeys(self._spellings(schema)))

    @property
    def comma(self) -> str:
        return self.lark.terminal(literal(","), SPACE)

    def key(self, name: str) -> str:
        spellings = [strings.exact_string(self._keyed, name)]
        if self._has_bare_keys and re.fullmatch(BARE_KEY, name):
            spellings.append(literal(name))
        return self.lark.terminal(either(spellings), literal(":"), SPACE)

    def any_key(self) -> str:
        quotes = "\"'" if self._is_python else '"'
        spellings = [rf"/{quote}[^\"'\\\x00-\x1f]*{quote}/" for quote in quotes]
        if self._has_bare_keys:
            spellings.append(f"/{BARE_KEY}/")
        return self.lark.terminal(either(spellings), literal(":"), SPACE)

    def _spellings(self, schema: Any) -> Iterator[str]:
        """Yield the alternatives of the rule for a schema's values."""
        flat, is_exact = schemas.flattened(schema, self.tool.schema)
        values, is_strict = schemas.listed_values(flat), self.tool.is_strict
        if is_strict and (not is_exact or (values and flat.keys() - {"type", "enum", "const"})):
            yield self._json(schema)
        elif choices := schemas.alternatives(flat):
            yield from map(self.value, choices)
        elif values:
            yield from map(self._constant, values)
        else:
            for name in sorted(schemas.stated_types(flat)):
                yield from self._of_type(name, flat)

    def _of_type(self, name: str, flat: Schema) -> list[str]:
        match name:
            case "object":
                return [self._object(flat)]
            case "array":
                return [self._array(flat)]
            case "number":
                stated = keyword(flat, "type", list) or [flat.get("type")]
                is_whole = "integer" in stated and "number" not in stated
                return [self._leaf("integer" if is_whole else "number", flat, _NUMBER_KEYWORDS)]
            case "string":
                return self._strings(flat)
        return list(map(self._constant, [True, False] if name == "boolean" else [None]))

    def _strings(self, flat: Schema) -> list[str]:
        """Return the rules for a string, in JSON's quotes and in the notation's own."""
        lark, keyed = self.lark, self._keyed
        if not flat.keys() & strings.STRING_KEYWORDS:
            return [lark.terminal(string) for string in strings.any_string(keyed)]
        spellings = [self._leaf("string", flat, strings.STRING_KEYWORDS)]
        if keyed and keyed.quote and is_bare_string(flat, self.tool.is_strict):
            quote, body = literal(keyed.quote), strings.string_body(flat, keyed)
            own = lark.lazy(quote, body, quote) if body else None
            spellings.append(own or lark.terminal(strings.any_string(keyed)[0]))
        return spellings

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return self.lark.terminal(strings.exact_string(self._keyed, value))
        if isinstance(value, dict | list):
            return self._json({"const": value})
        spellings = [json.dumps(value), repr(value)] if self._keyed else [json.dumps(value)]
        return self.lark.terminal(either(map(literal, spellings)))

    def _object(self, flat: Schema) -> str:
        needs_any_order = not self.tool.is_strict and len(keyword(flat, "properties", dict)) > 1
        if not (is_plain_object(flat) or needs_any_order) and self._compiles(flat):
            return self._json({**flat, "type": "object"})
        return self._bracketed("{", members(self.lark, flat, self), "}")

    def _array(self, flat: Schema) -> str:
        if "prefixItems" in flat and self._compiles(flat):
            return self._json({**flat, "type": "array"})
        item = self.value(None if "prefixItems" in flat else flat.get("items"))
        least, most = max(0, keyword(flat, "minItems", int)), flat.get("maxItems")
        if not isinstance(most, int) or most < least:
            most = None
        counts = f"{max(0, least - 1)},{'' if most is None else most - 1}"
        more = "" if most == 1 else f"({self.comma} {item}){{{counts}}}"
        items = EMPTY if most == 0 else f"({item} {more}){'' if least else '?'}"
        return self._bracketed("[", items, "]")

    def _bracketed(self, opening: str, inside: str, closing: str) -> str:
        # A space after a quote would not end a Python string.
        space = r"/(\n[ \t]{0,32})?/" if self._is_python else SPACE
        first, last = (literal(opening), SPACE), (space, literal(closing))
        return f"{self.lark.terminal(*first)} {inside} {self.lark.terminal(*last)}"

    def _leaf(self, type: str, flat: Schema, keywords: tuple[str, ...]) -> str:
        """Return the rule for a number or a JSON string, with each keyword that it can enforce."""
        given = {name: flat[name] for name in keywords if name in flat}
        if given and not self._compiles({"type": type, **given}):
            given = {k: v for k, v in given.items() if self._compiles({"type": type, k: v})}
            given = given if self._compiles({"type": type, **given}) else {}
        return self._json({"type": type, **given})

    def _compiles(self, schema: Schema) -> bool:
        return not fault_of(self._json_rule(schema))

    def _json(self, schema: Schema) -> str:
        return self.lark.rule(self._json_rule(schema))

    def _json_rule(self, schema: Schema) -> str:
        whole = self.tool.schema
        shared = {name: whole[name] for name in DEFINITIONS & whole.keys()}
        rooted = {**shared, **schema} if '"$ref"' in json.dumps(schema) else schema
        return json_rule(closed(rooted), (", ?", ": ?"), lenient=not self.tool.is_strict)

    def refusal(self, reason: str) -> UsageError:
        return UsageError(
            f"for the tool {self.tool.name}, which is strict, the JSON schema cannot be "
            f"enforced: {reason}"
        )
