"""The part of a row on which a work-group runs row ops."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from lmcast.ir.tensor import Tensor
from lmcast.kernels.arithmetic import minimum
from lmcast.kernels.gpu.group import WorkGroup
from lmcast.kernels.gpu.pointer import Pointer
from lmcast.kernels.language.expression import F32, Expr, Operand


@dataclass(frozen=True)
class Strip:
    """Strip number `index` of row `g.y`, with `size` columns, or the whole row if that is None.

    A strip's size is a multiple of every op's fusion width, which the methods call a `unit`.
    """

    g: WorkGroup
    index: Operand = 0
    size: int | None = None

    def row(self, tensor: Tensor) -> Pointer:
        """Return a pointer to the start of the whole row of a tensor."""
        return self.g.row(tensor, self.g.y)

    @contextmanager
    def each(self, name: str, width: int, unit: int = 1, tasks: int = 1) -> Iterator[Expr]:
        """Divide the strip's tasks among the work-items. Each unit of a row has so many `tasks`."""
        count, total = self._counts(width, unit)
        with self.g.shared_loop(name, count * tasks) as index:
            index = self.g.let(name, index + self.index * (count * tasks)) if self.size else index
            with self.g.when(index < total * tasks) if total % count else nullcontext():
                yield index

    @contextmanager
    def teams(self, width: int, unit: int, team: int) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Give each of the strip's units to a team of work-items, which may then `reduce`.

        It yields the unit, the work-item's place in its team, and whether the team may store. A
        team with no unit repeats the last one, because all must reach the barriers.
        """
        g, (count, total) = self.g, self._counts(width, unit)
        with g.turns(-(-count * team // g.size)) as turn:
            place = g.let("place", g.item // team + turn * (g.size // team))
            index = place + self.index * count
            is_live = (place < count) & (index < total)
            yield g.let("unit", minimum(index, total - 1)), g.item % team, is_live

    def _counts(self, width: int, unit: int) -> tuple[int, int]:
        """Return the units in a strip, and those in the row."""
        return -(-(self.size or width) // unit), -(-width // unit)

    def sum_of(self, count: int, term: Callable[[Expr], Expr], member: Expr, team: int) -> Expr:
        """Return this work-item's share of a sum of so many terms, which its team divides."""
        g, total = self.g, self.g.let("total", F32(0.0))
        g.unroll(4)
        with g.loop("i", member, count, team) as i:
            g.set(total, total + term(i))
        return total


def by_column(value: Callable[[Strip, Tensor, Expr], Expr]) -> Callable[[Strip, Tensor], None]:
    """Turn a function that gives one column of an op's result into one that stores the strip."""

    def emit(s: Strip, tensor: Tensor) -> None:
        with s.each("column", tensor.width) as column:
            s.g.set(s.row(tensor)[column], value(s, tensor, column))

    return emit
