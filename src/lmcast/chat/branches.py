"""Finds where later prompts are likely to branch from a conversation, by asking its template."""

import contextlib
from collections.abc import Callable, Sequence
from itertools import takewhile
from os.path import commonprefix

from lmcast.text.template import Message, TemplateFailed

# Renders messages, with or without the header that opens the assistant's answer.
Render = Callable[[Sequence[Message], bool], str]

# They begin with a character that a user's message is unlikely to begin with.
_QUESTION, _ANSWER = ({"role": role, "content": "¿"} for role in ("user", "assistant"))


def shared_prefixes(text: str, messages: Sequence[Message], render: Render) -> set[str]:
    """Return the beginnings of a conversation's `text` that later prompts are likely to share.

    Another conversation shares the system prompt and the tools. The next prompt of this one shares
    at least all that comes before the answer's header. One with a new question may share less, if
    the template then drops the thoughts between earlier tool calls.
    """
    system = list(takewhile(lambda m: m["role"] in ("system", "developer"), messages))

    def shared_with(other: Sequence[Message], opens_answer: bool = True) -> str | None:
        with contextlib.suppress(TemplateFailed):  # a template may refuse any order of roles
            return commonprefix([text, render(other, opens_answer)])  # noqa: RUF071
        return None

    header = shared_with(messages, opens_answer=False) or text
    next_turn = shared_with([*messages, _ANSWER, _QUESTION]) or header
    prefixes = {shared_with([*system, _QUESTION]) or "", next_turn, max(next_turn, header, key=len)}
    return prefixes - {""}
