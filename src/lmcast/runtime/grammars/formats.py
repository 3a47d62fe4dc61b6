"""The grammars for the text of an answer: JSON that fits a schema, or a user's own in GBNF."""

import json
from collections.abc import Mapping
from typing import Any

from lmcast.chat import schemas
from lmcast.chat.schemas import DEFINITIONS, Schema, constraints, keyword
from lmcast.runtime.grammars.gbnf import lark_of
from lmcast.runtime.sampling import Sampling

_PLAIN = {"type", "properties", "required", "items", "additionalProperties", "minItems", "maxItems"}
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}


class _Intersected(Exception):
    """A value must fit several schemas at once, so none may forbid what another lists."""


def format_grammar(sampling: Sampling) -> str | None:
    """Return the Lark grammar that `grammar` or `response_format` asks for, if either does."""
    if sampling.grammar:
        return lark_of(sampling.grammar)
    if (schema := sampling.response_format.answer_schema) is None:
        return None
    schemas.require_compilable(schema)
    return f"start: {json_rule(closed(schema))}"


def json_rule(
    schema: Schema, separators: tuple[str, str] = (",", ":"), lenient: bool = False
) -> str:
    """Return the expression for the JSON that fits a schema, with its properties in their order.

    The `separators` are regular expressions. With `lenient`, unknown keywords are ignored.
    """
    options = {
        "whitespace_flexible": False,
        "item_separator": separators[0],
        "key_separator": separators[1],
        "lenient": lenient,
    }
    return "%json " + json.dumps({**schema, "x-guidance": options})


def closed(schema: Schema) -> Schema:
    """Return a schema in which an object that lists its properties allows no others.

    Otherwise a small model would go on adding properties for ever.
    """
    try:
        result: Schema = _closed(schema, schema, schemas.DEEPEST_SCHEMA // 8)
    except _Intersected:
        return schema
    return result


def _closed(schema: Any, root: Schema, merges_left: int) -> Any:
    if not isinstance(schema, Mapping):
        return schema
    own = constraints(schema)
    if "allOf" in own or ("$ref" in own and len(own) > 1):
        own, is_exact = schemas.flattened(schema, root)
        if not (is_exact and merges_left):  # a schema that extends itself has no end of merges
            raise _Intersected
        merges_left -= 1
    if own.keys() & _COMBINING and own.keys() & {"properties", "required", "items"}:
        raise _Intersected

    def inner(value: Any) -> Any:
        return _closed(value, root, merges_left)

    result = own | {name: schema[name] for name in DEFINITIONS & schema.keys()}
    for group in ("properties", *DEFINITIONS):
        if members := keyword(result, group, dict):
            result[group] = {name: inner(member) for name, member in members.items()}
    if choices := keyword(result, "anyOf", list):
        result["anyOf"] = list(map(inner, choices))
    if "items" in result:
        result["items"] = inner(result["items"])
    listed = list(keyword(result, "properties", dict))
    if listed and own.keys() <= _PLAIN and all(n in listed for n in keyword(own, "required", list)):
        result.setdefault("additionalProperties", False)
    return result
