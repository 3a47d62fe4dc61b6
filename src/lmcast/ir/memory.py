"""How tensors lie in memory, and which addresses a region needs."""

import math

from lmcast.formats import F32, Grouped, Paged, Plain
from lmcast.formats.panels import Panels
from lmcast.ir.graph import Region
from lmcast.ir.leaves import Constant
from lmcast.ir.paged import storage
from lmcast.ir.tensor import Columns, Rows, Tensor


def arguments(region: Region) -> list[Tensor]:
    """The tensors whose addresses a region's kernel gets."""
    return list(dict.fromkeys(map(argument_of, region.operands + region.outputs)))


def argument_of(tensor: Tensor) -> Tensor:
    return tensor.base if isinstance(tensor.base.op, Columns) else storage(tensor)


def panels_of(tensor: Tensor) -> Panels | None:
    """The layout of a constant matrix. Every other tensor lies row by row."""
    if isinstance(tensor.op, Constant) and len(tensor.shape) == 2:
        assert isinstance(tensor.format, Plain | Grouped)
        return Panels(tensor.format, tensor.width)
    return None


def shape_of(tensor: Tensor, rows: int = 0) -> list[int]:
    return [rows if isinstance(length, Rows) else length for length in tensor.shape]


def offset_of(tensor: Tensor) -> int:
    """How many bytes into its origin a view starts."""
    return F32.row_bytes(tensor.offset)


def size_of(tensor: Tensor, rows: int = 0) -> int:
    if panels := panels_of(tensor):
        return panels.size(tensor.dim(0))
    if isinstance(tensor.format, Paged):
        blocks, heads, cells, size = map(tensor.dim, range(4))
        return blocks * heads * tensor.format.tile_bytes(cells, size)
    assert not isinstance(tensor.format, Grouped)
    first, *others = shape_of(tensor, rows)
    return first * tensor.format.row_bytes(math.prod(others))
