"""Runs a case on a device, and judges each variant's results."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from lmcast.checks.conformance.case import Case
from lmcast.checks.expectation import Expectation
from lmcast.checks.trial import TrialGraph, start_trial
from lmcast.devices.offers import Answer, not_offered, offer
from lmcast.devices.protocol import Device
from lmcast.devices.registry import device_errors
from lmcast.errors import LmcastError
from lmcast.formats import I32, Array, Grouped
from lmcast.formats.activations import BLOCK
from lmcast.formats.plain import split_rows
from lmcast.ir.entry_points import Entry
from lmcast.ir.graph import Graph, Region, ancestors, computed
from lmcast.ir.ops import Matmul, Product, matrix_of
from lmcast.ir.order import in_order
from lmcast.ir.paged import Attention, StateOp
from lmcast.ir.patterns import DeviceKernel
from lmcast.ir.samples import sample_step
from lmcast.ir.tensor import Tensor
from lmcast.native import host
from lmcast.passes.fuse import region_of
from lmcast.passes.partition import segments

# Rounding errors add up like noise, which passes this many standard deviations once in 5e8 results.
_DEVIATIONS = 6

# A result that a cache could not hold may be this far from the exact one, if it is finite.
_OVERFLOW_SLACK = 0.1


@dataclass
class Outcome:
    """The results for one kind of op, or for one pattern.

    Variants that the device does not declare are `refused`.
    """

    name: str
    passed: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    error: float | None = None  # the largest, beyond what rounding activations may add
    unchecked: str | None = None  # why it could not be tried, though the device declares it


def check_device(device: Device, case: Case, outcome: Outcome) -> None:
    """Run a case on a device, and record each failure and refusal in `outcome`.

    The variants run together, in the largest segments possible, as a model's ops do.
    """
    whole = Graph(case.variants)
    reasons, fused = _answer(device, whole)
    for name, last in case.variants.items():
        for op in ancestors([last], set(whole.tensors)) & reasons.keys():
            if op is last or isinstance(op.op, Matmul | Attention):
                outcome.refused[name] = reasons[op]
    graph = Graph({name: op for name, op in case.variants.items() if name not in outcome.refused})
    if not graph.outputs:
        return
    ops = computed(graph.tensors)
    turns = segments(ops, set(ops) - reasons.keys(), fused)
    regions = [region_of(graph, turn) for turn in turns if turn[0] not in reasons]
    sources = {name: ancestors([op], set(graph.tensors)) for name, op in graph.outputs.items()}
    for op, error, fault in _errors(device, case, graph, regions, fused):
        outcome.error = max(outcome.error or 0, error)
        for name in (name for name in sources if fault and op in sources[name]):
            outcome.failed.setdefault(name, fault)


def check_fused(device: Device, case: Case, outcomes: Mapping[str, Outcome]) -> None:
    """Run each kernel that a device claims in a case alone, and record it under its pattern.

    A kernel that writes to state is also judged by the ones that read it.
    """
    graph, (name,) = Graph(case.variants), case.variants
    reasons, fused = _answer(device, graph)
    if not fused:
        return
    kernels = [k for k in in_order(computed(graph.tensors), fused) if k.result not in reasons]
    regions = [region_of(graph, kernel.ops) for kernel in kernels]
    patterns = {op: outcomes[kernel.name] for kernel in fused for op in kernel.ops}
    try:
        for op, error, fault in _errors(device, case, graph, regions, fused):
            for outcome in filter(None, map(patterns.get, (op, *StateOp.states(op)))):
                outcome.error = max(outcome.error or 0, error)
                if fault:
                    outcome.failed.setdefault(name, fault)
    except LmcastError as error:
        for outcome in patterns.values():
            outcome.failed.setdefault(name, str(error))
    for outcome in patterns.values():
        if name not in (*outcome.failed, *outcome.passed):
            outcome.passed.append(name)


def _answer(device: Device, graph: Graph) -> Answer:
    """Offer a device the ops of a case, as a compile would."""
    with device_errors(device.name, "say what it runs"):
        reasons = {op: not_offered(device, op, True) for op in computed(graph.tensors)}
        return offer(device, [graph], {op: why for op, why in reasons.items() if why})


def _errors(
    device: Device,
    case: Case,
    graph: Graph,
    regions: Sequence[Region],
    fused: Sequence[DeviceKernel],
) -> Iterator[tuple[Tensor, float, str]]:
    """Run a case's steps, and yield each output's op, its error, and its fault in words if any."""
    exact = {op: case.exact[name] for name, op in graph.outputs.items() if name in case.exact}
    whole = Graph({**graph.outputs, **{f"exact {n}": op for n, op in enumerate(exact.values())}})
    rounds_as_stated, random = bool(device.arithmetic.largest_code), np.random.default_rng(0)
    subject = TrialGraph(
        whole, regions, case.capacity, case.int8_activations or rounds_as_stated, fused
    )
    with start_trial(device, {Entry.STEP: subject}, host.default_threads()) as trial:
        for step in case.steps:
            inputs = sample_step(whole, step.runs, step.wanted, random, step.draw)
            for result in trial.step(Entry.STEP, {**inputs, **step.given}, step.counts):
                op, values = result.op, trial.values
                if op in exact:
                    error = _overflow_error(result.values, values[op], values[exact[op]])
                else:
                    rounds_blocks = case.int8_activations and not rounds_as_stated
                    slack = _rounding_slack(op, values) if rounds_blocks else 0
                    error = _error(result.values, result.expected, slack)
                rows = f"{step.counts.rows} {step.draw.__name__} rows"
                fault = f"{op.op.label} is off by {error:.2g} on {rows}"
                yield op, error, "" if error <= device.tolerance else fault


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
        weights += _peaks(weights, weights.shape[1] if format.per_channel else format.group)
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
    error = _error(np.where(is_reported, exact, found), Expectation.exactly(exact))
    return max(0, error - _OVERFLOW_SLACK)


def _error(found: Array, expected: Expectation, slack: Array | float = 0) -> float:
    """Return the largest error beyond `slack`, as a share of its row's largest value.

    Rows are judged apart, so that one row's outliers hide no fault in another.
    """
    return float((expected.excess(found, slack) / expected.peaks).max(initial=0))
