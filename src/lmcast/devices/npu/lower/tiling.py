"""How a kernel's result lies over the tiles."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from lmcast.ir.graph import Region
from lmcast.ir.paged import Attention
from lmcast.ir.tensor import Capacity, Tensor


def rows_tensor(kernel: Region) -> Tensor:
    """One with the shape of the kernel's work. A write to the state has no rows of its own."""
    first = kernel.tensors[0]
    return first if first.rows else first.inputs[1]


@dataclass(frozen=True)
class Tiling:
    """In a pass, each of `down` × `across` tiles has `rows` × `columns` of the result."""

    down: int
    across: int
    rows: int
    columns: int
    depth: int = 0  # of a matmul's step, or the positions in one of attention's
    footprint: int = 0  # the bytes of a pass's boxes
    copies: int = 1  # of those; with two, one pass overlaps the next

    def origins(self, kernel: Region, capacity: Capacity) -> Iterator[tuple[int, int]]:
        """Each pass's first row and column."""
        result = rows_tensor(kernel)
        pitch = (
            result.width // result.inputs[1].dim(1)
            if isinstance(result.op, Attention)
            else self.columns
        )
        blocks = range(0, result.width, self.across * pitch)
        columns = [block + part for block in blocks for part in range(0, pitch, self.columns)]
        return product(range(0, capacity.of(result), self.down * self.rows), columns)
