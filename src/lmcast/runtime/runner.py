"""A loaded bundle with its tokenizer and its engine. `Model`, the chat and the tools share it."""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path

from lmcast.bundle.read import open_bundle
from lmcast.devices.cpu import host
from lmcast.devices.cpu.session import Session
from lmcast.errors import UsageError
from lmcast.formats import Array
from lmcast.runtime import scheduler
from lmcast.runtime.engine import Engine
from lmcast.runtime.profile import Profile
from lmcast.runtime.prompts import Prompt, encode
from lmcast.runtime.requests import Generation, Piece, Scoring
from lmcast.runtime.sampling import Sampling

MOST_THREADS = 1024


class Runner:
    def __init__(self, folder: Path, threads: int | None = None) -> None:
        if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MOST_THREADS):
            raise UsageError(f"threads must be from 1 to {MOST_THREADS}, not {threads!r}")
        bundle = open_bundle(folder)
        self.folder, self.manifest = folder, bundle.manifest
        self.threads = threads or host.default_threads()
        self.tokenizer = bundle.tokenizer()
        self.engine = Engine(Session(bundle, self.threads))

    def encode(self, prompt: Prompt) -> list[int]:
        """The ids of a prompt that must fit the context."""
        return encode(
            prompt, self.tokenizer, self.manifest.vocabulary, self.manifest.settings.context
        )

    def logits(self, prompt: Prompt) -> Array:
        scoring = Scoring(self.engine, self.encode(prompt))
        self.finish([scoring])
        return scoring.logits

    def generation(
        self, prompt: Prompt, sampling: Sampling, kept: scheduler.Sequence | None = None
    ) -> Generation:
        """A request that has not started. With `kept`, it reuses and then keeps that cache."""
        if sampling.stop and self.tokenizer is None:
            raise UsageError("stop strings need a tokenizer, and this model has none")
        return Generation(self.engine, self.tokenizer, self.encode(prompt), sampling, kept)

    def finish(self, requests: Sequence[Generation | Scoring]) -> None:
        with self._running(requests):
            for request in requests:
                while not request.done:
                    self.engine.step()

    def pieces(self, generation: Generation) -> Generator[Piece, None, None]:
        with self._running([generation]):
            while not generation.done or generation.pieces:
                if generation.pieces:
                    yield generation.pieces.popleft()
                else:
                    self.engine.step()
        if generation.error:
            raise generation.error

    @contextlib.contextmanager
    def profiling(self) -> Iterator[Profile]:
        self.engine.profile = profile = Profile(self.manifest.launches)
        self.engine.session.time_into(profile.seconds)
        try:
            yield profile
        finally:
            self.engine.session.time_into(None)
            self.engine.profile = None

    @contextlib.contextmanager
    def _running(self, requests: Sequence[Generation | Scoring]) -> Iterator[None]:
        try:
            for request in requests:
                if not request.done:
                    self.engine.add(request, request.prompt)
            yield
        finally:
            for request in requests:
                self.engine.remove(request)
