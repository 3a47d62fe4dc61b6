"""The int8 activations that quantised matmuls read."""

from dataclasses import dataclass

import numpy as np

from lmcast.formats.plain import Array, join_rows, split_rows

# Values that share a scale. Each doubling would about double the KL that activations add.
BLOCK = 32

# Kernels widen every weight code to an unsigned byte, in which this value stands for zero.
WEIGHT_ZERO = 128

# A block whose largest value is below this is stored as zeros, so that 127 / largest is finite.
SMALLEST = 1e-30

# `offset` is −WEIGHT_ZERO × scale × Σ codes: what takes the weights' zero point off a dot product.
RECORD = np.dtype([("codes", np.int8, BLOCK), ("scale", np.float32), ("offset", np.float32)])


@dataclass(frozen=True)
class BlockedInt8:
    """A row is a run of `RECORD`s, so no row's values depend on another's."""

    name: str = "q8"

    def encode(self, values: Array) -> Array:
        blocks = split_rows(values, BLOCK)
        largest = np.abs(blocks).max(axis=2)
        inverse = np.where(largest > SMALLEST, 127 / np.maximum(largest, SMALLEST), 0)
        records = np.empty(largest.shape, RECORD)
        records["codes"] = np.rint(blocks * inverse[..., None])
        records["scale"] = largest * np.float32(1 / 127)
        records["offset"] = offsets(records)
        return records

    def decode(self, records: Array, width: int) -> Array:
        return join_rows(records["codes"] * records["scale"][..., None], width)

    def round(self, values: Array) -> Array:
        return self.decode(self.encode(values), values.shape[1])

    def row_bytes(self, width: int) -> int:
        return -(-width // BLOCK) * RECORD.itemsize


def offsets(records: Array) -> Array:
    """What each record's `offset` must be, given its codes and scale."""
    sums = records["codes"].sum(axis=-1, dtype=np.float32)
    return np.asarray(sums * -WEIGHT_ZERO * records["scale"])


Q8 = BlockedInt8()
