"""A tensor that is read on demand, and that may be in a format already."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import cast

import numpy as np

from lmcast.errors import SourceError
from lmcast.formats.activations import BLOCK
from lmcast.formats.grouped import Coded, Grouped
from lmcast.formats.panels import PADDING
from lmcast.formats.plain import Array, Plain, split_rows

# Values in a slab: 1 MiB of float32, so that NumPy's passes over it stay in the CPU's cache.
_SLAB = 1 << 18

# The rows that stand for a matrix of more than one slab.
_SAMPLE = 32


@dataclass(frozen=True, eq=False)
class Stored:
    shape: tuple[int, ...]
    fetch: Callable[[slice], Array | Coded]  # a range of the first axis: float32, or in `format`
    format: Plain | Grouped | None = None  # that holds the values exactly, if one is known
    order: Array | None = None  # the column that each of the fetched ones is, if not itself

    @classmethod
    def of(cls, values: Array) -> Stored:
        floats = values.astype(np.float32, copy=False)
        return cls(values.shape, lambda rows: floats[rows] if floats.ndim else floats)

    @classmethod
    def joined(cls, parts: Sequence[Stored]) -> Stored:
        """One below another. They stay in their format if they share one."""
        starts, formats = [0, *accumulate(p.shape[0] for p in parts)], {p.format for p in parts}
        format = formats.pop() if len(formats) == 1 and parts[0].order is None else None

        def fetch(rows: slice) -> Array | Coded:
            start, stop, _ = rows.indices(starts[-1])
            found = [
                (part.fetch if format else part.read)(slice(max(start, a) - a, min(stop, b) - a))
                for part, (a, b) in zip(parts, pairwise(starts), strict=True)
                if a < stop and start < b
            ]
            coded = [each for each in found if isinstance(each, Coded)]
            return Coded.joined(coded) if coded else np.concatenate(cast(list[Array], found))

        return cls((starts[-1], *parts[0].shape[1:]), fetch, format)

    def read(self, rows: slice = slice(None)) -> Array:
        """As float32."""
        found = self.fetch(rows)
        values = found.decode() if isinstance(found, Coded) else found
        return values if self.order is None else values[:, np.argsort(self.order)]

    def slabs(self) -> Iterator[slice]:
        """Small ranges of whole panels that cover it, so that it is never read all at once."""
        step = max(1, _SLAB // math.prod(self.shape[1:]) // PADDING) * PADDING
        for start in range(0, self.shape[0], step):
            yield slice(start, min(start + step, self.shape[0]))

    def peaks(self, rows: slice) -> Array:
        """The largest magnitude in each run of 32 weights of some rows."""
        return np.asarray(np.abs(split_rows(self.read(rows), BLOCK)).max(axis=2))

    @cached_property
    def sampled_peaks(self) -> Array:
        """The `peaks` of rows that are spread evenly over a matrix, or of all of a small one."""
        if math.prod(self.shape) <= _SLAB:
            return self.peaks(slice(0, self.shape[0]))
        rows = ((2 * index + 1) * self.shape[0] // (2 * _SAMPLE) for index in range(_SAMPLE))
        return np.concatenate([self.peaks(slice(row, row + 1)) for row in rows])

    def encoded(self, rows: slice, format: Plain | Grouped, name: str) -> Array | Coded:
        """In a format: as they are if they have it, and else rounded. Every number is finite."""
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
        """These rows, in the same format. Those that are near each other should stay so."""

        def fetch(rows: slice) -> Array | Coded:
            first = int((wanted := indices[rows]).min())
            return self.fetch(slice(first, int(wanted.max()) + 1))[wanted - first]

        return replace(self, shape=(len(indices), *self.shape[1:]), fetch=fetch)

    def changed(self, change: Callable[[Array], Array], *shape: int) -> Stored:
        """`change` treats rows apart, and may give them another shape."""
        return Stored(shape or self.shape, lambda rows: change(self.read(rows)))


def _is_finite(values: Array | Coded) -> bool:
    arrays = values.fields.values() if isinstance(values, Coded) else [values]
    return all(np.isfinite(array).all() for array in arrays)
