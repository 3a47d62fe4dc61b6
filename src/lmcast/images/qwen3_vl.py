"""The image processor of Qwen3-VL and Qwen3.5."""

import math
from collections.abc import Iterable, Iterator
from typing import Literal, Self

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from lmcast.formats import Array
from lmcast.images.tiler import Filter, Layout, Run, Side, Size, Tiler, squares

# The processor allows 16,384 tokens, but the tower's scratch grows with the tokens and its
# attention with their square. With this many, a screenshot of 1920 × 1080 keeps its size.
DEFAULT_TOWER_TOKENS = 2048

# The tower's inputs for the four entries of its position table that lie around a patch.
CORNERS = "upper_left", "upper_right", "lower_left", "lower_right"


class Qwen3VlTiler(Tiler):
    """Keeps an image as one tile of nearly its own size, unless that is outside the limits."""

    kind: Literal["qwen3_vl"] = "qwen3_vl"
    resample: Filter = 3
    do_resize: Literal[True] = True
    image_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (
        0.26862954,
        0.26130258,
        0.27577711,
    )
    min_pixels: PositiveInt
    max_pixels: PositiveInt
    merge_size: Side
    temporal_patch_size: Side  # how many copies of a still image make up one patch
    position_grid: Side  # the side of the tower's table of position embeddings
    tower_tokens: PositiveInt = DEFAULT_TOWER_TOKENS  # which may lower `max_pixels`

    @property
    def token_side(self) -> int:
        """The side of one token, in pixels."""
        return self.patch_size * self.merge_size

    @property
    def capacity(self) -> tuple[int, int]:
        tokens = max(1, min(self.tower_tokens, self.max_pixels // self.token_side**2))
        return tokens * self.merge_size**2, tokens

    def with_tower_tokens(self, tokens: int) -> Self:
        return self.model_copy(update={"tower_tokens": tokens})

    def layouts(self, size: Size) -> Iterator[Layout]:
        area, previous = self.token_side**2, math.inf
        most = min(self.max_pixels, self.tower_tokens * area)
        least = min(self.min_pixels, most)
        for limit in (*range(most, least, -area), least):
            columns, rows = self._fitted(size, least, limit)
            if (tokens := columns * rows) < previous:
                whole, previous = (columns * self.token_side, rows * self.token_side), tokens
                yield Layout((whole,), (1, 1), whole, None, (tokens,), tokens, columns=columns)

    def runs_of(self, tiles: Iterable[Array], layout: Layout) -> Iterator[Run]:
        (tile,) = tiles
        rows, columns = self.patch_grid(tile)
        y, x = np.divmod(np.arange(rows * columns), columns)
        corners = [
            (line * self.position_grid + column, vertical * horizontal)
            for line, vertical in self._neighbours(y, rows)
            for column, horizontal in self._neighbours(x, columns)
        ]
        yield {
            "pixels": self.patches(tile, order=(2, 0, 1)),
            "x": x,
            "y": y,
            **{name: entries for name, (entries, _) in zip(CORNERS, corners, strict=True)},
            "blend": np.stack([weights for _, weights in corners], axis=1),
            "wanted": squares(columns, rows, self.merge_size),
        }

    def _fitted(self, size: Size, least: int, most: int) -> Size:
        """Return the columns and rows of tokens for an image that is to have so many pixels."""
        side, pixels = self.token_side, math.prod(size)
        counts = [round(length / side) for length in size]
        if math.prod(counts) * side**2 > most:
            shrink = math.sqrt(pixels / most)
            counts = [max(1, math.floor(length / shrink / side)) for length in size]
        elif math.prod(counts) * side**2 < least:
            enlarge = math.sqrt(least / pixels)
            counts = [math.ceil(length * enlarge / side) for length in size]
        # Rounding up, as for a sliver's short side, can give more tokens than the tower holds.
        room = self.capacity[1]
        short = min(*counts, math.isqrt(room))
        long = min(max(counts), room // short)
        return (long, short) if size[0] >= size[1] else (short, long)

    def _neighbours(self, places: Array, count: int) -> list[tuple[Array, Array]]:
        """Return the position table's two entries around each place on an axis, and their weights.

        The first and the last of the axis's `count` places fall on the table's two ends.
        """
        last = self.position_grid - 1
        before, rest = np.divmod(places * last, steps := max(1, count - 1))
        return [(before, 1 - rest / steps), (np.minimum(before + 1, last), rest / steps)]


TILER = Qwen3VlTiler
