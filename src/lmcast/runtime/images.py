"""Turns a prompt's images into embeddings, and caches the image tower's latest results."""

import operator
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from lmcast.bundle.manifest import Manifest
from lmcast.errors import LmcastError, UsageError
from lmcast.formats import Array
from lmcast.images import read_tiler
from lmcast.images.decode import LONGEST_SIDE, decode
from lmcast.images.tiler import Layout, Run, with_attention_inputs
from lmcast.ir.entry_points import Entry, InputName
from lmcast.runtime import forks
from lmcast.runtime.embeddings import EmbeddingSource, EncodedImage, checked_rows, digest_of

# The latest images' results are cached, up to this many bytes: 130 photos for SmolVLM-256M.
CACHE_BYTES = 256 << 20

# It holds this many images of any size, or else each turn of a chat about a few large ones would
# encode them all again. One image takes up to 168 MB for Qwen3-VL-32B.
LEAST_CACHED = 4


@dataclass(eq=False)
class PromptImage(EmbeddingSource):
    """An image in a prompt. It has its pixels in `image` until it is encoded, and `rows` after."""

    size: tuple[int, int]
    layout: Layout
    image: Image.Image | None = None
    seconds: float = 0  # spent so far on decoding and encoding it

    @property
    def columns(self) -> int:
        return self.layout.columns


class ImageEncoder:
    """Decodes and tiles images, and runs the tower on them. Any thread may call it."""

    def __init__(
        self, manifest: Manifest, run: Callable[[Run, int], Array], most_tokens: int | None
    ) -> None:
        """Set up the tiler and an empty cache.

        `run` runs the tower once with an adapter. `most_tokens` limits each image's tokens.
        """
        assert manifest.images
        self.tiler = read_tiler(manifest.images.tiler)
        self._width = manifest.given_width
        self._run, self._most_tokens = run, most_tokens
        self._cache: OrderedDict[tuple[bytes, int, bytes], Array] = OrderedDict()
        self._is_adapted = (
            not manifest.entry_points[Entry.TOWER]
            .inputs.keys()
            .isdisjoint({InputName.ADAPTERS, InputName.WANTED_ADAPTERS})
        )
        self._lock = threading.Lock()
        forks.watch(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def open(self, source: object, low_detail: bool = False) -> PromptImage:
        """Decode an image and choose its tiling. The tower does not run yet."""
        if isinstance(source, PromptImage):
            return source
        if isinstance(source, EncodedImage):
            return self._from_encoded(source)
        start, image = time.perf_counter(), decode(source)
        layout = self.tiler.layout(image.size, 0 if low_detail else self._most_tokens)
        digest = digest_of(("pixels", image.size, layout), image.tobytes())
        return PromptImage(digest, None, image.size, layout, image, time.perf_counter() - start)

    def encode(self, image: PromptImage, adapter: int = 0, salt: bytes = b"") -> Array:
        """Return an image's embeddings, and run the tower unless they are known already.

        Cached results are shared only between requests with the same salt, since a quick answer
        would reveal that someone else has sent the image.
        """
        start = time.perf_counter()
        with self._lock:
            if image.rows is None:
                assert image.image
                adapter *= self._is_adapted  # if the tower has no adapters, all share its results
                image.rows = self._results(image, image.image, adapter, salt)
                image.image = None
                image.seconds += time.perf_counter() - start
            return image.rows

    def forget(self) -> None:
        """Empty the cache of the tower's results."""
        with self._lock:
            self._cache.clear()

    def _results(self, image: PromptImage, pixels: Image.Image, adapter: int, salt: bytes) -> Array:
        rows = self._cache.pop(key := (image.digest, adapter, salt), None)
        if rows is None:
            rows = np.concatenate(
                [
                    self._run(with_attention_inputs(run), adapter)
                    for run in self.tiler.runs(pixels, image.layout)
                ]
            )
            if not np.isfinite(rows).all():
                raise LmcastError(
                    "the image tower's results are not finite; "
                    "compile with --kv f32, or else --quant f32"
                )
        self._cache[key] = rows
        while len(self._cache) > LEAST_CACHED and self._cached_bytes() > CACHE_BYTES:
            self._cache.popitem(last=False)
        return rows

    def _cached_bytes(self) -> int:
        return sum(rows.nbytes for rows in self._cache.values())

    def _from_encoded(self, encoded: EncodedImage) -> PromptImage:
        """Check a caller's embeddings, and find the tiling that gives as many of them."""
        rows = checked_rows(encoded.embeddings, self._width)
        try:
            width, height = map(operator.index, encoded.size)
        except (TypeError, ValueError):
            width = height = 0
        if not (0 < width <= LONGEST_SIDE and 0 < height <= LONGEST_SIDE):
            raise UsageError(f"an image's size is a width and a height, not {encoded.size!r}")
        layouts = list(self.tiler.layouts((width, height)))
        for layout in layouts:
            if layout.tokens == len(rows):
                digest = digest_of(("results", layout), rows.data)
                return PromptImage(digest, rows, (width, height), layout)
        raise UsageError(
            f"an image of {width} × {height} has {layouts[0].tokens} embeddings, not {len(rows)}"
        )
