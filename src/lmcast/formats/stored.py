"""A checkpoint's tensor, which is read on demand and may already be quantised."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import accumulate, pairwise
from typing import NamedTuple, cast

import numpy as np

from lmcast.errors import SourceError
from lmcast.formats.activations import BLOCK
from lmcast.formats.grouped import Coded, Grouped
from lmcast.formats.panels import PADDING
from lmcast.formats.plain import F16, F32, Array, Plain, split_rows

# The number of values in a slab: 1 MiB of float32, so that NumPy's passes stay in the CPU's cache.
_SLAB = 1 << 18

# The number of rows that are sampled from a matrix of more than one slab.
_SAMPLE = 32


class Widened(NamedTuple):
    """A source's number format that no kernel reads, and the `bits` that it takes for a weight."""

    name: str
    bits: float


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor whose rows are read only when they are needed, so that no model is in memory whole.

    Slicing, joining and changing one gives another `Stored`, and reads nothing.
    """

    shape: tuple[int, ...]
    fetch: Callable[[slice], Array | Coded]  # reads a range of rows, as float32 or as codes
    format: Plain | Grouped | None = None  # a format that holds the values exactly, if known
    order: Array | None = None  # if set, column j of what `fetch` gives is column order[j]
    flat: Stored | None = None  # for a stack of matrices, their rows as one matrix, in its format
    widened: Widened | None = None  # the source's own format, if no kernel reads that

    @classmethod
    def of(cls, values: Array) -> Stored:
        """Wrap an array that is already in memory."""
        floats = values.astype(np.float32, copy=False)
        return cls(values.shape, lambda rows: floats[rows] if floats.ndim else floats)

    @classmethod
    def joined(cls, parts: Sequence[Stored]) -> Stored:
        """Concatenate tensors along the first axis. They keep their format if they share one."""
        starts, formats = [0, *accumulate(p.shape[0] for p in parts)], {p.format for p in parts}
        is_ordered = all(part.order is None for part in parts)
        format = formats.pop() if len(formats) == 1 and is_ordered else None

        def fetch(rows: slice) -> Array | Coded:
            start, stop, _ = rows.indices(starts[-1])
            found = [
                (part.fetch if format else part.read)(slice(max(start, a) - a, min(stop, b) - a))
                for part, (a, b) in zip(parts, pairwise(starts), strict=True)
                if a < stop and start < b
            ]
            coded = [part for part in found if isinstance(part, Coded)]
            return Coded.joined(coded) if coded else np.concatenate(cast(list[Array], found))

        widened = parts[0].widened if all(part.widened for part in parts) else None
        return cls((starts[-1], *parts[0].shape[1:]), fetch, format, widened=widened)

    @classmethod
    def stack(cls, flat: Stored, count: int) -> Stored:
        """Return a matrix as a stack of `count` equal ones, of the shape [count, rows, width]."""
        rows, width = flat.shape[0] // count, flat.shape[1]

        def fetch(part: slice) -> Array:
            start, stop, _ = part.indices(count)
            return flat.read(slice(start * rows, stop * rows)).reshape(-1, rows, width)

        return cls((count, rows, width), fetch, flat=flat)

    @property
    def kept_format(self) -> Plain | Grouped:
        """The format for keeping its values. Float16 rounds scaled FP8 by a 128th of its step."""
        return self.format or (F16 if self.widened else F32)

    def matrices(self) -> list[Stored]:
        """Return each matrix of a stack, in its format."""
        count, rows, width = self.shape
        if self.flat:
            return [self.flat.sliced(range(i * rows, (i + 1) * rows)) for i in range(count)]

        def fetch(index: int, part: slice) -> Array:
            return np.asarray(self.read(slice(index, index + 1))[0, part])

        return [Stored((rows, width), partial(fetch, index)) for index in range(count)]

    def read(self, rows: slice = slice(None)) -> Array:
        """Return some rows as float32, with the columns in their true order."""
        found = self.fetch(rows)
        values = found.decode() if isinstance(found, Coded) else found
        return values if self.order is None else values[:, np.argsort(self.order)]

    def slabs(self) -> Iterator[slice]:
        """Yield ranges of rows that cover the tensor. Each is about 1 MiB, and whole panels."""
        step = max(1, _SLAB // math.prod(self.shape[1:]) // PADDING) * PADDING
        for start in range(0, self.shape[0], step):
            yield slice(start, min(start + step, self.shape[0]))

    def peaks(self, rows: slice) -> Array:
        """Return the largest magnitude in each block of 32 weights of some rows."""
        return _peaks(self.read(rows))

    def sampled_rows(self) -> Array:
        """Read rows that are spread evenly over a matrix, or all of a small one."""
        if math.prod(self.shape) <= _SLAB:
            return self.read(slice(0, self.shape[0]))
        rows = ((2 * index + 1) * self.shape[0] // (2 * _SAMPLE) for index in range(_SAMPLE))
        return np.concatenate([self.read(slice(row, row + 1)) for row in rows])

    @cached_property
    def sampled_peaks(self) -> Array:
        """The `peaks` of the `sampled_rows`."""
        return _peaks(self.sampled_rows())

    def encoded(self, rows: slice, format: Plain | Grouped, name: str) -> Array | Coded:
        """Return some rows in a format, rounding them only if they are not in it already.

        Raise SourceError, with the tensor's `name`, if a value is not finite or does not fit.
        """
        found = self.fetch(rows) if format == self.format else self.read(rows)
        if not _is_finite(found):
            raise SourceError(f"{name} holds NaN or infinity; the checkpoint is damaged")
        if isinstance(found, Coded):
            return found
        with np.errstate(invalid="ignore"):
            result = format.encode(found)
        if not _is_finite(result):
            raise SourceError(
                f"{name} holds {np.abs(found).max():g}, which is too large for {format.name}; "
                "choose bf16 or f32"
            )
        return result

    def picked(self, indices: Array) -> Stored:
        """Return a tensor of the rows at `indices`, in the same format.

        A read fetches everything between the lowest and the highest row that it needs, so
        neighbouring indices should be close together.
        """

        def fetch(rows: slice) -> Array | Coded:
            first = int((chosen := indices[rows]).min())
            return self.fetch(slice(first, int(chosen.max()) + 1))[chosen - first]

        return replace(self, shape=(len(indices), *self.shape[1:]), fetch=fetch, flat=None)

    def sliced(self, rows: range) -> Stored:
        """Return a tensor of evenly spaced rows, in the same format."""

        def fetch(part: slice) -> Array | Coded:
            chosen = rows[part]
            return self.fetch(slice(chosen[0], chosen[-1] + 1))[:: rows.step]

        return replace(self, shape=(len(rows), *self.shape[1:]), fetch=fetch, flat=None)

    def permuted(self, columns: Array) -> Stored:
        """Return a matrix whose column j is this one's column `columns[j]`, in the same format.

        Codes move only with all those that share their scales. If they cannot, they stay where
        they are, and the result has an `order`.
        """
        width = len(columns)
        sources = columns if self.order is None else np.argsort(self.order)[columns]
        if np.array_equal(sources, np.arange(width)):
            return replace(self, order=None)
        if isinstance(self.format, Grouped):
            block = max(field.every for field in self.format.fields)
            if width % block or (sources != _spread(sources[::block] // block, block)).any():
                return replace(self, order=np.argsort(sources))

        def fetch(rows: slice) -> Array | Coded:
            if not isinstance(found := self.fetch(rows), Coded):
                return found.take(sources, axis=1)
            fields = {
                f.name: found.fields[f.name].take(sources[:: f.every] // f.every, axis=1)
                for f in found.format.fields
            }
            return Coded(found.format, found.codes.take(sources, axis=1), fields)

        return Stored(self.shape, fetch, self.format, widened=self.widened)

    def scaled(self, factors: Array) -> Stored:
        """Return a matrix with each row multiplied by its factor. Any codes stay as they are."""
        format = replace(self.format, scale=F32) if isinstance(self.format, Grouped) else None

        def fetch(rows: slice) -> Array | Coded:
            if not isinstance(found := self.fetch(rows), Coded):
                return np.asarray(found * factors[rows, None])
            names = (f.name for f in found.format.fields if f.element == found.format.scale)
            floats = {n: x * factors[rows, None] for n, x in zip(names, found.floats, strict=True)}
            return Coded(cast(Grouped, format), found.codes, {**found.fields, **floats})

        return replace(self, fetch=fetch, format=format)

    def reshaped(self, *shape: int) -> Stored:
        """Return a small tensor in another shape, as floats. Each read reads all of it.

        One of the sizes may be −1, as in NumPy.
        """
        shape = np.broadcast_to(0, self.shape).reshape(shape).shape
        return Stored(shape, lambda rows: self.read().reshape(shape)[rows])

    def transposed(self) -> Stored:
        """Return the transpose of a matrix. A read needs all of it, so the last few are cached."""
        format = self.format if isinstance(self.format, Plain) else None
        shape, widened = self.shape[::-1], None if self.format else self.widened
        return Stored(shape, lambda rows: _whole(self).T[rows].copy(), format, widened=widened)

    def padded(self, rows: int, width: int) -> Stored:
        """Return a matrix with zeros added below and to the right, up to this shape."""

        def fetch(part: slice) -> Array:
            start, stop, _ = part.indices(rows)
            values = np.zeros((stop - start, width), np.float32)
            if start < self.shape[0]:
                read = self.read(slice(start, min(stop, self.shape[0])))
                values[: len(read), : read.shape[1]] = read
            return values

        format = self.format if isinstance(self.format, Plain) else None
        padded = Stored((rows, width), fetch, format, widened=None if self.format else self.widened)
        return self if self.shape == (rows, width) else padded

    def changed(self, change: Callable[[Array], Array], *shape: int) -> Stored:
        """Return a tensor whose rows are `change` of this one's, and whose shape may be another.

        `change` gets a few float32 rows at a time, so it must treat each row on its own.
        """
        return Stored(shape or self.shape, lambda rows: change(self.read(rows)))


@lru_cache(maxsize=4)
def _whole(matrix: Stored) -> Array:
    return matrix.read()


def _spread(blocks: Array, size: int) -> Array:
    """Return the indices of all the values in these blocks of `size`."""
    return np.asarray((blocks[:, None] * size + np.arange(size)).ravel())


def _peaks(rows: Array) -> Array:
    return np.asarray(np.abs(split_rows(rows, BLOCK)).max(axis=2))


def _is_finite(values: Array | Coded) -> bool:
    arrays = [values] if not isinstance(values, Coded) else values.floats
    return all(np.isfinite(array).all() for array in arrays)
