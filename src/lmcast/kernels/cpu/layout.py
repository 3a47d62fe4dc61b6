"""Addresses inside the packed formats, as kernel expressions."""

from lmcast.formats import Grouped, panels
from lmcast.formats.activations import BLOCK
from lmcast.kernels.expression import F32, U16, Expr
from lmcast.kernels.function import Function

# How far ahead, in bytes, a loop asks for weights: past the page at whose end the CPU's own
# prefetcher stops.
PREFETCH = 6144


def record_fields(record: Expr) -> tuple[Expr, Expr, Expr]:
    """An activation record's codes, as a pointer to bytes, and its scale and its offset."""
    floats = (record + BLOCK).pointing_to(F32)
    return record, floats[0], floats[1]


def group_offset(format: Grouped, block: Expr) -> Expr:
    """Where in its panel the group that holds a block starts."""
    return block // (format.group // BLOCK) * panels.group_bytes(format)


def block_address(f: Function, format: Grouped, panel: Expr, block: Expr) -> tuple[Expr, Expr]:
    """Pointers to the scales that a block of a panel uses, and to the block's lines."""
    group = f.let("group", panel + group_offset(format, block))
    lines = group + panels.SCALE_BYTES
    if format.group > BLOCK:
        lines += block % (format.group // BLOCK) * panels.block_bytes(format)
    return group.pointing_to(U16), f.let("lines", lines)
