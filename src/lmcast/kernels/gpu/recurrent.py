"""The GPU's kernels for recurrent state. A work-item keeps its share of the state in registers.

Every work-group goes through all of a step's rows in order. It loads a sequence's state at its
first row, and stores it after the last that is no draft.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

from lmcast.ir.paged import StateOp
from lmcast.ir.recurrent import Column, RecurrentConvolve, Scan
from lmcast.ir.tensor import Tensor
from lmcast.kernels.arithmetic import maximum, minimum
from lmcast.kernels.gpu.cluster import finish
from lmcast.kernels.gpu.group import ALL_ROWS, KernelSpec, WorkGroup, power_of_two_below
from lmcast.kernels.language.expression import F32, I64, Expr, where

# A scan gives each work-item about this many of a head's numbers.
_NUMBERS = 8


@contextmanager
def _each_row(
    g: WorkGroup,
    tensor: Tensor,
    numbers: Sequence[Expr],
    place: Callable[[int], tuple[Expr, Expr]],
) -> Iterator[Expr]:
    """Open the loop over the rows, in which the variables `numbers` hold the sequence's state.

    `place` gives a variable's index in a block of the state, and whether it has one at all.
    """
    (positions, slots, tables), (state,) = StateOp.addresses(tensor), StateOp.states(tensor)
    blocks = g.address(state).pointing_to(F32)
    with g.loop("row", 0, g.rows) as row:
        slot, position = g.index(slots, row), g.index(positions, row)
        table = g.address(tables) + slot * tables.width

        def is_edge(other: Expr) -> Expr:
            """Return whether a neighbouring row is another sequence's, or does not exist."""
            clamped = g.let("neighbour", minimum(maximum(other, 0), g.rows - 1))
            other_slot = g.index(slots, clamped)
            return clamped.equals(row) | (other_slot < slot) | (other_slot > slot)

        with g.when(is_edge(row - 1)):
            for index, number in enumerate(numbers):
                at, exists = place(index)
                g.set(number, 0.0)
                with g.when(exists & (position > 0)):
                    g.set(number, blocks[table[int(Column.READ)].to(I64) * state.width + at])
        yield row
        first_draft = g.let("first_draft", table[int(Column.FIRST_DRAFT)].to(I64))
        is_last = is_edge(row + 1) | (position + 1).equals(first_draft)
        with g.when(is_last & (position < first_draft)):
            for index, number in enumerate(numbers):
                at, exists = place(index)
                with g.when(exists):
                    g.set(blocks[table[int(Column.WRITE)].to(I64) * state.width + at], number)


def convolve_kernel(spec: KernelSpec) -> WorkGroup:
    """Return the kernel for a `RecurrentConvolve` and the pointwise ops that follow it."""
    tensor = spec.region.tensors[0]
    operands, width = RecurrentConvolve.operands(tensor), tensor.width
    g = WorkGroup("convolve", spec, -(-width // spec.table.group_size), ALL_ROWS)
    column = g.let("column", g.x * g.size + g.item)
    with g.when(column >= width):
        g.returns()
    taps = [g.let("tap", g.row(tap, 0)[column]) for tap in operands.taps]
    history = [g.let("earlier", F32(0.0)) for _ in taps[1:]]
    with _each_row(g, tensor, history, lambda i: (column + i * width, column < width)) as row:
        inputs = [*history, g.let("newest", g.row(operands.x, row)[column])]
        total = g.let("total", reduce(operator.add, map(operator.mul, inputs, taps)))
        finish(g, spec.region, {tensor: total}, row, column)
        for earlier, later in zip(history, inputs[1:], strict=True):
            g.set(earlier, later)
    return g


def scan_kernel(spec: KernelSpec) -> WorkGroup:
    """Return the kernel for a `Scan`, in which a team takes one column of one head's matrix.

    The state is stored as [head][column][key], so that a team reads adjacent numbers.
    """
    (tensor,) = spec.region.tensors
    op, operands = tensor.op, Scan.operands(tensor)
    assert isinstance(op, Scan)
    size, key_size = spec.table.group_size, operands.keys.dim(2)
    team = min(size, power_of_two_below(max(1, key_size // _NUMBERS)))
    g = WorkGroup("scan", spec, -(-tensor.width * team // size), ALL_ROWS)
    wanted, member = g.x * (size // team) + g.item // team, g.let("member", g.item % team)
    column, is_live = g.let("column", minimum(wanted, tensor.width - 1)), wanted < tensor.width
    head = g.let("head", column // tensor.dim(2))
    start = g.let("start", head // (tensor.dim(1) // operands.keys.dim(1)) * key_size)
    numbers = [g.let("number", F32(0.0)) for _ in range(0, key_size, team)]

    def place(index: int) -> tuple[Expr, Expr]:
        key = member + index * team
        return column * key_size + key, is_live & (key < key_size)

    def share(x: Tensor, row: Expr) -> list[Expr]:
        """Load this work-item's part of a row's key or query, with zeros past its end."""
        vector, keys = g.row(x, row) + start, (member + k for k in range(0, key_size, team))
        if key_size % team == 0:
            return [g.let("value", vector[key]) for key in keys]
        found = (where(k < key_size, vector[minimum(k, key_size - 1)], 0.0) for k in keys)
        return [g.let("value", value) for value in found]

    def recall(vector: list[Expr]) -> Expr:
        partial = reduce(operator.add, map(operator.mul, numbers, vector))
        return g.reduce("recalled", partial, operator.add, team)

    with _each_row(g, tensor, numbers, place) as row:
        key, query = share(operands.keys, row), share(operands.queries, row)
        decay, strength = (
            g.let("gate", g.row(x, row)[head]) for x in (operands.decays, operands.strengths)
        )
        value = g.let("value", g.row(operands.values, row)[column])
        if op.is_delta:
            value = value - recall(key) * decay
        change = g.let("change", value * strength)
        for number, factor in zip(numbers, key, strict=True):
            g.set(number, number * decay + factor * change)
        result = recall(query)
        with g.when(is_live & member.equals(0)):
            g.set(g.row(tensor, row)[column], result)
    return g
