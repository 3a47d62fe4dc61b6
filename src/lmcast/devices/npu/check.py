"""Check files, which hold inputs and state for a program, and the interpreter's results."""

import io
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from lmcast.devices.addresses import Addressing, read_pool
from lmcast.devices.npu.program import NpuProgram
from lmcast.devices.npu.runtime import NpuRuntime, as_bytes
from lmcast.formats import BF16, F32, Array, Paged, Stored
from lmcast.ir.graph import Graph
from lmcast.ir.interpreter import evaluate, interpret
from lmcast.ir.leaves import Constant
from lmcast.ir.paged import StateOp, storage, writes_state
from lmcast.ir.samples import real_step, sample_state, sample_step
from lmcast.ir.segment import Segment, name_of
from lmcast.ir.tensor import Tensor

# The positions in the cache before the check's rows, which is more than one block.
_DEPTH = 40

# Only a few rows are wanted, since each stores a whole vocabulary of logits.
_WANTED = 4

# The sampled inputs are scaled by this, so that RoPE's cosines and sines have their usual size.
_SCALE = np.float32(0.35)

# An output may be off by `_LIMIT` of its range, or by twice what the rounding of int8 activations
# alone does to it. Thirty real layers amplify that rounding so far on random inputs that a
# comparison would say nothing, so an output whose limit would pass `_MAX_LIMIT` is left out.
_LIMIT, _MAX_LIMIT = 0.02, 0.05

# Gives a constant's values, which may be rounded already.
ValuesOf = Callable[[Tensor], Stored]


class CheckFile(msgspec.Struct, frozen=True):
    """The arrays of `check.npz`, whose keys are a field and a name: `before.values.state0`."""

    input: dict[str, Array] = {}
    output: dict[str, Array] = {}
    rounding: dict[str, Array] = {}  # the error that rounding activations alone gives each output
    before_indices: dict[str, Array] = {}  # the pool indices of each state that the run reads
    before_values: dict[str, Array] = {}  # and what they hold before it
    after_indices: dict[str, Array] = {}  # those of each state that the run only writes
    after_values: dict[str, Array] = {}  # and what they must hold after it

    @classmethod
    def from_bytes(cls, content: bytes) -> "CheckFile":
        check, arrays = cls(), np.load(io.BytesIO(content))
        for prefix, group in check._groups().items():
            group |= {k.removeprefix(prefix): arrays[k] for k in arrays if k.startswith(prefix)}
        return check

    def to_bytes(self) -> bytes:
        groups = self._groups().items()
        arrays = {prefix + name: x for prefix, group in groups for name, x in group.items()}
        np.savez(file := io.BytesIO(), allow_pickle=False, **dict(sorted(arrays.items())))
        return file.getvalue()

    def _groups(self) -> dict[str, dict[str, Array]]:
        fields = msgspec.structs.asdict(self)
        return {f"{field.replace('_', '.')}.": group for field, group in fields.items()}


class WorstError(NamedTuple):
    """The error of the output that is nearest to its limit. Both are shares of its range.

    The error is infinite if an output is not finite, or if all were left out of the comparison.
    """

    error: float
    limit: float
    left_out: int


def runs_at(segment: Segment, depth: int, sequences: int) -> list[tuple[int, range]]:
    """Divide a segment's rows among at most this many sequences, as (slot, positions).

    They start at `depth`, or as near to it as the block tables and the segment's length allow.
    """
    rows = segment.capacity.rows
    uses = [(StateOp.addresses(op).tables, s) for op in segment.ops for s in _states(segment, op)]
    tables = [table for table, _ in uses]
    slots = 1 if segment.length or not tables else min(sequences, rows, tables[0].dim(0))
    limits = [t.width * state.dim(2) for t, state in uses if not getattr(t.op, "window", None)]
    limit = min([*limits, segment.length or depth + rows])
    start = max(0, min(depth, limit - rows)) if tables else 0
    lengths = map(len, np.array_split(range(rows), slots))
    return [(slot, range(start, start + length)) for slot, length in enumerate(lengths)]


def make_check(segment: Segment, rounding: Graph | None, values_of: ValuesOf) -> bytes:
    """Return a segment's check file. `rounding` is its graph with coarse activations, if any.

    The inputs and the state are those of the segment's sample, or else random.
    """
    check, graph = CheckFile(), _with_values(segment.graph, values_of)
    wanted = min(_WANTED, segment.capacity.wanted)
    inputs, state = real_step(segment, wanted) if segment.sample else _random_step(segment, wanted)
    read, written = _used_indices(segment, inputs)

    def encoded(name: str, indices: Array) -> Array:
        format = segment.state[name].format
        assert isinstance(format, Paged)
        stored = format.element.encode(read_pool(state[name], indices))
        return stored.view(np.uint16) if format.element == BF16 else stored

    for name in read:
        check.before_indices[name] = np.setdiff1d(read[name], [-1, *written.get(name, ())])
        check.before_values[name] = encoded(name, check.before_indices[name])
    values = evaluate(graph.tensors, graph.leaves(inputs | state))
    for name in written.keys() - read.keys():
        check.after_indices[name] = written[name]
        check.after_values[name] = encoded(name, written[name])
    check.input.update(inputs)
    check.output.update({name: values[graph.outputs[name]] for name in segment.outputs})
    if rounding:
        rounded = interpret(_with_values(rounding, values_of), inputs | state)
        for name, expected in check.output.items():
            check.rounding[name] = np.array(_error(rounded[name], expected))
    return check.to_bytes()


def run_check(runtime: NpuRuntime, program: NpuProgram, check: CheckFile) -> WorstError:
    """Run a program on a check file's inputs and state, and compare its results with the file's."""
    found = _run(runtime, program, check)
    expected = check.output | {name: _as_floats(x) for name, x in check.after_values.items()}
    limits = {name: max(_LIMIT, 2 * float(check.rounding.get(name, 0))) for name in expected}
    errors = [(_error(found[n], expected[n]), limits[n]) for n in limits if limits[n] <= _MAX_LIMIT]
    left_out = len(limits) - len(errors)
    if (limits and not errors) or not all(np.isfinite(x).all() for x in found.values()):
        return WorstError(np.inf, _LIMIT, left_out)
    error, limit = max(errors, key=lambda pair: pair[0] / pair[1], default=(0, _LIMIT))
    return WorstError(error, limit, left_out)


def _random_step(segment: Segment, wanted: int) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return random inputs for two sequences, and the state before them."""
    random, runs = np.random.default_rng(0), runs_at(segment, segment.length or _DEPTH, 2)
    inputs = sample_step(segment.graph, runs, wanted, random)
    inputs = {name: x * _SCALE if x.dtype == F32.dtype else x for name, x in inputs.items()}
    return inputs, sample_state(segment.graph, inputs, random)


def _run(runtime: NpuRuntime, program: NpuProgram, check: CheckFile) -> dict[str, Array]:
    """Run a program on a check file, and return its outputs and the rows that it writes."""
    driver, regions = runtime.driver, program.manifest.regions
    state = {r.name: driver.allocate(r.size, True) for r in regions if r.is_state}
    try:
        for name, values in check.before_values.items():
            for index, row in zip(check.before_indices[name].tolist(), values, strict=True):
                driver.write(state[name], index * row.nbytes, as_bytes(row))
        found = {name: np.empty_like(values) for name, values in check.output.items()}
        runtime.run(runtime.loaded(program), check.input, found, state)
        for name, values in check.after_values.items():
            size, indices = values[0].nbytes, check.after_indices[name].tolist()
            rows = [driver.read(state[name], index * size, size) for index in indices]
            found[name] = _as_floats(np.concatenate(rows).view(values.dtype).reshape(values.shape))
        return found
    finally:
        for region in state.values():
            driver.free(region)


def _as_floats(stored: Array) -> Array:
    """Return a check file's values as numbers. NumPy's files hold bfloat16 as 16-bit integers."""
    return BF16.widen(stored.view(BF16.dtype)) if stored.dtype == np.uint16 else stored


def _error(found: Array, expected: Array) -> float:
    """Return the largest difference, as a share of the expected values' range."""
    if not expected.size:
        return 0
    error = np.abs(found.astype(float) - expected).max() / (np.ptp(expected.astype(float)) or 1)
    return float(np.nan_to_num(error, nan=np.inf))


def _with_values(graph: Graph, values_of: ValuesOf) -> Graph:
    return graph.rewrite(
        lambda t, _: replace(t.op, stored=values_of(t))() if isinstance(t.op, Constant) else None
    )


def _states(segment: Segment, op: Tensor) -> list[Tensor]:
    """Return an op's operands that are state which outlives a step."""
    return [x for x in StateOp.states(op) if name_of(storage(x)) in segment.state]


def _used_indices(
    segment: Segment, inputs: Mapping[str, Array]
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return the pool indices of each state that a step reads, and those that it writes."""
    read, written = dict[str, Array](), dict[str, Array]()
    for op in segment.ops:
        for name in (name_of(storage(state)) for state in _states(segment, op)):
            rows = Addressing.of(op).rows(inputs)
            if writes_state(op):
                written[name] = rows.indices()
            else:
                indices, _ = rows.visible()
                read[name] = np.union1d(read.get(name, indices), indices)
    return read, written
