"""What a sequence is run for: to generate from it, or to see its logits."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np

from lmcast.errors import LmcastError
from lmcast.formats import Array
from lmcast.runtime.engine import Engine, not_finite
from lmcast.runtime.prompts import Encoded
from lmcast.runtime.sampling import Logprob, Sampler, Sampling, log_softmax, logprob_of
from lmcast.runtime.sequence import NEVER, Sequence
from lmcast.text.streaming import Detokenizer, StopFilter

if TYPE_CHECKING:
    from lmcast.runtime.structure import Constraint

FinishReason: TypeAlias = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Piece:
    """One step's tokens and the text that they complete. The last piece has a `finish_reason`."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason | None = None
    logprobs: list[Logprob] | None = None


@dataclass(frozen=True)
class Result:
    """The new text and the new token ids. An end token is among the ids, but adds no text."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    logprobs: list[Logprob] | None = None


def _sequence_of(prompt: Encoded, unscored: int = NEVER) -> Sequence:
    tokens = list(prompt.tokens)
    return Sequence(tokens, adapter=prompt.adapter, salt=prompt.salt, unscored=unscored)


class Generation:
    layers: Array | None = None

    def __init__(
        self,
        engine: Engine,
        prompt: Encoded,
        sampling: Sampling,
        text: Detokenizer | None,
        stops: StopFilter | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        manifest = engine.session.manifest
        self.prompt, self.sequence = prompt, _sequence_of(prompt)
        self.pieces: deque[Piece] = deque()
        self.error: LmcastError | None = None
        self.prompt_logprobs: list[Logprob] = []  # of all its tokens but the first, if asked for
        self.first_token_time: float | None = None
        self.cached_tokens = self.guessed = self.kept = 0
        # The last token is drawn but never run, so it needs no place in the cache.
        room = manifest.settings.context - len(prompt.tokens) + 1
        self._left = room if sampling.max_tokens is None else min(room, sampling.max_tokens)
        self.done = not self._left
        self._logits, self._top, self._constraint = engine.logits, sampling.logprobs, constraint
        self._sample = Sampler(sampling, engine.session, engine.logits)
        self.ends = frozenset(() if sampling.ignore_eos else manifest.end_tokens)
        self._text, self._stops, self._manifest = text, stops, manifest

    def score_prompt(self) -> None:
        """Ask for `prompt_logprobs`, before it starts."""
        self.sequence.unscored, self.done = 0, False

    def take(self, first: int, count: int) -> None:
        sequence, end = self.sequence, first + count
        guesses, sequence.guesses = sequence.guesses, []
        for position in range(sequence.computed - count, len(sequence.tokens) - 1):
            if first == end:
                return
            scores, token = log_softmax(self._logits[first]), sequence.tokens[position + 1]
            self.prompt_logprobs.append(logprob_of(scores, token, self._top or 0))
            sequence.unscored, first = position + 1, first + 1
        if first == end:
            return
        if len(sequence.tokens) == len(self.prompt.tokens):
            self.first_token_time = time.perf_counter()
            self.cached_tokens = min(sequence.reused, len(sequence.tokens) - 1)
        try:
            if not self._left or self._add_piece(first, guesses[: end - first - 1]):
                self.done = True  # and never False, since another thread may have cancelled it
        except LmcastError as error:
            self.error, self.done = error, True
        sequence.computed, sequence.unscored = len(sequence.tokens) - 1, NEVER

    def result(self) -> Result:
        if self.error:
            raise self.error
        pieces = self.pieces
        return Result(
            "".join(piece.text for piece in pieces),
            [token for piece in pieces for token in piece.tokens],
            (pieces and pieces[-1].finish_reason) or "length",
            None if self._top is None else [each for p in pieces for each in p.logprobs or ()],
        )

    def _add_piece(self, first: int, guesses: list[int]) -> bool:
        """A token from the first row, and one more for each guess that held. Gives if it ended."""
        text, tokens, logprobs = "", list[int](), list[Logprob]()
        reason: FinishReason | None = None
        for row, guess in enumerate((*guesses, None), first):
            token, is_last = self._draw(row, logprobs)
            tokens.append(token)
            self.sequence.tokens.append(token)
            self._left -= 1
            is_end = token in self.ends
            reason = "stop" if is_end or is_last else None if self._left else "length"
            new = ""
            if self._text:
                new = "" if is_end else self._text.push(token)
                new += self._text.flush() if reason else ""
            if self._stops:
                new = self._stops.push(new)
                if self._stops.stopped:
                    reason = "stop"
                elif reason:
                    new += self._stops.flush()
            text += new
            if reason or token != guess:
                break
        self.guessed, self.kept = self.guessed + len(guesses), self.kept + len(tokens) - 1
        self.pieces.append(Piece(text, tokens, reason, logprobs or None))
        return reason is not None

    def _draw(self, row: int, logprobs: list[Logprob]) -> tuple[int, bool]:
        """A token, and whether the grammar lets none follow it."""
        scores = None if self._top is None else log_softmax(self._logits[row])
        if self._constraint:
            self._constraint.mask(self._logits[row])
        if (token := self._sample(row, self.sequence.tokens)) < 0:
            raise not_finite(self._manifest)
        if scores is not None:
            logprobs.append(logprob_of(scores, token, self._top or 0))
        return token, bool(self._constraint and self._constraint.accept(token))


class Scoring:
    def __init__(self, engine: Engine, prompt: Encoded, logits: bool, layers: bool) -> None:
        manifest, count = engine.session.manifest, len(prompt.tokens)
        self.prompt, self.done = prompt, False
        self.sequence = _sequence_of(prompt, unscored=0)
        self.error: LmcastError | None = None
        self._source = engine.logits
        self.logits = np.empty((count, manifest.vocabulary * logits), np.float32)
        shape = len(manifest.layers), count, manifest.tensors["embeddings"].shape[1]
        self.layers: Array | None = np.empty(shape, np.float32) if layers else None

    def take(self, first: int, count: int) -> None:
        stop, kept = self.sequence.computed, self.logits.shape[1]
        self.logits[stop - count : stop] = self._source[first : first + count, :kept]
        self.sequence.unscored = stop
        if stop == len(self.logits):
            self.done = True
