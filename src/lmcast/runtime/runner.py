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
from lmcast.runtime.prompts import Encoded, Prompt, Prompts
from lmcast.runtime.requests import Generation, Piece, Scoring
from lmcast.runtime.sampling import Sampling

MOST_THREADS = 1024


class Runner:
    def __init__(
        self,
        folder: Path,
        threads: int | None = None,
        image_max_tokens: int | None = None,
        map_weights: bool = False,
    ) -> None:
        if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MOST_THREADS):
            raise UsageError(f"threads must be from 1 to {MOST_THREADS}, not {threads!r}")
        if image_max_tokens is not None and not (
            isinstance(image_max_tokens, int) and image_max_tokens > 0
        ):
            raise UsageError(f"image_max_tokens must be 1 or more, not {image_max_tokens!r}")
        bundle = open_bundle(folder)
        self.folder, self.manifest = folder, bundle.manifest
        self.threads = threads or host.default_threads()
        self.tokenizer = bundle.tokenizer()
        self.engine = Engine(Session(bundle, self.threads, map_weights))
        self.pictures = None
        if self.manifest.images:
            from lmcast.runtime.pictures import Pictures  # a text model never imports Pillow

            self.pictures = Pictures(self.manifest, self.engine.run_tower, image_max_tokens)
        self.prompts = Prompts(self.manifest, self.tokenizer, self.pictures)

    def encode(self, prompt: Prompt | Encoded) -> Encoded:
        """A prompt that must fit the context."""
        return self.prompts.encode(prompt, self.manifest.settings.context)

    def prepare(self, prompt: Prompt | Encoded) -> Encoded:
        """The same, with its pictures run through the tower."""
        encoded = self.encode(prompt)
        for picture in encoded.pictures:
            assert self.pictures
            self.pictures.encode(picture)
        return encoded

    def logits(self, prompt: Prompt | Encoded) -> Array:
        scoring = Scoring(self.engine, self.prepare(prompt), logits=True, layers=False)
        self.finish([scoring])
        return scoring.logits

    def layers(self, prompt: Prompt | Encoded) -> Array:
        """The embedding and each layer's result, as [1 + layers, tokens, width]."""
        scoring = Scoring(self.engine, self.prepare(prompt), logits=False, layers=True)
        self.finish([scoring])
        assert scoring.layers is not None
        return scoring.layers

    def generation(
        self, prompt: Prompt | Encoded, sampling: Sampling, kept: scheduler.Sequence | None = None
    ) -> Generation:
        """A request that has not started. With `kept`, it reuses and then keeps that cache."""
        if sampling.stop and self.tokenizer is None:
            raise UsageError("stop strings need a tokenizer, and this model has none")
        return Generation(self.engine, self.tokenizer, self.prepare(prompt), sampling, kept)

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
        self.engine.profile = profile = Profile(self.manifest)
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
                    self.engine.add(request)
            yield
        finally:
            for request in requests:
                self.engine.remove(request)
