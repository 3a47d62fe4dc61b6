"""Reads a task: a file in JSON Lines, each of whose rows has a prompt and its right answer."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lmcast.errors import UsageError, naming
from lmcast.files import TextFile
from lmcast.runtime.prompts import is_messages

_TASK_SUFFIXES, _TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".txt", ".md", ".raw")


@dataclass(frozen=True)
class Row:
    """A prompt with `choices`, of which one is `right`, or else with the `answers` that count."""

    place: str  # the words that tell where it is, for an error
    prompt: str | list[Any]  # raw text, or messages
    choices: tuple[str, ...] = ()
    right: int = 0
    answers: tuple[str, ...] = ()


def is_task(file: TextFile) -> bool:
    """Return whether a file is a task and not a text, by its name or else by how it begins."""
    if file.name.lower().endswith(_TASK_SUFFIXES + _TEXT_SUFFIXES):
        return file.name.lower().endswith(_TASK_SUFFIXES)
    start = next(file.blocks(), "").lstrip()
    return start.startswith("{") and '"prompt"' in start.partition("\n")[0]


def read_rows(file: TextFile) -> Iterator[Row]:
    """Yield the rows of a task. Raise UsageError, with the line's number, for a bad one."""
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            with naming(place := f"line {number} of {file.name}"):
                row = _row(place, line)
            yield row


def _row(place: str, line: str) -> Row:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as cause:
        reason = getattr(cause, "msg", cause)
        raise UsageError(f"the row is not valid JSON: {reason}; put each on one line") from cause
    if not isinstance(fields, dict):
        raise UsageError('the row must be an object with "prompt" and "answer"')
    for name in (name for name in ("prompt", "answer") if fields.get(name) is None):
        raise UsageError(f'the row has no "{name}"')
    prompt, answer, choices = fields["prompt"], fields["answer"], fields.get("choices")
    if not (isinstance(prompt, str) or is_messages(prompt)):
        raise UsageError('"prompt" must be a text, or a list of messages')
    if choices is None:
        answers = _texts(answer if isinstance(answer, list) else [answer], "answer")
        return Row(place, prompt, answers=answers)
    if not isinstance(choices, list):
        raise UsageError('"choices" must be a list of texts')
    texts = _texts(choices, "choices")
    if type(answer) is int and answer in choices:
        if 0 <= answer < len(choices) and choices[answer] != answer:
            raise UsageError(
                f'the answer {answer} may be a choice or an index; write the choice as "{answer}"'
            )
        return Row(place, prompt, texts, choices.index(answer))
    return Row(place, prompt, texts, _index_of(answer, texts))


def _texts(values: list[object], name: str) -> tuple[str, ...]:
    """Return a field's texts. A number counts as the text that it is written with."""
    texts = tuple(json.dumps(x) if type(x) in (int, float) else x for x in values)
    if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise UsageError(f'"{name}" must have text, and none that is empty')
    return tuple(map(str, texts))


def _index_of(answer: object, choices: tuple[str, ...]) -> int:
    """Return which choice an answer stands for: it is an index from 0, or the choice's text."""
    if type(answer) is int and 0 <= answer < len(choices):
        return answer
    stripped = [choice.strip() for choice in choices]
    if isinstance(answer, str) and answer.strip() in stripped:
        return choices.index(answer) if answer in choices else stripped.index(answer.strip())
    raise UsageError(
        f"the answer {json.dumps(answer):.80} is not among the choices; give the text of one, or "
        f"its index, from 0 to {len(choices) - 1}"
    )
