"""Rewrites a conversation into the messages and variables that one model's chat template takes."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from itertools import count, takewhile
from typing import Any

from lmcast.chat.conversation import Conversation, ToolUse
from lmcast.chat.dialect import Dialect, with_thought
from lmcast.chat.roles import Messages, as_user_text, joined, with_roles_adapted
from lmcast.errors import UsageError
from lmcast.text.template import checked_message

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
    if not messages:
        raise UsageError("the prompt is empty: it has no messages")
    has_calls = any(message.get("tool_calls") or message["role"] == "tool" for message in messages)
    if has_calls:
        _complete_calls(messages, dialect)
    if conversation.adapts_roles:
        messages = with_roles_adapted(messages, dialect)
    if has_calls:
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


def _complete_calls(messages: Messages, dialect: Dialect) -> None:
    """Give each call its arguments as an object, and each result its call's id and name.

    A result with no known id belongs to the first unanswered call, of its name if it has one.
    """
    numbers, unanswered = count(), dict[str, str]()  # the names of the latest calls, by their ids

    def fit(id: str) -> str:
        return id if dialect.takes_any_id else hashlib.sha256(ascii(id).encode()).hexdigest()[:9]

    def completed(call: Any) -> dict[str, Any]:
        match call:
            case {"function": {"name": str(name)} as function}:
                unanswered[id := str(call.get("id") or f"call_{next(numbers)}")] = name
                function = {"name": name, "arguments": _as_object(function.get("arguments"))}
                return {"id": fit(id), "type": "function", "function": function}
        raise UsageError(f'a call must be {{"function": {{"name": ...}}}}, not {call!r:.80}')

    for message in messages:
        if calls := message.get("tool_calls"):
            unanswered.clear()
            message["tool_calls"] = [*map(completed, calls if isinstance(calls, list) else [calls])]
        elif message["role"] == "tool":
            if (id := str(message.get("tool_call_id", ""))) not in unanswered:
                same = (id for id, name in unanswered.items() if name == message.get("name", name))
                id = next(same, id)
            message["tool_call_id"] = fit(id)
            message.setdefault("name", unanswered.pop(id, ""))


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
        length = sum(1 for _ in takewhile(lambda m: m["role"] == "tool", reversed(rest)))
        results = [rest.pop() for _ in range(length)]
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
            message["content"] = joined(message["content"], written)
        elif is_result:
            message = as_user_text(message)
        if follows_result and message["role"] == "user":  # many templates want turns to alternate
            plain[-1]["content"] = joined(plain[-1]["content"], message["content"])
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
        first["content"] = joined(first["content"], text, gap="\n\n")
    elif dialect.takes_system:
        messages.insert(0, {"role": "system", "content": text})
    else:
        first["content"] = joined(text, first["content"], gap="\n\n")


def _with_thought_placed(message: dict[str, Any], dialect: Dialect) -> dict[str, Any]:
    """Return a message with its `reasoning_content` where the template looks for a thought."""
    if not (message.get("reasoning_content") and (field := dialect.thought_field)):
        return message
    thought = message.pop("reasoning_content")
    if dialect.is_harmony and message.get("tool_calls") and isinstance(message["content"], str):
        # The template has one place for whatever comes before a call.
        thought, message["content"] = joined(thought, message["content"], gap="\n\n"), ""
    return with_thought(message, thought, field)
