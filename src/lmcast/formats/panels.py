"""How a weight matrix lies in memory: in panels of 16 outputs, each one unbroken stream.

A vector lane is one output, so a matmul never sums across lanes. Every instruction table reads
this one layout, and takes as many lanes of a panel as its vectors hold.

A float panel is [depth][16]. An integer panel is blocks of 32 weights deep, and each field of the
format, as [16], comes just before the first block that uses it. A block is 8 steps, and a step is
[16 outputs][4 weights], as a 4-way integer dot product wants them. Each bit plane of the format
packs as many successive steps as fit into one 64-byte line: in int4, steps 0 and 1 are the low and
high nibbles of line 0.
"""

import math
from dataclasses import dataclass

import numpy as np

from lmcast.formats.activations import BLOCK
from lmcast.formats.grouped import Coded, Field, Grouped
from lmcast.formats.plain import Array, Plain

PANEL = 16
STEP = 4
STEPS = BLOCK // STEP
LINE = PANEL * STEP

# Outputs are padded to a multiple of this, so that a tile may always be two panels wide.
PADDING = 2 * PANEL


@dataclass(frozen=True)
class Piece:
    """Where some bits of a step's codes lie: `(byte >> shift) & mask`, from bit `low` up."""

    offset: int
    shift: int
    mask: int
    low: int


def pieces(format: Grouped, step: int) -> list[Piece]:
    """What makes up the codes of one step, with offsets from the start of its block."""
    found = []
    for low, width in format.planes:
        line, shift = divmod(step * width, 8)
        found.append(Piece((low + line) * LINE, shift, (1 << width) - 1, low))
    return found


def parts(format: Grouped) -> int:
    """The groups in one block."""
    return max(1, BLOCK // format.group)


def field_bytes(field: Field) -> int:
    """A field that changes within a block is stored for all of its parts at once."""
    return field.element.row_bytes(PANEL * max(1, BLOCK // field.every))


def headers(format: Grouped) -> dict[int, list[Field]]:
    """The fields that come before each run of so many blocks, from the longest run to one block."""
    lengths = sorted({1, *map(_blocks, format.fields)}, reverse=True)
    return {n: [field for field in format.fields if _blocks(field) == n] for n in lengths}


def run_bytes(format: Grouped, blocks: int, longest: float = math.inf) -> int:
    """Of some blocks and their fields, but for those of runs past the `longest`."""
    fields = (field for field in format.fields if _blocks(field) <= longest)
    numbers = sum(-(-blocks // _blocks(field)) * field_bytes(field) for field in fields)
    return numbers + blocks * format.bits * LINE


def block_bytes(format: Grouped) -> int:
    """On average, with the fields."""
    longest = max(headers(format))
    return run_bytes(format, longest) // longest


def _blocks(field: Field) -> int:
    return max(1, field.every // BLOCK)


@dataclass(frozen=True)
class Panels:
    """The layout of a matrix with rows of `depth` weights, one row for each output."""

    format: Plain | Grouped
    depth: int

    @property
    def blocks(self) -> int:
        return -(-self.depth // BLOCK)

    @property
    def panel_bytes(self) -> int:
        if isinstance(self.format, Grouped):
            return run_bytes(self.format, self.blocks)
        return PANEL * self.format.row_bytes(self.depth)

    def size(self, outputs: int) -> int:
        return (outputs + -outputs % PADDING) // PANEL * self.panel_bytes

    def pack(self, encoded: Array | Coded) -> Array:
        """The bytes of some rows that are in this format."""
        if not isinstance(encoded, Coded):
            return _by_panel(_padded(encoded, self.depth)).copy().view(np.uint8).ravel()
        format, longest = encoded.format, max(headers(encoded.format))
        depth = (self.blocks + -self.blocks % longest) * BLOCK
        stream = _lines(format, _padded(encoded.codes, depth))
        for length, fields in reversed(headers(format).items()):
            shape = len(stream), depth // BLOCK // length, -1
            numbers = (_padded(encoded.fields[f.name], depth // f.every) for f in fields)
            header = [_by_panel(each).copy().view(np.uint8).reshape(shape) for each in numbers]
            stream = np.concatenate([*header, stream.reshape(shape)], axis=2)
        return stream.reshape(len(stream), -1)[:, : self.panel_bytes].ravel()


def _lines(format: Grouped, codes: Array) -> Array:
    """Bytes, as [panels, blocks, bits, LINE]."""
    # The four codes of a step move together, as one 32-bit word.
    words = np.ascontiguousarray(codes).view(np.uint32)
    steps = _by_panel(words).reshape(len(codes) // PANEL, -1, STEPS, PANEL)
    lines = np.zeros((*steps.shape[:2], format.bits, PANEL), np.uint32)
    for step in range(STEPS):
        for piece in pieces(format, step):
            bits = (steps[:, :, step] >> piece.low) & (piece.mask * 0x01010101)
            lines[:, :, piece.offset // LINE] |= bits << piece.shift
    return lines.view(np.uint8)


def _padded(rows: Array, width: int) -> Array:
    short = -len(rows) % PADDING, width - rows.shape[1]
    return np.pad(rows, [(0, count) for count in short]) if any(short) else rows


def _by_panel(rows: Array) -> Array:
    """[outputs, n] as [panels, n, 16]."""
    return rows.reshape(-1, PANEL, rows.shape[1]).transpose(0, 2, 1)
