"""The thread that steps the engines, and the way in which asyncio handlers wait for its output."""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence

from lmcast.runtime.engine import Engine, Request
from lmcast.runtime.requests import Generation
from lmcast.server.errors import api_error

# A step empties the CPU's caches, so the first event after it costs the server and a local client
# several times what the next ones do. Each stream beyond the first therefore makes all of them wait
# this many seconds longer between writes, up to a limit. Every token is still an event of its own.
_PAUSE, _LONGEST_PAUSE = 0.02, 0.15


class Watch:
    """What one HTTP request has the engine run, and the event that its handler waits on.

    `changed` is set when all have ended, or when one of the `streamed` ones has output to send.
    They join the engine a batch at a time, so that later requests take turns with their rest.
    """

    def __init__(
        self, engine: Engine, requests: Sequence[Request], streamed: Sequence[Generation]
    ) -> None:
        self.engine, self.requests, self.streamed = engine, requests, streamed
        self.changed, self._has_output = asyncio.Event(), False
        self._later, self._added = deque(requests), list[Request]()

    def add_more(self) -> None:
        """Add requests to the engine, until it has as many of them as fill a batch."""
        if self._later:
            self._added = [request for request in self._added if not request.done]
        while self._later and len(self._added) < self.engine.slots:
            if not (request := self._later.popleft()).done:
                self._added.append(request)
                self.engine.add(request)

    @property
    def is_done(self) -> bool:
        return all(request.done for request in reversed(self.requests))

    async def until_done(self) -> None:
        while not self.is_done:
            await self.changed.wait()
            self.changed.clear()

    def should_wake(self, is_due: bool) -> bool:
        """Return whether to wake the handler.

        A stream's first output wakes it at once, and later output only when a write `is_due`.
        """
        may_write = is_due or not self._has_output
        if may_write and any(generation.pieces for generation in self.streamed):
            self._has_output = True
            return True
        return self.is_done


class EngineLoop:
    """Steps the `engines` in turn in one thread, and wakes the handlers whose requests progress."""

    def __init__(self) -> None:
        # These two are replaced and never mutated, so they need no lock.
        self.engines: frozenset[Engine] = frozenset()
        self._watches: frozenset[Watch] = frozenset()
        self._wake, self._is_stopping, self._last_write = threading.Event(), False, 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Run the thread for the duration of the block."""
        thread = threading.Thread(target=self._run, args=[asyncio.get_running_loop()], daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._is_stopping = True
            self._wake.set()
            thread.join()

    @contextlib.contextmanager
    def watching(
        self, engine: Engine, requests: Sequence[Request], streamed: Sequence[Generation] = ()
    ) -> Iterator[Watch]:
        """Run requests for the duration of the block, and then free their slots."""
        self._watches |= {watch := Watch(engine, requests, streamed)}
        try:
            self._wake.set()
            yield watch
        finally:
            self._watches -= {watch}
            for request in requests:
                engine.remove(request)
            self._wake.set()

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        while not self._is_stopping:
            if not sum(self._step(engine, loop) for engine in self.engines):
                self._wake.wait()
                self._wake.clear()

    def _step(self, engine: Engine, loop: asyncio.AbstractEventLoop) -> bool:
        """Step an engine if it has work, and return whether it had."""
        own = [watch for watch in self._watches if watch.engine is engine]
        for watch in own:
            watch.add_more()
        if not engine.has_work:
            return False
        try:
            engine.step()
        except Exception as cause:  # its current requests fail, and the server keeps running
            error = api_error(cause)
            for watch in own:
                for request in watch.requests:
                    request.error = request.error if request.done else error
                    engine.remove(request)
        watches, now = self._watches, time.perf_counter()
        if is_due := now - self._last_write >= min(_PAUSE * (len(watches) - 1), _LONGEST_PAUSE):
            self._last_write = now
        if events := [watch.changed for watch in watches if watch.should_wake(is_due)]:
            loop.call_soon_threadsafe(_set_all, events)
        return True


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()
