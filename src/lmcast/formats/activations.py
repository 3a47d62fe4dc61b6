"""The int8 activations that quantised matmuls read."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lmcast.formats.plain import Array, join_rows, split_rows

# Values that share a scale. Each doubling would about double the KL that activations add.
BLOCK = 32

# Kernels widen every weight code to an unsigned byte, in which this value stands for zero.
WEIGHT_ZERO = 128

# A block whose largest value is below this is stored as zeros, so that 127 / largest is finite.
SMALLEST = 1e-30

_FIELDS: list[Any] = [("codes", np.int8, BLOCK), ("scale", np.float32), ("offset", np.float32)]


@dataclass(frozen=True)
class BlockedInt8:
    """A row is a run of records, so no row's values depend on another's.

    A record's `offset` is −WEIGHT_ZERO × scale × Σ codes: what takes the weights' zero point off a
    dot product. Weights in groups of 16 need `halves`, which adds the `first` half's own offset.
    """

    halves: bool = False

    @property
    def name(self) -> str:
        return "q8" + "h" * self.halves

    @property
    def record(self) -> np.dtype[Any]:
        return np.dtype(_FIELDS + [("first", np.float32)] * self.halves)

    def encode(self, values: Array) -> Array:
        blocks = split_rows(values, BLOCK)
        largest = np.abs(blocks).max(axis=2)
        inverse = np.where(largest > SMALLEST, 127 / np.maximum(largest, SMALLEST), 0)
        records = np.empty(largest.shape, self.record)
        records["codes"] = np.rint(blocks * inverse[..., None])
        records["scale"] = largest * np.float32(1 / 127)
        for name, offsets in self.offsets(records).items():
            records[name] = offsets
        return records

    def decode(self, records: Array, width: int) -> Array:
        return join_rows(records["codes"] * records["scale"][..., None], width)

    def round(self, values: Array) -> Array:
        return self.decode(self.encode(values), values.shape[1])

    def row_bytes(self, width: int) -> int:
        return -(-width // BLOCK) * self.record.itemsize

    def offsets(self, records: Array) -> dict[str, Array]:
        """What each record's offsets must be, given its codes and scale."""
        counts = {"offset": BLOCK} | ({"first": BLOCK // 2} if self.halves else {})
        sums = {k: records["codes"][..., :n].sum(-1, dtype=np.float32) for k, n in counts.items()}
        return {name: total * -WEIGHT_ZERO * records["scale"] for name, total in sums.items()}


Q8 = BlockedInt8()
