"""The op that spreads each large value over its block, so that rounding the block loses less."""

from dataclasses import dataclass

import numpy as np

from lmcast.formats import Array
from lmcast.formats.activations import BLOCK
from lmcast.ir.ops import RowOp, require_activations
from lmcast.ir.tensor import Tensor, Type, require

# The distances between the values that each stage pairs up. In all-MiniLM-L6-v2, three stages take
# 43% off the error of int8, and five would take 44%. Stored weights depend on them, so a change
# must raise `INDEX_VERSION`.
DISTANCES = 16, 8, 4

# The factor that makes the stages a rotation.
GAIN = 0.5 ** (len(DISTANCES) / 2)


@dataclass(frozen=True)
class Hadamard(RowOp):
    """Applies a Walsh-Hadamard transform of eight points within each block of 32 columns.

    Each stage turns a pair of values into their sum and their difference. The transform keeps dot
    products, and is its own inverse. Any columns after the last whole block stay as they are.
    """

    def fusion_width(self, result: Tensor) -> int | None:
        return BLOCK

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        (x,) = inputs
        require_activations(x)
        require(len(x.shape) == 2, "x is [rows, width]")
        return x.type

    def evaluate(self, inputs: list[Array]) -> Array:
        (x,) = inputs
        blocks, rest = np.split(x, [x.shape[1] // BLOCK * BLOCK], axis=1)
        values = blocks * GAIN
        for distance in DISTANCES:
            a, b = values.reshape(-1, 2, distance).swapaxes(0, 1)
            values = np.stack([a + b, a - b], axis=1)
        return np.concatenate([values.reshape(blocks.shape), rest], axis=1)
