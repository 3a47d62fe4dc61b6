"""The conversation that Python, the command line and each of the server's APIs hand to a model."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lmcast.chat.schemas import ANNOTATION_KEYWORDS, Schema, checked_schema
from lmcast.errors import OptionError
from lmcast.text.template import Message

MAX_TOOLS = 128

# The characters of a tool's name.
NAME = r"[\w.:-]"


@dataclass(frozen=True)
class Tool:
    """A function that the model may call. The chat template gets its `declaration` unchanged."""

    name: str
    schema: Schema  # the one that a call's arguments must fit
    is_strict: bool  # whether it is an error if a part of the schema cannot be enforced
    declaration: Mapping[str, Any]


@dataclass(frozen=True)
class ToolUse:
    """The tools that an answer may call, whether it must call one, and whether only one."""

    tools: tuple[Tool, ...] = ()
    is_required: bool = False
    is_single: bool = False


@dataclass(frozen=True)
class Conversation:
    """Messages in the form of OpenAI's chat API, and what the next answer is asked to be."""

    messages: Sequence[Message]
    tool_use: ToolUse = ToolUse()
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the chat template
    effort: str | None = None  # how hard to think, such as "low". "none" allows no thought.
    continues: bool = False  # whether the answer goes on from the last message's text
    adapts_roles: bool = False  # whether an order of roles that the template cannot take is mended
    inlines_thought: bool = False  # whether a thought stays in the answer's text, with its marks


def read_tool_use(declarations: object, choice: Any = None, parallel: object = None) -> ToolUse:
    """Read OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`. None means the default."""
    if not isinstance(declarations := declarations or [], list | tuple):
        raise OptionError("tools", f"tools must be a list, not {declarations!r:.80}")
    if len(declarations) > MAX_TOOLS:
        raise OptionError("tools", f"there are more than {MAX_TOOLS} tools")
    tools = [_read_tool(index, declaration) for index, declaration in enumerate(declarations)]
    checked_schema([tool.declaration["function"].get("parameters") for tool in tools])
    names = Counter(tool.name for tool in tools)
    for name in (name for name, count in names.items() if count > 1):
        raise OptionError("tools", f"two tools have the same name, {name}; give each its own")

    is_single = parallel is False
    match choice:
        case None | "auto" | "required" as mode:
            chosen = list(names)
        case "none" as mode:
            chosen = []
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required", "tools": [*_]},
        }:
            allowed = choice["allowed_tools"]
            mode, chosen = allowed["mode"], [_chosen_name(tool) for tool in allowed["tools"]]
        case _:
            mode, chosen, is_single = "required", [_chosen_name(choice)], True
    for name in (name for name in chosen if name not in names):
        raise OptionError("tool_choice", f"tool_choice names {name:.128}, which is not a tool")
    if mode == "required" and not chosen:
        raise OptionError("tool_choice", "tool_choice requires a call, but there are no tools")
    callable_tools = tuple(tool for tool in tools if tool.name in chosen)
    return ToolUse(callable_tools, mode == "required", is_single)


def _chosen_name(choice: object) -> str:
    match choice:
        case {"function": {"name": str(name)}}:
            return name
    raise OptionError(
        "tool_choice",
        f'tool_choice must be "auto", "none", "required" or a function, not {choice!r:.80}',
    )


def _read_tool(index: int, declaration: Any) -> Tool:
    def refusal(reason: str) -> OptionError:
        return OptionError(f"tools.{index}", f"tool {index} {reason}")

    match declaration:
        case {"function": {"name": str(name)} as given} if (
            declaration.get("type") or "function"
        ) == "function":
            function = {key: value for key, value in given.items() if value is not None}
        case _:
            raise refusal('must be {"type": "function", "function": {"name": ...}}')
    parameters = function.get("parameters", {})
    if not re.fullmatch(f"{NAME}{{1,128}}", name):
        raise refusal(f"is named {name!r:.80}; use 1 to 128 letters, digits and any of _ . : -")
    if not (isinstance(parameters, Mapping) and isinstance(function.get("description", ""), str)):
        raise refusal("must have a text as its description, and a JSON schema as its parameters")

    # A function that lists no properties takes no arguments, unless its schema says otherwise.
    is_bare = parameters.keys() <= {"type", "properties", "required", *ANNOTATION_KEYWORDS}
    is_empty = is_bare and not any(map(parameters.get, ("properties", "required")))
    schema = {
        **parameters,
        "type": "object",
        **({"additionalProperties": False} if is_empty else {}),
    }
    return Tool(
        name, schema, function.get("strict") is True, {"type": "function", "function": function}
    )
