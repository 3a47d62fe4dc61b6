"""The one thread that steps the engine, and how requests on the event loop follow it."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Iterator, Sequence

from lmcast.runtime.engine import Engine
from lmcast.runtime.requests import Generation
from lmcast.server.errors import api_error

# A step empties the CPU's caches, so the first event after it costs the server and a local client
# several times what the next ones do. Each stream beyond the first therefore makes all of them wait
# this many seconds longer between writes, up to a limit. Every token is still an event of its own.
_PAUSE, _LONGEST_PAUSE = 0.02, 0.15


class Watch:
    """`news` is set when its generations have all ended or, if it is `eager`, have pieces."""

    def __init__(self, generations: Sequence[Generation], eager: bool) -> None:
        self.generations, self._is_eager, self.news = generations, eager, asyncio.Event()
        self._has_begun = False

    @property
    def is_done(self) -> bool:
        return all(generation.done for generation in self.generations)

    def has_news(self, is_due: bool) -> bool:
        """A first piece never waits."""
        may_write = self._is_eager and (is_due or not self._has_begun)
        if may_write and any(generation.pieces for generation in self.generations):
            self._has_begun = True
            return True
        return self.is_done


class EngineLoop:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._watches: frozenset[Watch] = frozenset()  # replaced, so the thread needs no lock
        self._wake, self._is_stopping = threading.Event(), False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._run, args=[asyncio.get_running_loop()], daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._is_stopping = True
            self._wake.set()
            thread.join()

    @contextlib.contextmanager
    def watching(self, generations: Sequence[Generation], eager: bool) -> Iterator[Watch]:
        """Runs them until the block ends, and then frees their slots."""
        self._watches |= {watch := Watch(generations, eager)}
        try:
            for generation in generations:
                self._engine.add(generation)
            self._wake.set()
            yield watch
        finally:
            self._watches -= {watch}
            for generation in generations:
                self._engine.remove(generation)
            self._wake.set()

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        last_write = 0.0
        while not self._is_stopping:
            if not self._engine.has_work:
                self._wake.wait()
                self._wake.clear()
                continue
            try:
                self._engine.step()
            except Exception as cause:  # the requests in it fail, and the server lives on
                error = api_error(cause)
                for generation in (each for watch in self._watches for each in watch.generations):
                    generation.error = generation.error if generation.done else error
                    self._engine.remove(generation)
            watches, now = self._watches, time.perf_counter()
            if is_due := now - last_write >= min(_PAUSE * (len(watches) - 1), _LONGEST_PAUSE):
                last_write = now
            if events := [watch.news for watch in watches if watch.has_news(is_due)]:
                loop.call_soon_threadsafe(_set_all, events)


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()
