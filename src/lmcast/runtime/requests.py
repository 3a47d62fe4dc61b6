"""The requests that the engine runs, to generate or to score, and their public results."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from lmcast.chat.reader import Reading, ToolCall
from lmcast.errors import LmcastError
from lmcast.formats import Array
from lmcast.ir.entry_points import Entry, OutputName
from lmcast.runtime.decoding import Decoder
from lmcast.runtime.engine import Engine, not_finite
from lmcast.runtime.prompt_scores import PromptScores
from lmcast.runtime.prompts import EncodedPrompt
from lmcast.runtime.sampling import Logprob, Sampler, Sampling, log_softmax, logprob_of
from lmcast.runtime.sequence import NEVER

if TYPE_CHECKING:
    from lmcast.runtime.grammars import Constraint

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
    - `reasoning` and `tool_calls` are what the step adds to the thought and to the calls.
    - `text_logprobs` has the `Logprob` of each token that spells `text`, if they were asked for.
    """

    text: str
    tokens: list[int]
    finish_reason: FinishReason | None = None
    logprobs: list[Logprob] | None = None
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    text_logprobs: Sequence[Logprob] = ()


@dataclass(frozen=True)
class Result:
    """A whole answer, without its prompt, as `Model.generate` returns it.

    - `text` is the new text, without any thought or tool calls.
    - `tokens` has the new token ids. An end token is among them, but adds no text.
    - `finish_reason` is "stop" after an end token, a stop string or the end of structured output,
      and "length" when `max_tokens` or the context has run out.
    - `logprobs` has a `Logprob` for each token if they were asked for, and is None otherwise.
    - `reasoning` is the model's thought, or "" if it had none.
    - `tool_calls` has a `ToolCall` for each call that the model has written.
    - `text_logprobs` has the `Logprob` of each token that spells `text`, if they were asked for.
    """

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    logprobs: list[Logprob] | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    text_logprobs: list[Logprob] = field(default_factory=list)

    @classmethod
    def of(cls, pieces: Sequence[Piece], has_logprobs: bool = False) -> Result:
        """Join the pieces of one answer."""
        parts = (call for piece in pieces for call in piece.tool_calls)
        calls = groupby(parts, lambda call: (call.index, call.name))
        return cls(
            "".join(piece.text for piece in pieces),
            [token for piece in pieces for token in piece.tokens],
            (pieces[-1].finish_reason if pieces else None) or "length",
            [entry for piece in pieces for entry in piece.logprobs or ()] if has_logprobs else None,
            "".join(piece.reasoning for piece in pieces),
            [ToolCall(*key, "".join(part.arguments for part in group)) for key, group in calls],
            [entry for piece in pieces for entry in piece.text_logprobs],
        )

    @property
    def message(self) -> dict[str, Any]:
        """The answer as an assistant's message, to add to the conversation."""
        calls = [
            {
                "id": f"call_{call.index}",
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for call in self.tool_calls
        ]
        more = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in more.items() if v}


class Generation:
    """A request that samples tokens after a prompt, and puts them in `pieces` as they come."""

    def __init__(
        self,
        engine: Engine,
        prompt: EncodedPrompt,
        sampling: Sampling,
        decoder: Decoder | None,
        constraint: Constraint | None = None,
    ) -> None:
        manifest, self.prompt = engine.manifest, prompt
        self.sequence, self.conditioning = prompt.sequence(manifest), prompt.conditioning(manifest)
        self.pieces: deque[Piece] = deque()
        self.error: LmcastError | None = None
        self._scores = PromptScores(len(prompt.tokens), sampling.logprobs or 0, engine.scores)
        self.prompt_logprobs = self._scores.found  # of all its tokens but the first, if asked for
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
        self.ends = frozenset(() if sampling.ignore_eos else (*manifest.end_tokens, *prompt.ends))
        self.decoder, self._manifest = decoder, manifest
        self._forced: deque[int] = deque()  # the next tokens, whatever the model would write
        # No grammar has these tokens. They are allowed in free text, and it never sees them.
        silent = decoder.silent.difference(manifest.end_tokens) if decoder and constraint else ()
        self._silent = frozenset(id for id in silent if id < manifest.vocabulary)
        self._silent_ids = np.fromiter(self._silent, np.intp)

    def score_prompt(self) -> None:
        """Ask for `prompt_logprobs`. Call this before the request is added to the engine."""
        self.sequence.wanted_from, self.done = 0, False
        self.sequence.catch_up = self._scores.catch_up
        self.outputs, self._tokens = _LOGITS, None

    def take(self, first: int, count: int) -> None:
        """Score the prompt's rows if that was asked for, and draw the next tokens from the rest."""
        sequence, end = self.sequence, first + count
        drafts, sequence.drafts = sequence.drafts, []
        for _ in range(sequence.computed - count, len(sequence.tokens) - 1):
            if first == end:
                return
            self._scores.add(sequence, self._logits[first])
            first += 1
        if first == end:
            return
        if len(sequence.tokens) == len(self.prompt.tokens):
            # A grammar is shared until it is needed, since a copy may take megabytes.
            self._constraint = self._constraint and self._constraint.copy()
            self.first_token_time = time.perf_counter()
            self.cached_tokens = min(sequence.reused, len(sequence.tokens) - 1)
        try:
            if not self._left or self._add_pieces(first, drafts[: end - first - 1]):
                self.done = True  # never set to False: another thread may have cancelled it
                self._constraint = None
        except LmcastError as error:
            self.error, self.done = error, True
        sequence.computed, sequence.wanted_from = len(sequence.tokens) - 1, NEVER

    def result(self) -> Result:
        """Return the pieces joined into one answer, or raise the error that ended the request."""
        if self.error:
            raise self.error
        return Result.of(self.pieces, self._top is not None)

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
        decoder, constraint = self.decoder, self._constraint
        scores = None if self._top is None else log_softmax(self._logits[row])
        self.sequence.tokens.append(token := self._draw(row))
        self._left -= 1
        is_end = token in self.ends
        is_complete = bool(constraint and token not in self._silent and constraint.accept(token))
        reason: FinishReason | None
        reason = "stop" if is_end or is_complete else None if self._left else "length"
        read = decoder.push(token, is_end, reason is not None) if decoder else Reading()
        if decoder and decoder.stop_string:
            reason = "stop"
        if scores is None:
            return Piece(read.text, [token], reason, None, read.reasoning, read.calls)
        logprob = logprob_of(scores, token, self._top or 0)
        listed = decoder.listed(logprob, read, reason is not None) if decoder else [logprob]
        return Piece(read.text, [token], reason, [logprob], read.reasoning, read.calls, listed)

    def _draw(self, row: int) -> int:
        """Return the next token: one drawn from a row of logits, or one that ends a thought."""
        constraint = self._constraint
        closing = self.decoder.closing_tokens() if self.decoder and not self._forced else None
        if closing and (not constraint or constraint.allows(closing)):
            self._forced += closing
        if self._forced:
            return self._forced.popleft()
        if self._tokens is not None:
            return int(self._tokens[row])
        if constraint:
            is_free = self.decoder and self.decoder.is_in_free_text
            constraint.mask(self._logits[row], self._silent_ids if is_free else None)
        if (token := self._sample(row, self.sequence.tokens)) < 0:
            raise not_finite(self._manifest)
        return token


class LogitRows:
    """A request that hands the logits at each position from `first` on to a function.

    `use` gets the position, counted from `first`, and a row that is valid only during the call.
    """

    def __init__(
        self,
        engine: Engine,
        prompt: EncodedPrompt,
        use: Callable[[int, Array], None],
        first: int = 0,
    ) -> None:
        manifest, self._use, self._first = engine.manifest, use, first
        self.sequence, self.conditioning = prompt.sequence(manifest), prompt.conditioning(manifest)
        self.outputs, self.done, self.sequence.wanted_from = _LOGITS, False, first
        self.error: LmcastError | None = None
        self._logits = engine.executor.output(OutputName.LOGITS)

    def take(self, first: int, count: int) -> None:
        self.sequence.wanted_from = stop = self.sequence.computed
        for row, position in enumerate(range(stop - count, stop), first):
            self._use(position - self._first, self._logits[row])
        if stop == len(self.sequence.tokens):
            self.done = True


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
