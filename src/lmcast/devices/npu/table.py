"""The state table, which the host fills before each run. Through it one stream serves every token.

It opens with two entries for each list: where in the table the list starts, and how often a loop
over it turns. The lists follow. They hold the numbers of rows of DRAM, and −1 for no row.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lmcast.devices.addresses import Addressing, padded
from lmcast.formats import Array


@dataclass(frozen=True)
class Listing:
    """For `rows` rows from `first`: the rows that they pick, or the cells that they use."""

    kind: Literal["pick", "write", "history", "attention"]
    source: str | Addressing  # a column, or the way to some state
    rows: int
    first: int = 0
    step: int = 1  # the cells that one turn of attention's loop takes

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> "Listing":
        source = fields["source"]
        return cls(
            **{**fields, "source": source if isinstance(source, str) else Addressing(**source)}
        )

    def numbers(self, inputs: Mapping[str, Array]) -> tuple[Array, Array]:
        """The list and, for attention, the first and the last place in it that each row sees."""
        bounds = np.zeros((0, 2), np.float32)
        if isinstance(self.source, str):
            return padded(inputs[self.source], self.rows, -1), bounds
        rows = self.source.rows(inputs, slice(self.first, self.first + self.rows))
        if self.kind == "write":
            return padded(rows.cells(), self.rows, -1), bounds
        if self.kind == "history":  # tap by tap
            return padded(rows.history(), self.rows, -1).T.ravel(), bounds
        cells, seen = rows.seen()
        length = max(1, -(-len(cells) // self.step)) * self.step
        return padded(cells, length, -1), padded(seen, self.rows, -1).astype(np.float32)


def fill(listings: Sequence[Listing], inputs: Mapping[str, Array]) -> tuple[Array, Array]:
    """The table, and all the bounds, one below another."""
    made = [listing.numbers(inputs) for listing in listings]
    entries, start = list[int](), 2 * len(listings)
    for listing, (numbers, _) in zip(listings, made, strict=True):
        entries += start, len(numbers) // listing.step
        start += len(numbers)
    table = np.concatenate([np.array(entries, int), *(numbers for numbers, _ in made)])
    return table.astype(np.int32), np.concatenate([np.zeros((0, 2), "f4"), *(b for _, b in made)])
