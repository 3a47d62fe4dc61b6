"""Measures models' accuracy on a task. Choices are scored as in lm-evaluation-harness."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lmcast.chat.conversation import Conversation
from lmcast.errors import UsageError, naming
from lmcast.files import TextFile
from lmcast.formats import Array
from lmcast.progress import Workers
from lmcast.reports.evaluation.contender import Contender, logprobs_of
from lmcast.reports.evaluation.rows import Row, read_rows
from lmcast.reports.evaluation.statistics import Difference, Disagreements, Mean
from lmcast.runtime.lengths import PromptTooLong
from lmcast.runtime.prompts import EncodedPrompt
from lmcast.runtime.requests import LogitRows
from lmcast.runtime.runner import Runner
from lmcast.runtime.sampling import Sampling

# Rows run together until they have this many characters, and the prefix cache holds this many
# tokens. So it still has each row's prompt when the other choices of that row run.
GROUP_SIZE = 2048

# An answer gets this many more tokens than it needs, for a thought's marks and a last word's end.
_SPARE_TOKENS = 16

# Two characters of one word, in a script that parts its words with spaces, or of one number.
_RUNS_ON = re.compile(r"[^\W\u2e80-\U0002ffff]{2}|\d[.,]\d")


@dataclass(frozen=True)
class TaskScores:
    """A model's scores on a task. The difference is None for the first model."""

    rows: int
    accuracy: float
    accuracy_error: float | None
    accuracy_difference: Difference | None
    accuracy_norm: float  # with each choice's log probability divided by its number of characters


@dataclass(frozen=True)
class Asking:
    """How the rows are put to the models."""

    is_chat: bool = False  # whether a text goes through the chat template, as a user's message
    reasoning_budget: int = 0


def score_task(
    contenders: Sequence[Contender], file: TextFile, asking: Asking, workers: Workers
) -> list[TaskScores]:
    """Put each row of a task to each model. All rows are checked before any runs."""
    takers, count = [_Taker(contender, asking) for contender in contenders], 0
    for row in read_rows(file):
        count += 1
        for taker in takers:
            taker.encode(row)
    verdicts = (
        verdict
        for group in _groups(read_rows(file))
        for verdict in zip(*(taker.answer(group) for taker in takers), strict=True)
    )
    tallies = [(Mean(), Mean(), Disagreements()) for _ in takers]
    for by_model in workers.track("Scoring", verdicts, count):
        for (plain, normalised, paired), verdict in zip(tallies, by_model, strict=True):
            plain.add(verdict.is_right)
            normalised.add(verdict.is_right_by_length)
            paired.add(verdict.is_right, by_model[0].is_right)
    return [
        TaskScores(count, a.value, a.standard_error, paired.difference if index else None, b.value)
        for index, (a, b, paired) in enumerate(tallies)
    ]


def _groups(rows: Iterable[Row]) -> Iterator[list[Row]]:
    group, size = list[Row](), 0
    for row in rows:
        own = len(str(row.prompt)) + sum(map(len, row.choices))
        if group and size + own > GROUP_SIZE:
            yield group
            group, size = [], 0
        group.append(row)
        size += own
    yield group


@dataclass(frozen=True)
class _Verdict:
    is_right: bool
    is_right_by_length: bool


@dataclass(frozen=True)
class _Question:
    """A row as tokens: those of its prompt, and those of each choice or expected answer."""

    row: Row
    prompt: EncodedPrompt
    endings: list[list[int]]


class _Choices:
    """The requests that sum up the log probability of each of a question's choices.

    Choices that differ only in their last token, as single letters do, share one request.
    """

    def __init__(self, runner: Runner, question: _Question) -> None:
        self._endings, self.sums = question.endings, np.zeros(len(question.endings))
        prompt, sharing = runner.prepare(question.prompt), defaultdict(list)
        for index, ending in enumerate(question.endings):
            sharing[tuple(ending[:-1])].append(index)
        shared = len(prompt.tokens)
        self.requests = [
            LogitRows(
                runner.engine,
                replace(prompt, tokens=[*prompt.tokens, *fed], branches=frozenset({shared})),
                partial(self._add, indices),
                shared - 1,
            )
            for fed, indices in sharing.items()
        ]

    def _add(self, indices: list[int], step: int, logits: Array) -> None:
        logprobs = logprobs_of(logits)
        self.sums[indices] += [logprobs[self._endings[index][step]] for index in indices]


class _Taker:
    """Puts rows to one model."""

    def __init__(self, contender: Contender, asking: Asking) -> None:
        self._contender, self._runner, self._asking = contender, contender.runner, asking

    def encode(self, row: Row) -> _Question:
        """Tokenize a row. Raise UsageError, with its line's number, if it cannot be put."""
        with naming(row.place):
            text = row.prompt if isinstance(row.prompt, str) and not self._asking.is_chat else None
            question = self._as_chat(row) if text is None else self._as_text(row, text)
            length = len(question.prompt.tokens) + max(map(len, question.endings)) - 1
            if length > (context := self._runner.manifest.settings.context):
                raise PromptTooLong(f"{length} tokens", context)
            for ending in question.endings:
                if not ending:
                    raise UsageError("one of the choices or answers gives no tokens")
                self._runner.prompts.require_ids(ending)
            return question

    def answer(self, rows: Sequence[Row]) -> list[_Verdict]:
        """Run some rows together, and tell which the model gets right."""
        questions = [self.encode(row) for row in rows]
        chosen = iter(self._choose([q for q in questions if q.row.choices]))
        written = iter(self._write([q for q in questions if not q.row.choices]))
        return [next(chosen if row.choices else written) for row in rows]

    def _as_text(self, row: Row, text: str) -> _Question:
        """Tokenize each ending together with the prompt, with a space if neither has one."""
        contender, start = self._contender, text.rstrip() if row.choices else text.rstrip(" ")
        tokenizer, space = contender.tokenizer, text.removeprefix(start)
        self._runner.encode(text or " ")  # which refuses a huge text quickly

        def ending(words: str) -> list[int]:
            words = (
                space + " " * bool(text and not (text[-1].isspace() or words[0].isspace())) + words
            )
            joined = tokenizer.encode(start + words, add_special=False)[len(ids) :]
            return joined or tokenizer.encode(words, add_special=False)

        ids = tokenizer.encode(start, add_special=False)
        opening = tokenizer.opening_tokens
        tokens = ids if ids[: len(opening)] == opening else opening + ids
        prompt = contender.prompt(tokens or self._runner.manifest.end_tokens[:1] or [0])
        return _Question(row, prompt, list(map(ending, row.choices or row.answers)))

    def _as_chat(self, row: Row) -> _Question:
        text = row.prompt
        messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
        conversation = Conversation(messages, effort=None if self._thought_tokens(row) else "none")
        prompt = self._runner.encode(conversation, self._contender.adapter)
        encode = self._contender.tokenizer.encode
        return _Question(
            row, prompt, [encode(t.strip(), False) for t in row.choices or row.answers]
        )

    def _thought_tokens(self, row: Row) -> int:
        return 0 if row.choices else self._asking.reasoning_budget

    def _choose(self, questions: Sequence[_Question]) -> list[_Verdict]:
        """Find the likeliest choice of each question."""
        choices = [_Choices(self._runner, question) for question in questions]
        # Each first choice leaves its prompt in the prefix cache, where the others then find it.
        for wave in (slice(1), slice(1, None)):
            self._runner.finish(running := [r for each in choices for r in each.requests[wave]])
            for error in filter(None, (request.error for request in running)):
                raise error
        verdicts = []
        for row, sums in ((q.row, each.sums) for q, each in zip(questions, choices, strict=True)):
            by_length = sums / [len(choice) for choice in row.choices]
            verdicts.append(_Verdict(*(bool(x.argmax() == row.right) for x in (sums, by_length))))
        return verdicts

    def _write(self, questions: Sequence[_Question]) -> list[_Verdict]:
        """Have the model answer each question greedily, and compare the start of what it writes."""
        generations = []
        for question in questions:
            budget = self._thought_tokens(question.row) if question.prompt.form else 0
            most = budget + max(map(len, question.endings)) + _SPARE_TOKENS
            sampling = Sampling(max_tokens=most, reasoning_budget=budget)
            generations.append(self._runner.generation(question.prompt, sampling))
        self._runner.finish(generations)
        texts = (generation.result().text for generation in generations)
        found = (
            any(begins_with(text, answer) for answer in question.row.answers)
            for text, question in zip(texts, questions, strict=True)
        )
        return [_Verdict(is_right, is_right) for is_right in found]


def begins_with(text: str, answer: str) -> bool:
    """Return whether a text begins with an answer, and not with a longer word or number."""
    text, answer = text.lstrip(), answer.strip()
    joint = answer[-1] + text.removeprefix(answer)
    return text.startswith(answer) and not _RUNS_ON.match(joint)
