"""Llama 3.2 Vision: the picture is fitted into a grid of tiles, which the tower sees together."""

import math
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from lmcast.formats import Array
from lmcast.images.tiler import Filter, Layout, Run, Side, Size, Tiler


class MllamaTiler(Tiler):
    kind: Literal["mllama"] = "mllama"
    resample: Filter = 2
    do_resize: Literal[True] = True
    max_image_tiles: Annotated[int, Field(gt=0, le=16)]
    tile_size: Side

    @property
    def tile_tokens(self) -> int:
        """A class token, and the patches."""
        return 1 + (self.tile_size // self.patch_size) ** 2

    @property
    def padded_tokens(self) -> int:
        return self.tile_tokens + -self.tile_tokens % 8

    @property
    def capacity(self) -> tuple[int, int]:
        return self.max_image_tiles * self.padded_tokens, self.max_image_tiles * self.tile_tokens

    @property
    def grids(self) -> list[Size]:
        """In the order of their ids, which start at 1."""
        counts = range(1, self.max_image_tiles + 1)
        return [(c, r) for r in counts for c in counts if c * r <= self.max_image_tiles]

    def layouts(self, size: Size) -> Iterator[Layout]:
        """The tower always runs on all its tiles, so a coarser layout would save nothing."""
        side = self.tile_size
        scales = {g: min(g[0] * side / size[0], g[1] * side / size[1]) for g in self.grids}
        best = min((scale for scale in scales.values() if scale >= 1), default=max(scales.values()))
        grid = min((grid for grid in scales if scales[grid] == best), key=math.prod)
        width, height = (
            min(max(own, side), count * side) for own, count in zip(size, grid, strict=True)
        )
        if width / size[0] < height / size[1]:
            height = min(height, math.floor(size[1] * (width / size[0])) or 1)
        else:
            width = min(width, math.floor(size[0] * (height / size[1])) or 1)
        empty = (self.max_image_tiles - math.prod(grid)) * self.tile_tokens
        yield Layout(((width, height),), grid, (side, side), None, (1,), self.capacity[1], empty)

    def runs_of(self, tiles: Iterable[Array], layout: Layout) -> Iterator[Run]:
        """Padding, and the tiles that the picture leaves empty, do take part in this tower.

        Those rows see the real ones but not each other, and the real ones see all. So the real rows
        go first, and each row's sight ends at one of two places.
        """
        count, each = self.max_image_tiles, self.tile_tokens
        pixels = np.zeros((count, self.padded_tokens, 3 * self.patch_size**2), np.float32)
        for index, tile in enumerate(tiles):
            pixels[index, 1:each] = self.patches(tile, order=(2, 0, 1))
        owners, places = np.divmod(np.arange(count * self.padded_tokens), self.padded_tokens)
        is_token = places < each
        is_real = is_token & (owners < math.prod(layout.grid))
        owners += (1 + self.grids.index(layout.grid)) * count
        columns = {
            "pixels": pixels.reshape(len(owners), -1),
            "tiles": owners,
            "places": owners * each + np.minimum(places, each - 1),
            "is_token": is_token,
            "lasts": np.where(is_real, len(owners), is_real.sum()) - 1,
        }
        order = np.argsort(~is_real, kind="stable")
        wanted = np.argsort(order)[is_token]
        yield {name: column[order] for name, column in columns.items()} | {"wanted": wanted}
