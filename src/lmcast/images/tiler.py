"""The base class of the image processors, which resize an image and cut it into tiles."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Self, TypeAlias

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, field_validator

from lmcast.errors import UsageError
from lmcast.formats import Array

Size: TypeAlias = tuple[int, int]  # width and height

# In pixels. A tower's rows are a tile's patches, so this bounds its scratch.
Side = Annotated[int, Field(gt=0, le=8192)]
Filter = Annotated[int, Field(ge=0, le=5)]  # as Pillow numbers them


@dataclass(frozen=True)
class Layout:
    """How an image is resized and cut into tiles, which depends only on its size."""

    sizes: tuple[Size, ...]  # to which the image is resized, one after another
    grid: Size  # of tiles
    tile: Size
    thumbnail: Size | None
    parts: tuple[str | int, ...]  # what goes in the prompt: text, or a count of placeholders
    tokens: int  # the number of the tower's results
    empty: int = 0  # how many of those, at the end, come from tiles that hold no image
    columns: int = 0  # of the grid that the results form, if the text model rotates by it

    @property
    def placeholders(self) -> int:
        return sum(part for part in self.parts if isinstance(part, int))

    def __str__(self) -> str:
        tiles = "{} × {} tiles of {} × {}".format(*self.grid, *self.tile)
        tiles = "one tile of {} × {}".format(*self.tile) if self.grid == (1, 1) else tiles
        thumbnail = " and a thumbnail of {} × {}".format(*self.thumbnail) if self.thumbnail else ""
        return f"{tiles}{thumbnail}, {self.tokens} tokens"


# One run of the tower: its inputs by name. `wanted` has a row for each of its results.
Run: TypeAlias = dict[str, Array]


class Tiler(BaseModel):
    """A family's image processor, with the field names and the defaults of `transformers`.

    A bundle's manifest stores the fields. Each subclass adds a `kind` that identifies it there.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    patch_size: Side
    resample: Filter
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool = True
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.5, 0.5, 0.5)

    @field_validator("image_mean", "image_std", mode="before")
    @classmethod
    def _for_each_channel(cls, value: object) -> object:
        return [value] * 3 if isinstance(value, int | float) else value

    @property
    def capacity(self) -> tuple[int, int]:
        """The most patches and the most results that one run of the tower can have."""
        raise NotImplementedError

    @property
    def marker(self) -> str | None:
        """The token that the chat template writes for an image, if that is not the placeholder."""
        return None

    def with_tower_tokens(self, tokens: int) -> Self:
        """Return a tiler for a tower that gives at most so many results for an image."""
        raise UsageError(
            "this model's processor fixes the size of its tower, so --tower-tokens does not apply; "
            "for coarser images, give --image-max-tokens when you run it"
        )

    def layouts(self, size: Size) -> Iterator[Layout]:
        """Yield the layout that `transformers` would choose, and then ever coarser ones."""
        raise NotImplementedError

    def runs(self, image: Image.Image, layout: Layout) -> Iterator[Run]:
        """Yield the inputs of each run of the tower that an image needs."""
        return self.runs_of(self.tiles(image, layout), layout)

    def runs_of(self, tiles: Iterable[Array], layout: Layout) -> Iterator[Run]:
        """Arrange tiles into the inputs of each run, without changing any pixel's value."""
        raise NotImplementedError

    def tiles(self, image: Image.Image, layout: Layout) -> Iterator[Array]:
        """Yield the normalised pixels of each tile, and then those of the thumbnail."""
        yield from self.cut(self.resize(image, *layout.sizes), layout)
        if layout.thumbnail:
            yield self.pixels(self.resize(image, layout.thumbnail))

    def layout(self, size: Size, most_tokens: int | None = None) -> Layout:
        """Return the finest layout that has at most `most_tokens`, or else the coarsest."""
        layouts = self.layouts(size)
        if most_tokens is None:
            return next(layouts)
        return min(layouts, key=lambda layout: max(layout.tokens, most_tokens))

    def resize(self, image: Image.Image, *sizes: Size) -> Image.Image:
        for size in sizes:
            image = image.resize(size, Image.Resampling(self.resample))
        return image

    def cut(self, image: Image.Image, layout: Layout) -> Iterator[Array]:
        """Yield the grid's tiles, row by row. Any part that the image does not cover is black."""
        (columns, rows), (width, height) = layout.grid, layout.tile
        for y, x in np.ndindex(rows, columns):
            yield self.pixels(
                image.crop((x * width, y * height, (x + 1) * width, (y + 1) * height))
            )

    def pixels(self, image: Image.Image) -> Array:
        """Return the rescaled and normalised pixels, as float32 [height, width, channels]."""
        mean, std = (self.image_mean, self.image_std) if self.do_normalize else ((0,) * 3, (1,) * 3)
        # For a whole line at once, so that NumPy's inner loop is long.
        scales = np.tile(np.divide(self.rescale_factor if self.do_rescale else 1, std), image.width)
        offsets = np.tile(np.divide(mean, std), image.width)
        lines = np.asarray(image).reshape(image.height, -1) * scales.astype(np.float32)
        return np.asarray(lines - offsets.astype(np.float32)).reshape(image.height, image.width, 3)

    def patch_grid(self, pixels: Array) -> tuple[int, int]:
        """Return how many rows and columns of whole patches a tile has."""
        return pixels.shape[0] // self.patch_size, pixels.shape[1] // self.patch_size

    def patches(self, pixels: Array, order: Sequence[int] = (0, 1, 2)) -> Array:
        """Cut pixels into patches, row by row, and return them as [patches, values].

        `order` permutes a patch's axes, which are height, width and channels, before flattening.
        """
        side, (rows, columns) = self.patch_size, self.patch_grid(pixels)
        grid = (
            pixels[: rows * side, : columns * side]
            .reshape(rows, side, columns, side, 3)
            .swapaxes(1, 2)
        )
        return grid.transpose(0, 1, *(2 + axis for axis in order)).reshape(rows * columns, -1)


def with_attention_inputs(run: Run) -> Run:
    """Add a run's attention inputs. Unless the tiler gave others, each patch attends to all."""
    rows = len(run["pixels"])
    return {"positions": np.arange(rows), "lasts": np.full(rows, rows - 1), **run}


def squares(columns: int, rows: int, side: int) -> Array:
    """Return the indices of the patches in each square of side × side patches, row by row."""
    grid = np.arange(rows * columns).reshape(rows // side, side, columns // side, side)
    return grid.swapaxes(1, 2).reshape(-1, side * side)


def stack_padded(arrays: Sequence[Array], fill: int = 0, length: int = 0) -> Array:
    """Stack arrays, each padded along its first axis to the longest one or to `length`."""
    shape = len(arrays), max(length, *map(len, arrays)), *arrays[0].shape[1:]
    stacked = np.full(shape, fill, arrays[0].dtype)
    for row, array in zip(stacked, arrays, strict=True):
        row[: len(array)] = array
    return stacked
