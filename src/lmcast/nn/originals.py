"""Records how a graph's constants came from a checkpoint's tensors, so that it can be undone.

An export of a bundle needs that, since a bundle holds only the constants.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from lmcast.formats import Array, Coded, Stored

Change: TypeAlias = Callable[[Array], Array]


@dataclass(frozen=True)
class Original:
    """One of a checkpoint's tensors, as the constants that were made from it."""

    shape: tuple[int, ...]
    constants: tuple[str, ...]
    restore: Callable[[Sequence[Stored]], Stored] = Stored.joined  # takes the constants' values


def unstacked(shape: tuple[int, ...], parts: Sequence[Stored]) -> Stored:
    """Return a stack of this shape, given the one matrix that holds it with padding."""
    (count, rows, width), (flat,) = shape, parts
    matrices = Stored.stack(_first_columns(flat, width), count).matrices()
    return Stored.stack(Stored.joined([part.sliced(range(rows)) for part in matrices]), count)


def moved_back(
    shape: tuple[int, ...], moves: Sequence[Change], undo: Change, parts: Sequence[Stored]
) -> Stored:
    """Return the small tensor from which each of the `moves` has taken one of the parts."""
    places = np.arange(math.prod(shape)).reshape(shape)
    values = np.zeros(places.size, np.float32)
    for move, part in zip(moves, parts, strict=True):
        values[move(places).ravel()] = undo(part.read()).ravel()
    return Stored.of(values.reshape(shape))


def _first_columns(matrix: Stored, width: int) -> Stored:
    """Return a matrix without the columns from `width` on, in the same format."""

    def fetch(rows: slice) -> Array | Coded:
        if not isinstance(found := matrix.fetch(rows), Coded):
            return found[:, :width]
        fields = {
            f.name: found.fields[f.name][:, : -(-width // f.every)] for f in found.format.fields
        }
        return Coded(found.format, found.codes[:, :width], fields)

    return replace(matrix, shape=(matrix.shape[0], width), fetch=fetch)
