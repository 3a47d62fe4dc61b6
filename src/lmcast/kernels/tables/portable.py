"""128-bit vectors in plain C, for any CPU that the compiler knows."""

from lmcast.kernels.tables.dot import PairDot
from lmcast.kernels.tables.table import Table, Tile

PORTABLE = Table(
    name="portable",
    lanes=4,
    registers=16,
    dot=PairDot(),
    integer_tile=Tile(rows=2, panels=1),
    float_tile=Tile(rows=2, panels=1),
)
