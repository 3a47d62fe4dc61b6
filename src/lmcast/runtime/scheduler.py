"""Continuous batching: which rows of which sequences make up the next step. Integers only."""

from collections import deque
from dataclasses import dataclass, field

from lmcast.runtime.blocks import BlockManager


@dataclass(frozen=True)
class Span:
    """Positions whose state depends on more than their tokens, such as an image's."""

    start: int
    stop: int
    digest: int
    is_whole: bool = False  # whether its rows see each other, and so must share a step


@dataclass(eq=False)
class Sequence:
    tokens: list[int] = field(default_factory=list)
    spans: tuple[Span, ...] = ()
    computed: int = 0  # how many of the tokens the state holds
    written: int = 0  # how far the state has ever reached; a ring has lost what lies long before
    regime: int = 0  # under which the state was computed
    slot: int | None = None

    def forget(self) -> None:
        self.computed = self.written = 0


@dataclass(frozen=True)
class Ring:
    capacity: int  # positions
    reach: int  # how many of them a row reads, its own included


@dataclass(frozen=True)
class Retention:
    """When a sequence's state stops being of use."""

    rings: tuple[Ring, ...] = ()
    regime_length: int | None = None  # past this, LongRoPE turns every position another way

    def regime(self, tokens: list[int]) -> int:
        return int(self.regime_length is not None and len(tokens) > self.regime_length)

    def reusable(self, sequence: Sequence, tokens: list[int], spans: tuple[Span, ...]) -> int:
        """How many of these tokens need not run again. The last must, for its logits."""
        changed = (span.start for span in set(spans) ^ set(sequence.spans))
        limit = min(sequence.computed, len(tokens) - 1, *changed)
        same = next((i for i in range(limit) if sequence.tokens[i] != tokens[i]), limit)
        same = _outside(spans, same)
        is_held = all(
            max(0, same + 1 - r.reach) >= sequence.written - r.capacity for r in self.rings
        )
        return same if is_held and self.regime(tokens) == sequence.regime else 0


class Scheduler:
    """Sequences start in order of arrival, as soon as there is a slot and room for their tokens.

    A *parked* sequence is not running but keeps its slot and its state, as a chat does between
    turns, until another sequence needs them. If blocks still run out, the youngest running sequence
    gives up its own, and waits to be computed again. The oldest always fits, so all finish.
    """

    def __init__(
        self, blocks: BlockManager, chunk: int, capacity: int, retention: Retention
    ) -> None:
        self.blocks, self.retention = blocks, retention
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.parked: list[Sequence] = []
        self._free_slots = list(reversed(range(len(blocks.tables))))
        self._chunk, self._capacity = chunk, capacity

    def add(self, sequence: Sequence, tokens: list[int], spans: tuple[Span, ...] = ()) -> None:
        """Have a sequence run up to these tokens, from as much of its state as still serves."""
        sequence.computed = self.retention.reusable(sequence, tokens, spans)
        sequence.tokens, sequence.spans = list(tokens), spans
        if not sequence.computed:
            sequence.forget()
        if sequence.slot is None:
            self.waiting.append(sequence)
        else:
            self.parked.remove(sequence)
            self.blocks.shrink(sequence.slot, sequence.computed)
            self.running.append(sequence)

    def remove(self, sequence: Sequence, park: bool = False) -> None:
        for queue in (self.waiting, self.running, self.parked):
            if sequence in queue:
                queue.remove(sequence)
        if sequence.slot is None:
            return
        if park:
            self.parked.append(sequence)
        else:
            self.blocks.shrink(sequence.slot, 0)
            self._free_slots.append(sequence.slot)
            sequence.slot = None
            sequence.forget()

    def next_step(self) -> list[tuple[Sequence, int]]:
        """Each sequence that runs, and up to which token. It has the blocks for that."""
        if not self.waiting and (step := self._steady()):
            return step
        while self.waiting and self._has_room(self.waiting[0]):
            if not self._free_slots:
                self.remove(self.parked[0])
            self.running.append(self.waiting.popleft())
            self.running[-1].slot = self._free_slots.pop()
        for sequence in self.running:
            if (regime := self.retention.regime(sequence.tokens)) != sequence.regime:
                sequence.regime = regime
                sequence.forget()

        while self._lacking(step := self._rows()) > self.blocks.free:
            if self.parked:
                self.remove(self.parked[0])
            else:
                self.remove(youngest := self.running[-1])
                self.waiting.appendleft(youngest)
        for sequence, stop in step:
            self.blocks.grow(sequence.slot or 0, stop)
            sequence.written = max(sequence.written, stop)
        return step

    def _steady(self) -> list[tuple[Sequence, int]]:
        """Most steps are one more row for each sequence, in the block and regime of the last."""
        step, switch = [], self.retention.regime_length
        for sequence in self.running:
            position = sequence.computed
            if (
                position + 1 != len(sequence.tokens)
                or position == switch
                or not position % self.blocks.cells
            ):
                return []
            sequence.written = max(sequence.written, position + 1)
            step.append((sequence, position + 1))
        return step

    def _has_room(self, newcomer: Sequence) -> bool:
        """Whether all could hold their tokens and a block more, so that none is put out at once."""
        if not (self._free_slots or self.parked):
            return False
        cells = self.blocks.cells
        needs = (self.blocks.count(len(s.tokens) + cells) for s in (*self.running, newcomer))
        return sum(needs) <= self.blocks.total

    def _lacking(self, step: list[tuple[Sequence, int]]) -> int:
        tables, count = self.blocks.tables, self.blocks.count
        return sum(max(0, count(stop) - len(tables[s.slot or 0])) for s, stop in step)

    def _rows(self) -> list[tuple[Sequence, int]]:
        """Decoding rows never wait for a prompt. A whole span may go past the chunk."""
        step = [(s, len(s.tokens)) for s in self.running if len(s.tokens) - s.computed == 1]
        free = self._capacity - len(step)
        room = min(self._chunk, free)
        for sequence in self.running:
            start, spans = sequence.computed, sequence.spans
            if len(sequence.tokens) - start > 1 and room > 0:
                stop = _outside(spans, min(len(sequence.tokens), start + room))
                if stop == start:
                    stop = next(span.stop for span in spans if span.start == start)
                if stop - start > free:
                    break  # so that no later prompt keeps taking the room that this one needs
                step.append((sequence, stop))
                room, free = room - (stop - start), free - (stop - start)
        return step


def _outside(spans: tuple[Span, ...], cut: int) -> int:
    """The nearest place at or before `cut` that parts no whole span."""
    return next((s.start for s in spans if s.is_whole and s.start < cut < s.stop), cut)
