"""The inputs that the host works out for a step, so that a graph needs no block tables.

State is a pool of [cells × heads, size]. It ends with two more cells: one that padded rows write
to, and one that stays zero.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lmcast.devices.addresses import Addressing, column_at, padded
from lmcast.formats import Array

SPARE_CELLS = 2

_UNSEEN = np.float32(-1e30)

Kind = Literal["write", "history", "attention", "own_rows"]


@dataclass(frozen=True)
class Feed:
    """It gives the inputs `NAME.cells` and `NAME.mask`."""

    kind: Kind
    addressing: Addressing
    pool: int  # its cells, without the spare ones
    length: int | None = None  # to which the cells that attention reads are padded
    written: Sequence[str] = ()  # where rows attend to each other, the column of their positions

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> "Feed":
        return cls(**{**fields, "addressing": Addressing(**fields["addressing"])})

    def inputs(self, given: Mapping[str, Array], count: int) -> dict[str, Array]:
        """`count` may be more rows than the columns have."""
        rows, zero = self.addressing.rows(given), self.pool + 1
        if self.kind == "write":
            return {"cells": padded(rows.cells(), count, self.pool)[:, None]}
        if self.kind == "history":
            return {
                "cells": padded(np.where((cells := rows.history()) < 0, zero, cells), count, zero)
            }
        if self.kind == "own_rows":
            places, own = column_at(self.written, given), rows.slots[:, None] == rows.slots
            is_seen = own & (rows.firsts[:, None] <= places) & (places <= rows.positions[:, None])
            return {"mask": _mask(is_seen, count, count)}
        cells, bounds = rows.seen()
        places, length = np.arange(len(cells)), self.length or max(1, len(cells))
        is_seen = (bounds[:, :1] <= places) & (places <= bounds[:, 1:])
        return {"cells": padded(cells, length, zero), "mask": _mask(is_seen, count, length)}


def _mask(is_seen: Array, rows: int, length: int) -> Array:
    mask = np.full((rows, length), _UNSEEN)
    mask[: is_seen.shape[0], : is_seen.shape[1]][is_seen] = 0
    return mask
