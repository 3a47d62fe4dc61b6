"""The image processor of Gemma 3."""

from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np

from lmcast.formats import Array
from lmcast.images.tiler import Filter, Layout, Run, Side, Size, Tiler, squares


class Gemma3Tiler(Tiler):
    """Stretches every image over one square tile."""

    kind: Literal["gemma3"] = "gemma3"
    resample: Filter = 2
    do_resize: Literal[True] = True
    do_pan_and_scan: Literal[False] | None = None
    tile_size: Side
    pooling_size: Side  # the side of a square of patches that becomes one token
    opening: str  # the token before an image's placeholders
    closing: str  # the token after them

    @property
    def capacity(self) -> tuple[int, int]:
        side = self.tile_size // self.patch_size
        return side**2, (side // self.pooling_size) ** 2

    @property
    def marker(self) -> str:
        return self.opening

    def layouts(self, size: Size) -> Iterator[Layout]:
        tile, tokens = (self.tile_size, self.tile_size), self.capacity[1]
        parts = f"\n\n{self.opening}", tokens, f"{self.closing}\n\n"
        yield Layout((tile,), (1, 1), tile, None, parts, tokens)

    def runs_of(self, tiles: Iterable[Array], layout: Layout) -> Iterator[Run]:
        (tile,), side = tiles, self.tile_size // self.patch_size
        yield {
            "pixels": self.patches(tile, order=(2, 0, 1)),
            "places": np.arange(side**2),
            "wanted": squares(side, side, self.pooling_size),
        }


TILER = Gemma3Tiler
