"""Speculative decoding: proposes draft tokens, which one step then checks all at once.

A draft token is accepted only if it is the token that the sequence's own sampler draws. Logits do
not depend on batching, so an answer is the same, token for token, with any drafts or none.
"""

import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping

import numpy as np

from lmcast.errors import LmcastError
from lmcast.formats import Array
from lmcast.ir.entry_points import Entry, OutputName
from lmcast.ir.filler import Conditioning
from lmcast.runtime.engine import Drafter, Engine, Scheduled
from lmcast.runtime.sequence import Sequence

MOST_DRAFTS = 15

# What one more row adds to a step, as a share of a step of one row. On two cores it was measured
# at 0.15 to 0.3, and more cores lower it.
_ROW_COST = 0.25

# Longer matches than this count as equally good.
_LONGEST_MATCH = 16

# `Budgeted` lets drafting lose this share of each step. It starts with one step's time to spend,
# and saves up no more than the most drafts cost.
_ALLOWANCE, _FIRST_CREDIT, _MOST_CREDIT = 0.01, 1.0, MOST_DRAFTS * _ROW_COST


def least_chance(sequences: int) -> float:
    """Return the chance of acceptance above which a draft token speeds up a batch of this size."""
    return sequences * _ROW_COST / (1 + (sequences - 1) * _ROW_COST)


class _PairIndex:
    """An index of where each pair of adjacent tokens occurs in a sequence."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens, self._seen = tokens, 2
        self._after: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        # The last match: the sequence's length at the time, and the two results of `match`.
        self.last_match = 0, 0, 0

    def match(self) -> tuple[int, int]:
        """Find the longest earlier copy of the sequence's last tokens.

        Return its length and the position after it, or zeros if there is none of two or more.
        """
        tokens, end = self._tokens, len(self._tokens)
        for place in range(self._seen, end):
            self._after[tokens[place - 2], tokens[place - 1]].append(place)
        self._seen, best = max(2, end), (0, 0)
        places = self._after.get((tokens[-2], tokens[-1]), []) if end > 2 else []
        # An answer that is copying a passage most likely goes on with it, so try that place too.
        before, _, followed = self.last_match
        going_on = followed + end - before
        for place in [*places[-32:], going_on] if places and followed else places[-32:]:
            length, longest = 0, min(place, _LONGEST_MATCH)
            while length < longest and tokens[place - length - 1] == tokens[end - length - 1]:
                length += 1
            best = (length, place) if length >= max(2, best[0]) else best
        self.last_match = end, *best
        return best


class PromptLookup(Drafter):
    """Drafts by prompt lookup, which expects repeated text to continue as it did before.

    It counts how often a match of each length did continue, whether or not it was drafted, and so
    drafts little for a sequence that seldom repeats itself.
    """

    def __init__(self) -> None:
        self._indexes: dict[Sequence, _PairIndex] = {}
        self._counts: dict[Sequence, list[list[float]]] = {}

    def propose(self, most: Mapping[Sequence, int]) -> None:
        least = least_chance(len(most))
        for sequence, limit in most.items():
            if sequence not in self._indexes:
                self._indexes[sequence] = _PairIndex(sequence.tokens)
                # The prior is 4 tries at each match length n, of which (n − 1) ÷ (n + 1) continued.
                self._counts[sequence] = [
                    [4 * (n - 1) / (n + 1), 4] for n in range(_LONGEST_MATCH + 1)
                ]
            index, counts, tokens = self._indexes[sequence], self._counts[sequence], sequence.tokens
            self._learn(counts, tokens, *index.last_match)
            (length, place), drafts, chance = index.match(), list[int](), 1.0
            while length and len(drafts) < min(limit, MOST_DRAFTS):
                continued, tries = counts[min(length + len(drafts), _LONGEST_MATCH)]
                if (chance := chance * continued / tries) < least:
                    break
                ahead = place + len(drafts) - len(tokens)
                drafts.append(tokens[ahead] if ahead < 0 else drafts[ahead])
            sequence.drafts = drafts

    def forget(self, sequence: Sequence) -> None:
        self._indexes.pop(sequence, None)
        self._counts.pop(sequence, None)

    def close(self) -> None:
        self._indexes.clear()
        self._counts.clear()

    @staticmethod
    def _learn(
        counts: list[list[float]], tokens: list[int], end: int, length: int, at: int
    ) -> None:
        """Update `counts` with how far the tokens since `end` continued the match found there."""
        for step in range(len(tokens) - end if length else 0):
            count = counts[min(length + step, _LONGEST_MATCH)]
            count[1] += 1
            if tokens[end + step] != tokens[at + step]:
                return
            count[0] += 1


class Budgeted(Drafter):
    """Lets another drafter spend only the time that it has saved, and 1% of the rest.

    What a row costs depends on the CPU, the model and the depth, so this times the steps. Its
    `credit` is counted in steps without drafts. While that is negative, the drafter is not called.
    """

    def __init__(self, drafter: Drafter, clock: Callable[[], float] = time.perf_counter) -> None:
        self._drafter, self._clock = drafter, clock
        self.credit = _FIRST_CREDIT
        # The times of the latest steps without drafts, by the number of sequences.
        self._plain: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=5))
        self._lengths: dict[Sequence, int] = {}  # of the present step's sequences, before it
        self._drafts = 0  # the present step's rows of draft tokens, and of those that run again
        self._asked = self._proposed = 0.0

    def propose(self, most: Mapping[Sequence, int]) -> None:
        self._asked = self._clock()
        self._lengths = {sequence: len(sequence.tokens) for sequence in most}
        if self.credit > 0 and self._plain[len(most)]:
            affordable = 1 + int(self.credit / least_chance(len(most)))
            self._drafter.propose({s: min(limit, affordable) for s, limit in most.items()})
        self._drafts = sum(len(s.drafts) + s.computed - s.start for s in most)
        self._proposed = self._clock()

    def end_step(self, scheduled: list[Scheduled], rows: int) -> None:
        seconds, lengths, self._lengths = self._clock() - self._proposed, self._lengths, {}
        if rows != len(lengths) + self._drafts or not lengths:  # a prompt has shared the step
            return
        plain, saved = seconds, 0.0
        if self._drafts and not self._plain[len(lengths)]:  # only rows that ran again
            return
        if self._drafts:
            plain = statistics.median(self._plain[len(lengths)])
            tokens = sum(len(sequence.tokens) - before for sequence, before in lengths.items())
            # A row costs at most a whole step. Any more is the machine's doing.
            saved = tokens / len(lengths) - min(seconds / plain, rows / len(lengths))
        else:
            self._plain[len(lengths)].append(seconds)
        proposing = min((self._proposed - self._asked) / plain, 1.0)
        self.credit = min(self.credit + _ALLOWANCE + saved - proposing, _MOST_CREDIT)

    def forget(self, sequence: Sequence) -> None:
        """Drop a sequence, and with it what it has saved, so that the next does not spend that."""
        self.credit = min(self.credit, _FIRST_CREDIT)
        self._drafter.forget(sequence)

    def close(self) -> None:
        self._drafter.close()


class _DraftRequest:
    """A request to the draft model, which lasts as long as the sequence that it follows."""

    outputs, conditioning = frozenset({OutputName.LOGITS}), Conditioning()
    error: LmcastError | None = None  # if the draft model fails, it only stops drafting

    def __init__(self, logits: Array, followed: Sequence) -> None:
        self.done = False
        self.sequence = Sequence(
            list(followed.tokens), salt=followed.salt, resume_points=followed.resume_points
        )
        self._logits, self._most, self._least, self._chance = logits, 0, 1.0, 1.0
        self.drafts: list[int] = []

    def follow(self, tokens: list[int], most: int, least: float) -> None:
        """Catch up with the main model's tokens, keeping the state of the accepted draft tokens.

        Then draft at most `most` more, while their joint probability is at least `least`.
        """
        sequence, accepted = self.sequence, len(self.sequence.tokens)
        sequence.tokens += tokens[accepted:]
        for draft, token in zip(sequence.drafts, tokens[accepted:], strict=False):
            if draft != token:
                break
            accepted += 1
        sequence.computed, sequence.drafts = min(sequence.computed, accepted, len(tokens) - 1), []
        self._most, self._least, self._chance, self.drafts = most, least, 1.0, []

    def take(self, first: int, count: int) -> None:
        logits = self._logits[first + count - 1]
        token = int(logits.argmax())
        self._chance /= float(np.exp(logits - logits[token]).sum())
        if len(self.drafts) < self._most and self._chance >= self._least:
            self.drafts.append(token)
            if len(self.drafts) < self._most:
                self.sequence.drafts.append(token)


class DraftModel(Drafter):
    """Drafts with a smaller model that has the same tokens, for as long as that is confident."""

    def __init__(self, engine: Engine, vocabulary: int) -> None:
        self._engine, self._manifest = engine, engine.manifest
        self._vocabulary = min(vocabulary, self._manifest.vocabulary)
        self._requests: dict[Sequence, _DraftRequest] = {}

    def propose(self, most: Mapping[Sequence, int]) -> None:
        settings, least = self._manifest.settings, least_chance(len(most))
        share = self._manifest.programs_of(Entry.STEP)[-1].rows // len(most) - 1
        for sequence, limit in most.items():
            request, tokens = self._requests.get(sequence), sequence.tokens
            new = tokens[len(request.sequence.tokens) if request else 0 :]
            room = min(limit, share, MOST_DRAFTS, settings.context - len(tokens))
            if room < 0 or sequence.image_ranges or max(new, default=0) >= self._vocabulary:
                self.forget(sequence)
                continue
            if request is None:
                logits = self._engine.executor.output(OutputName.LOGITS)[:, : self._vocabulary]
                request = self._requests[sequence] = _DraftRequest(logits, sequence)
                self._engine.add(request)
            request.follow(tokens, room, least)
        # A long prompt is read over several calls, so that it holds up no stream for long.
        for _ in range(MOST_DRAFTS + 1):
            running = self._engine.scheduler.running
            is_reading = any(len(s.tokens) - s.computed > settings.chunk for s in running)
            if not self._engine.step() or is_reading:
                break
        for sequence in most.keys() & self._requests.keys():
            sequence.drafts = list(self._requests[sequence].drafts)

    def forget(self, sequence: Sequence) -> None:
        if request := self._requests.pop(sequence, None):
            self._engine.remove(request)

    def close(self) -> None:
        self._engine.close()
