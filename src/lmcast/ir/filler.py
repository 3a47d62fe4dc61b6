"""Writes the inputs of each entry point. `native/c/filler.c` writes the same bytes from C.

Each function here takes an entry point's inputs as arrays, by their `InputName`, and changes them
in place.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lmcast.formats import Array
from lmcast.ir.entry_points import MROPE_INPUTS, InputName

# The inputs that every step has.
ROW_INPUTS = InputName.TOKENS, InputName.POSITIONS, InputName.SLOTS, InputName.WANTED


@dataclass(frozen=True)
class GivenRows:
    """Embeddings that take the place of a sequence's tokens, from position `start` on."""

    start: int
    embeddings: Array
    is_bidirectional: bool = False  # whether each of these rows also sees the later ones
    columns: int = 0  # of the grid in which an image's rows lie for M-RoPE, or 0 if they are text

    @property
    def stop(self) -> int:
        return self.start + len(self.embeddings)


@dataclass(frozen=True)
class CrossImage:
    """The tower's results for an image that the text model reads through cross-attention."""

    position: int  # of its placeholder in the sequence
    embeddings: Array
    filled: int  # how many of the embeddings come before those of empty tiles


@dataclass(frozen=True)
class Conditioning:
    """A sequence's inputs besides its tokens: its adapter, given embeddings and images."""

    adapter: int = 0  # counted from 1, or 0 for none
    given: Sequence[GivenRows] = ()
    cross_images: Sequence[CrossImage] = ()
    pooled_from: int = 0  # in a model that pools, the first position that counts
    second_from: int | None = None  # in a pair of texts, the first position of token type 1


class StepFiller:
    """Builds a step's table of rows, one sequence at a time.

    `rows` and `wanted` count what has been added since `clear`.
    """

    def __init__(
        self, inputs: Mapping[str, Array], window: int | None = None, filler_token: int = 0
    ) -> None:
        """Wrap a step's input arrays.

        `filler_token` is written where an embedding is given, for layers that look tokens up.
        """
        self.rows = self.wanted = 0
        self._inputs, self._window, self._filler_token = inputs, window, filler_token
        # A memoryview takes one integer several times faster than an array does.
        self._row_inputs = [inputs[name].data for name in ROW_INPUTS]
        self._adapters = inputs.get(InputName.ADAPTERS)
        self._wanted_adapters = inputs.get(InputName.WANTED_ADAPTERS)
        self._long_rope = inputs.get(InputName.LONG_ROPE)
        self._mrope = [inputs[name] for name in MROPE_INPUTS if name in inputs]
        self._has_bounds = InputName.LASTS in inputs
        self._has_given = False

    def clear(self) -> None:
        """Begin another step."""
        self.rows = self.wanted = 0
        if self._has_given:
            self._inputs[InputName.GIVEN][:] = self._has_given = False

    def add(
        self,
        new_tokens: Sequence[int],
        start: int,
        slot: int,
        first_wanted: int,
        long_rope: bool,
        conditioning: Conditioning,
    ) -> None:
        """Add a row for each token, from position `start` of the sequence in a slot.

        The rows from position `first_wanted` on get results.
        """
        tokens, positions, slots, wanted = self._row_inputs
        row, wanted_before = self.rows, self.wanted
        for position, token in enumerate(new_tokens, start):
            tokens[row], positions[row], slots[row] = token, position, slot
            if position >= first_wanted:
                wanted[self.wanted] = row
                self.wanted += 1
            row += 1
        rows, self.rows = slice(self.rows, row), row

        if self._adapters is not None:
            self._adapters[rows] = conditioning.adapter
        if self._wanted_adapters is not None:
            self._wanted_adapters[wanted_before : self.wanted] = conditioning.adapter
        if self._long_rope is not None:
            self._long_rope[rows] = long_rope
        for given in conditioning.given:
            self._add_embeddings(rows, start, given)
        if self._mrope:
            self._add_mrope_positions(rows, start, conditioning.given)
        if self._has_bounds:
            if InputName.AFTER_IMAGE in self._inputs:
                self._add_cross_bounds(rows, conditioning.cross_images)
            else:
                self._add_bidirectional_bounds(rows, conditioning.given)

    def _add_embeddings(self, rows: slice, start: int, given: GivenRows) -> None:
        """Copy those of the given embeddings that fall in some rows, which begin at `start`."""
        first, stop = max(start, given.start), min(start + rows.stop - rows.start, given.stop)
        if first < stop:
            target = slice(rows.start + first - start, rows.start + stop - start)
            source = slice(first - given.start, stop - given.start)
            self._has_given = True
            embeddings, width = self._inputs[InputName.EMBEDDINGS], given.embeddings.shape[1]
            embeddings[target, :width] = given.embeddings[source]
            embeddings[target, width:] = 0  # bare embeddings have no deep-stack features
            self._inputs[InputName.GIVEN][target] = 1
            self._inputs[InputName.TOKENS][target] = self._filler_token

    def _add_mrope_positions(self, rows: slice, start: int, given: Sequence[GivenRows]) -> None:
        """Give some rows, which begin at `start`, their positions in time, height and width.

        The three are equal in text. An image's rows share one time, from which their line and
        column in its grid count. The text after it goes on from the largest of those positions.
        """
        time, height, width = (axis[rows] for axis in self._mrope)
        time[:] = height[:] = width[:] = self._inputs[InputName.POSITIONS][rows]
        for image in (image for image in given if image.columns):
            first, stop = (min(max(end - start, 0), len(time)) for end in (image.start, image.stop))
            if first < stop:
                index = np.arange(first, stop) + start - image.start
                time[first:stop] -= index
                height[first:stop] = time[first:stop] + index // image.columns
                width[first:stop] = time[first:stop] + index % image.columns
            count = len(image.embeddings)
            time[stop:] -= count - max(count // image.columns, image.columns)
            height[stop:] = width[stop:] = time[stop:]

    def _add_bidirectional_bounds(self, rows: slice, given: Sequence[GivenRows]) -> None:
        """Let an image's rows attend to its end. The window still counts back from each row."""
        positions, lasts = (self._inputs[n][rows] for n in (InputName.POSITIONS, InputName.LASTS))
        if (firsts := self._inputs.get(InputName.FIRSTS)) is not None:
            firsts[rows] = np.maximum(0, positions + 1 - self._window) if self._window else 0
        lasts[:] = positions
        for image in (image for image in given if image.is_bidirectional):
            lasts[(image.start <= positions) & (positions < image.stop)] = image.stop - 1

    def _add_cross_bounds(self, rows: slice, images: Sequence[CrossImage]) -> None:
        """Let each row attend to the latest image, and to any images directly before that one.

        `fill_cross` says at which positions they lie. As in `transformers`, a row before the first
        image attends to all of them, empty tiles included.
        """
        names = InputName.POSITIONS, InputName.FIRSTS, InputName.LASTS, InputName.AFTER_IMAGE
        positions, firsts, lasts, after = (self._inputs[name][rows] for name in names)
        firsts[:], lasts[:], after[:] = 0, sum(len(image.embeddings) for image in images) - 1, 0
        first = end = 0
        for index, image in enumerate(images):
            is_adjacent = index > 0 and image.position == images[index - 1].position + 1
            first, end = first if is_adjacent else end, end + image.filled
            seeing = positions >= image.position
            firsts[seeing], lasts[seeing], after[seeing] = first, end - 1, 1


def fill_tower(inputs: Mapping[str, Array], values: Mapping[str, Array], adapter: int) -> None:
    """Write one run of the tower, from the `values` that a tiler gives for its inputs."""
    table = inputs[InputName.TABLE]
    table[:] = np.arange(table.size)
    _fill_adapter(inputs, adapter)
    for name, rows in values.items():
        inputs[name][: len(rows)] = rows


def fill_cross(inputs: Mapping[str, Array], slot: int, conditioning: Conditioning) -> Iterator[int]:
    """Write a sequence's images for cross-attention's cache, and yield the rows of each run.

    The embeddings of empty tiles go last, after the others of all the images.
    """
    embeddings, positions = inputs[InputName.EMBEDDINGS], inputs[InputName.POSITIONS]
    inputs[InputName.SLOTS][:], position = slot, 0
    _fill_adapter(inputs, conditioning.adapter)
    parts = [image.embeddings[: image.filled] for image in conditioning.cross_images]
    parts += [image.embeddings[image.filled :] for image in conditioning.cross_images]
    for part in parts:
        for start in range(0, len(part), len(embeddings)):
            count = len(chunk := part[start : start + len(embeddings)])
            embeddings[:count], positions[:count] = chunk, position + np.arange(count)
            position += count
            yield count


def _fill_adapter(inputs: Mapping[str, Array], adapter: int) -> None:
    for name in inputs.keys() & {InputName.ADAPTERS, InputName.WANTED_ADAPTERS}:
        inputs[name][:] = adapter
