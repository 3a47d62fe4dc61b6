"""Encodes a plan's constants, a slab at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lmcast.devices.cpu.plan import Plan, panels_of
from lmcast.errors import SourceError
from lmcast.formats import Array
from lmcast.ir.leaves import Constant, slabs
from lmcast.ir.tensor import Tensor


@dataclass(frozen=True)
class Slab:
    """Some rows of a constant, and their offset in the weights."""

    tensor: Tensor
    rows: slice
    offset: int

    def encode(self) -> Array:
        constant = self.tensor.op
        assert isinstance(constant, Constant)
        values = constant.read(self.rows)
        if not np.isfinite(values).all():
            raise SourceError(f"{constant.name} holds NaN or infinity; the checkpoint is damaged")
        panels = panels_of(self.tensor)
        try:
            return panels.pack(values) if panels else np.ascontiguousarray(values).view(np.uint8)
        except OverflowError:
            raise SourceError(
                f"{constant.name} holds {np.abs(values).max():g}, which is too large for "
                f"{self.tensor.format.name}; use --quant bf16 or f32"
            ) from None


def slabs_of(tensor: Tensor, offset: int = 0) -> Iterator[Slab]:
    panels = panels_of(tensor)
    for rows in slabs(tensor):
        yield Slab(tensor, rows, offset + (panels.size(rows.start) if panels else rows.start * 4))


def all_slabs(plan: Plan) -> list[Slab]:
    constants = ((t, place) for t, place in plan.places.items() if isinstance(t.op, Constant))
    return [slab for tensor, place in constants for slab in slabs_of(tensor, place.offset)]
