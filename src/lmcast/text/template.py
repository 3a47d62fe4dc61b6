"""Chat templates, rendered in a sandbox to the text that `transformers` renders."""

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
import jinja2.sandbox

from lmcast.errors import UsageError

Message: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: Mapping[str, str]

    def render(self, messages: Sequence[Message]) -> str:
        """The conversation, followed by the start of the assistant's answer."""
        plain = [_plain(index, message) for index, message in enumerate(messages)]
        if not any(message.get("content") or message.get("tool_calls") for message in plain):
            raise UsageError("the prompt is empty: no message has any content")
        try:
            return self._compiled.render(
                self.special_tokens,
                messages=plain,
                add_generation_prompt=True,
                tools=None,
                documents=None,
            )
        except Exception as cause:  # a template is a program, and can fail in any way
            raise UsageError(f"the chat template failed: {cause}") from cause

    @cached_property
    def _compiled(self) -> jinja2.Template:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise
        environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
        return environment.from_string(self.source)


def _plain(index: int, message: Message) -> dict[str, Any]:
    """A message with its content as one string, and without the fields that are null."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise UsageError(f"message {index} must be a dict with a role and a content")
    plain = {key: value for key, value in message.items() if value is not None}
    match plain.get("content"):
        case str():
            pass
        case [*parts]:
            plain["content"] = "".join(_text_of(index, part) for part in parts)
        case None if "tool_calls" in plain:
            pass
        case _:
            raise UsageError(f"the content of message {index} must be text or a list of parts")
    return plain


def _text_of(index: int, part: object) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise UsageError(f"message {index} has a part that is not text, and this model reads only text")


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only passes that on."""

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
    """Jinja's own filter sorts keys and escapes HTML, which models were not trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
