"""Checks a device against the interpreter, on every op and format that it says it runs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, groupby

import numpy as np

from lmcast.bundle.manifest import CPU
from lmcast.checks.conformance.case import Case, LeafFactory
from lmcast.checks.conformance.compare import Outcome, check_device, check_fused
from lmcast.checks.conformance.fused_cases import fused_cases
from lmcast.checks.conformance.gpu_cases import gpu_cases
from lmcast.checks.conformance.matrix_cases import Declares, matrix_cases, sample_formats
from lmcast.checks.conformance.row_cases import row_cases
from lmcast.checks.conformance.state_cases import state_cases
from lmcast.compiler.options import Options
from lmcast.devices.offers import not_offered
from lmcast.devices.protocol import Device
from lmcast.devices.registry import arithmetic_of, device_errors, find_device
from lmcast.errors import DeviceError, LmcastError
from lmcast.formats import WeightFormat, every_weight_format
from lmcast.ir.graph import Graph
from lmcast.ir.leaves import Constant
from lmcast.ir.tensor import Tensor
from lmcast.native.check import InProcess, KernelCheck
from lmcast.native.library import kernel_unit
from lmcast.native.toolchain import find_toolchain
from lmcast.passes.fuse import fuse
from lmcast.passes.quantise import round_activations
from lmcast.plan.launches import generate
from lmcast.plan.slabs import slabs_of

__all__ = ["Outcome", "check_device", "conform", "sample_formats"]

# A device with a larger tolerance than this could pass with a wrong result.
_MAX_TOLERANCE = 0.05

_Check = Callable[[Case, Outcome], None]


def conform(spec: str, formats: Sequence[WeightFormat] | None = None) -> Iterator[Outcome]:
    """Check the device that `--device` would name, and yield an outcome for each kind of op.

    The outcomes for the patterns of its fused kernels follow those.

    By default, a device's matrices are checked in every format. The CPU's are checked in a sample,
    as its kernels for all formats take the C compiler about an hour, and `compile` checks each
    kernel of a bundle anyway.
    """
    check: _Check = _check_cpu
    declares: Declares = lambda op: True  # noqa: E731
    if device := None if spec in (CPU, "none") else _ready(spec):
        check, declares = partial(check_device, device), partial(_declares, device)
    if formats is None:
        formats = every_weight_format() if device else sample_formats()
    for name, cases in groupby(_cases(formats, declares, device), _kind):
        outcome = Outcome(name)
        for case in cases:
            try:
                check(case, outcome)
            except LmcastError as error:
                _one_by_one(check, case, outcome, error)
            outcome.passed += [
                v for v in case.variants if v not in outcome.failed | outcome.refused
            ]
        yield outcome
    if device and device.patterns:
        why = "it matches in no test layer; `verify --against cpu` checks it in a model"
        outcomes = {name: Outcome(name, unchecked=why) for name in device.patterns}
        for case in fused_cases(LeafFactory(device.arithmetic)):
            check_fused(device, case, outcomes)
        yield from (
            replace(o, unchecked=None) if o.passed or o.failed else o for o in outcomes.values()
        )
    if device and device.has_links:
        why = "they need several ranks; `verify --against cpu` checks a sharded bundle's logits"
        yield Outcome("collectives", unchecked=why)


def _cases(
    formats: Sequence[WeightFormat], declares: Declares, device: Device | None
) -> Iterator[Case]:
    """Return all the cases of single ops, with those of one kind together."""
    make = LeafFactory(arithmetic_of(device)) if device else LeafFactory()
    others = gpu_cases(make) if device and device.takes_every_op else ()
    return chain(row_cases(make), matrix_cases(make, formats, declares), state_cases(make), others)


def _kind(case: Case) -> str:
    return next(iter(case.variants.values())).op.label


def _ready(spec: str) -> Device:
    """Return a device whose hardware is there, and whose tolerance is strict enough."""
    with device_errors((device := find_device(spec)).name, "find its hardware"):
        device.hardware()
    if not 0 <= device.tolerance <= _MAX_TOLERANCE:
        raise DeviceError(
            f"the device {device.name} has a tolerance of {device.tolerance}, under which a wrong "
            f"result would pass; the check takes at most {_MAX_TOLERANCE}"
        )
    return device


def _declares(device: Device, op: Tensor) -> bool:
    with device_errors(device.name, "say what it runs"):
        return not (not_offered(device, op, True) or device.refusal(op))


def _one_by_one(check: _Check, case: Case, outcome: Outcome, together: LmcastError) -> None:
    """Check each variant alone, to find which caused the error that they raised together.

    If none fails alone, every variant that the device declares is recorded as failed.
    """
    for name, op in case.variants.items():
        try:
            check(replace(case, variants={name: op}), outcome)
        except LmcastError as error:
            outcome.failed[name] = str(error)
    if not case.variants.keys() & outcome.failed.keys():
        declared = (name for name in case.variants if name not in outcome.refused)
        outcome.failed |= dict.fromkeys(declared, f"in one segment with others, {together}")


def _check_cpu(case: Case, outcome: Outcome) -> None:
    """Check the CPU's kernels as `compile` does, but on each of the case's kinds of input."""
    options, graph = Options(), Graph(case.variants)
    if case.int8_activations:
        graph = graph.replaced(round_activations(graph, ()))
    codes = {region: generate(region, options.table) for region in fuse(graph)}
    units = {code.name: kernel_unit(code, options.table) for code in codes.values()}
    toolchain = find_toolchain(options.table.machine)
    library = toolchain.load(list(units.values()), options.workers(False))
    for region, code in codes.items():
        constants = (x for x in region.inputs if isinstance(x.op, Constant))
        packed = {x: np.concatenate([slab.encode() for slab in slabs_of(x)]) for x in constants}
        for draw in dict.fromkeys(step.draw for step in case.steps):
            KernelCheck(region, code, InProcess(library), packed).run(draw=draw)
