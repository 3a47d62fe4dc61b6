"""The one thread that steps the engine, and how requests on the event loop follow it."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator, Sequence

from lmcast.runtime.engine import Engine
from lmcast.runtime.requests import Generation
from lmcast.server.errors import api_error


class Watch:
    """`news` is set when its generations have pieces or, unless it is `eager`, have all ended."""

    def __init__(self, generations: Sequence[Generation], eager: bool) -> None:
        self.generations, self._is_eager, self.news = generations, eager, asyncio.Event()

    @property
    def is_done(self) -> bool:
        return all(generation.done for generation in self.generations)

    @property
    def has_news(self) -> bool:
        return self.is_done or (self._is_eager and any(each.pieces for each in self.generations))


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
            if events := [watch.news for watch in self._watches if watch.has_news]:
                loop.call_soon_threadsafe(_set_all, events)


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()
