"""The requests that the engine runs, to generate or to score, and their public results."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np

from lmcast.errors import LmcastError
from lmcast.ir.entry_points import Entry, OutputName
from lmcast.runtime.engine import Engine, not_finite
from lmcast.runtime.prompts import EncodedPrompt
from lmcast.runtime.sampling import Logprob, Sampler, Sampling, log_softmax, logprob_of
from lmcast.runtime.sequence import NEVER
from lmcast.text.streaming import Detokenizer, StopFilter

if TYPE_CHECKING:
    from lmcast.runtime.structure import Constraint

FinishReason: TypeAlias = Literal["stop", "length"]

_LOGITS, _TOKEN = frozenset({OutputName.LOGITS}), frozenset({OutputName.TOKEN})


@dataclass(frozen=True, slots=True)
class Piece:
    """What one decoding step adds to an answer, as `Model.stream` yields it.

    - `text` is the text that the step completes, and may be empty. An unfinished character, and
      what might be the start of a stop string, are held back for a later piece.
    - `tokens` has the step's token id, or several with speculative decoding.
    - `finish_reason` is None until the last piece, where it is as in `Result`.
    - `logprobs` has a `Logprob` for each token if they were asked for, and is None otherwise.
    """

    text: str
    tokens: list[int]
    finish_reason: FinishReason | None = None
    logprobs: list[Logprob] | None = None


@dataclass(frozen=True)
class Result:
    """A whole answer, without its prompt, as `Model.generate` returns it.

    - `text` is the new text.
    - `tokens` has the new token ids. An end token is among them, but adds no text.
    - `finish_reason` is "stop" after an end token, a stop string or the end of structured output,
      and "length" when `max_tokens` or the context has run out.
    - `logprobs` has a `Logprob` for each token if they were asked for, and is None otherwise.
    """

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    logprobs: list[Logprob] | None = None


class Generation:
    """A request that samples tokens after a prompt, and puts them in `pieces` as they come."""

    def __init__(
        self,
        engine: Engine,
        prompt: EncodedPrompt,
        sampling: Sampling,
        text: Detokenizer | None,
        stops: StopFilter | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        manifest, self.prompt = engine.manifest, prompt
        self.sequence, self.conditioning = prompt.sequence(manifest), prompt.conditioning(manifest)
        self.pieces: deque[Piece] = deque()
        self.error: LmcastError | None = None
        self.prompt_logprobs: list[Logprob] = []  # of all its tokens but the first, if asked for
        self.first_token_time: float | None = None
        self.cached_tokens = self.drafted = self.accepted = 0
        # The last token is drawn but never run, so it needs no place in the cache.
        room = manifest.settings.context - len(prompt.tokens) + 1
        self._left = room if sampling.max_tokens is None else min(room, sampling.max_tokens)
        self.done = not self._left
        self._top, self._constraint = sampling.logprobs, constraint
        self._logits = engine.executor.output(OutputName.LOGITS)
        # A GPU picks a greedy token itself, so that the logits need not be copied.
        has_token = OutputName.TOKEN in manifest.entry_points[Entry.STEP].outputs
        takes_token = has_token and sampling.is_plain_greedy and not constraint
        self._tokens = engine.executor.output(OutputName.TOKEN) if takes_token else None
        self.outputs = _TOKEN if takes_token else _LOGITS
        self._sample = Sampler(sampling, engine.executor)
        self.ends = frozenset(() if sampling.ignore_eos else manifest.end_tokens)
        self._text, self._stops, self._manifest = text, stops, manifest

    def score_prompt(self) -> None:
        """Ask for `prompt_logprobs`. Call this before the request is added to the engine."""
        self.sequence.wanted_from, self.done = 0, False
        self.outputs, self._tokens = _LOGITS, None

    def take(self, first: int, count: int) -> None:
        """Score the prompt's rows if that was asked for, and draw the next tokens from the rest."""
        sequence, end = self.sequence, first + count
        drafts, sequence.drafts = sequence.drafts, []
        for position in range(sequence.computed - count, len(sequence.tokens) - 1):
            if first == end:
                return
            scores, token = log_softmax(self._logits[first]), sequence.tokens[position + 1]
            self.prompt_logprobs.append(logprob_of(scores, token, self._top or 0))
            sequence.wanted_from, first = position + 1, first + 1
        if first == end:
            return
        if len(sequence.tokens) == len(self.prompt.tokens):
            self.first_token_time = time.perf_counter()
            self.cached_tokens = min(sequence.reused, len(sequence.tokens) - 1)
        try:
            if not self._left or self._add_pieces(first, drafts[: end - first - 1]):
                self.done = True  # never set to False: another thread may have cancelled it
        except LmcastError as error:
            self.error, self.done = error, True
        sequence.computed, sequence.wanted_from = len(sequence.tokens) - 1, NEVER

    def result(self) -> Result:
        """Return the pieces joined into one answer, or raise the error that ended the request."""
        if self.error:
            raise self.error
        pieces = self.pieces
        return Result(
            "".join(piece.text for piece in pieces),
            [token for piece in pieces for token in piece.tokens],
            (pieces and pieces[-1].finish_reason) or "length",
            None
            if self._top is None
            else [logprob for p in pieces for logprob in p.logprobs or ()],
        )

    def _add_pieces(self, first: int, drafts: list[int]) -> bool:
        """Draw a token from row `first`, and one more after each accepted draft token.

        Each is a `Piece` of its own, so that a stream does not depend on the drafts. Return whether
        the answer has ended.
        """
        self.drafted += len(drafts)
        for row, draft in enumerate((*drafts, None), first):
            self.pieces.append(piece := self._next_piece(row))
            if piece.finish_reason or piece.tokens[0] != draft:
                break
            self.accepted += 1
        return piece.finish_reason is not None

    def _next_piece(self, row: int) -> Piece:
        """Draw a token from a row of logits, add it to the sequence, and return its piece."""
        text, logprobs = "", list[Logprob]()
        token, is_last = self._draw(row, logprobs)
        self.sequence.tokens.append(token)
        self._left -= 1
        is_end = token in self.ends
        reason: FinishReason | None
        reason = "stop" if is_end or is_last else None if self._left else "length"
        if self._text:
            text = "" if is_end else self._text.push(token)
            text += self._text.flush() if reason else ""
        if self._stops:
            text = self._stops.push(text)
            if self._stops.stopped:
                reason = "stop"
            elif reason:
                text += self._stops.flush()
        return Piece(text, [token], reason, logprobs or None)

    def _draw(self, row: int, logprobs: list[Logprob]) -> tuple[int, bool]:
        """Draw a token from a row of logits. Also return whether the grammar ends with it."""
        if self._tokens is not None:
            return int(self._tokens[row]), False
        scores = None if self._top is None else log_softmax(self._logits[row])
        if self._constraint:
            self._constraint.mask(self._logits[row])
        if (token := self._sample(row, self.sequence.tokens)) < 0:
            raise not_finite(self._manifest)
        if scores is not None:
            logprobs.append(logprob_of(scores, token, self._top or 0))
        return token, bool(self._constraint and self._constraint.accept(token))


class Scoring:
    """A request for one output at every position of a prompt, which it gathers in `values`.

    The positions are the last axis but one: [tokens, vocabulary] for the logits, and [1 + layers,
    tokens, width] for the hidden states.
    """

    def __init__(self, engine: Engine, prompt: EncodedPrompt, output: OutputName) -> None:
        manifest, self._engine, self._output = engine.manifest, engine, output
        self.sequence, self.conditioning = prompt.sequence(manifest), prompt.conditioning(manifest)
        self.outputs, self.done, self.sequence.wanted_from = frozenset({output}), False, 0
        self.error: LmcastError | None = None
        *outer, width = manifest.row_shape(output)
        self.values = np.empty((*outer, len(prompt.tokens), width), np.float32)
        self._by_position = np.moveaxis(self.values, -2, 0)

    def take(self, first: int, count: int) -> None:
        """Copy the step's rows to their positions in `values`."""
        stop, rows = self.sequence.computed, self._engine.executor.output(self._output)
        self._by_position[stop - count : stop] = rows[first : first + count]
        self.sequence.wanted_from = stop
        if stop == len(self._by_position):
            self.done = True
