"""Mends an order of roles that the APIs allow, but that a chat template would refuse or drop."""

from typing import Any, TypeAlias

from lmcast.chat.dialect import Dialect

Messages: TypeAlias = list[dict[str, Any]]


def with_roles_adapted(messages: Messages, dialect: Dialect) -> Messages:
    """Return messages in an order that the template takes, with none of their content lost."""
    adapted: Messages = []
    for given in messages:
        last: dict[str, Any] = adapted[-1] if adapted else {"role": None}
        message = _with_known_role(given, last, dialect)
        role, is_open = message["role"], bool(last.get("tool_calls"))
        if role == "system":
            merges = last["role"] == "system" and not dialect.takes_later_system
        elif role == "user" and (is_open or last["role"] == "tool"):
            merges = dialect.writes_calls and not dialect.takes_question_after_result
            if merges and is_open:  # the user has spoken before any result came
                last = {"role": "tool", "tool_call_id": last["tool_calls"][0]["id"], "content": ""}
                adapted.append(last)
        else:
            is_repeat = role == last["role"] != "tool" and not is_open
            merges = is_repeat and not dialect.takes_repeated_roles
        if merges:
            content = joined(last["content"], message["content"], gap="\n\n")
            adapted[-1] = last | message | {"role": last["role"], "content": content}
        elif role != "assistant" or dialect.takes_repeated_roles:
            adapted.append(message)
        elif any(map(message.get, ("content", "tool_calls", "reasoning_content"))):
            if last["role"] in (None, "system"):  # such a template wants the user to begin
                adapted.append({"role": "user", "content": ""})
            adapted.append(message)
    return adapted


def _with_known_role(
    message: dict[str, Any], last: dict[str, Any], dialect: Dialect
) -> dict[str, Any]:
    """Return a message under a role that the template renders after the message `last`."""
    if message["role"] in ("system", "developer"):
        is_late = last["role"] not in (None, "system") and not dialect.takes_later_system
        return message | {"role": "user" if is_late else "system"}
    has_no_call = (
        message["role"] == "tool" and last["role"] != "tool" and not last.get("tool_calls")
    )
    return as_user_text(message) if has_no_call else message


def as_user_text(result: dict[str, Any]) -> dict[str, Any]:
    """Return a tool's result as a message of the user's."""
    return {
        "role": "user",
        "content": joined("<tool_response>", result["content"], "</tool_response>"),
    }


def joined(*contents: Any, gap: str = "\n") -> Any:
    """Join message contents, one below another. Each is a string or a list of parts."""
    if all(isinstance(content, str) for content in contents):
        return gap.join(filter(None, contents))
    parts = ([{"type": "text", "text": c + gap}] if isinstance(c, str) else c for c in contents)
    return [part for content_parts in parts for part in content_parts]
