"""The terminals for a string among a call's arguments, in each of the ways to quote one."""

import json
import re

from llguidance import regex_to_lark

from lmcast.chat.arguments import AFTER_PYTHON_STRING
from lmcast.chat.notation import Keyed
from lmcast.chat.schemas import Schema, keyword
from lmcast.runtime.grammars.lark import ANY, either, fault_of, literal, without

# An escape of a whole character, which is never half of a surrogate pair.
_HEX = "[0-9a-fA-F]"
_UNICODE = (
    rf"\\u([0-9a-cA-Ce-fE-F]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}"
    rf"|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"
)
JSON_STRING = rf'/"([^"\\\x00-\x1f]|\\["\\\/bfnrt]|{_UNICODE})*"/'

STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")


def any_string(keyed: Keyed | None) -> list[str]:
    """Return the expressions for a string that nothing constrains. The notation's own is first."""
    if not (keyed and keyed.quote):
        return [JSON_STRING]
    if keyed.is_python:
        return [_python_string(quote) for quote in dict.fromkeys(keyed.quote + "'\"")]
    quote = literal(keyed.quote)
    return [f"{quote} {without(keyed.quote)} {quote}", JSON_STRING]


def exact_string(keyed: Keyed | None, text: str) -> str:
    """Return the expression for one string, in JSON or in a notation's own quotes."""
    spellings, quote = [json.dumps(text, ensure_ascii=False)], keyed.quote if keyed else ""
    if quote and quote not in text and "\\" not in text:
        spellings.append(quote + text + quote)
    return either(map(literal, spellings))


def string_body(flat: Schema, keyed: Keyed | None = None) -> str:
    """Return the expression for a text that fits a schema's `maxLength` and `pattern`, if any.

    It may match the mark that ends the string, so it belongs in a lazy rule. To exclude that mark
    here would take llguidance too long, except for one of Python's quotes.
    """
    parts, unit = [], "(?s:.)"
    if keyed and keyed.is_python:
        plain = rf"[^{keyed.quote}\\]"
        unit = plain if "pattern" in flat else rf"""({plain}|\\[\\'"nrt])"""
    if isinstance(most := flat.get("maxLength"), int):
        parts.append(f"/{unit}{{0,{most}}}/")
    if pattern := keyword(flat, "pattern", str):  # it may match anywhere, unless it is anchored
        inner = re.sub(r"^\^|(?<!\\)\$$", "", pattern)
        before = "" if pattern.startswith("^") else ANY
        after = ANY if pattern.endswith(inner) else ""
        parts += [f"({before} /(?:{regex_to_lark(inner, 'dw')})/ {after})"]
    if not (parts := [part for part in parts if not fault_of(part)]):
        return ""
    return f"({' & '.join([*parts, f'/{unit}*/'] if keyed and keyed.is_python else parts)})"


def _python_string(quote: str) -> str:
    """Return the expression for a string that ends at the first quote before some punctuation."""
    escape, ends = rf"\\[^u]|{_UNICODE}", re.escape(AFTER_PYTHON_STRING).replace("\\\n", r"\n")
    return rf"/{quote}([^{quote}\\]|{escape}|{quote}+([^{quote}\\{ends}]|{escape}))*{quote}+/"
