"""Runs programs: schedules a step, calls the program that fits, and hands out the results."""

import threading
import weakref
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from lmcast.devices.cpu.session import Session
from lmcast.errors import UsageError
from lmcast.formats import Array
from lmcast.runtime.columns import Columns, cross_order
from lmcast.runtime.profile import Profile
from lmcast.runtime.prompts import Encoded
from lmcast.runtime.scheduler import Scheduler, Sequence
from lmcast.runtime.state import open_state


class Request(Protocol):
    prompt: Encoded
    sequence: Sequence
    wants_every_row: bool  # or only the row of the sequence's last token
    layers: Array | None  # [layers, tokens, width], to be filled; it must want every row
    parks: bool  # whether the sequence keeps its cache afterwards
    done: bool

    def take(self, first: int, count: int) -> None:
        """Use some rows of the logits. At the sequence's end, add a token to it or be done."""


@dataclass(slots=True)
class _Share:
    """A request's part of a step."""

    request: Request
    stop: int
    first_row: int
    first_wanted: int
    wanted: int


class Engine:
    """Any thread may call it. Whoever asks for a step moves every request on."""

    def __init__(self, session: Session) -> None:
        self.session, self._manifest = session, session.manifest
        self.logits = session.view("logits")
        self.profile: Profile | None = None
        self._capacities = [program.rows for program in self._manifest.programs_of("step")]
        self._programs = {program.graph: i for i, program in enumerate(self._manifest.programs)}
        self._columns = Columns(session)
        self._requests: dict[Sequence, Request] = {}
        self._lock = threading.RLock()
        self._known: weakref.WeakSet[Sequence] = weakref.WeakSet()
        self._is_torn = False  # whether Ctrl-C came in the middle of a change to the schedule
        self._start_schedule()

    def add(self, request: Request) -> None:
        with self._lock:
            if request.sequence in self._requests:
                raise UsageError(
                    "the last answer is still being generated; finish or close it first"
                )
            prompt = request.prompt
            self._begin_change()
            self._known.add(request.sequence)
            self._scheduler.add(request.sequence, prompt.tokens, self._columns.spans(prompt))
            self._requests[request.sequence] = request
            self._is_torn = False

    def reusable(self, sequence: Sequence, prompt: Encoded) -> int:
        return self._scheduler.retention.reusable(
            sequence, prompt.tokens, self._columns.spans(prompt)
        )

    def remove(self, request: Request) -> None:
        with self._lock:
            if self._requests.get(request.sequence) is request:
                self._begin_change()
                del self._requests[request.sequence]
                self._scheduler.remove(request.sequence, request.parks)
                self._is_torn = False

    def close(self) -> None:
        with self._lock:
            self.session.close()

    def step(self) -> None:
        """Reading the weights empties the CPU's caches, so each call here costs microseconds."""
        with self._lock:
            self._require_open()
            columns, shares, traces = self._columns, [], False
            columns.clear()
            self._begin_change()
            step = self._scheduler.next_step()
            self._is_torn = False
            for sequence, stop in step:
                request, row, wanted = self._requests[sequence], columns.rows, columns.wanted
                assert sequence.slot is not None
                if not sequence.computed and "cross" in self._programs:
                    self._keep_images(request.prompt, sequence.slot)
                columns.add(sequence, stop, request.prompt, request.wants_every_row)
                shares.append(_Share(request, stop, row, wanted, columns.wanted - wanted))
                traces = traces or request.layers is not None

            program = bisect_left(self._capacities, columns.rows)
            done = self._trace(program, shares) if traces else 0
            self._run(program, columns.rows, columns.wanted, done)
            if self.profile:
                self.profile.record("step", *columns.written())

            for share in shares:
                request = share.request
                if share.wanted:
                    request.take(share.first_wanted, share.wanted)
                # Only now, so that an interrupted step is simply run again.
                if request.sequence.slot is not None:
                    request.sequence.computed = share.stop
                if request.done:
                    self.remove(request)

    def run_tower(self, inputs: Mapping[str, Array]) -> Array:
        """One run, between two steps."""
        rows, wanted = len(inputs["pixels"]), len(inputs["wanted"])
        inputs = {"positions": np.arange(rows), "lasts": np.full(rows, rows - 1), **inputs}
        with self._lock:
            self._require_open()
            table = self.session.view("tower.table")
            table[:] = np.arange(table.size)
            for name, values in inputs.items():
                self.session.view(f"tower.{name}")[: len(values)] = values
            self._run(self._programs["tower"], rows, wanted)
            if self.profile:
                self.profile.record("tower", inputs["lasts"].tolist(), [0] * rows, range(wanted))
            return self.session.view("tower.results")[:wanted].copy()

    def _begin_change(self) -> None:
        if self._is_torn:
            self._start_schedule()
        self._is_torn = True

    def _start_schedule(self) -> None:
        """From the requests alone. Whatever was computed for them is computed again."""
        blocks, retention = open_state(self.session)
        chunk = self._manifest.settings.chunk
        self._scheduler = Scheduler(blocks, chunk, self._capacities[-1], retention)
        for sequence in self._known:
            sequence.slot = None
            sequence.forget()
        for sequence in self._requests:
            self._scheduler.add(sequence, sequence.tokens, sequence.spans)

    def _keep_images(self, prompt: Encoded, slot: int) -> None:
        """Compute the keys and values that a sequence's cross-attention reads."""
        rows, positions, slots = (
            self.session.view(f"cross.{n}") for n in ("rows", "positions", "slots")
        )
        slots[:], done = slot, 0
        for part in cross_order(prompt):
            for start in range(0, len(part), len(rows)):
                count = min(len(rows), len(part) - start)
                rows[:count], positions[:count] = (
                    part[start : start + count],
                    done + np.arange(count),
                )
                self._run(self._programs["cross"], count, 0)
                if self.profile:
                    self.profile.record("cross", [0] * count, [0] * count, ())
                done += count

    def _trace(self, program: int, shares: list[_Share]) -> int:
        """Run to each layer's end, and read its result from scratch. Returns the launches done."""
        done, columns = 0, self._columns
        for index, layer in enumerate(self._manifest.layers):
            self._run(program, columns.rows, columns.wanted, done, done := layer.launch + 1)
            results = self.session.view(layer.tensor, program)
            is_narrow = self._manifest.launches[layer.launch].rows == "wanted"
            for share in shares:
                if share.request.layers is not None:
                    first = share.first_wanted if is_narrow else share.first_row
                    own = share.request.layers[index, share.stop - share.wanted : share.stop]
                    own[:] = results[first : first + share.wanted]
        return done

    def _run(
        self, program: int, rows: int, wanted: int, first: int = 0, end: int = 2**31 - 1
    ) -> None:
        if self.session.run(program, rows, wanted, first, end):
            raise RuntimeError(f"no program takes {rows} rows")

    def _require_open(self) -> None:
        if not self.session.close.alive:
            raise UsageError("the model is closed")
