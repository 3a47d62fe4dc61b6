"""Rewrites a conversation into the messages and variables that one model's chat template takes."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any, TypeAlias

from lmcast.chat.conversation import Conversation, ToolUse
from lmcast.chat.dialect import Dialect, with_thought
from lmcast.errors import UsageError
from lmcast.text.template import checked_message

Messages: TypeAlias = list[dict[str, Any]]

_INSTRUCTIONS = """\
You have access to the following tools:
<tools>{tools}</tools>

To call one or more of them, answer in exactly this format, with no other text:
{example}
{otherwise}"""

# Harmony knows only low, medium and high.
_HARMONY_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def template_messages(conversation: Conversation, dialect: Dialect) -> Messages:
    """Return a conversation's messages, with all that the template would refuse or drop mended."""
    messages = [checked_message(*numbered) for numbered in enumerate(conversation.messages)]
    if conversation.adapts_roles:
        messages = _with_roles_adapted(messages, dialect)
    if any(message.get("tool_calls") or message["role"] == "tool" for message in messages):
        _complete_calls(messages, dialect)
        if not dialect.writes_calls:
            messages = _with_calls_as_text(messages, dialect)
        elif not dialect.takes_several_calls:
            messages = list(_with_single_calls(messages))
    if conversation.tool_use.tools and not dialect.lists_tools:
        _add_instructions(messages, conversation.tool_use, dialect)
    return [_with_thought_placed(message, dialect) for message in messages]


def template_variables(conversation: Conversation, dialect: Dialect) -> dict[str, Any]:
    """Return the template's variables. Those that the user has set outrank the effort."""
    if not isinstance(given := conversation.variables, Mapping):
        raise UsageError(f"the chat template's variables must be a dict, not {given!r:.80}")
    variables: dict[str, Any] = {}
    if effort := conversation.effort:
        level = _HARMONY_EFFORTS.get(effort, effort) if dialect.is_harmony else effort
        variables = {"reasoning_effort": level, "enable_thinking": effort != "none"}
    variables |= given
    if (tools := conversation.tool_use.tools) and dialect.lists_tools:
        blank = {"name": "", "description": "", "parameters": {"type": "object", "properties": {}}}
        filled = {} if dialect.takes_bare_tools else blank
        variables["tools"] = [
            {"type": "function", "function": filled | tool.declaration["function"]}
            for tool in tools
        ]
    return variables


def _with_roles_adapted(messages: Messages, dialect: Dialect) -> Messages:
    """Return messages in an order of roles that the template takes.

    If it takes only one system message, those at the start are merged, and later ones become the
    user's. If it wants roles to alternate, neighbours of one role are merged.
    """
    adapted: Messages = []
    for message in messages:
        role = "system" if message["role"] == "developer" else message["role"]
        last = adapted[-1] if adapted else {"role": None}
        is_odd_system = role == "system" and bool(adapted) and not dialect.takes_later_system
        role = "user" if is_odd_system and last["role"] != "system" else role
        may_merge = role == last["role"] != "tool" and not last.get("tool_calls")
        if may_merge and ((role == "system" and is_odd_system) or not dialect.takes_repeated_roles):
            content = _joined(last["content"], message["content"], gap="\n\n")
            adapted[-1] = last | message | {"role": role, "content": content}
        else:
            adapted.append(message | {"role": role})
    return adapted


def _complete_calls(messages: Messages, dialect: Dialect) -> None:
    """Give calls their arguments as objects, results their function's name, and both fit ids."""

    def fit(id: object) -> str:
        return (
            str(id) if dialect.takes_any_id else hashlib.sha256(repr(id).encode()).hexdigest()[:9]
        )

    def completed(call: Any) -> dict[str, Any]:
        match call:
            case {"function": {"name": str(name)} as function}:
                id, arguments = call.get("id") or "", _as_object(function.get("arguments"))
                names[str(id)] = name
                function = {"name": name, "arguments": arguments}
                return {"id": fit(id), "type": "function", "function": function}
        raise UsageError(f'a call must be {{"function": {{"name": ...}}}}, not {call!r:.80}')

    names: dict[str, str] = {}
    for message in messages:
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = [*map(completed, calls if isinstance(calls, list) else [calls])]
        if (id := message.get("tool_call_id")) is not None:
            message["tool_call_id"] = fit(id)
            message.setdefault("name", names.get(str(id), ""))


def _as_object(arguments: object) -> Mapping[str, Any]:
    """Parse a call's arguments. Other text is wrapped, as a client may send back a cut-off call."""
    from pydantic_core import from_json  # it limits the depth, and is slow to import

    found = arguments or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            found = from_json(arguments.strip() or "{}")
    return found if isinstance(found, Mapping) else {"arguments": arguments}


def _with_single_calls(messages: Messages) -> Iterator[dict[str, Any]]:
    """Yield messages in which each call is a message of its own, followed by its result."""
    rest = messages[::-1]
    while rest:
        if len(calls := (message := rest.pop()).get("tool_calls", ())) < 2:
            yield message
            continue
        count = sum(1 for _ in takewhile(lambda m: m["role"] == "tool", reversed(rest)))
        results = [rest.pop() for _ in range(count)]
        places = {call["id"]: index for index, call in enumerate(calls)}
        results.sort(key=lambda result: places.get(result.get("tool_call_id"), len(calls)))
        for index, call in enumerate(calls):
            yield ({"role": "assistant", "content": ""} if index else message) | {
                "tool_calls": [call]
            }
            yield from results[index : index + 1]
        yield from results[len(calls) :]


def _with_calls_as_text(messages: Messages, dialect: Dialect) -> Messages:
    """Return messages in which calls and results are text, for a template that writes no calls."""
    plain: Messages = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if calls := [call["function"] for call in message.pop("tool_calls", ())]:
            written = dialect.notations[0].write((c["name"], c["arguments"]) for c in calls)
            message["content"] = _joined(message["content"], written)
        elif is_result:
            content = _joined("<tool_response>", message["content"], "</tool_response>")
            message = {"role": "user", "content": content}
        if follows_result and message["role"] == "user":  # many templates want turns to alternate
            plain[-1]["content"] = _joined(plain[-1]["content"], message["content"])
        else:
            plain.append(message)
        follows_result = is_result
    return plain


def _add_instructions(messages: Messages, use: ToolUse, dialect: Dialect) -> None:
    """Describe the tools and the notation for calls at the start, since the template does not."""
    text = _INSTRUCTIONS.format(
        tools=json.dumps([tool.declaration for tool in use.tools], ensure_ascii=False),
        example=dialect.notations[0].write([("function_name", {"argument": "value"})]),
        otherwise="" if use.is_required else "If no tool is needed, answer in plain words.",
    ).strip()
    if (first := messages[0])["role"] == "system":
        first["content"] = _joined(first["content"], text, gap="\n\n")
    elif dialect.takes_system:
        messages.insert(0, {"role": "system", "content": text})
    else:
        first["content"] = _joined(text, first["content"], gap="\n\n")


def _with_thought_placed(message: dict[str, Any], dialect: Dialect) -> dict[str, Any]:
    """Return a message with its `reasoning_content` where the template looks for a thought."""
    if not (message.get("reasoning_content") and (field := dialect.thought_field)):
        return message
    thought = message.pop("reasoning_content")
    if dialect.is_harmony and message.get("tool_calls") and isinstance(message["content"], str):
        # The template has one place for whatever comes before a call.
        thought, message["content"] = _joined(thought, message["content"], gap="\n\n"), ""
    return with_thought(message, thought, field)


def _joined(*contents: Any, gap: str = "\n") -> Any:
    """Join message contents, one below another. Each is a string or a list of parts."""
    if all(isinstance(content, str) for content in contents):
        return gap.join(filter(None, contents))
    parts = ([{"type": "text", "text": c + gap}] if isinstance(c, str) else c for c in contents)
    return [part for content_parts in parts for part in content_parts]
