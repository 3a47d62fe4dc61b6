"""Continuous batching: which rows of which sequences make up the next step. Integers only."""

from collections import deque
from dataclasses import dataclass, field

from lmcast.runtime.blocks import BlockManager


@dataclass(eq=False)
class Sequence:
    tokens: list[int] = field(default_factory=list)
    computed: int = 0  # how many of the tokens the cache holds
    slot: int | None = None

    def reusable(self, tokens: list[int]) -> int:
        """How many of these tokens the cache holds. The last must run again, for its logits."""
        limit = min(self.computed, len(tokens) - 1)
        return next((i for i in range(limit) if self.tokens[i] != tokens[i]), limit)

    def restart(self, tokens: list[int]) -> None:
        self.tokens, self.computed = list(tokens), self.reusable(tokens)


class Scheduler:
    """Sequences start in order of arrival, as soon as a slot is free.

    A *parked* sequence is not running but keeps its slot and its cache, as a chat does between
    turns, until another sequence needs the slot.
    """

    def __init__(self, blocks: BlockManager, chunk: int) -> None:
        self.blocks = blocks
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.parked: list[Sequence] = []
        self._free_slots = list(reversed(range(len(blocks.tables))))
        self._chunk = chunk
        self._capacity = max(chunk, len(blocks.tables))

    def add(self, sequence: Sequence) -> None:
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
            sequence.slot, sequence.computed = None, 0

    def next_step(self) -> list[tuple[Sequence, int]]:
        """Each sequence that runs, and up to which token. Decoding rows never wait for a prompt."""
        while self.waiting and (self._free_slots or self.parked):
            if not self._free_slots:
                self.remove(self.parked[0])
            self.running.append(self.waiting.popleft())
            self.running[-1].slot = self._free_slots.pop()

        step = [(s, len(s.tokens)) for s in self.running if len(s.tokens) - s.computed == 1]
        room = min(self._chunk, self._capacity - len(step))
        for sequence in self.running:
            pending = len(sequence.tokens) - sequence.computed
            if pending > 1 and room:
                step.append((sequence, sequence.computed + min(pending, room)))
                room -= min(pending, room)
        return step
