"""The launches that a rank's host runs: the ops of `ir.ranks`."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from lmcast.bundle.manifest import HOST, LaunchEntry
from lmcast.devices.cpu.session import Interposed, Session
from lmcast.formats import Array
from lmcast.ir import ranks
from lmcast.ir.tensor import label_of
from lmcast.runtime.ranks.team import Team

_OPS = {label_of(k): k for k in (ranks.AllSum, ranks.Join, ranks.Merge, ranks.Within, ranks.Deal)}


def host_calls(session: Session, team: Team) -> list[dict[int, Interposed]]:
    manifest, collectives = session.manifest, _Collectives(team)

    def call(program: int, launch: LaunchEntry) -> Interposed:
        (entry,) = launch.ops
        op = _OPS[entry.op](**entry.attributes)
        result, *inputs = (session.view(name, program) for name in (entry.output, *entry.inputs))
        prepared = cache(partial(collectives.prepare, op, inputs, result))
        if launch.rows == "wanted":
            return lambda rows, wanted: prepared(wanted)() if wanted else None
        return lambda rows, wanted: prepared(rows)()

    return [
        {
            index: call(program, launch)
            for index, launch in enumerate(manifest.launches[entry.launches])
            if launch.device == HOST
        }
        for program, entry in enumerate(manifest.programs)
    ]


class _Collectives:
    """Each call's views are made once for each number of rows, since Python is slow in a step."""

    def __init__(self, team: Team) -> None:
        self._team, self._room = team, np.empty(0, np.float32)

    def prepare(
        self, op: ranks.HostOp, inputs: list[Array], result: Array, rows: int
    ) -> Callable[[], object]:
        x = inputs[0][:rows]
        match op:
            case ranks.AllSum() if op.is_scattered(self._team.size, x.nbytes):
                return self._scattered_sum(x.reshape(-1), result[:rows].reshape(-1))
            case ranks.AllSum():
                return self._sum(x.reshape(-1), result[:rows].reshape(-1))
            case ranks.Join():
                return partial(self._join, op, x, result)
            case ranks.Merge():
                return partial(self._merge, op, x, result[:rows])
        operands = [each[:rows] if each.ndim == 1 else each for each in inputs]
        target = result[:rows] if result.ndim == 1 else result
        return lambda: np.copyto(target, op.evaluate(operands))

    def _sum(self, x: Array, result: Array) -> Callable[[], None]:
        wait, gather, terms = self._team.wait, self._team.comm.Iallgather, self._for_each(x.size)
        add = _adder(terms, result)

        def run() -> None:
            wait(gather(x, terms))
            add()

        return run

    def _scattered_sum(self, x: Array, result: Array) -> Callable[[], None]:
        """Each rank sums one piece, and sends that to all."""
        team, pieces = self._team, np.array_split(result, self._team.size)
        counts, own = list(map(len, pieces)), pieces[team.rank]
        terms = self._for_each(len(own))
        add = _adder(terms, total := terms[0])

        def run() -> None:
            team.wait(team.comm.Ialltoallv([x, counts], [terms, [len(own)] * team.size]))
            add()
            team.wait(team.comm.Iallgatherv(total, [result, counts]))

        return run

    def _join(self, op: ranks.Join, x: Array, result: Array) -> None:
        for row, values in enumerate(x):
            target = [result[row], op.widths] if op.is_first else None
            self._team.wait(self._team.comm.Igatherv(values, target))

    def _merge(self, op: ranks.Merge, x: Array, result: Array) -> None:
        own = np.ascontiguousarray(x[..., -2:])
        everyones = self._for_each(own.size).reshape(-1, *own.shape)
        self._team.wait(self._team.comm.Iallgather(own, everyones))
        result[:] = op.share(x, everyones)

    def _for_each(self, size: int) -> Array:
        """Room for so many floats from each rank. Every collective uses the same."""
        if (needed := self._team.size * size) > self._room.size:
            self._room = np.empty(2 * needed, np.float32)
        return self._room[:needed].reshape(self._team.size, size)


def _adder(terms: Array, result: Array) -> Callable[[], None]:
    first, second, *others = terms

    def add() -> None:
        np.add(first, second, result)
        for term in others:
            np.add(result, term, result)

    return add
