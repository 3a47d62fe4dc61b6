"""The request for a text's vector or a pair's score, and the shortening of vectors."""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from lmcast.bundle.manifest import Manifest
from lmcast.errors import LmcastError, OptionError
from lmcast.formats import Array
from lmcast.ir.entry_points import OutputName
from lmcast.ir.filler import Conditioning
from lmcast.runtime.engine import Engine
from lmcast.runtime.sequence import ImageRange, Sequence
from lmcast.runtime.texts import EncodedText

_POOLED = frozenset({OutputName.POOLED})


class Pooled:
    """A request for the one result of a text, which it puts in `values`."""

    def __init__(
        self, engine: Engine, text: EncodedText, adapter: int = 0, salt: bytes = b""
    ) -> None:
        self.sequence = sequence_of(engine.manifest, text, adapter, salt)
        self.conditioning = conditioning_of(text, adapter)
        self.outputs, self.done = _POOLED, False
        self.error: LmcastError | None = None
        self._results = engine.executor.output(OutputName.POOLED)
        self._values = self._results[0, :0]

    def take(self, first: int, count: int) -> None:
        self._values, self.done = self._results[first].copy(), True

    @property
    def values(self) -> Array:
        """The result. Raise the error that has ended the request, if there is one."""
        if self.error:
            raise self.error
        return self._values


def sequence_of(
    manifest: Manifest, text: EncodedText, adapter: int = 0, salt: bytes = b""
) -> Sequence:
    """Return a text's sequence. An encoder's rows see each other, and so share a step."""
    whole = (ImageRange(0, len(text.tokens), b"", True),) if manifest.encoder else ()
    return Sequence(text.tokens.tolist(), whole, adapter, salt)


def conditioning_of(text: EncodedText, adapter: int = 0) -> Conditioning:
    return Conditioning(adapter, pooled_from=text.pooled_from, second_from=text.second_from)


def results(engine: Engine, texts: Iterable[EncodedText], adapter: int = 0) -> Iterator[Array]:
    """Run texts, and yield their results in order. Only a few steps' worth are held at a time."""
    later, running, room = iter(texts), deque[Pooled](), 2 * engine.manifest.settings.chunk
    try:
        while True:
            while (room > 0 or len(running) < 2) and (text := next(later, None)):
                running.append(request := Pooled(engine, text, adapter))
                engine.add(request)
                room -= len(text.tokens)
            if not running:
                return
            while not running[0].done:
                engine.step()
            while running and running[0].done:
                room += len(running[0].sequence.tokens)
                yield running.popleft().values
    finally:
        for request in running:
            engine.remove(request)


class Dimensions:
    """How many of a vector's values are kept: as many as are `asked` for, or the model's own.

    A model trained with Matryoshka's loss puts the most in its first values. If the model
    normalises, a vector that is shortened on request is normalised again.
    """

    def __init__(self, manifest: Manifest, asked: int | None) -> None:
        pooling, (width,) = manifest.pooling, manifest.row_shape(OutputName.POOLED)
        assert pooling
        is_count = isinstance(asked, int | np.integer) and not isinstance(asked, bool)
        if asked is not None and not (is_count and 0 < asked <= width):
            raise OptionError(
                "dimensions", f"dimensions must be from 1 to {width}, not {asked!r:.80}"
            )
        self.count = int(asked or min(pooling.dimensions or width, width))
        self._normalises = pooling.normalises and asked not in (None, width)

    def of(self, vector: Array) -> Array:
        kept = vector[: self.count]
        return kept / max(np.linalg.norm(kept), np.float32(1e-12)) if self._normalises else kept
