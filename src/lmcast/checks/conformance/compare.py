"""Runs a case on a device, and judges each variant's results."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from lmcast.checks.conformance.case import Case
from lmcast.checks.trial import TrialGraph, start_trial
from lmcast.devices.protocol import Device
from lmcast.devices.registry import device_errors
from lmcast.formats import I32, Array, Grouped
from lmcast.formats.activations import BLOCK
from lmcast.formats.plain import split_rows
from lmcast.ir.entry_points import Entry
from lmcast.ir.graph import Graph, ancestors, computed
from lmcast.ir.ops import Matmul, Product, matrix_of
from lmcast.ir.paged import Attention
from lmcast.ir.samples import sample_step
from lmcast.ir.tensor import Tensor
from lmcast.native import host
from lmcast.passes.fuse import region_of
from lmcast.passes.partition import keep_state_together, segments

# Rounding errors add up like noise, which passes this many standard deviations once in 5e8 results.
_DEVIATIONS = 6

# A result that a cache could not hold may be this far from the exact one, if it is finite.
_OVERFLOW_SLACK = 0.1

# A shorter row may be small by chance, and is judged against the largest value of all rows.
_SHORTEST_ROW = 32


@dataclass
class Outcome:
    """The results for one kind of op. Variants that the device does not declare are `refused`."""

    name: str
    passed: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    error: float | None = None  # the largest, beyond what rounding activations may add


def check_device(device: Device, case: Case, outcome: Outcome) -> None:
    """Run a case on a device, and record each failure and refusal in `outcome`.

    The variants run together, in the largest segments possible, as a model's ops do.
    """
    graph, offloaded = _placed(device, case, outcome)
    if not graph.outputs:
        return
    sources = {name: ancestors([op], set(graph.tensors)) for name, op in graph.outputs.items()}
    exact = {op: case.exact[name] for name, op in graph.outputs.items() if name in case.exact}
    regions = [region_of(graph, ops) for ops in offloaded]
    whole = Graph({**graph.outputs, **{f"exact {n}": op for n, op in enumerate(exact.values())}})
    subject = TrialGraph(whole, regions, case.capacity, case.int8_activations)
    random = np.random.default_rng(0)
    with start_trial(device, {Entry.STEP: subject}, host.default_threads()) as trial:
        for step in case.steps:
            inputs = sample_step(whole, step.runs, step.wanted, random, step.draw) | dict(
                step.given
            )
            for result in trial.step(Entry.STEP, inputs, step.counts):
                op, values = result.op, trial.values
                if op in exact:
                    error = _overflow_error(result.values, values[op], values[exact[op]])
                else:
                    slack = _rounding_slack(op, values) if case.int8_activations else 0
                    error = _error(result.values, values[op], slack)
                outcome.error = max(outcome.error or 0, error)
                if not error <= device.tolerance:
                    rows = f"{step.counts.rows} {step.draw.__name__} rows"
                    fault = f"{op.op.label} is off by {error:.2g} on {rows}"
                    for name in (name for name in sources if op in sources[name]):
                        outcome.failed.setdefault(name, fault)


def _placed(device: Device, case: Case, outcome: Outcome) -> tuple[Graph, list[list[Tensor]]]:
    """Return the graph of the variants that the device declares, and the segments that it runs."""
    whole = Graph(case.variants)
    with device_errors(device.name, "say what it runs"):
        reasons = {op: why for op in computed(whole.tensors) if (why := device.refusal(op))}
    reasons = keep_state_together([whole], reasons)
    for name, last in case.variants.items():
        for op in ancestors([last], set(whole.tensors)) & reasons.keys():
            if op is last or isinstance(op.op, Matmul | Attention):
                outcome.refused[name] = reasons[op]
    graph = Graph({name: op for name, op in case.variants.items() if name not in outcome.refused})
    ops = computed(graph.tensors)
    turns = segments(ops, set(ops) - reasons.keys())
    return graph, [segment for segment in turns if segment[0] not in reasons]


def _rounding_slack(op: Tensor, values: Mapping[Tensor, Array]) -> Array | float:
    """Return the error that each result of a matmul may gain if activations are rounded to int8.

    A block of activations shares a scale. It has 32 values, or as many as a larger group of
    weights.
    """
    if not isinstance(op.op, Product):
        return 0
    if not isinstance(format := Product.factors(op).weights.format, Grouped):
        return 0
    steps = _peaks(values[Product.factors(op).x], max(BLOCK, format.group)) / 127
    weights = np.abs(matrix_of(op).evaluate([]).astype(np.float64))
    if format.offset:  # a device may round activations for the codes, but not for the offset
        weights += _peaks(weights, format.group)
    experts = [values[x] for x in op.inputs if x.format == I32]
    variances = op.op.evaluate([np.square(steps), np.square(weights), *experts]) / 12
    return np.asarray(_DEVIATIONS * np.sqrt(variances))


def _peaks(rows: Array, run: int) -> Array:
    """Return, for each value, the largest magnitude in its block of `run` values."""
    peaks = np.abs(split_rows(rows, run)).max(axis=2).astype(np.float64)
    return np.repeat(peaks, run, axis=1)[:, : rows.shape[1]]


def _overflow_error(found: Array, stored: Array, exact: Array) -> float:
    """Return the error of a result whose cache overflows.

    NaN and infinity count as correct there, since the runtime reports them.
    """
    is_reported = ~np.isfinite(found) & np.isnan(stored).any()
    return max(0, _error(np.where(is_reported, exact, found), exact) - _OVERFLOW_SLACK)


def _error(found: Array, expected: Array, slack: Array | float = 0) -> float:
    """Return the largest error beyond `slack`, as a share of its row's largest value.

    Rows are judged apart, so that one row's outliers hide no fault in another.
    """
    if not np.isfinite(found).all():
        return np.inf
    if not found.size:
        return 0
    found, expected = (values.reshape(len(values), -1) for values in (found, expected))
    axis = 1 if expected.shape[1] >= _SHORTEST_ROW else None
    largest = np.maximum(np.abs(expected).max(axis, keepdims=True), 1e-30)
    excess = np.maximum(np.abs(found - expected) - slack, 0)
    return float((excess / largest.astype(np.float64)).max())
