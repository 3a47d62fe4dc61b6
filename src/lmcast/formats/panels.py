"""How a weight matrix lies in memory: in panels of 16 outputs, each one unbroken stream.

A vector lane is one output, so a matmul never sums across lanes. Every instruction table reads
this one layout, and takes as many lanes of a panel as its vectors hold.

A float panel is [depth][16]. An integer panel is, for each group, 16 float16 scales and then the
group's blocks of 32 weights deep. A block is 8 steps, and a step is [16 outputs][4 weights], as
a 4-way integer dot product wants them. Each bit plane of the format packs as many successive
steps as fit into one 64-byte line: in int4, steps 0 and 1 are the low and high nibbles of line 0.
"""

from dataclasses import dataclass

import numpy as np

from lmcast.formats import Array, Grouped, WeightFormat
from lmcast.formats.activations import BLOCK

PANEL = 16
STEP = 4
STEPS = BLOCK // STEP
LINE = PANEL * STEP
SCALE_BYTES = PANEL * 2

# Outputs are padded to a multiple of this, so that a tile may always be two panels wide.
PADDING = 2 * PANEL


@dataclass(frozen=True)
class Field:
    """Where some bits of a step's codes lie: `(byte >> shift) & mask`, from bit `low` up."""

    offset: int
    shift: int
    mask: int
    low: int


def fields(format: Grouped, step: int) -> list[Field]:
    """The fields that make up the codes of one step, with offsets from the start of its block."""
    found = []
    for low, width in format.planes:
        line, shift = divmod(step * width, 8)
        found.append(Field((low + line) * LINE, shift, (1 << width) - 1, low))
    return found


def block_bytes(format: Grouped) -> int:
    return format.bits * LINE


def group_bytes(format: Grouped) -> int:
    return SCALE_BYTES + format.group // BLOCK * block_bytes(format)


@dataclass(frozen=True)
class Panels:
    """The layout of a matrix with rows of `depth` weights, one row for each output."""

    format: WeightFormat
    depth: int

    @property
    def blocks(self) -> int:
        return -(-self.depth // BLOCK)

    @property
    def panel_bytes(self) -> int:
        if not isinstance(self.format, Grouped):
            return PANEL * self.format.row_bytes(self.depth)
        # The last group holds only the blocks that the depth reaches.
        groups = -(-self.depth // self.format.group)
        return groups * SCALE_BYTES + self.blocks * block_bytes(self.format)

    def size(self, outputs: int) -> int:
        return (outputs + -outputs % PADDING) // PANEL * self.panel_bytes

    def pack(self, values: Array) -> Array:
        """The bytes of some rows. Raises OverflowError if the format cannot hold them."""
        if short := -len(values) % PADDING:
            values = np.pad(values, ((0, short), (0, 0)))
        if isinstance(self.format, Grouped):
            return self._pack_codes(self.format, values)
        stored = _in_range(self.format.encode(values))
        return _by_panel(stored).copy().view(np.uint8).ravel()

    def _pack_codes(self, format: Grouped, values: Array) -> Array:
        codes, scales = format.encode(values)
        panels, groups = len(values) // PANEL, scales.shape[1]
        # The four codes of a step move together, as one 32-bit word.
        words = np.ascontiguousarray(codes).reshape(len(values), -1).view(np.uint32)
        steps = _by_panel(words).reshape(panels, -1, STEPS, PANEL)
        lines = np.zeros((panels, steps.shape[1], format.bits, PANEL), np.uint32)
        for step in range(STEPS):
            for field in fields(format, step):
                bits = (steps[:, :, step] >> field.low) & (field.mask * 0x01010101)
                lines[:, :, field.offset // LINE] |= bits << field.shift
        parts = (_by_panel(_in_range(scales)).copy(), lines.reshape(panels, groups, -1))
        stream = np.concatenate([part.view(np.uint8) for part in parts], axis=2)
        return stream.reshape(panels, -1)[:, : self.panel_bytes].ravel()


def _by_panel(rows: Array) -> Array:
    """[outputs, n] as [panels, n, 16]."""
    return rows.reshape(-1, PANEL, rows.shape[1]).transpose(0, 2, 1)


def _in_range(stored: Array) -> Array:
    if not np.isfinite(stored).all():
        raise OverflowError
    return stored
