"""Continuous batching: which rows of which sequences make up the next step. Integers only."""

from collections import deque
from dataclasses import dataclass
from typing import TypeAlias

from lmcast.runtime.blocks import Pool
from lmcast.runtime.sequence import GRAIN, Sequence

# Each sequence that runs, and the position before which it stops.
Step: TypeAlias = list[tuple[Sequence, int]]


@dataclass(frozen=True)
class Bounds:
    slots: int
    chunk: int  # prompt rows in a step
    rows: int  # in the largest program
    context: int
    regime_length: int | None = None  # past this, LongRoPE turns every position another way


class Scheduler:
    """Sequences start in order of arrival, as soon as there is a slot and room for their tokens.

    If blocks still run out, the youngest gives up its own, and waits to be computed again. The
    oldest always fits, so all finish. Each starts from the longest prefix that every pool has.
    """

    def __init__(self, pools: list[Pool], bounds: Bounds, caches: bool = True) -> None:
        self.pools, self._bounds, self._caches = pools, bounds, caches
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._free_slots = list(reversed(range(bounds.slots)))
        self._favours_short = False

    def add(self, sequence: Sequence) -> None:
        sequence.slot, sequence.computed, sequence.cached, sequence.room = None, 0, 0, 0
        sequence.guesses = []
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot is None:
            self.waiting.remove(sequence)
            return
        self._start_over(sequence, sequence.slot)
        self.running.remove(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.guesses = None, []

    def most_guesses(self, sequence: Sequence) -> int:
        """As many as fit its share of a step, and leave it in its context and its regime."""
        bounds, length = self._bounds, len(sequence.tokens)
        end = bounds.context if self._regime(sequence) else bounds.regime_length or bounds.context
        share = (bounds.rows - len(self._free_slots)) // len(self.running)
        return min(share - 1, min(end, bounds.context) - length)

    def next_step(self) -> Step:
        """Every sequence in it has the blocks for its rows."""
        if not (self.waiting and self._free_slots) and (step := self._steady()):
            return step
        while self.waiting and self._has_room(self.waiting[0]):
            self.running.append(sequence := self.waiting.popleft())
            sequence.slot, sequence.is_fresh = self._free_slots.pop(), True
        for sequence in self.running:
            self._tidy(sequence, sequence.slot or 0)
        for sequence in self.running if self._caches else ():
            self._skip_ahead(sequence, sequence.slot or 0)

        self._favours_short = not self._favours_short
        while not self._fits(step := self._rows()):
            self.remove(youngest := self.running[-1])
            self.waiting.appendleft(youngest)
        for sequence, stop in step:
            sequence.room = min(pool.grow(sequence.slot or 0, stop) for pool in self.pools)
        return step

    def _steady(self) -> Step:
        """Most steps are one more row for each sequence, in the blocks and regime of the last."""
        step, switch = [], self._bounds.regime_length
        for sequence in self.running:
            stop = sequence.computed + 1
            if stop != len(sequence.tokens) or stop > sequence.room or sequence.guesses:
                return []
            if stop - 1 == switch:
                return []
            step.append((sequence, stop))
        return step

    def _regime(self, sequence: Sequence) -> int:
        switch = self._bounds.regime_length
        return int(switch is not None and len(sequence.tokens) > switch)

    def _tidy(self, sequence: Sequence, slot: int) -> None:
        if (regime := self._regime(sequence)) != sequence.regime:
            self._start_over(sequence, slot)
            sequence.regime = regime
        self._cache(sequence, slot)
        for pool in self.pools:
            pool.move_on(slot, sequence.settled)

    def _cache(self, sequence: Sequence, slot: int) -> None:
        if self._caches and sequence.cached < sequence.settled // GRAIN:
            keys = sequence.keys(sequence.settled)
            for pool in self.pools:
                for grain in range(sequence.cached, len(keys)):
                    pool.name(slot, grain, keys[grain])
            sequence.cached = len(keys)

    def _start_over(self, sequence: Sequence, slot: int) -> None:
        self._cache(sequence, slot)
        for pool in self.pools:
            pool.release(slot)
        sequence.computed = sequence.cached = sequence.room = 0

    def _skip_ahead(self, sequence: Sequence, slot: int) -> None:
        """Asked at every step, so that prompts which arrive together compute their prefix once."""
        if sequence.first_wanted // GRAIN <= sequence.computed // GRAIN:
            return
        keys = sequence.keys(sequence.first_wanted)
        hits = set.intersection(*(pool.hits(keys) for pool in self.pools))
        length = max((hit for hit in hits if sequence.outside_spans(hit) == hit), default=0)
        if length > sequence.computed:
            for pool in self.pools:
                pool.resume(slot, keys[: length // GRAIN])
            sequence.reused += length - sequence.computed
            sequence.computed, sequence.cached, sequence.room = length, length // GRAIN, 0

    def _has_room(self, newcomer: Sequence) -> bool:
        """Whether all could hold their tokens and a block more, so that none is put out at once."""
        return bool(self._free_slots) and all(
            sum(pool.count(len(s.tokens) + pool.cells) for s in (*self.running, newcomer))
            <= pool.total
            for pool in self.pools
        )

    def _fits(self, step: Step) -> bool:
        return all(
            sum(pool.lacking(sequence.slot or 0, stop) for sequence, stop in step) <= pool.free
            for pool in self.pools
        )

    def _rows(self) -> Step:
        """Decoding rows never wait for a prompt. A whole span may go past the chunk.

        The oldest prompt and the shortest take turns to go first, so neither waits for the other.
        """
        prompts = [s for s in self.running if len(s.tokens) - s.computed > 1]
        if self._favours_short:
            prompts.sort(key=lambda s: len(s.tokens) - s.computed)
        step = [(s, s.length) for s in self.running if len(s.tokens) - 1 <= s.computed < s.length]
        free = self._bounds.rows - sum(stop - sequence.computed for sequence, stop in step)
        room = min(self._bounds.chunk, free)
        for sequence in prompts:
            if room <= 0:
                break
            start = sequence.computed
            stop = sequence.outside_spans(min(len(sequence.tokens), start + room))
            if stop == start:
                stop = next(span.stop for span in sequence.spans if span.start == start)
            if stop - start > free:
                break  # so that no later prompt keeps taking the room that this one needs
            step.append((sequence, stop))
            room, free = room - (stop - start), free - (stop - start)
        return step
