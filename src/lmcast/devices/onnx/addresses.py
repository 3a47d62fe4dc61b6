"""What the host works out for a step, so that a graph needs no block tables.

State is a pool of [cells × heads, size]. It ends with two more cells: one that padded rows write
to, and one that stays zero.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lmcast.formats import Array

SPARE_CELLS = 2

_UNSEEN = np.float32(-1e30)


@dataclass(frozen=True)
class Addressing:
    """One way in which ops reach a pool. It gives the inputs `NAME.cells` and `NAME.mask`.

    A column is an input's name, and then those of the inputs that pick from it.
    """

    kind: Literal["write", "history", "attention", "own rows"]
    columns: tuple[tuple[str, ...], ...]  # firsts, or the rows' positions; positions, slots, tables
    cells: int  # in a block
    pool: int  # its cells, without the spare ones
    reach: int | None = None  # a window, or the taps
    length: int | None = None  # to which the cells that attention reads are padded

    def inputs(self, given: Mapping[str, Array], rows: int) -> dict[str, Array]:
        """`rows` may be more than the columns have."""
        *others, positions, slots, tables = (_column(path, given) for path in self.columns)

        def locate(places: Array, own: Array) -> Array:
            entry, cell = np.divmod(places, self.cells)
            return np.asarray(
                tables[own, entry % tables.shape[1]].astype(np.int64) * self.cells + cell
            )

        if self.kind == "write":
            return {"cells": padded(locate(positions, slots), rows, self.pool)[:, None]}
        if self.kind == "history":
            assert self.reach
            places = positions[:, None] + np.arange(1 - self.reach, 1)
            cells = np.where(places < 0, self.pool + 1, locate(places.clip(0), slots[:, None]))
            return {"cells": padded(cells, rows, self.pool + 1)}

        firsts = np.maximum(0, positions + 1 - self.reach) if self.reach else 0 * positions
        if self.kind == "own rows":
            places, owners, length = others.pop(0), slots, rows
        firsts = np.maximum(firsts, others[0]) if others else firsts
        if self.kind == "attention":
            places, owners = _seen(firsts, positions, slots)
            length = self.length or max(1, len(places))
        mask = np.full((rows, length), _UNSEEN)
        is_seen = (firsts[:, None] <= places) & (places <= positions[:, None])
        mask[: len(slots), : len(places)][is_seen & (slots[:, None] == owners)] = 0
        return {"cells": padded(locate(places, owners), length, self.pool + 1), "mask": mask}


def _seen(firsts: Array, lasts: Array, slots: Array) -> tuple[Array, Array]:
    """Each position that some row sees, and its slot."""
    own = {slot: slots == slot for slot in dict.fromkeys(slots.tolist())}
    runs = [np.arange(firsts[rows].min(), lasts[rows].max() + 1) for rows in own.values()]
    owners = np.repeat(np.array(list(own), int), [len(run) for run in runs])
    return np.concatenate([np.zeros(0, int), *runs]), owners


def _column(path: tuple[str, ...], given: Mapping[str, Array]) -> Array:
    column = given[path[0]]
    for name in path[1:]:
        column = column[given[name]]
    return column


def padded(array: Array, rows: int, value: int = 0) -> Array:
    if len(array) == rows:
        return array
    return np.concatenate(
        [array, np.full((rows - len(array), *array.shape[1:]), value, array.dtype)]
    )
