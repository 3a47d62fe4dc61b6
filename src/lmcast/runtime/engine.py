"""Runs steps: fills the table of rows, calls the program that fits, and hands out the logits."""

import threading
from bisect import bisect_left
from collections.abc import Callable
from typing import Protocol

from lmcast.devices.cpu.session import Session
from lmcast.errors import UsageError
from lmcast.runtime.profile import Profile
from lmcast.runtime.scheduler import Scheduler, Sequence
from lmcast.runtime.state import open_state


class Request(Protocol):
    sequence: Sequence
    wants_every_row: bool  # or only the row of the sequence's last token
    parks: bool  # whether the sequence keeps its cache afterwards
    done: bool

    def take(self, first: int, count: int) -> None:
        """Use some rows of the logits. At the sequence's end, add a token to it or be done."""


class Engine:
    """Any thread may call it. Whoever asks for a step moves every request on."""

    def __init__(self, session: Session) -> None:
        manifest = session.manifest
        self.session = session
        self.logits = session.view("logits")
        self.run: Callable[[int, int, int], int] = session.run  # tools put their own in its place
        self.profile: Profile | None = None
        self._blocks, self.retention = open_state(session)
        self._scheduler = Scheduler(self._blocks, manifest.settings.chunk, self.retention)
        self._capacities = [program.rows for program in manifest.programs]
        self._requests: dict[Sequence, Request] = {}
        self._lock = threading.RLock()
        # A memoryview takes one integer several times faster than an array does.
        self._columns = [
            session.view(name).data for name in ("tokens", "positions", "slots", "wanted")
        ]
        self._regimes = session.view("regimes") if manifest.regime_length else None

    def add(self, request: Request, tokens: list[int]) -> None:
        with self._lock:
            if request.sequence in self._requests:
                raise UsageError(
                    "the last answer is still being generated; finish or close it first"
                )
            self._requests[request.sequence] = request
            self._scheduler.add(request.sequence, tokens)

    def remove(self, request: Request) -> None:
        with self._lock:
            if self._requests.get(request.sequence) is request:
                del self._requests[request.sequence]
                self._scheduler.remove(request.sequence, request.parks)

    def close(self) -> None:
        with self._lock:
            self.session.close()

    def step(self) -> None:
        with self._lock:
            if not self.session.close.alive:
                raise UsageError("the model is closed")
            tokens, positions, slots, wanted = self._columns
            rows = logit_rows = 0
            takers = []
            for sequence, stop in self._scheduler.next_step():
                request, slot, first = self._requests[sequence], sequence.slot, logit_rows
                assert slot is not None
                self._blocks.grow(slot, stop)
                if self._regimes is not None:
                    self._regimes[rows : rows + stop - sequence.computed] = sequence.regime
                for position in range(sequence.computed, stop):
                    tokens[rows], positions[rows], slots[rows] = (
                        sequence.tokens[position],
                        position,
                        slot,
                    )
                    if request.wants_every_row or position == len(sequence.tokens) - 1:
                        wanted[logit_rows] = rows
                        logit_rows += 1
                    rows += 1
                takers.append((request, stop, first, logit_rows - first))

            if self.run(bisect_left(self._capacities, rows), rows, logit_rows):
                raise RuntimeError(f"no program takes {rows} rows")
            if self.profile:
                self.profile.record(
                    positions[:rows].tolist(), slots[:rows].tolist(), wanted[:logit_rows].tolist()
                )

            for request, stop, first, count in takers:
                if count:
                    request.take(first, count)
                # Only now, so that an interrupted step is simply run again.
                if request.sequence.slot is not None:
                    request.sequence.computed = stop
                if request.done:
                    self.remove(request)
