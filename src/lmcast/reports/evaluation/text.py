"""Measures models on a text: their perplexity, and how far each is from the first."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest

import numpy as np

from lmcast.errors import UsageError
from lmcast.files import TextFile
from lmcast.formats import Array
from lmcast.progress import Workers
from lmcast.reports.evaluation.contender import Contender, different_tokenizers, logprobs_of
from lmcast.reports.evaluation.statistics import Difference, Mean

DEFAULT_WINDOW = 512

# Neighbouring tokens are alike in how hard they are, so errors are estimated from blocks of these.
_BLOCK = 64


@dataclass(frozen=True)
class TextScores:
    """A model's scores on a text. Those against the first model are None for that one."""

    tokens: int  # that were predicted
    perplexity: float
    perplexity_error: float | None
    perplexity_difference: Difference | None = None
    kl: float | None = None  # the mean KL divergence, in nats
    kl_error: float | None = None
    top1: float | None = None  # the share of positions at which both rank the same token first
    top1_error: float | None = None


def score_text(
    contenders: Sequence[Contender], file: TextFile, window: int, workers: Workers
) -> list[TextScores]:
    """Run all the models side by side on each window of a text."""
    if not (count := _checked_windows(contenders, file, window)):
        raise UsageError(f"{file.name} is too short: a perplexity needs at least two tokens")
    tallies = [_Tally() for _ in contenders]
    for tokens in workers.track("Scoring", _windows(contenders[0], file, window), count):
        streams = (contender.predictions(tokens) for contender in contenders)
        for token, first, *others in zip(tokens[1:], *streams, strict=True):
            tallies[0].loss.add(-float(first[token]))
            for tally, logprobs in zip(tallies[1:], others, strict=True):
                tally.add(token, logprobs, first)
    return [tally.scores(tallies[0]) for tally in tallies]


class _Tally:
    """The running means of one model's scores."""

    def __init__(self) -> None:
        self.loss, self._extra_loss, self._kl, self._top1 = (Mean(_BLOCK) for _ in range(4))

    def add(self, token: int, logprobs: Array, first: Array) -> None:
        self.loss.add(-float(logprobs[token]))
        self._extra_loss.add(float(first[token] - logprobs[token]))
        self._top1.add(bool(logprobs.argmax() == first.argmax()))
        if len(logprobs) != len(first):  # one has added tokens, or a padded vocabulary
            shared = min(len(logprobs), len(first))
            logprobs, first = logprobs_of(logprobs[:shared]), logprobs_of(first[:shared])
        self._kl.add(float(np.einsum("i,i", np.exp(first), first - logprobs)))

    def scores(self, first: "_Tally") -> TextScores:
        perplexity = _exp(self.loss.value)

        def scaled(mean: Mean) -> float | None:
            return mean.standard_error and mean.standard_error * perplexity

        own = self.loss.count, perplexity, scaled(self.loss)
        if self is first:
            return TextScores(*own)
        extra, kl, top1 = self._extra_loss, self._kl, self._top1
        change = perplexity - _exp(first.loss.value)
        difference = Difference(change, scaled(extra), extra.is_within_noise)
        return TextScores(
            *own, difference, kl.value, kl.standard_error, top1.value, top1.standard_error
        )


def _exp(loss: float) -> float:
    """Return a loss as a perplexity, which stays finite even for a broken model."""
    return math.exp(min(loss, 700))


def _checked_windows(contenders: Sequence[Contender], file: TextFile, size: int) -> int:
    """Return how many windows a text has, after checking that all models cut it into the same."""
    count = 0
    for first, *others in zip_longest(*(_windows(each, file, size) for each in contenders)):
        count += 1
        for contender, tokens in zip(contenders[1:], others, strict=True):
            if tokens != first:
                where = f", which first differ in window {count} of {file.name}"
                raise different_tokenizers(contenders[0], contender, where)
        for contender in contenders:
            contender.prompt(first)
    return count


def _windows(contender: Contender, file: TextFile, size: int) -> Iterator[list[int]]:
    """Yield the windows of a text, which do not overlap. Each begins as a raw prompt does."""
    opening = contender.tokenizer.opening_tokens
    ids = chain.from_iterable(contender.tokenizer.encode_stream(file.blocks()))
    while len(window := [*opening, *islice(ids, size - len(opening))]) > max(1, len(opening)):
        yield window
