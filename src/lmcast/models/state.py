"""The state that layers declare, and the tables through which a step's rows find it."""

from dataclasses import dataclass
from typing import Literal

from lmcast.errors import SourceError
from lmcast.formats import I32, Paged, Plain
from lmcast.ir.leaves import BlockTable, Input, Regimes, State
from lmcast.ir.paged import CacheWrite
from lmcast.ir.tensor import Rows, Tensor, Type

# Positions in a block of the KV cache: two of the widest vectors, or a cache line of float16.
CELLS = 32


@dataclass(frozen=True)
class Limits:
    """What the state must have room for."""

    kv: Plain
    context: int
    sequences: int
    rows: int  # in the largest step
    kv_tokens: int  # positions in the pool of pages, over all sequences


class Addresses:
    """The columns that place each row, and one block table for each kind of state."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.positions = Input("positions", Type((Rows.ALL,), I32))()
        self.slots = Input("slots", Type((Rows.ALL,), I32))()
        self._tables: dict[str, Tensor] = {}
        self._regimes: Tensor | None = None

    def pages(self) -> Tensor:
        length, blocks = (-(-n // CELLS) for n in (self.limits.context, self.limits.kv_tokens))
        type = Type((self.limits.sequences, length), I32)
        return self._tables.setdefault(
            "tables", BlockTable("tables", type, "pages", blocks, CELLS)()
        )

    def ring(self, kind: Literal["window", "convolution"], reach: int, cells: int) -> Tensor:
        """A step writes all its rows before the first of them reads, so the ring holds both."""
        limits, name = self.limits, f"tables.{kind}_{reach}"
        length = -(-min(reach - 1 + limits.rows, max(limits.context, reach)) // cells)
        type = Type((limits.sequences, length), I32)
        table = BlockTable(name, type, kind, limits.sequences * length, cells, reach)
        return self._tables.setdefault(name, table())

    def write(self, name: str, x: Tensor, format: Paged, tables: Tensor) -> Tensor:
        """Declare some state, and give it as it is once the heads of `x` are in it."""
        table = tables.op
        assert isinstance(table, BlockTable)
        state = State(name, Type((table.blocks, x.dim(1), table.cells, x.dim(2)), format))()
        return CacheWrite()(state, x, self.positions, self.slots, tables)

    def regimes(self, length: int) -> Tensor:
        op = Regimes("regimes", Type((Rows.ALL,), I32), length)
        self._regimes = self._regimes or op()
        if self._regimes.op != op:
            raise SourceError("in config.json, the layers switch to LongRoPE at different lengths")
        return self._regimes
