"""JSON schemas: their limits, their references and the types of value that they allow."""

import json
from collections.abc import Mapping
from typing import Any, TypeAlias
from urllib.parse import unquote

from lmcast.errors import UsageError

Schema: TypeAlias = Mapping[str, Any]

# The limits on a JSON schema: how deep its objects and arrays are nested, and its characters.
DEEPEST_SCHEMA = 64
LONGEST_SCHEMA = 200_000
# llguidance's stack grows with the levels that it meets as it follows references, and its time
# with the square of an object's optional properties.
DEEPEST_WITH_REFERENCES = 600
MOST_OPTIONAL = 1000
# Of `?`, `*`, `{` and `|` in all the patterns. A run of n optional parts costs n² as it is matched.
MOST_OPERATORS = 4000

DEFINITIONS = {"$defs", "definitions"}
# The keywords that only annotate a schema, and constrain nothing.
ANNOTATION_KEYWORDS = {"$schema", "$id", "$comment", "title", "description", "default", "examples"}

_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}
ALL_TYPES = frozenset(_TYPES.values())

# The most references and combinations that are followed to learn about one value.
_MOST_STEPS = 256


def checked_schema(schema: object) -> str:
    """Return a schema as JSON text. Raise UsageError if it is too deep, too long or not JSON."""
    level, seen, operators = list[Any]([schema]), 0, 0
    for _ in range(DEEPEST_SCHEMA):
        operators += sum(_operators(item) for item in level if isinstance(item, Mapping))
        inner = (x.values() if isinstance(x, Mapping) else x for x in level if _nests(x))
        level = [item for items in inner for item in items]
        if (seen := seen + len(level)) > LONGEST_SCHEMA:
            break
    if any(map(_nests, level)) and seen <= LONGEST_SCHEMA:
        raise UsageError(f"the JSON schema is nested more than {DEEPEST_SCHEMA} deep")
    if operators > MOST_OPERATORS:
        raise UsageError(
            f"the JSON schema's patterns have more than the limit of {MOST_OPERATORS:,} optional "
            "parts and alternatives"
        )
    try:
        if seen <= LONGEST_SCHEMA and len(text := json.dumps(schema, allow_nan=False)) <= (
            LONGEST_SCHEMA
        ):
            return text
    except (TypeError, ValueError) as cause:
        raise UsageError(f"the JSON schema is not JSON: {cause}") from cause
    raise UsageError(f"the JSON schema is longer than {LONGEST_SCHEMA:,} characters")


def _operators(schema: Schema) -> int:
    patterns = (
        keyword(schema, "pattern", str),
        *map(str, keyword(schema, "patternProperties", dict)),
    )
    return sum(pattern.count(operator) for pattern in patterns for operator in "?*{|")


def require_compilable(schema: Schema) -> None:
    """Raise UsageError if a schema is too deep with its references, or an object in it too wide."""
    pending, seen = [(schema, 0)], set[int]()
    while pending:
        value, depth = pending.pop()
        if not _nests(value) or id(value) in seen:
            continue
        seen.add(id(value))
        if depth > DEEPEST_WITH_REFERENCES:
            raise UsageError(
                "with its references followed, the JSON schema is nested more than the limit of "
                f"{DEEPEST_WITH_REFERENCES} deep"
            )
        inner: list[Any] = list(value)
        if isinstance(value, Mapping):
            optional = len(keyword(value, "properties", dict)) - len(
                keyword(value, "required", list)
            )
            if optional > MOST_OPTIONAL:
                raise UsageError(
                    f"an object in the JSON schema has more than the limit of {MOST_OPTIONAL:,} "
                    "optional properties"
                )
            inner = [member for name, member in value.items() if name not in DEFINITIONS]
            inner += [_target(value["$ref"], schema)] if "$ref" in value else []
        pending += ((member, depth + 1) for member in reversed(inner))


def _nests(value: object) -> bool:
    return isinstance(value, Mapping | list | tuple)


def constraints(schema: object) -> dict[str, Any]:
    """Return the keywords of a schema that constrain a value. A malformed schema has none."""
    ignored = ANNOTATION_KEYWORDS | DEFINITIONS
    items = schema.items() if isinstance(schema, Mapping) else ()
    return {keyword: value for keyword, value in items if keyword not in ignored}


def keyword(schema: Schema, name: str, kind: type[Any]) -> Any:
    """Return a keyword's value if it has the right Python type, or else an empty one."""
    return value if isinstance(value := schema.get(name), kind) else kind()


def flattened(schema: object, root: Schema) -> tuple[dict[str, Any], bool]:
    """Return a schema's constraints, with those of its `$ref` and `allOf` among them.

    Also return whether the result is exact. If it is not, it allows more than the schema does.
    """
    result, is_exact, pending = dict[str, Any](), True, [schema]
    for _ in range(_MOST_STEPS):
        if not pending:
            break
        part = constraints(pending.pop(0))
        pending += keyword(part, "allOf", list)
        if "$ref" in part:
            pending.append(target := _target(part["$ref"], root))
            is_exact &= target is not None
        is_exact &= _merge(result, {k: v for k, v in part.items() if k not in ("$ref", "allOf")})
    return result, is_exact and not pending


def alternatives(flat: Schema) -> list[Schema] | None:
    """Return the choices of an `anyOf` or a `oneOf`, each with the keywords that are beside it."""
    for name in ("anyOf", "oneOf"):
        if choices := keyword(flat, name, list):
            beside = {key: value for key, value in flat.items() if key != name}
            return [{"allOf": [choice, beside]} if beside else choice for choice in choices]
    return None


def listed_values(flat: Schema) -> list[Any]:
    """Return the values of a `const` or an `enum`, or no values if the schema has neither."""
    return [flat["const"]] if "const" in flat else list(keyword(flat, "enum", list))


def stated_types(flat: Schema) -> frozenset[str]:
    """Return the types that a schema without alternatives allows. An integer is a "number"."""
    if values := listed_values(flat):
        return frozenset(map(type_of, values))
    stated = keyword(flat, "type", list) or [flat.get("type")]
    names = {"number" if name == "integer" else name for name in stated if isinstance(name, str)}
    implied = {"object"} if "properties" in flat else {"array"} if "items" in flat else ALL_TYPES
    nullable = {"null"} if flat.get("nullable") is True else set()  # as OpenAPI has it
    return frozenset((names & ALL_TYPES or implied) | nullable)


def choices(schema: object, root: Schema) -> list[Schema]:
    """Return flattened schemas without alternatives, one of which any value of a schema fits."""
    found, pending = list[Schema](), [schema]
    for _ in range(_MOST_STEPS):
        if not pending:
            return found
        flat, _ = flattened(pending.pop(0), root)
        if listed := alternatives(flat):
            pending += listed
        else:
            found.append(flat)
    return [{}]


def member_schemas(schema: Schema, name: str) -> Schema:
    """Return a schema for the member `name` of the objects that fit a tool's whole schema."""
    objects = choices(schema, schema)
    listed = [members[name] for o in objects if name in (members := keyword(o, "properties", dict))]
    patterned = [x for o in objects for x in keyword(o, "patternProperties", dict).values()]
    others = [o["additionalProperties"] for o in objects if o.get("additionalProperties")]
    return {"anyOf": listed or patterned + others}


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "object")


def _target(reference: object, root: Schema) -> Any:
    """Return the part of `root` that a local reference points to, or None if there is none."""
    first, *steps = unquote(str(reference)).split("/")
    found: Any = root if first == "#" else None
    for step in steps:
        members = {str(n): x for n, x in enumerate(found)} if isinstance(found, list) else found
        name = step.replace("~1", "/").replace("~0", "~")
        found = members.get(name) if isinstance(members, Mapping) else None
    return found


def _merge(result: dict[str, Any], part: Schema) -> bool:
    """Add a part's constraints to `result`, and return False if any had to be left out."""
    ours, theirs = (keyword(schema, "properties", dict) for schema in (result, part))
    # `additionalProperties` applies to all that its own schema does not list.
    is_exact = all(
        own.get("additionalProperties", True) is True or other.keys() <= listed.keys()
        for own, listed, other in ((result, ours, theirs), (part, theirs, ours))
    )
    for name, value in part.items():
        if name == "properties" and ours:
            both = {key: {"allOf": [ours[key], theirs[key]]} for key in ours.keys() & theirs}
            result[name] = theirs | ours | both
        elif name == "required" and name in result:
            result[name] = [*keyword(result, name, list), *keyword(part, name, list)]
        else:
            is_exact &= result.setdefault(name, value) == value
    return is_exact
