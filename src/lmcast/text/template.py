"""Renders chat templates in a sandbox, to the same text as `transformers` does."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn, TypeAlias

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser

from lmcast.errors import UsageError
from lmcast.text.sandbox import BUDGET, Budget, OverBudget, Sandbox

Message: TypeAlias = Mapping[str, Any]

LONGEST_TEMPLATE = 200_000  # characters; the longest real ones have a tenth of that


class TemplateFailed(UsageError):
    """The error for a template that refuses a conversation, or fails on it."""


@dataclass(frozen=True)
class ChatTemplate:
    """A model's Jinja chat template, with the special tokens that it can use as variables."""

    source: str
    special_tokens: Mapping[str, str]

    def render(
        self,
        messages: Sequence[Message],
        takes_parts: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Return the conversation as text, followed by the start of the assistant's answer.

        Content that is a list of parts is joined into one text, unless the template `takes_parts`
        or one of them is a thought.
        """
        for name in (
            name for name in variables or () if name in ("messages", *self.special_tokens)
        ):
            raise UsageError(f"the chat template's variable {name} cannot be set")
        plain = [checked_message(index, message) for index, message in enumerate(messages)]
        if not any(_text_of(message) or message.get("tool_calls") for message in plain):
            raise UsageError("the prompt is empty: no message has any content")
        for message in plain:
            if not (takes_parts or _has_thought_part(message)):
                message["content"] = _text_of(message)
            elif takes_parts and isinstance(message["content"], str) and self._needs_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
        return self._render(plain, variables or {})

    def render_plain(
        self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None
    ) -> str:
        """Return messages as they are, and by default without the start of an answer."""
        return self._render(messages, {"add_generation_prompt": False, **(variables or {})})

    def fault(self) -> str | None:
        """Return why the template cannot render even one question, or None if it can."""
        try:
            self.render([{"role": "user", "content": "Hello"}], takes_parts=True)
        except UsageError as error:
            return str(error)
        return None

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether the template reads only lists of parts, and fails on or drops a string."""
        try:
            return "Probe" not in self._render([{"role": "user", "content": "Probe"}], {})
        except TemplateFailed:
            return True

    def _render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        given = {**defaults, **self.special_tokens, **variables, "messages": messages}
        outer = BUDGET.set(Budget(given))
        try:
            return self._compiled.render(given)
        except OverBudget:
            raise
        except Exception as cause:  # a template is a program, and can fail in any way
            reason = str(cause) or type(cause).__name__
            if isinstance(cause, jinja2.TemplateSyntaxError):
                reason = f"its line {cause.lineno} cannot be parsed: {cause.message}"
            raise TemplateFailed(f"the chat template failed: {reason:.1000}") from cause
        finally:
            BUDGET.reset(outer)

    @cached_property
    def _compiled(self) -> jinja2.Template:
        if len(self.source) > LONGEST_TEMPLATE:
            raise OverBudget(f"{LONGEST_TEMPLATE:,} characters of source")
        extensions = [_Generation, jinja2.ext.loopcontrols]
        environment = Sandbox(
            {"tojson": _to_json}, trim_blocks=True, lstrip_blocks=True, extensions=extensions
        )
        environment.globals["raise_exception"] = _raise
        environment.globals["strftime_now"] = strftime_now
        return environment.compiled(self.source)


def with_tool_template(default: str, for_tools: str | None) -> str:
    """Combine two templates into one that uses `for_tools` if there are tools, else `default`."""
    if not for_tools:
        return default
    # Jinja drops a template's last newline, and the spaces before a tag that begins a line.
    first, second = (source.removesuffix("\n") + "{{ '' }}" for source in (for_tools, default))
    return "{% if tools %}\n" + first + "{% else %}\n" + second + "{% endif %}"


def checked_message(index: int, message: Message) -> dict[str, Any]:
    """Return a message with a content, and no null fields. Raise UsageError if it is malformed."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise UsageError(f"message {index} must be a dict with a role and a content")
    plain = {key: value for key, value in message.items() if value is not None}
    if not plain.get("tool_calls"):  # some templates ask only whether the field is there
        plain.pop("tool_calls", None)
    match plain.get("content"):
        case str() | [*_]:
            pass
        case None if plain.get("tool_calls") or plain.get("reasoning_content"):
            plain["content"] = ""
        case _ if plain["role"] == "tool":
            raise UsageError(
                f"the content of message {index} must be text or a list of parts; "
                "write a tool's result with json.dumps"
            )
        case Mapping():
            raise UsageError("a message's content must be a str or a list of parts, not one part")
        case _:
            raise UsageError(f"the content of message {index} must be text or a list of parts")
    return plain


def _has_thought_part(message: Message) -> bool:
    content = message["content"]
    return not isinstance(content, str) and any(part["type"] == "thinking" for part in content)


def _text_of(message: Message) -> str:
    """Return a message's content as one text. A part that is not text gives its type's name."""
    content = message["content"]
    return (
        content if isinstance(content, str) else "".join(p.get("text", p["type"]) for p in content)
    )


class _Generation(jinja2.ext.Extension):
    """The `{% generation %}` tag, which marks text for training. Here it just renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Return JSON as models saw it in training. Jinja's `tojson` sorts keys and escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
