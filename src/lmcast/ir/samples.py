"""Draws random but valid inputs, on which to compare a kernel or a device with the interpreter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from lmcast.formats import Array
from lmcast.ir.attention import ScaleByPosition
from lmcast.ir.experts import ExpertMatmul, Pick
from lmcast.ir.graph import Graph, Region, computed
from lmcast.ir.interpreter import empty_state
from lmcast.ir.leaves import Constant, Input, Transient
from lmcast.ir.memory import shape_of
from lmcast.ir.ops import Adapt, Angles, Choose, Embed, Select
from lmcast.ir.paged import Attention, StateOp, reads_state, storage, window_of
from lmcast.ir.recurrent import NO_DRAFTS, RecurrentOp, Scan
from lmcast.ir.segment import Segment, name_of
from lmcast.ir.tensor import Capacity, Op, Rows, Tensor, rule_for

# Sequences run at most this far past a window. That covers several blocks and KV splits, and is
# still quick to interpret.
_LONGEST = 640

# Sequences never fill a window that is wider than this.
_WIDEST_WINDOW = 2048

# Rows go to only so many of a layer's experts as have this many weights in a matrix, or to two.
_EXPERT_WEIGHTS = 1 << 23

# A function that draws activations, as [rows, width].
Draw: TypeAlias = Callable[[int, int, np.random.Generator], Array]

# For each op that has an operand of indices: that operand, and the number that they stay below.
# A rule takes the op, its result and the number of rows in the step.
_INDEX_LIMITS: dict[type[Op], Callable[[Any, Tensor, int], tuple[Tensor, int]]] = {
    Embed: lambda op, t, rows: (op.operands(t).indices, op.operands(t).table.dim(0)),
    Select: lambda op, t, rows: (op.operands(t).indices, rows),
    Choose: lambda op, t, rows: (op.operands(t).indices, len(op.operands(t).options)),
    Adapt: lambda op, t, rows: (op.operands(t).adapters, op.count + 1),
    Angles: lambda op, t, rows: (op.operands(t).positions, 1 << 17),
    ScaleByPosition: lambda op, t, rows: (t.inputs[1], 1 << 17),
    ExpertMatmul: lambda op, t, rows: (op.operands(t).experts, op.total),
    Pick: lambda op, t, rows: (op.operands(t).experts, op.operands(t).x.dim(-1)),
}


def ordinary(rows: int, width: int, random: np.random.Generator) -> Array:
    """Draw activations from a normal distribution with a standard deviation of 2."""
    return 2 * random.standard_normal((rows, width), np.float32)


def outlying(rows: int, width: int, random: np.random.Generator) -> Array:
    """Draw rows with a few massive values, as real models have: from 200 to past float16."""
    values, sizes = ordinary(rows, width, random), np.geomspace(3e5, 200, rows)
    for sign in (1, -1, 1):
        columns = random.integers(width, size=rows)
        values[np.arange(rows), columns] = sign * sizes * random.uniform(0.5, 1, rows)
    return values


def faint(rows: int, width: int, random: np.random.Generator) -> Array:
    """Draw rows that range from a millionth to a hundredth of the ordinary size."""
    return ordinary(rows, width, random) * np.geomspace(1e-6, 0.01, rows, dtype=np.float32)[:, None]


def sample_inputs(
    region: Region, rows: int, random: np.random.Generator, draw: Draw = ordinary
) -> dict[Tensor, Array]:
    """Return a value for each of a region's inputs that is not a constant, state included."""
    values: dict[Tensor, Array] = {}
    if isinstance(region.tensors[0].op, RecurrentOp):
        values |= _recurrent(region.tensors[0], rows, random)
    elif state_ops := _state_ops(region.tensors):
        values |= _sequences(state_ops, rows, random)
    indices = _indices(region.tensors, Capacity(rows, rows), random)
    values = {x: drawn for x, drawn in indices.items() if x not in region.tensors} | values
    values |= _experts(region.tensors[0], rows, random)
    for x in region.inputs:
        if x not in values and not isinstance(x.op, Constant):
            values[x] = _floats(x, rows, random, draw)
    return values


def sample_step(
    graph: Graph,
    runs: Sequence[tuple[int, range]],
    wanted: int,
    random: np.random.Generator,
    draw: Draw = ordinary,
) -> dict[str, Array]:
    """Return a graph's inputs by name, for a step that has some runs of (slot, positions).

    The last `wanted` rows are the wanted ones. The block tables are the same at every step, so a
    later step finds the state that an earlier one wrote.
    """
    lengths = [len(run) for _, run in runs]
    counts, ops = Capacity(sum(lengths), wanted), computed(graph.tensors)
    values = _indices(ops, counts, random)
    all_positions = np.concatenate([run for _, run in runs], dtype=np.int32)
    for op in _state_ops(ops):
        positions, slots, tables = StateOp.addresses(op)
        state, *_ = StateOp.states(op)
        rows = slice(counts.rows - counts.of(positions), None)
        values[positions] = all_positions[rows]
        values[slots] = np.repeat([slot for slot, _ in runs], lengths).astype(np.int32)[rows]
        entries = np.arange(tables.dim(0) * tables.width, dtype=np.int32).reshape(-1, tables.dim(0))
        values[tables] = ~entries.T.copy() % state.dim(0)  # from the last block down
        if reads_state(op) and isinstance(storage(state).op, Transient):
            # In a tower, every row sees the whole image.
            values[positions] = np.full_like(all_positions, all_positions.max())
        if firsts := _first_positions(op):  # some lie past the row, which then sees nothing
            values[firsts] = random.integers(all_positions[rows] + 3, dtype=np.int32)
    inputs = {t.op.name: t for t in graph.tensors if isinstance(t.op, Input)}
    return {
        name: values[t] if t in values else _floats(t, counts.of(t), random, draw)
        for name, t in inputs.items()
    }


def sample_state(
    graph: Graph, inputs: Mapping[str, Array], random: np.random.Generator
) -> dict[str, Array]:
    """Return a graph's state by name, with random values in each block that a step may read.

    The other blocks stay zero, and so take no memory. The addresses must be inputs of the graph.
    """
    values = empty_state(graph)
    for op in _state_ops(graph.tensors):
        positions, slots, tables = (inputs[name_of(x)] for x in StateOp.addresses(op))
        for state in StateOp.states(op):
            blocks = np.unique(tables[slots, : positions.max(initial=0) // state.dim(2) + 1])
            drawn = random.standard_normal((len(blocks), *shape_of(state)[1:]), np.float32)
            values[name_of(storage(state))][blocks] = state.format.round(drawn)
    return values


def real_step(segment: Segment, wanted: int) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return a sample's inputs, with so many last rows wanted, and a copy of its state."""
    assert segment.sample
    inputs, state = dict(segment.sample.inputs), empty_state(segment.graph)
    for name, tensor in segment.inputs.items():
        if tensor.rows is Rows.WANTED:
            inputs[name] = inputs[name][len(inputs[name]) - wanted :]
    for name, blocks in segment.sample.state.items():
        state[name][: len(blocks)] = blocks
    return inputs, state


def _state_ops(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if isinstance(tensor.op, StateOp)]


def _first_positions(op: Tensor) -> Tensor | None:
    return Attention.operands(op).firsts if isinstance(op.op, Attention) else None


def _floats(x: Tensor, rows: int, random: np.random.Generator, draw: Draw) -> Array:
    return x.format.round(draw(rows, x.width, random)).reshape(shape_of(x, rows))


def _indices(
    ops: Sequence[Tensor], counts: Capacity, random: np.random.Generator
) -> dict[Tensor, Array]:
    """Draw each operand of indices. With several rows, the last gets the highest valid index."""
    limits: dict[Tensor, int] = {}
    for tensor in ops:
        if rule := rule_for(tensor.op, _INDEX_LIMITS):
            column, limit = rule(tensor.op, tensor, counts.rows)
            limits[column] = min(limit, limits.get(column, limit))
    values = {}
    for column, limit in limits.items():
        values[column] = random.integers(
            limit, size=shape_of(column, counts.of(column)), dtype=np.int32
        )
        values[column][max(1, len(values[column]) - 1) :] = limit - 1
    return values


def _experts(first: Tensor, rows: int, random: np.random.Generator) -> dict[Tensor, Array]:
    """Draw the experts of a region that starts with their matmul, always from the same few."""
    if not (isinstance(op := first.op, ExpertMatmul) and (experts := op.operands(first).experts)):
        return {}
    weights = op.operands(first).weights
    count = max(2, _EXPERT_WEIGHTS * op.count // (weights.dim(0) * weights.width))
    few = np.linspace(0, op.total - 1, min(count, op.total)).astype(np.int32)
    return {experts: random.choice(few, shape_of(experts, rows))}


def _recurrent(op: Tensor, rows: int, random: np.random.Generator) -> dict[Tensor, Array]:
    """Draw the addresses and the state of an op on recurrent state, and a scan's keys and gates.

    Up to three sequences may each start anew, write another block than they read, or have draft
    tokens. A block that no row should read holds NaN.
    """
    (positions, slots, tables), (state,) = StateOp.addresses(op), StateOp.states(op)
    in_slots = np.sort(random.integers(3, size=rows, dtype=np.int32))
    starts = random.choice(np.array([0, 1, 2, 77], np.int32), 3)
    in_runs = np.arange(rows, dtype=np.int32) - np.searchsorted(in_slots, in_slots)
    blocks, table = np.full((6, *shape_of(state)[1:]), np.nan, np.float32), []
    for start, (read, other) in zip(starts, random.permutation(6).reshape(3, 2), strict=True):
        if start:
            blocks[read] = random.standard_normal(blocks.shape[1:], np.float32)
        first_draft = random.choice([NO_DRAFTS, start + random.integers(rows // 3 + 2)])
        table.append((read, random.choice([read, other]), first_draft))
    values = {positions: (starts[in_slots] + in_runs).astype(np.int32), slots: in_slots}
    values |= {tables: np.array(table, np.int32), state: blocks}
    if isinstance(op.op, Scan):  # long keys or gates past 1 would make the state overflow
        operands = Scan.operands(op)
        keys, bound = operands.keys.origin, operands.keys.dim(2) ** -0.5
        values[keys] = random.uniform(-bound, bound, shape_of(keys, rows)).astype(np.float32)
        for gate in (operands.decays.origin, operands.strengths.origin):
            values[gate] = random.random(shape_of(gate, rows), np.float32)
    return values


@dataclass(frozen=True)
class _TableLimits:
    """The limits that one block table, and an op that uses it, set on the sampled sequences."""

    block_size: int
    window: int  # the positions that a row reads, its own included
    longest: int  # the most positions in a sequence
    most_rows: int  # the most rows of one sequence in a step

    @classmethod
    def of(cls, op: Tensor) -> "_TableLimits":
        state, *_ = StateOp.states(op)
        block_size, window = state.dim(2), window_of(op)
        capacity = StateOp.addresses(op).tables.width * block_size
        if window is None or window > min(capacity, _WIDEST_WINDOW):
            longest = min(capacity, _LONGEST)
            return cls(block_size, longest, longest, longest)
        return cls(block_size, window, window + _LONGEST, capacity - window + 1)


def _sequences(ops: list[Tensor], rows: int, random: np.random.Generator) -> dict[Tensor, Array]:
    """Draw the addresses and the state of some ops on state, for rows of a few sequences.

    State that no row should read holds NaN, so that a kernel which reads it fails its check.
    """
    users: dict[Tensor, list[Tensor]] = {}
    for op in ops:
        users.setdefault(StateOp.addresses(op).tables, []).append(op)
    # An op that reads state always begins its region, so a table's first user sees the furthest.
    limits = {tables: _TableLimits.of(first) for tables, (first, *_) in users.items()}
    runs = _runs(rows, list(limits.values()), random)
    positions = np.concatenate(runs, dtype=np.int32)
    slots = np.repeat(np.arange(len(runs), dtype=np.int32), [len(run) for run in runs])

    values: dict[Tensor, Array] = {}
    for tables, sharing in users.items():
        values[tables], is_used = _shuffled_table(runs, tables.width, limits[tables], random)
        for op in sharing:
            addresses, window = StateOp.addresses(op), limits[tables].window
            values |= {addresses.positions: positions, addresses.slots: slots}
            if firsts := _first_positions(op):  # some rows see nothing
                seen = random.integers(-window // 4, window, size=rows, dtype=np.int32)
                values[firsts] = np.maximum(0, positions + 1 - np.maximum(0, seen))
        for state in dict.fromkeys(x for op in sharing for x in StateOp.states(op)):
            heads, block_size, size = map(state.dim, (1, 2, 3))
            values[state] = np.full((len(is_used), heads, block_size, size), np.nan, np.float32)
            drawn = random.standard_normal((is_used.sum(), heads, size), np.float32)
            values[state].swapaxes(1, 2)[is_used] = state.format.round(drawn)
    return values


def _runs(rows: int, limits: list[_TableLimits], random: np.random.Generator) -> list[range]:
    """Divide the rows among some sequences, and return the positions of each one's rows."""
    longest = min(table.longest for table in limits)
    most_rows = min(table.most_rows for table in limits)
    runs: list[range] = []
    while left := rows - sum(map(len, runs)):
        count = min(left, most_rows, int(random.integers(1, rows + 1)))
        # One run in four starts at position zero.
        start = int(random.integers(longest - count + 1)) if random.integers(4) else 0
        runs.append(range(start, start + count))
    return runs


def _shuffled_table(
    runs: list[range], entries: int, limits: _TableLimits, random: np.random.Generator
) -> tuple[Array, Array]:
    """Return a table of blocks in random order, and which [block, offset] pairs the runs touch."""
    blocks = min(entries, -(-limits.longest // limits.block_size))
    table = np.full((len(runs), entries), np.iinfo(np.int32).max, np.int32)
    shuffled = random.permutation(len(runs) * blocks).reshape(len(runs), blocks)
    is_used = np.zeros((shuffled.size, limits.block_size), bool)
    for slot, run in enumerate(runs):
        count = min(blocks, -(-run.stop // limits.block_size))
        table[slot, :count] = shuffled[slot, :count]
        touched = np.arange(max(0, run.start + 1 - limits.window), run.stop)
        entry, offset = np.divmod(touched, limits.block_size)
        is_used[shuffled[slot, entry % blocks], offset] = True
    return table, is_used
