"""A conformance case, and the leaves from which its graph is built."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from lmcast.formats import F32, I32, Array, Paged, Stored, WeightFormat, weight_format
from lmcast.formats.arithmetic import UNSTATED, Arithmetic
from lmcast.formats.paged import ELEMENTS
from lmcast.ir import ops
from lmcast.ir.leaves import BlockTable, Constant, Input, State
from lmcast.ir.paged import CacheWrite
from lmcast.ir.samples import Draw, ordinary
from lmcast.ir.tensor import Capacity, Columns, Rows, Tensor, Type


class Step(NamedTuple):
    """One call: its runs of (slot, positions), its wanted rows, and how its inputs are drawn."""

    runs: Sequence[tuple[int, range]]
    wanted: int
    draw: Draw = ordinary
    given: Mapping[str, Array] = {}  # the inputs that are not drawn

    @classmethod
    def of(cls, rows: int, draw: Draw = ordinary) -> "Step":
        """Return a step on the first rows of one sequence, all of them wanted."""
        return cls([(0, range(rows))], rows, draw)

    @property
    def counts(self) -> Capacity:
        return Capacity(sum(len(run) for _, run in self.runs), self.wanted)


@dataclass(frozen=True)
class Case:
    """Some variants of an op, which are compiled together and run on the same steps.

    A variant that overflows its cache also has an `exact` result, with a float32 cache. Only the
    interpreter computes that.
    """

    variants: Mapping[str, Tensor]
    steps: Sequence[Step]
    int8_activations: bool = False
    exact: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def capacity(self) -> Capacity:
        counts = [step.counts for step in self.steps]
        return Capacity(max(c.rows for c in counts), max(c.wanted for c in counts))


class LeafFactory:
    """Makes inputs, constants and state for the cases' graphs, each with a unique name.

    The usual formats of weights and of the `cache` are those that a device's `arithmetic` has.
    """

    def __init__(self, arithmetic: Arithmetic = UNSTATED) -> None:
        self.random, self._numbers, self._arithmetic = np.random.default_rng(0), count(), arithmetic
        self.cache = ELEMENTS[arithmetic.cache or "f16"]
        self.positions, self.slots = self.column("positions"), self.column("slots")

    def column(self, name: str = "", *inner: int, rows: Rows = Rows.ALL) -> Tensor:
        """Return an input of integers, which by default has one for each row."""
        return Input(name or f"column{next(self._numbers)}", Type((rows, *inner), I32))()

    def rows(self, *inner: int, rows: Rows = Rows.ALL) -> Tensor:
        """Return an input of float32 rows."""
        return Input(f"rows{next(self._numbers)}", Type((rows, *inner)))()

    def view(self, *inner: int) -> Tensor:
        """Return a view of an op's result, from an offset that no SIMD vector is aligned to."""
        width = int(np.prod(inner))
        whole = ops.Add()(self.rows(width + 8), self.constant(width + 8))
        return Columns(3, width)(whole).reshape(*inner)

    def constant(self, *shape: int, values: object = None) -> Tensor:
        """Return a float32 constant with the given values, or else with random ones."""
        drawn = self.random.standard_normal(shape) if values is None else np.asarray(values)
        return self.stored(Stored.of(drawn), F32)

    def format(self, name: str) -> WeightFormat:
        """Return the weight format of this name, or the nearest one that the device takes."""
        format = weight_format(name)
        assert format
        return self._arithmetic.nearest(format)

    def stored(self, values: Stored, format: WeightFormat) -> Tensor:
        """Return a constant. A static scale for a matrix's input just holds ordinary rows."""
        name, largest = f"constant{next(self._numbers)}", self._arithmetic.largest_code
        has_scale = self._arithmetic.is_static and len(values.shape) == 2
        scale = float(np.float32(8 / largest)) if largest and has_scale else None
        return Constant(name, Type(values.shape, format), values, scale)()

    def table(
        self, block_size: int, length: int, window: int | None = None, slots: int = 2
    ) -> Tensor:
        """Return a block table with `length` blocks a slot. With a `window` it is a ring."""
        kind: Any = "pages" if window is None else "window" if block_size > 1 else "convolution"
        name, type = f"tables{next(self._numbers)}", Type((slots, length), I32)
        return BlockTable(name, type, kind, slots * length, block_size, window)()

    def written(self, x: Tensor, format: Paged, table: Tensor, kind: type[State] = State) -> Tensor:
        """Return new state, after the rows of `x` have been written to it."""
        assert isinstance(table.op, BlockTable)
        shape = table.op.blocks, x.dim(1), table.op.block_size, x.dim(2)
        state = kind(f"cache{next(self._numbers)}", Type(shape, format))()
        return CacheWrite()(state, x, self.positions, self.slots, table)
