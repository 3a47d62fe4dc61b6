"""Translates a call's arguments from a model's notation into JSON, while they are being written."""

import json
import re
from collections.abc import Callable

from lmcast.chat import schemas
from lmcast.chat.conversation import Tool
from lmcast.chat.notation import Keyed
from lmcast.chat.scanner import CutOff, Scanner, Waits

# A quote ends a Python string only before one of these. Some templates escape no apostrophe.
AFTER_PYTHON_STRING = ",:)]}\n"

_WORD = re.compile(r"[\w.+-]*")
_CONSTANTS = {
    **{word: word for word in ("true", "false", "null")},
    **{"True": "true", "False": "false", "None": "null"},
}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_HEX_DIGITS = {"x": 2, "u": 4}

# How a value of each type but a string begins.
_STARTS = {
    "object": r"\{",
    "array": r"\[",
    "number": r"-?[0-9]",
    "boolean": "[Tt]rue|[Ff]alse",
    "null": "null|None",
}
_LONGEST_START = len("false")


def is_bare_string(flat: schemas.Schema, is_strict: bool) -> bool:
    """Return whether a schema's strings may be written as a notation writes any string.

    Some keywords can be fully enforced only on a JSON string, so a strict tool has those in JSON.
    """
    needs_json = is_strict and flat.keys() & {"minLength", "pattern", "format"}
    return "string" in schemas.stated_types(flat) and not needs_json


class ArgumentsReader:
    """Reads the values of one notation from a scanner, and passes their JSON to `emit`.

    Whatever the notation, the JSON has one space after each comma and colon, and no other. The
    methods raise CutOff on text that ends early or is malformed.
    """

    def __init__(self, scanner: Scanner, keyed: Keyed | None, emit: Callable[[str], None]) -> None:
        self._scanner, self._keyed, self._emit = scanner, keyed, emit
        self._is_python = bool(keyed and keyed.is_python)
        # A quote such as Gemma's `<|"|>`, between two of which nothing is escaped.
        self._tag = keyed.quote if keyed and not keyed.is_python else ""

    def arguments(self, tool: Tool, ends: list[str]) -> Waits[None]:
        """Read a call's arguments. In a keyed notation, one of the marks in `ends` follows them."""
        if not (keyed := self._keyed):
            return (yield from self.value())
        scanner, comma = self._scanner, ""
        self._emit("{")
        while (yield from scanner.match(ends)) is None:
            if not (yield from scanner.skip((keyed.comma if comma else "") + keyed.before)):
                raise CutOff
            self._emit(comma)
            key, comma = (yield from self._key(keyed.assign)), ", "
            yield from self.value() if keyed.quote else self._bare_value(keyed, tool, key)
        self._emit("}")

    def value(self) -> Waits[None]:
        """Read one value, in JSON or with the notation's own quotes and constants."""
        scanner, first = self._scanner, (yield from self._scanner.skip_spaces())
        if first in "{[":
            closing, comma = "}" if first == "{" else "]", ""
            self._emit(scanner.take(1))
            while not (yield from scanner.skip(closing)):
                if comma and not (yield from scanner.skip(",")):
                    raise CutOff
                self._emit(comma)
                if first == "{":
                    yield from self._key(":")
                yield from self.value()
                comma = ", "
            self._emit(closing)
        elif not (yield from self._string()):
            word = scanner.take(len((yield from scanner.run(_WORD))))
            if not (word in _CONSTANTS or _NUMBER.fullmatch(word)):
                raise CutOff
            self._emit(_CONSTANTS.get(word, word))

    def _key(self, assign: str) -> Waits[str]:
        """Read a key and the mark after it. Return the key if it has no quotes."""
        scanner, parts = self._scanner, list[str]()
        yield from scanner.skip_spaces()
        if not (yield from self._string(assign)):
            if not (yield from scanner.until([re.split(r"(?<=>)|\s", assign)[0]], parts.append)):
                raise CutOff
            self._emit(json.dumps("".join(parts), ensure_ascii=False))
        if not (yield from scanner.skip(assign)):
            raise CutOff
        self._emit(": ")
        return "".join(parts)

    def _string(self, follower: str = "") -> Waits[bool]:
        """Read a string if one comes next, and return whether it did."""
        scanner = self._scanner
        if self._tag and (yield from scanner.skip(self._tag)):
            yield from self._verbatim(self._tag)
        elif (quote := scanner.text[:1]) == '"' or (quote == "'" and self._is_python):
            self._emit('"')
            scanner.take(1)
            while (found := (yield from scanner.until((quote, "\\"), self._escaped))) != quote or (
                self._is_python
                and (yield from scanner.peek(1)) not in AFTER_PYTHON_STRING + follower
            ):
                if not found:
                    raise CutOff
                self._escaped(scanner.take(1)) if found == quote else (yield from self._escape())
            scanner.take(1)
            self._emit('"')
        else:
            return False
        return True

    def _escape(self) -> Waits[None]:
        """Read a backslash and what it escapes. One that escapes nothing stands for itself."""
        scanner, letter = self._scanner, (yield from self._scanner.peek(1))
        count = _HEX_DIGITS.get(letter, 0)
        yield from scanner.peek(1 + count)
        if count and re.fullmatch(f"[0-9a-fA-F]{{{count}}}", digits := scanner.text[2 : 2 + count]):
            self._emit(f"\\u{digits:0>4}")
            scanner.take(2 + count)
        elif letter and (letter in "'\"\\bfnrt" or (letter == "/" and not self._is_python)):
            self._emit(scanner.take(2).replace("\\'", "'"))
        else:
            self._escaped(scanner.take(1))

    def _verbatim(self, *ends: str) -> Waits[None]:
        """Read a string in which nothing is escaped, and the first of the texts that end it."""
        self._emit('"')
        if not (end := (yield from self._scanner.until(ends, self._escaped))):
            raise CutOff
        self._scanner.take(len(end))
        self._emit('"')

    def _bare_value(self, keyed: Keyed, tool: Tool, key: str) -> Waits[None]:
        """Read a value in a notation without quotes, where only the schema tells 5 from "5"."""
        scanner, end = self._scanner, keyed.after.strip()
        ends = keyed.after.rstrip(), end
        if keyed.assign.endswith("\n") and (yield from scanner.peek()) == "\n":
            scanner.take(1)
        choices = schemas.choices(schemas.member_schemas(tool.schema, key), tool.schema)
        if not any(is_bare_string(choice, tool.is_strict) for choice in choices):
            yield from self.value()
            if not (yield from scanner.skip(end)):
                raise CutOff
            return

        others = {name for choice in choices for name in schemas.stated_types(choice)} - {"string"}
        yield from scanner.peek(_LONGEST_START - 1)
        if not any(re.match(_STARTS[name], scanner.text) for name in others):
            return (yield from self._verbatim(*ends))
        parts = list[str]()  # only its end can tell whether this is a string
        if not (found := (yield from scanner.until(ends, parts.append))):
            raise CutOff
        scanner.take(len(found))
        self._emit(_as_value(text := "".join(parts)) or json.dumps(text, ensure_ascii=False))

    def _escaped(self, text: str) -> None:
        self._emit(json.dumps(text, ensure_ascii=False)[1:-1])


def _as_value(text: str) -> str | None:
    """Return the JSON of a text that is exactly one value, or else None."""
    scanner, parts = Scanner(text, is_closed=True), list[str]()
    try:
        next(ArgumentsReader(scanner, None, parts.append).value(), None)
    except (CutOff, RecursionError):
        return None
    return None if scanner.text.strip() else "".join(parts)
