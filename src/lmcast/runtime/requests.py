"""What a sequence is run for: to generate from it, or to see its logits."""

from collections import deque
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from lmcast.errors import LmcastError
from lmcast.formats import Array
from lmcast.runtime.engine import Engine
from lmcast.runtime.prompts import Encoded
from lmcast.runtime.sampling import Sampler, Sampling
from lmcast.runtime.scheduler import Sequence
from lmcast.text.streaming import Detokenizer, StopFilter
from lmcast.text.tokenizer import Tokenizer

FinishReason: TypeAlias = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Piece:
    """One step's token and the text that it completes. The last piece has a `finish_reason`."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason | None = None


@dataclass(frozen=True)
class Result:
    """The new text and the new token ids. An end token is among the ids, but adds no text."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason


class Generation:
    wants_every_row = False
    layers: Array | None = None

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer | None,
        prompt: Encoded,
        sampling: Sampling,
        kept: Sequence | None = None,
    ) -> None:
        manifest = engine.session.manifest
        self.prompt = prompt
        self.sequence, self.parks = kept or Sequence(), kept is not None
        self.pieces: deque[Piece] = deque()
        self.error: LmcastError | None = None  # for this request's reader, not for whoever stepped
        # The last token is drawn but never run, so it needs no place in the cache.
        room = manifest.settings.context - len(prompt.tokens) + 1
        self._left = room if sampling.max_tokens is None else min(room, sampling.max_tokens)
        self.done = not self._left
        self._sample = Sampler(sampling, engine.session, engine.logits)
        self._ends = frozenset(() if sampling.ignore_eos else manifest.end_tokens)
        self._text = Detokenizer(tokenizer, prompt.tokens) if tokenizer else None
        self._stops = StopFilter(sampling.stop) if sampling.stop else None

    def take(self, first: int, count: int) -> None:
        token = self._sample(first, self.sequence.tokens)
        if token < 0:
            self.error = LmcastError("the model's logits are not finite; try --quant f32")
            self.done = True
            return
        self.sequence.tokens.append(token)
        self._left -= 1
        reason: FinishReason | None = (
            "stop" if token in self._ends else None if self._left else "length"
        )
        text = ""
        if self._text:
            text = "" if reason == "stop" else self._text.push(token)
            if reason:
                text += self._text.flush()
        if self._stops:
            text = self._stops.push(text)
            if self._stops.stopped:
                reason = "stop"
            elif reason:
                text += self._stops.flush()
        self.pieces.append(Piece(text, [token], reason))
        self.done = reason is not None

    def result(self) -> Result:
        if self.error:
            raise self.error
        text = "".join(piece.text for piece in self.pieces)
        tokens = [token for piece in self.pieces for token in piece.tokens]
        return Result(text, tokens, (self.pieces and self.pieces[-1].finish_reason) or "length")


class Scoring:
    wants_every_row = True
    parks = False

    def __init__(self, engine: Engine, prompt: Encoded, logits: bool, layers: bool) -> None:
        manifest, count = engine.session.manifest, len(prompt.tokens)
        self.prompt, self.sequence, self.done = prompt, Sequence(), False
        self._source = engine.logits
        self.logits = np.empty((count, manifest.vocabulary * logits), np.float32)
        shape = len(manifest.layers), count, manifest.tensors["embeddings"].shape[1]
        self.layers: Array | None = np.empty(shape, np.float32) if layers else None

    def take(self, first: int, count: int) -> None:
        start, kept = self.sequence.computed, self.logits.shape[1]
        self.logits[start : start + count] = self._source[first : first + count, :kept]
        self.done = start + count == len(self.logits)
