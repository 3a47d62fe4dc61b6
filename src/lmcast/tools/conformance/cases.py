"""Small graphs for every kind of op. No width fits a vector, and many operands are views."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np

from lmcast.formats import F16, F32, I8, I32, Paged, Plain, Stored, weight_format
from lmcast.formats.levels import CODEBOOKS
from lmcast.ir import ops
from lmcast.ir.leaves import BlockTable, Constant, Input, State, Transient
from lmcast.ir.paged import Attention, CacheWrite, Convolve
from lmcast.ir.tensor import Columns, Rows, Tensor, Type

# For each step, its runs of (slot, positions) and its wanted rows.
Steps = list[tuple[list[tuple[int, range]], int]]

MOST_ROWS = 70

_SEQUENCES: Steps = [
    ([(0, range(70))], 11),
    ([(0, range(70, 71)), (1, range(2))], 0),
    ([(1, range(2, 3))], 1),
    ([(1, range(3, 40)), (0, range(71, 101))], 67),
    ([(0, range(101, 170))], 2),
]
_PICTURES: Steps = [([(0, range(70))], 1), ([(0, range(9))], 1)]

# Between them they have every kind of field, of code and of group.
_FORMATS = (
    *("f32", "f16", "bf16", "int8", "int4", "int6g16k", "int5km", "int3g64z-f32"),
    *(f"{name}4g128" for name in CODEBOOKS),
)


@dataclass(frozen=True)
class Case:
    variants: dict[str, Tensor]
    steps: Steps = field(default_factory=_SEQUENCES.copy)


class Operands:
    def __init__(self) -> None:
        self._random, self._numbers = np.random.default_rng(0), count()
        self.positions, self.slots = self.column("positions"), self.column("slots")

    def column(self, name: str = "", *inner: int, rows: Rows = Rows.ALL) -> Tensor:
        return Input(name or f"column{next(self._numbers)}", Type((rows, *inner), I32))()

    def rows(self, *inner: int) -> Tensor:
        return Input(f"rows{next(self._numbers)}", Type((Rows.ALL, *inner)))()

    def view(self, *inner: int) -> Tensor:
        """Of an op's result, from an offset that no vector is aligned to."""
        width = int(np.prod(inner))
        whole = ops.Add()(self.rows(width + 8), self.constant(width + 8))
        return Columns(3, width)(whole).reshape(*inner)

    def constant(self, *shape: int, format: str = "f32", values: object = None) -> Tensor:
        drawn = self._random.standard_normal(shape) if values is None else np.asarray(values)
        type = Type(shape, weight_format(format) or F32)
        return Constant(f"constant{next(self._numbers)}", type, Stored.of(drawn))()

    def table(self, cells: int, length: int, reach: int | None = None) -> Tensor:
        kind: Any = "pages" if reach is None else "window" if cells > 1 else "convolution"
        name, type = f"tables{next(self._numbers)}", Type((2, length), I32)
        return BlockTable(name, type, kind, 2 * length, cells, reach)()

    def written(
        self, x: Tensor, format: Paged, table: Tensor, cells: int, kind: type[State] = State
    ) -> Tensor:
        shape = table.dim(0) * table.width, x.dim(1), cells, x.dim(2)
        state = kind(f"cache{next(self._numbers)}", Type(shape, format))()
        return CacheWrite()(state, x, self.positions, self.slots, table)

    def attention(
        self,
        size: int,
        element: Plain,
        window: int | None,
        *sight: Tensor,
        kind: type[State] = State,
    ) -> Tensor:
        table = self.table(32, 5, window) if window else self.table(32, 6)
        caches = (
            self.written(self.view(2, size), Paged(element, t), table, 32, kind)
            for t in (True, False)
        )
        columns = *(sight or [self.positions]), self.slots, table
        return Attention(size**-0.5, window)(self.rows(6, size), *caches, *columns)


def cases() -> Iterator[tuple[str, Case]]:
    """By the kind of op."""
    o = Operands()

    def case(**variants: Tensor) -> tuple[str, Case]:
        return next(iter(variants.values())).op.label, Case(variants)

    for op in (ops.Add(), ops.Mul()):
        yield case(
            plain=op(o.rows(64), o.rows(64)),
            vector=op(o.rows(131), o.constant(131)),
            views=op(o.view(3, 7), o.view(3, 7)),
            narrow=op(o.rows(1), o.view(1)),
        )
    for unary in (
        ops.Silu(),
        ops.Gelu(),
        ops.GeluTanh(),
        ops.Scale(-0.3),
        ops.SoftCap(1.5),
        ops.Centre(),
    ):
        yield case(plain=unary(o.rows(131)), view=unary(o.view(19)))
    low, high = (o.constant(37, values=np.full(37, end)) for end in (-0.5, 1))
    yield case(view=ops.Clamp()(o.view(37), low, high))
    norm = ops.RmsNorm(0.01)
    yield case(row=norm(o.rows(301), o.constant(301)), heads=norm(o.view(3, 21), o.constant(21)))
    yield case(view=ops.Mean()(o.view(3, 19)))
    yield case(view=ops.Reorder()(o.view(37), o.constant(37, values=np.arange(37) * 5 % 37)))
    yield case(**{f: ops.Embed()(o.constant(45, 300, format=f), o.column()) for f in _FORMATS})
    yield case(
        view=ops.Select()(o.view(19), o.column(rows=Rows.WANTED)),
        several=ops.Select()(o.rows(7), o.column("", 3, rows=Rows.WANTED)),
    )
    yield case(mixed=ops.Choose()(o.column(), o.constant(19), o.view(19), o.rows(19)))
    speeds = o.constant(5, values=0.3 ** np.arange(5))
    yield case(
        vector=ops.Angles(1.2)(o.column(), speeds),
        rows=ops.Angles()(o.column(), ops.Choose()(o.column(), speeds, speeds)),
    )
    yield case(
        whole=ops.Rope()(o.rows(3, 10), o.rows(10)), part=ops.Rope(3)(o.view(2, 13), o.view(6))
    )
    yield case(
        **{
            f: ops.Adapt(2, 5)(o.view(37), o.constant(32, 37, format=f), o.column())
            for f in _FORMATS[:2]
        }
    )

    x, whole = o.rows(301), o.rows(64)
    gate, up = (ops.Matmul()(whole, o.constant(72, 64, format=f)) for f in ("int4", "int8"))
    yield case(
        **{f: ops.Matmul()(x, o.constant(75, 301, format=f)) for f in _FORMATS},
        gated=ops.Add()(ops.Mul()(ops.Silu()(gate), up), o.view(72)),
    )
    yield case(
        pages=o.attention(20, F32, None),
        window=o.attention(64, F16, 37),
        int8=o.attention(40, I8, None),
        firsts=o.attention(7, F32, None, o.column(), o.positions),
    )
    tower = o.attention(12, F16, None, o.column("lasts"), kind=Transient)
    yield "attention in a tower", Case({"own": tower}, _PICTURES)
    table = o.table(1, 73, 4)
    history = o.written(o.view(3, 4), Paged(F32), table, 1)
    yield case(
        ring=Convolve()(history, *(o.constant(12) for _ in range(4)), o.positions, o.slots, table)
    )
