"""Addresses inside the packed formats, as kernel expressions."""

from lmcast.formats import Grouped, panels
from lmcast.formats.activations import BLOCK
from lmcast.kernels.expression import F32, U16, Expr
from lmcast.kernels.function import Function


def record_fields(record: Expr) -> tuple[Expr, Expr, Expr]:
    """An activation record's codes, as a pointer to bytes, and its scale and its offset."""
    floats = (record + BLOCK).pointing_to(F32)
    return record, floats[0], floats[1]


def block_address(f: Function, format: Grouped, panel: Expr, block: Expr) -> tuple[Expr, Expr]:
    """Pointers to the scales that a block of a panel uses, and to the block's lines."""
    blocks = format.group // BLOCK
    group = f.let("group", panel + block // blocks * panels.group_bytes(format))
    lines = group + panels.SCALE_BYTES
    if blocks > 1:
        lines += block % blocks * panels.block_bytes(format)
    return group.pointing_to(U16), f.let("lines", lines)
