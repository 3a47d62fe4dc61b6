"""The grammar of one tool's arguments, in one notation.

llguidance's own rule for a JSON schema fixes the order of an object's properties. A model that
writes them in another order would silently lose the ones that it has passed. So objects and arrays
have rules of their own here, and that rule serves for the rest, such as a number with bounds.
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
    mark,
    without,
)

# The most rules that all the tools' grammars may have together.
MOST_RULES = 50_000

# A rule's parameter has this many bits, each of which says whether one property has been written.
_TRACKED = 64

_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# The keywords that only llguidance's own rule enforces.
_OBJECT_KEYWORDS = {"patternProperties", "minProperties", "maxProperties"}
_BARE_KEY = r"[\w$@][\w$@ .\/-]*"


class ArgumentsGrammar:
    """Adds the rules for one tool's arguments to a grammar. With no `keyed`, they are JSON."""

    def __init__(self, lark: Lark, tool: Tool, keyed: Keyed | None) -> None:
        self._lark, self._tool, self._keyed = lark, tool, keyed
        self._values: dict[str, str] = {}  # each schema's rule, by the schema's text
        self._pending: deque[tuple[str, Any]] = deque()  # a queue, since schemas may be recursive

    def arguments(self) -> str:
        """Return the rule for the arguments. Raise UsageError if a strict schema cannot be met."""
        schema = self._tool.schema
        if self._tool.is_strict and (fault := fault_of(json_rule(closed(schema)))):
            raise self._refusal(fault)
        rule = self._keyed_arguments(self._keyed) if self._keyed else self._value(schema)
        while self._pending:
            if len(self._lark) > MOST_RULES:
                raise UsageError(f"the tools' schemas need more than {MOST_RULES:,} rules")
            name, pending = self._pending.popleft()
            self._lark.define(name, *dict.fromkeys(self._spellings(pending)))
        return rule

    def _keyed_arguments(self, keyed: Keyed) -> str:
        schema, lark = self._tool.schema, self._lark
        choices = schemas.choices(schema, schema)
        is_exact = schemas.flattened(schema, schema)[1]
        if self._tool.is_strict and not (is_exact and all(map(_is_plain_object, choices))):
            raise self._refusal("this model's notation takes only a plain list of properties")
        comma = lark.terminal(mark(keyed.comma), SPACE) if keyed.comma else ""
        return lark.rule(*(self._members(choice, comma, keyed) for choice in choices))

    def _value(self, schema: object) -> str:
        """Return the name of the rule for a schema's values, which is defined later."""
        if (text := json.dumps(schemas.constraints(schema))) not in self._values:
            self._values[text] = self._lark.reserve()
            self._pending.append((self._values[text], schema))
        return self._values[text]

    def _spellings(self, schema: Any) -> Iterator[str]:
        """Yield the alternatives of the rule for a schema's values."""
        flat, is_exact = schemas.flattened(schema, self._tool.schema)
        values, is_strict = schemas.listed_values(flat), self._tool.is_strict
        if is_strict and (not is_exact or (values and flat.keys() - {"type", "enum", "const"})):
            yield self._json(schema)
        elif choices := schemas.alternatives(flat):
            yield from map(self._value, choices)
        elif values:
            yield from map(self._constant, values)
        else:
            for name in sorted(schemas.stated_types(flat)):
                yield from self._of_type(name, flat)

    def _of_type(self, name: str, flat: Schema) -> list[str]:
        lark, keyed = self._lark, self._keyed
        match name:
            case "object":
                return [self._object(flat)]
            case "array":
                return [self._array(flat)]
            case "number":
                stated = keyword(flat, "type", list) or [flat.get("type")]
                is_whole = "integer" in stated and "number" not in stated
                return [self._leaf("integer" if is_whole else "number", flat, _NUMBER_KEYWORDS)]
            case "string" if not flat.keys() & strings.STRING_KEYWORDS:
                return [lark.terminal(string) for string in strings.any_string(keyed)]
            case "string":
                spellings = [self._leaf("string", flat, strings.STRING_KEYWORDS)]
                if keyed and keyed.quote and is_bare_string(flat, self._tool.is_strict):
                    escapes = ["\\"] * keyed.is_python
                    body, quote = strings.string_body(flat, keyed.quote, *escapes), keyed.quote
                    spellings.append(lark.terminal(literal(quote), body, literal(quote)))
                return spellings
        return list(map(self._constant, [True, False] if name == "boolean" else [None]))

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return self._lark.terminal(strings.exact_string(self._keyed, value))
        if isinstance(value, dict | list):
            return self._json({"const": value})
        spellings = [json.dumps(value), repr(value)] if self._keyed else [json.dumps(value)]
        return self._lark.terminal(either(map(literal, spellings)))

    def _object(self, flat: Schema) -> str:
        needs_any_order = not self._tool.is_strict and len(keyword(flat, "properties", dict)) > 1
        if not (_is_plain_object(flat) or needs_any_order) and self._compiles(flat):
            return self._json({**flat, "type": "object"})
        return self._bracketed("{", self._members(flat, self._comma, None), "}")

    def _array(self, flat: Schema) -> str:
        if "prefixItems" in flat and self._compiles(flat):
            return self._json({**flat, "type": "array"})
        item = self._value(None if "prefixItems" in flat else flat.get("items"))
        least, most = max(0, keyword(flat, "minItems", int)), flat.get("maxItems")
        if not isinstance(most, int) or most < least:
            most = None
        counts = f"{max(0, least - 1)},{'' if most is None else most - 1}"
        more = "" if most == 1 else f"({self._comma} {item}){{{counts}}}"
        items = EMPTY if most == 0 else f"({item} {more})" + "?" * (not least)
        return self._bracketed("[", items, "]")

    def _members(self, flat: Schema, comma: str, keyed: Keyed | None) -> str:
        """Return the rule for an object's members, each at most once and in any order.

        They have the punctuation `keyed` if they are the arguments themselves.
        """
        lark, listed = self._lark, keyword(flat, "properties", dict)
        required = dict.fromkeys(n for n in keyword(flat, "required", list) if isinstance(n, str))
        extra = flat.get("additionalProperties", not (listed and _is_plain_object(flat)))
        properties = dict.fromkeys(required, extra) | listed  # the required ones come first
        keys = {name: self._key(name, keyed) for name in properties}
        pairs = [
            f"{keys[name]} {self._member_value(schema, keyed)}"
            for name, schema in properties.items()
            if schema is not False
        ]
        pairs, loose = pairs[:_TRACKED], pairs[_TRACKED:]
        if extra is not False or "patternProperties" in flat:
            value = self._member_value(None if "patternProperties" in flat else extra, keyed)
            loose.append(f"{self._other_key(list(keys.values()), keyed)} {value}")
        others = f"({comma} {lark.rule(*loose)})*" if loose else ""
        if not pairs:
            return f"({lark.rule(*loose)} {others})?" if loose else EMPTY

        needed, one, rest = min(len(required), len(pairs)), lark.reserve(), lark.reserve()
        lark.define(
            f"{one}::_",
            *(f"{p} {others} {rest}::set_bit({n}) %if bit_clear({n})" for n, p in enumerate(pairs)),
        )
        lark.define(
            f"{rest}::_",
            f"{EMPTY} %if is_ones([0:{needed}])" if needed else EMPTY,
            f"{comma} {one}::_ %if not(is_ones([0:{len(pairs)}]))",
        )
        starts = [f"{one}::0x0", *[EMPTY] * (not needed)]
        return lark.rule(*starts, *[f"{lark.rule(*loose)} {others} {rest}::0x0" for _ in loose[:1]])

    def _key(self, name: str, keyed: Keyed | None) -> str:
        """Return the terminal for a member's key, with the marks on both sides of it."""
        if keyed and not keyed.quote:
            return self._keyed_as(literal(name), keyed)
        spellings = [strings.exact_string(self._keyed, name)]
        if self._has_bare_keys(keyed) and re.fullmatch(_BARE_KEY, name):
            spellings = [literal(name)] if keyed else [*spellings, literal(name)]
        return self._keyed_as(either(spellings), keyed)

    def _other_key(self, listed: list[str], keyed: Keyed | None) -> str:
        quotes = "\"'" if self._keyed and self._keyed.is_python else '"'
        spellings = [rf"/{quote}[^\"'\\\x00-\x1f]*{quote}/" for quote in quotes * (not keyed)]
        spellings += [f"/{_BARE_KEY}/"] * self._has_bare_keys(keyed)
        key = self._keyed_as(either(spellings), keyed)
        if not listed:
            return key
        # The whitespace after a listed key is optional, so no form of it may get through.
        return self._lark.terminal(f"{key} & ~({either(listed)} /(?s:.*)/)")

    def _has_bare_keys(self, keyed: Keyed | None) -> bool:
        return bool(keyed or (self._keyed and self._keyed.assign == ":"))

    def _keyed_as(self, key: str, keyed: Keyed | None) -> str:
        if not keyed or keyed.quote:
            return self._lark.terminal(key, literal(keyed.assign.strip() if keyed else ":"), SPACE)
        newline = r"/\n?/" * keyed.assign.endswith("\n")
        return self._lark.terminal(mark(keyed.before), key, mark(keyed.assign.rstrip()), newline)

    def _member_value(self, schema: Any, keyed: Keyed | None) -> str:
        """Return the rule for a member's value. Without quotes, it includes the mark after it."""
        if not keyed or keyed.quote:
            return self._value(schema)
        lark, end, spellings = self._lark, keyed.after.strip(), []
        ending = f"{literal(keyed.after.rstrip())} {SPACE}"
        for choice in schemas.choices(schema, self._tool.schema):
            values, types = schemas.listed_values(choice), schemas.stated_types(choice)
            if is_bare_string(choice, self._tool.is_strict):
                if not (values or choice.keys() & strings.STRING_KEYWORDS):
                    return lark.terminal(without(end), literal(end), SPACE)  # it matches any value
                texts = [literal(value) for value in values if isinstance(value, str)]
                body = either(texts) if values else strings.string_body(choice, end)
                spellings.append(lark.terminal(body, ending))
                values = [value for value in values if not isinstance(value, str)]
                others = sorted(types - {"string"})
                choice = {"enum": values} if values else {**choice, "type": others}
                if not others:
                    continue
            spellings.append(f"{self._value(choice)} {lark.terminal(SPACE, literal(end), SPACE)}")
        return lark.rule(*spellings)

    @property
    def _comma(self) -> str:
        return self._lark.terminal(literal(","), SPACE)

    def _bracketed(self, opening: str, inside: str, closing: str) -> str:
        # A space after a quote would not end a Python string.
        space = r"/(\n[ \t]{0,32})?/" if self._keyed and self._keyed.is_python else SPACE
        first, last = (literal(opening), SPACE), (space, literal(closing))
        return f"{self._lark.terminal(*first)} {inside} {self._lark.terminal(*last)}"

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
        return self._lark.rule(self._json_rule(schema))

    def _json_rule(self, schema: Schema) -> str:
        whole = self._tool.schema
        shared = {name: whole[name] for name in DEFINITIONS & whole.keys()}
        rooted = {**shared, **schema} if '"$ref"' in json.dumps(schema) else schema
        return json_rule(closed(rooted), (", ?", ": ?"), lenient=not self._tool.is_strict)

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(
            f"for the tool {self._tool.name}, which is strict, the JSON schema cannot be "
            f"enforced: {reason}"
        )


def _is_plain_object(flat: Schema) -> bool:
    """Return whether the rules for an object's members enforce all that a schema asks."""
    return not flat.keys() & _OBJECT_KEYWORDS and len(keyword(flat, "required", list)) <= _TRACKED
