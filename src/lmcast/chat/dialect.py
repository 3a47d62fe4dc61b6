"""Learns how a model writes and reads a conversation, by rendering probes with its template."""

import re
from collections.abc import Iterable
from functools import cached_property
from os.path import commonprefix
from typing import Any

from lmcast.chat import notation
from lmcast.chat.notation import CALL_LIST, HARMONY_CALLS, HERMES, PROBE_ID, PROBE_NAME, Notation
from lmcast.chat.thoughts import HARMONY, ThoughtMarks, marks_among, marks_around
from lmcast.errors import UsageError
from lmcast.text.template import Message, TemplateFailed
from lmcast.text.tokenizer import Tokenizer

# Stands for a template that takes a thought as a part of the content, and not as a field.
THOUGHT_PART = "content"

_THOUGHT, _TEXT = "probe_thought", "probe_answer"
_QUESTION, _SYSTEM = {"role": "user", "content": "?"}, {"role": "system", "content": "probe_system"}
_ANSWER = {"role": "assistant", "content": _TEXT}
_FUNCTION = {
    "name": PROBE_NAME,
    "description": "probe_purpose",
    "parameters": {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}},
}


def with_thought(message: Message, thought: str, field: str) -> dict[str, Any]:
    """Return an assistant's message with a thought in the place where a template looks for it."""
    if field != THOUGHT_PART:
        return {**message, field: thought}
    content = message.get("content") or []
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return {**message, "content": [{"type": "thinking", "thinking": thought}, *parts]}


class Dialect:
    """What a model's chat template and tokens say of its thoughts, its calls and its roles.

    Each fact is found when it is first needed. `ends` are the tokens that end an answer.
    """

    def __init__(self, tokenizer: Tokenizer, ends: Iterable[int], takes_parts: bool) -> None:
        if tokenizer.template is None:
            raise UsageError("this model has no chat template, so it takes only raw text")
        self._tokenizer, self.template = tokenizer, tokenizer.template
        self.takes_parts = takes_parts
        self._ends = [text for id in ends if (text := tokenizer.token(id))]

    @cached_property
    def thought_marks(self) -> ThoughtMarks | None:
        """The marks of the model's thoughts, or None if nothing suggests that it has any."""
        if self.is_harmony:
            return HARMONY
        rendered = self.thought_field and self._with_thought(self.thought_field)
        return (rendered and marks_around(_THOUGHT, rendered)) or marks_among(
            [self.template.source, *self._tokenizer.added_tokens]
        )

    @cached_property
    def thought_field(self) -> str | None:
        """The field of a message from which the template reads a thought, if there is one."""
        fields = ("reasoning_content", "thinking", "reasoning", THOUGHT_PART)
        words = (("thinking" if field == THOUGHT_PART else field, field) for field in fields)
        named = (field for word, field in words if word in self.template.source)
        return next(filter(self._with_thought, named), None)

    @cached_property
    def is_harmony(self) -> bool:
        header = "<|channel|>final<|message|>"
        return header in self.template.source and header + _TEXT in self._render(_ANSWER)

    @cached_property
    def notations(self) -> tuple[Notation, ...]:
        """The notations in which the model may write calls. The first is the one that it reads."""
        if self._own_notation:
            return (
                (HARMONY_CALLS,) if self.is_harmony else notation.with_variants(self._own_notation)
            )
        return (HERMES, CALL_LIST) if self.lists_tools else (CALL_LIST, HERMES)

    @property
    def writes_calls(self) -> bool:
        """Whether the template renders calls, in a notation that can be read back."""
        return self._own_notation is not None

    @cached_property
    def lists_tools(self) -> bool:
        """Whether the template describes the tools, and a notation for calls that is known."""
        text = self._render(_ANSWER)
        asks_for_hermes = '<tool_call>\n{"name"' in text
        return "probe_purpose" in text and (self.writes_calls or asks_for_hermes)

    @cached_property
    def takes_results(self) -> bool:
        """Whether the template renders a tool's result."""
        return "probe_result" in self._render(_calling(1), _result(PROBE_ID))

    @cached_property
    def takes_several_calls(self) -> bool:
        return self._render(_calling(2)).count("probe_b") == 2

    @cached_property
    def takes_any_id(self) -> bool:
        """Whether a call's id may have any length. Some of Mistral's templates demand nine."""
        return bool(self._render(_calling(1, "call_1"), _result("call_1")))

    @cached_property
    def takes_bare_tools(self) -> bool:
        """Whether a tool may lack a description and parameters."""
        return bool(self._render(_ANSWER, function={"name": PROBE_NAME}))

    @cached_property
    def takes_system(self) -> bool:
        return "probe_system" in self._try([_SYSTEM, _QUESTION])

    @cached_property
    def takes_later_system(self) -> bool:
        """Whether the template renders a system message that is not the first message."""
        return "probe_system" in self._try([_QUESTION, _SYSTEM, _ANSWER, _QUESTION])

    @cached_property
    def takes_repeated_roles(self) -> bool:
        return bool(self._try([_QUESTION, _QUESTION]))

    @cached_property
    def takes_question_after_result(self) -> bool:
        return bool(self._render(_calling(1), _result(PROBE_ID), _QUESTION))

    def marked_tokens(self, with_calls: bool) -> frozenset[int]:
        """Return the added tokens that occur in the marks of thoughts, and perhaps of calls."""
        return self._all_marked_tokens if with_calls else self._thought_tokens

    @cached_property
    def _thought_tokens(self) -> frozenset[int]:
        return self._tokens_in(self.thought_marks.texts if self.thought_marks else ())

    @cached_property
    def _all_marked_tokens(self) -> frozenset[int]:
        texts = (text for each in self.notations for text in each.texts)
        return self._thought_tokens | self._tokens_in(texts)

    def _tokens_in(self, texts: Iterable[str]) -> frozenset[int]:
        joined, added = "\0".join(texts), self._tokenizer.added_tokens
        return frozenset(
            id for text, id in added.items() if text in joined and text not in self._ends
        )

    @cached_property
    def _own_notation(self) -> Notation | None:
        head, _, tail = self._render(_ANSWER).partition(_TEXT)
        if "probe_purpose" not in head or not self.takes_results:
            return None
        if self.is_harmony:
            return HARMONY_CALLS

        def written(count: int) -> str:
            text = self._render(_calling(count)).removesuffix(tail)
            shared = commonprefix([head, text])  # noqa: RUF071
            text = text.removeprefix(re.sub(r"<[^<>\s]*$", "", shared))  # it may end in a tag
            if marks := self.thought_marks:
                text = text.rpartition(marks.end)[2]
            for end in self._ends:
                text = text.partition(end)[0]
            return text.strip()

        return notation.parse_notation(written(1), written(2))

    def _with_thought(self, field: str) -> str:
        """Return a rendering that shows a thought, or "". Some need a call after the thought."""
        texts = (self._render(with_thought(m, _THOUGHT, field)) for m in (_ANSWER, _calling(1)))
        shown = next((text for text in texts if _THOUGHT in text), "")
        # A template that knows no such part may print the whole list.
        return "" if re.search(f"[\"']{_THOUGHT}", shown) else shown

    def _render(self, *answers: Message, function: Message = _FUNCTION) -> str:
        """Return the text of a question and some answers, with one tool, or "" if that fails."""
        tools = [{"type": "function", "function": function}]
        return self._try([_QUESTION, *answers], tools=tools, add_generation_prompt=False)

    def _try(self, messages: list[Message], **variables: object) -> str:
        try:
            return self.template.render(messages, self.takes_parts, variables)
        except TemplateFailed:
            return ""


def _calling(count: int, id: str = PROBE_ID) -> Message:
    function = {"name": PROBE_NAME, "arguments": notation.PROBE_ARGUMENTS}
    calls = [{"id": id, "type": "function", "function": function}] * count
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _result(id: str) -> Message:
    return {"role": "tool", "name": PROBE_NAME, "tool_call_id": id, "content": "probe_result"}
