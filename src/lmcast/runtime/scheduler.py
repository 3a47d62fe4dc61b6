"""Continuous batching: which rows of which sequences make up the next step."""

import contextlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from lmcast.errors import UsageError
from lmcast.runtime.managers.manager import StateManager
from lmcast.runtime.resume_points import ResumePoints
from lmcast.runtime.sequence import NEVER, PREFIX_BLOCK, Sequence

# Each sequence that runs in a step, and the position before which it stops.
Step: TypeAlias = list[tuple[Sequence, int]]

# A place where a prompt leaves a cached one gets a resume point if that saves this many tokens.
_LEAST_SAVING = 2 * PREFIX_BLOCK


@dataclass(frozen=True)
class StepLimits:
    """The sizes that a bundle was compiled for."""

    slots: int  # the sequences that can run at once
    chunk: int  # the rows of prompts in a step
    rows: int  # all the rows in a step
    context: int
    long_rope_length: int | None = None  # a longer sequence takes LongRoPE's long factors
    wanted: int | None = None  # the rows in a step that get results, if not all of them can


class Scheduler:
    """Starts sequences in order of arrival, as soon as there is a slot and room for their tokens.

    If blocks still run out, the youngest sequence is preempted: it gives its blocks up, and waits
    to be computed again. The oldest always fits, so all finish. Each sequence starts from the
    longest prefix that every kind of state has cached.
    """

    def __init__(
        self, managers: list[StateManager], limits: StepLimits, caches_prefixes: bool = True
    ) -> None:
        self.managers, self._limits, self._caches_prefixes = managers, limits, caches_prefixes
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._free_slots = list(reversed(range(limits.slots)))
        self._favours_short = False
        self._is_recurrent = any(manager.is_recurrent for manager in managers)
        self._keeps_points = caches_prefixes and any(m.has_resume_points for m in managers)
        self.points = ResumePoints(managers, limits.slots)

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence. Whatever was computed for it before is forgotten."""
        sequence.restart()
        sequence.slot, sequence.drafts, sequence.is_recurrent = None, [], self._is_recurrent
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out, and free its slot and its blocks."""
        if sequence.slot is None:
            self.waiting.remove(sequence)
            return
        self._release(sequence, sequence.slot)
        self.running.remove(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.drafts = None, []

    @contextlib.contextmanager
    def adopting(self, keys: list[bytes]) -> Iterator[list[list[int]]]:
        """Put a prefix into the cache, and yield each manager's blocks for the caller to fill."""
        taken: dict[StateManager, list[int]] = {}
        for manager in self.managers if keys else ():
            while (blocks := manager.adopt(keys) if self._caches_prefixes else None) is None:
                if not self.points.evict():
                    raise UsageError("the prefix cache has no room for the state, or is turned off")
            taken[manager] = blocks
        yield list(taken.values())
        if keys and self._keeps_points:
            self.points.add(0, keys, NEVER)
        for manager, blocks in taken.items():
            manager.unpin(reversed(blocks))

    def most_drafts(self, sequence: Sequence) -> int:
        """Return how many draft tokens a sequence may have in the next step.

        They must fit in its share of the step's rows and in the context, and must not change its
        LongRoPE mode.
        """
        limits = self._limits
        switch = None if self._is_long(sequence) else limits.long_rope_length
        replayed = sum(s.computed - s.start for s in self.running) if self._is_recurrent else 0
        rows = (limits.wanted or limits.rows) - len(self._free_slots) - replayed
        share = rows // len(self.running)
        return min(share - 1, min(switch or limits.context, limits.context) - len(sequence.tokens))

    def next_step(self) -> Step:
        """Choose the next step's rows, and give each sequence the blocks for them."""
        if not (self.waiting and self._free_slots) and (step := self._plain_decode()):
            return step
        while self.waiting and self._can_admit(self.waiting[0]):
            self.running.append(sequence := self.waiting.popleft())
            sequence.slot, sequence.is_fresh = self._free_slots.pop(), True
        for sequence in self.running:
            self._advance(sequence, sequence.slot or 0)
        for sequence in self.running if self._caches_prefixes else ():
            self._reuse_prefix(sequence, sequence.slot or 0)

        self._favours_short = not self._favours_short
        while short := self._short_of_blocks(step := self._choose_rows()):
            if not (short.has_resume_points and self.points.evict()):
                self._preempt(self.running[-1])
        for sequence, stop in step:
            rows = sequence.slot or 0, stop, len(sequence.tokens)
            sequence.allocated = min((m.allocate(*rows) for m in self.managers), default=0)
        return step

    def _plain_decode(self) -> Step:
        """Return a step that decodes one row of each sequence, or [] if bookkeeping is due."""
        step, switch = [], self._limits.long_rope_length
        for sequence in self.running:
            stop = sequence.computed + 1
            if stop != len(sequence.tokens) or stop > sequence.allocated or sequence.drafts:
                return []
            if stop - 1 == switch or sequence.settled != sequence.computed:
                return []
            step.append((sequence, stop))
        return step

    def _is_long(self, sequence: Sequence) -> bool:
        switch = self._limits.long_rope_length
        return switch is not None and len(sequence.tokens) > switch

    def _advance(self, sequence: Sequence, slot: int) -> None:
        """Cache what a sequence has computed, and slide its windows past what it no longer reads.

        It starts again if its LongRoPE mode has changed, or if its recurrent state has rows that it
        must run again, as after a step that failed.
        """
        is_long = self._is_long(sequence)
        is_ahead = sequence.is_recurrent and sequence.settled > sequence.computed
        if is_ahead or is_long != sequence.long_rope:
            self._release(sequence, slot)
            sequence.long_rope = is_long
        self._cache_prefix(sequence, slot)
        for manager in self.managers:
            manager.release_before(slot, sequence.committed)

    def _cache_prefix(self, sequence: Sequence, slot: int) -> None:
        if self._caches_prefixes and sequence.cached_blocks < sequence.committed // PREFIX_BLOCK:
            keys = sequence.keys(sequence.committed)
            for manager in self.managers:
                manager.keep(slot, keys, sequence.cached_blocks)
            sequence.cached_blocks = len(keys)
            self._keep_points(sequence, slot, keys)

    def _keep_points(self, sequence: Sequence, slot: int, keys: list[bytes]) -> None:
        """Keep the resume points that a sequence has passed, and one after the last of its keys.

        That one moves on with the sequence. It serves after a preemption, and for a next turn that
        repeats the whole answer, but is left out once more than half the slots are busy, since it
        would evict the others. The earliest point is refreshed last, since most prompts share it.
        """
        if not self._keeps_points:
            return
        passed = [n // PREFIX_BLOCK for n in sequence.resume_points]
        passed = [count for count in passed if count <= len(keys)]
        is_quiet = 2 * len(self.running) <= self._limits.slots + 1
        if keys[-1] in self.points:
            self.points.add(slot, keys, sequence.settled)
        elif is_quiet and len(keys) not in passed and self.points.add(slot, keys, sequence.settled):
            self.points.discard(sequence.latest_point)
            sequence.latest_point = keys[-1]
        for count in reversed(passed):
            self.points.add(slot, keys[:count], sequence.settled)
            if count * PREFIX_BLOCK == sequence.resume_points[-1]:
                self.points.mark_turn(keys[:count])

    def _release(self, sequence: Sequence, slot: int) -> None:
        self._cache_prefix(sequence, slot)
        for manager in self.managers:
            manager.release(slot)
        sequence.restart()

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.appendleft(sequence)

    def _reuse_prefix(self, sequence: Sequence, slot: int) -> None:
        """Skip a sequence ahead to the end of its longest cached prefix.

        This is tried at every step, so that prompts which arrive together compute a shared prefix
        only once.
        """
        if sequence.catch_up:
            sequence.catch_up(sequence)
        if sequence.first_wanted // PREFIX_BLOCK <= sequence.computed // PREFIX_BLOCK:
            return
        keys = sequence.keys(sequence.first_wanted)
        hits = {manager: manager.resumable_lengths(keys) for manager in self.managers}
        shared = set.intersection(*hits.values())
        length = max((hit for hit in shared if sequence.boundary_before(hit) == hit), default=0)
        paged = (max(hits[m], default=0) for m in self.managers if not m.has_resume_points)
        branch, is_new = min(paged, default=0), not (sequence.computed or sequence.furthest)
        if is_new and length + _LEAST_SAVING <= branch < max(sequence.resume_points, default=NEVER):
            # Where this prompt leaves a cached one, later ones may too.
            sequence.resume_points = tuple(sorted({*sequence.resume_points, branch}))
        if length > sequence.computed:
            keys, sequence.cached_blocks = keys[: length // PREFIX_BLOCK], length // PREFIX_BLOCK
            for manager in self.managers:
                manager.resume(slot, keys)
            sequence.reused += max(0, length - max(sequence.computed, sequence.furthest))
            sequence.computed, sequence.settled, sequence.allocated = length, length, 0
            self._keep_points(sequence, slot, keys)

    def _can_admit(self, newcomer: Sequence) -> bool:
        """Return whether a sequence can start without another being preempted at once."""
        lengths = [len(sequence.tokens) for sequence in (*self.running, newcomer)]
        return bool(self._free_slots) and all(m.can_hold(lengths) for m in self.managers)

    def _short_of_blocks(self, step: Step) -> StateManager | None:
        """Return a manager that has too few free blocks for a step, if there is one."""
        for manager in self.managers:
            needed = sum(manager.blocks_needed(sequence.slot or 0, stop) for sequence, stop in step)
            if needed > manager.use.total - manager.use.used:
                return manager
        return None

    def _next_snapshot(self, sequence: Sequence) -> int:
        """Return where a prompt's chunk must end at the latest, so that its state can be kept."""
        points = sequence.resume_points if self._is_recurrent and self._keeps_points else ()
        return next((n for n in points if n > sequence.start), len(sequence.tokens))

    def _choose_rows(self) -> Step:
        """Take every decoding row, and then a chunk of prompt rows.

        The oldest prompt and the shortest take turns to go first, so neither waits for the other.
        A bidirectional image may go past the chunk, since its rows must run together.
        """
        step, prompts, taken, limits = Step(), list[Sequence](), 0, self._limits
        for s in (s for s in self.running if s.computed < s.length):
            if len(s.tokens) - s.computed <= 1 and taken + s.length - s.start <= limits.rows:
                step.append((s, s.length))
                taken += s.length - s.start
            elif len(s.tokens) - s.start > 1:
                prompts.append(s)
        if self._favours_short:
            prompts.sort(key=lambda s: len(s.tokens) - s.start)
        free, wanted_left = limits.rows - taken, (limits.wanted or limits.rows) - taken
        chunk = min(limits.chunk, free)
        for sequence in prompts:
            if chunk <= 0 or wanted_left <= 0:
                break
            start = sequence.start
            first_wanted = max(start, sequence.first_wanted)
            most = min(self._next_snapshot(sequence), start + chunk, first_wanted + wanted_left)
            stop = sequence.boundary_before(most)
            if stop == start:
                stop = next(image.stop for image in sequence.image_ranges if image.start == start)
            if stop - start > free or stop - first_wanted > wanted_left:
                break  # so that no later prompt keeps taking the rows that this one needs
            step.append((sequence, stop))
            chunk, free = chunk - (stop - start), free - (stop - start)
            wanted_left -= max(0, stop - first_wanted)
        return step
