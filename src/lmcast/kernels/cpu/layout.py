"""Addresses inside the packed formats, as kernel expressions."""

from collections.abc import Callable
from dataclasses import dataclass

from lmcast.formats import Grouped, panels
from lmcast.formats.activations import BLOCK
from lmcast.formats.grouped import Field
from lmcast.formats.panels import LINE, PANEL
from lmcast.kernels.arithmetic import stored_type
from lmcast.kernels.expression import F32, U32, Expr
from lmcast.kernels.function import Function
from lmcast.kernels.unpack import Unpacked

# How far ahead, in bytes, a loop asks for weights: past the page at whose end the CPU's own
# prefetcher stops.
PREFETCH = 6144


def record_fields(record: Expr) -> tuple[Expr, Expr, Expr, Expr]:
    """An activation record's codes, as a pointer to bytes, its scale, and its two offsets."""
    floats = (record + BLOCK).pointing_to(F32)
    return record, floats[0], floats[1], floats[2]


def block_lines(format: Grouped) -> int:
    """The cache lines that a block and its fields take up."""
    return -(-panels.block_bytes(format) // LINE)


@dataclass(frozen=True)
class PackedBlock:
    """Where a block of a panel lies, and each field that it uses."""

    format: Grouped
    fields: dict[Field, Expr]
    lines: Expr

    @classmethod
    def find(cls, f: Function, format: Grouped, panel: Expr, block: Expr) -> "PackedBlock":
        at, fields = panel, {}
        for length, header in panels.headers(format).items():
            at = f.let("run", at + block // length * panels.run_bytes(format, length, length))
            block %= length
            for field in header:
                fields[field] = at.pointing_to(stored_type(field.element))
                at += panels.field_bytes(field)
        return cls(format, fields, f.let("lines", at))

    def prefetch_onward(self, f: Function, distance: int = PREFETCH) -> None:
        for line in range(block_lines(self.format)):
            f.prefetch(self.lines + (distance + line * LINE))

    def vector(self, first: int, lanes: int) -> Unpacked:
        return self._unpacked(lambda pointer: (pointer + first).load(lanes))

    def lane(self, lane: Expr) -> Unpacked:
        return self._unpacked(lambda pointer: pointer[lane])

    def _unpacked(self, load: Callable[[Expr], Expr]) -> Unpacked:
        return Unpacked(
            self.format,
            lambda at: load((self.lines + at).pointing_to(U32)),
            lambda field, part: load(self.fields[field] + part * PANEL * (field.every < BLOCK)),
        )
