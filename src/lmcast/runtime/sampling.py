"""The sampling options, penalties and log probabilities. `native/c/sample.c` draws the token."""

import random
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypedDict

import msgspec
import numpy as np
from msgspec import Meta

from lmcast.chat.schemas import LONGEST_SCHEMA, checked_schema
from lmcast.errors import OptionError
from lmcast.formats import Array
from lmcast.ir.entry_points import OutputName
from lmcast.runtime.executors import Executor


class SamplingOptions(TypedDict, total=False):
    """The keywords of `generate`, `stream` and `generate_batch`. None means the default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    repeat_last_n: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    response_format: Mapping[str, Any] | None
    grammar: str | None
    reasoning_budget: int | None


class JsonSchema(msgspec.Struct, frozen=True):
    """The `json_schema` member of a `ResponseFormat`."""

    schema: dict[str, Any] | None = None


class ResponseFormat(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The form that an answer must have, as OpenAI's API states it."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        """The JSON schema that the answer must fit, or None for free text."""
        if self.json_schema:
            return self.json_schema.schema or {}
        return {"type": "object"} if self.type == "json_object" else None

    def __post_init__(self) -> None:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("json_schema goes with the type json_schema, and that needs it")


_Probability = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]


class Sampling(msgspec.Struct, frozen=True):
    """The sampling options with their limits and defaults. `Model.generate` explains each."""

    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=1e30)] = 0
    top_k: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    top_p: _Probability = 1
    min_p: _Probability = 0
    repeat_penalty: Annotated[float, Meta(ge=0.001, le=1000)] = 1
    repeat_last_n: Annotated[int, Meta(ge=-1)] = 64
    seed: int | None = None
    stop: tuple[Annotated[str, Meta(min_length=1)], ...] = ()
    ignore_eos: bool = False
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] = {}
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None  # how many of the likeliest to list
    response_format: ResponseFormat = ResponseFormat("text")
    grammar: Annotated[str, Meta(max_length=LONGEST_SCHEMA)] = ""  # in GBNF
    reasoning_budget: Annotated[int, Meta(ge=0)] | None = None  # the most tokens in a thought

    @property
    def has_format(self) -> bool:
        """Whether the answer's text must fit a schema or a grammar."""
        return bool(self.grammar) or self.response_format.answer_schema is not None

    @property
    def is_plain_greedy(self) -> bool:
        """Whether each token is just the one with the highest logit, and no logit is reported."""
        shifts = self.presence_penalty or self.frequency_penalty or self.logit_bias
        return (
            not (self.temperature or shifts) and self.repeat_penalty == 1 and self.logprobs is None
        )


def read_sampling(given: Mapping[str, object]) -> Sampling:
    """Check a caller's sampling options. Raise OptionError for one that is unknown or bad."""
    for name in given.keys() - set(Sampling.__struct_fields__):
        raise OptionError(name, f"bad sampling option: {name} is not known")
    chosen = {name: _plain(value) for name, value in given.items() if value is not None}
    if isinstance(stop := chosen.get("stop"), str):
        chosen["stop"] = [stop]
    try:
        sampling = msgspec.convert(chosen, Sampling, strict=False)
    except msgspec.ValidationError as cause:
        reason, name = re.split(r" - at (?:`key` in )?`\$\.(\w+)", str(cause))[:2]
        raise OptionError(
            name, f"bad sampling option: {name} is {given[name]!r:.80} ({reason.lower():.200})"
        ) from cause
    if (schema := sampling.response_format.answer_schema) is not None:
        checked_schema(schema)
        if sampling.grammar:
            raise OptionError("grammar", "give a grammar or a JSON schema, not both")
    return sampling


def _plain(value: object) -> object:
    """Turn NumPy's scalars into Python's, also within a mapping such as `logit_bias`."""
    if isinstance(value, Mapping) and not all(isinstance(key, str) for key in value):
        return {_plain(key): _plain(item) for key, item in value.items()}
    return value.item() if isinstance(value, np.generic) else value


class Sampler:
    """Draws one sequence's tokens. It has its own random numbers, so batching changes no draw."""

    def __init__(self, sampling: Sampling, executor: Executor) -> None:
        self._draw, self._logits = executor.sample, executor.output(OutputName.LOGITS)
        self._filters = sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p
        self._penalty, self._window = sampling.repeat_penalty, sampling.repeat_last_n
        self._presence, self._frequency = sampling.presence_penalty, sampling.frequency_penalty
        self._shifts, self._drawn = dict(sampling.logit_bias), Counter[int]()
        self._shifts |= dict.fromkeys(executor.manifest.suppressed_tokens, -np.inf)
        self._uniform = random.Random(sampling.seed).random

    def __call__(self, row: int, history: Sequence[int]) -> int:
        """Return the next token from a row of the logits, or −1 if they are not finite.

        The penalties and biases change that row in place. `history` is the sequence so far.
        """
        if self._penalty != 1 and self._window:
            recent = history if self._window < 0 else history[-self._window :]
            penalise(self._logits[row], recent, self._penalty)
        if shifts := self._shifts:
            self._logits[row, list(shifts)] += list(shifts.values())
        token: int = self._draw(row, *self._filters, self._uniform())
        if self._presence or self._frequency:
            self._drawn[token] += 1
            cost = self._frequency + self._presence * (self._drawn[token] == 1)
            shifts[token] = shifts.get(token, 0) - cost
        return token


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's natural log probability under the model, before any penalty, filter or grammar.

    - `token` is its id, and `logprob` its log probability.
    - `top` lists the likeliest tokens at that position as (id, log probability), best first.
    """

    token: int
    logprob: float
    top: list[tuple[int, float]]


def log_softmax(logits: Array) -> Array:
    with np.errstate(invalid="ignore"):
        shifted = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return np.asarray(shifted)


def logprob_of(scores: Array, token: int, top: int) -> Logprob:
    """Return a token's `Logprob` from a row of log probabilities, with the `top` likeliest.

    An image's placeholder may lie beyond the vocabulary, and then gets minus infinity.
    """
    if top > 1:
        best = np.argpartition(scores, -min(top, len(scores)))[-top:].tolist()
    else:  # which evaluation harnesses ask for, and which is found ten times as fast
        best = [int(scores.argmax())] if top else []
    listed = sorted(((id, float(scores[id])) for id in best), key=lambda x: (-x[1], x[0]))
    return Logprob(token, float(scores[token]) if token < len(scores) else -np.inf, listed)


def penalise(logits: Array, tokens: Sequence[int], penalty: float) -> None:
    """Apply the repeat penalty in place, once to each of the tokens.

    Ids beyond the vocabulary, such as placeholders, are skipped.
    """
    ids = np.array(tokens, np.int64)
    ids = ids[ids < len(logits)]
    values = logits[ids]
    logits[ids] = np.where(values > 0, values / penalty, values * penalty)
