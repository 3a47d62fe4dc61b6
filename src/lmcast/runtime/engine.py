"""The engine, which schedules each step, has an executor run it, and hands out the results."""

import contextlib
import math
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Protocol, TypeAlias, TypeVar

import numpy as np

from lmcast.bundle.manifest import Manifest
from lmcast.bundle.sizes import StateShape
from lmcast.errors import LmcastError, UsageError
from lmcast.formats import Array
from lmcast.ir.entry_points import Entry, InputName, OutputName
from lmcast.ir.filler import Conditioning, StepFiller, fill_cross, fill_tower
from lmcast.runtime import forks
from lmcast.runtime.executors import Executor, Outputs
from lmcast.runtime.managers import open_manager
from lmcast.runtime.prompt_scores import ScoreCache
from lmcast.runtime.scheduler import Scheduler, StepLimits
from lmcast.runtime.sequence import NEVER, Sequence
from lmcast.runtime.text_filler import TextFiller

AnyExecutor = TypeVar("AnyExecutor", bound=Executor)


class Request(Protocol):
    """A sequence for the engine to run, with whatever uses its results."""

    sequence: Sequence
    conditioning: Conditioning
    outputs: Outputs  # those that `take` reads
    done: bool
    error: LmcastError | None  # for the request's reader, and not for whoever ran the step

    def take(self, first: int, count: int) -> None:
        """Use `count` rows of the step's outputs, from row `first`.

        After the sequence's last row, the request must either add a token to it or set `done`.
        """


# A request's part of a step: the position before which its rows end, its first row in the step's
# outputs, and how many rows it has there. A named tuple would add microseconds to every step.
Scheduled: TypeAlias = tuple[Request, int, int, int]


class Drafter(ABC):
    """Proposes draft tokens for speculative decoding. The answers never depend on them."""

    outputs: Outputs = frozenset()  # those of each step that `end_step` reads

    @abstractmethod
    def propose(self, most: Mapping[Sequence, int]) -> None:
        """Set the `drafts` of each sequence in `most`, to at most its number of tokens there."""

    @abstractmethod
    def forget(self, sequence: Sequence) -> None:
        """Drop whatever is kept for a sequence that has ended."""

    def end_step(self, scheduled: list[Scheduled], rows: int) -> None:  # noqa: B027
        """Learn that a step of so many rows has run, and that its tokens have been drawn."""

    def close(self) -> None:  # noqa: B027
        """Free whatever the drafter has loaded."""


def not_finite(manifest: Manifest) -> LmcastError:
    """Return the error for results that hold NaN or infinity, with the likeliest remedy first."""
    settings, remedies = manifest.settings, []
    if settings.kv in ("f16", "int8"):
        remedies.append(
            f"a key or a value may be too large for the {settings.kv} cache, so "
            "compile with --kv f32"
        )
    if settings.quant != "f32":
        remedies.append("try --quant f32")
    if manifest.device:
        remedies.append("find the op with `lmcast verify --against cpu`")
    remedy = ", or else ".join(remedies) or "the model itself overflows float32 on this input"
    results = "results" if manifest.pooling else "logits"
    return LmcastError(f"the model's {results} are not finite; {remedy}")


def filler_for(manifest: Manifest, inputs: Mapping[str, Array]) -> StepFiller:
    """Return what writes a model's rows into a step's inputs."""
    if pooling := manifest.pooling:
        return TextFiller(inputs, manifest.encoder, picks_first=pooling.mode in ("cls", None))
    return StepFiller(inputs, manifest.window, manifest.images.filler if manifest.images else 0)


class _FairLock:
    """A lock that its last holder cannot take again while another thread waits for it."""

    def __init__(self) -> None:
        self._queue, self._lock = threading.Lock(), threading.RLock()

    @property
    def is_contended(self) -> bool:
        return self._queue.locked()

    @property
    def is_free(self) -> bool:
        """Whether this thread could take the lock at once."""
        if self.is_contended or not self._lock.acquire(blocking=False):
            return False
        self._lock.release()
        return True

    def __enter__(self) -> None:
        with self._queue:
            self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


class Engine:
    """Runs any number of requests together. Any thread may call it, and a step serves them all.

    `add` and `remove` never wait: they take effect at the start of the next step.
    """

    def __init__(
        self, executor: Executor, cache_tokens: int, drafter: Drafter | None = None
    ) -> None:
        """Start with no requests. The prefix cache may keep `cache_tokens` of ended sequences."""
        self.executor, self.manifest = executor, executor.manifest
        self._cache_tokens, self._drafter = cache_tokens, drafter
        # An encoder's texts are short and keep no state, so it has more slots than `--batch`.
        table = executor.inputs(Entry.STEP).get(InputName.TABLE)
        self.slots = self.manifest.settings.batch if table is None else len(table)
        self.scheduler = self._new_scheduler()
        self.scores = ScoreCache() if cache_tokens else None
        self._filler = filler_for(self.manifest, executor.inputs(Entry.STEP))
        self._requests: dict[Sequence, Request] = {}
        self._changed: deque[Request] = deque()
        self._lock, self._why_closed = _FairLock(), ""
        forks.watch(self)
        self._needs_reset = False  # Ctrl-C cut a change to the schedule short, or state holds NaN

    @property
    def has_work(self) -> bool:
        return bool(self._requests or self._changed)

    def add(self, request: Request) -> None:
        """Queue a request, which the next step hands to the scheduler."""
        self._changed.append(request)

    def remove(self, request: Request) -> None:
        """Cancel a request, unless it is done. The next step frees its slot."""
        if not request.done:
            request.done = True
            self._changed.append(request)

    def close(self) -> None:
        with self._lock:
            self._why_closed = "the model is closed"
            self.executor.close()
            if self._drafter:
                self._drafter.close()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Wait for the current step to end, and let no other begin within the block."""
        with self._lock:
            self.require_open()
            yield

    @contextlib.contextmanager
    def adopting(self, keys: list[bytes]) -> Iterator[list[list[int]]]:
        """Between two steps, yield the blocks of a prefix that joins the cache, to be filled.

        If that fails, the cache may name blocks that were never filled, so it is all forgotten.
        """
        with self.paused():
            if self._needs_reset:
                self._reset()
            self._needs_reset = True
            with self.scheduler.adopting(keys) as blocks:
                yield blocks
            self._needs_reset = False

    def wrap_executor(self, wrapper: Callable[[Executor], AnyExecutor]) -> AnyExecutor:
        """From now on run through a wrapper around the present executor, and return that."""
        with self.paused():
            self.executor = wrapped = wrapper(self.executor)
        return wrapped

    def step(self) -> bool:
        """Run one step, and return whether there were any rows to run.

        Keep this path short. Reading the weights empties the CPU's caches, so each Python call in
        it costs microseconds.
        """
        with self._lock:
            self.require_open()
            if self._needs_reset:
                self._reset()
            self._needs_reset = True
            if self._changed:
                self._apply_changes()
            if self._drafter:
                self._propose_drafts(self._drafter)
            step = self.scheduler.next_step()
            self._needs_reset = False
            if not step:
                return False

            filler, scheduled, outputs = self._filler, [], self._requests[step[0][0]].outputs
            filler.clear()
            for sequence, stop in step:
                request, wanted, slot = self._requests[sequence], filler.wanted, sequence.slot or 0
                if sequence.is_fresh:
                    self._cache_images(slot, request.conditioning)
                    sequence.is_fresh = False
                filler.add(
                    sequence.pending(stop),
                    sequence.start,
                    slot,
                    sequence.first_wanted,
                    sequence.long_rope,
                    request.conditioning,
                )
                sequence.settled = NEVER
                scheduled.append((request, stop, wanted, filler.wanted - wanted))
                outputs = outputs if request.outputs is outputs else outputs | request.outputs
            if self._drafter and self._drafter.outputs:
                outputs |= self._drafter.outputs
            self.executor.run(Entry.STEP, filler.rows, filler.wanted, outputs)
            self._hand_out(scheduled)
            if self._drafter:
                self._drafter.end_step(scheduled, filler.rows)
            return True

    def run_tower(self, values: Mapping[str, Array], adapter: int) -> Array:
        """Run the image tower once, between two steps, and return its results.

        If another thread was waiting to run steps, this one then sleeps for up to as long as the
        tower took, so that images do not starve decoding.
        """
        rows, wanted = len(values[InputName.PIXELS]), len(values[InputName.WANTED])
        with self.paused():
            start = time.perf_counter()
            fill_tower(self.executor.inputs(Entry.TOWER), values, adapter)
            self.executor.run(Entry.TOWER, rows, wanted, frozenset({OutputName.RESULTS}))
            results = self.executor.output(OutputName.RESULTS)[:wanted].copy()
            end = 2 * time.perf_counter() - start if self._lock.is_contended else 0
        while self.has_work and time.perf_counter() < end:
            time.sleep(0.005)
        return results

    def _hand_out(self, scheduled: list[Scheduled]) -> None:
        """Give each request its rows of the outputs, and drop those that are then done."""
        self._needs_reset, has_nan = True, False
        for request, stop, first, wanted in scheduled:
            request.sequence.ran(stop)
            if not self._are_finite(request.outputs, first, wanted):
                request.error, request.done, has_nan = not_finite(self.manifest), True, True
            if wanted and not request.done:
                request.take(first, wanted)
            if request.done:
                self._drop(request.sequence)
        self._needs_reset = has_nan

    def _are_finite(self, outputs: Outputs, first: int, count: int) -> bool:
        """Return whether some rows of the outputs are free of NaN and infinity.

        A NaN in the state or in any layer reaches every logit, so one logit of each row tells.
        """
        rows = slice(first, first + count)
        if OutputName.LOGITS in outputs:
            return math.isfinite(sum(self._first_logits[rows]))
        if OutputName.TOKEN in outputs:
            return bool((self.executor.output(OutputName.TOKEN)[rows] >= 0).all())
        return all(np.isfinite(self.executor.output(name)[rows]).all() for name in outputs)

    @cached_property
    def _first_logits(self) -> memoryview:
        """The first logit of each row, which is read here at a fraction of NumPy's cost."""
        return self.executor.output(OutputName.LOGITS)[:, 0].data

    def _apply_changes(self) -> None:
        while self._changed:
            request = self._changed[0]
            if request.done and request.sequence in self._requests:
                self._drop(request.sequence)
            elif not request.done and request.sequence not in self._requests:
                self._requests[request.sequence] = request
                self.scheduler.add(request.sequence)
            self._changed.popleft()

    def _drop(self, sequence: Sequence) -> None:
        del self._requests[sequence]
        self.scheduler.remove(sequence)
        if self._drafter:
            self._drafter.forget(sequence)

    def _new_scheduler(self) -> Scheduler:
        manifest, tables = self.manifest, self.executor.inputs(Entry.STEP)
        managers, settings = [], manifest.settings
        for state in manifest.state:  # a table may have been compiled for larger sizes
            shape = StateShape.of(manifest, state)
            table = tables[state.table][: settings.batch, : shape.table_entries(settings.context)]
            state = state.changed(kind="pages") if shape.is_pooled(settings.context) else state
            managers.append(open_manager(state, table, self._cache_tokens))
        largest = manifest.programs_of(Entry.STEP)[-1]
        wants_every_row = self._drafter and OutputName.LAST_LAYER in self._drafter.outputs
        limits = StepLimits(
            slots=self.slots,
            chunk=settings.chunk,
            rows=largest.wanted if wants_every_row else largest.rows,
            context=settings.context,
            long_rope_length=manifest.long_rope_length,
            wanted=largest.wanted,
        )
        return Scheduler(managers, limits, caches_prefixes=bool(self._cache_tokens and managers))

    def _reset(self) -> None:
        """Forget all state and the prefix cache, so that every request is computed again."""
        self.scheduler = self._new_scheduler()
        for sequence, request in self._requests.items():
            self.scheduler.add(sequence)
            self._changed.append(request)

    def _propose_drafts(self, drafter: Drafter) -> None:
        """Ask for draft tokens if every sequence is decoding. Prompts leave no compute to spare."""
        running = self.scheduler.running
        if running and all(s.computed == len(s.tokens) - 1 < s.wanted_from for s in running):
            drafter.propose({s: self.scheduler.most_drafts(s) for s in running})

    def _cache_images(self, slot: int, conditioning: Conditioning) -> None:
        """Compute the keys and values that a sequence's cross-attention reads, if it has any."""
        if conditioning.cross_images:
            for rows in fill_cross(self.executor.inputs(Entry.CROSS), slot, conditioning):
                self.executor.run(Entry.CROSS, rows, 0, frozenset())

    def require_open(self) -> None:
        if self._why_closed:
            raise UsageError(self._why_closed)

    def after_fork(self) -> None:
        """In a child, give up if a step was cut in half, or if a device's threads are missing."""
        if not (self._lock.is_free and self.manifest.runs_alone):
            self._lock = _FairLock()
            self._why_closed = self._why_closed or (
                "this process was forked while the model was in use, or it runs on a device; "
                "load the model again here, or start processes with the method 'spawn'"
            )
