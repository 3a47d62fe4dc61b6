"""Holds a device to the interpreter, on every op that it says it runs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from lmcast.bundle.manifest import CPU
from lmcast.compiler.options import Options
from lmcast.devices.cpu import host
from lmcast.devices.cpu.check import InProcess, KernelCheck
from lmcast.devices.cpu.library import kernel_unit
from lmcast.devices.cpu.plan import generate
from lmcast.devices.cpu.toolchain import find_toolchain
from lmcast.devices.protocol import Device
from lmcast.devices.registry import blaming, find_device
from lmcast.devices.slabs import slabs_of
from lmcast.devices.trial import Subject, trying
from lmcast.errors import LmcastError
from lmcast.ir.graph import Graph, ancestors, computed
from lmcast.ir.leaves import Constant
from lmcast.ir.ops import Matmul
from lmcast.ir.samples import sample_step
from lmcast.ir.tensor import Capacity
from lmcast.passes.fuse import fuse, region_of
from lmcast.passes.partition import keep_state_together, segments
from lmcast.tools.conformance.cases import MOST_ROWS, Case, cases


@dataclass
class Outcome:
    """Of one kind of op. The variants that the device does not declare are `refused`."""

    name: str
    passed: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    error: float | None = None  # the largest, where it is measured


def conform(spelling: str) -> Iterator[Outcome]:
    check: Callable[[Case, Outcome], None] = _check_cpu
    if spelling not in (CPU, "none"):
        with blaming((device := find_device(spelling)).name, "find its hardware"):
            device.hardware()
        check = partial(check_device, device)
    for name, case in cases():
        outcome = Outcome(name)
        try:
            check(case, outcome)
        except LmcastError:
            _one_by_one(check, case, outcome)
        outcome.passed = [v for v in case.variants if v not in outcome.failed | outcome.refused]
        yield outcome


def _one_by_one(check: Callable[[Case, Outcome], None], case: Case, outcome: Outcome) -> None:
    for name, op in case.variants.items():
        try:
            check(replace(case, variants={name: op}), outcome)
        except LmcastError as error:
            outcome.failed[name] = str(error)


def check_device(device: Device, case: Case, outcome: Outcome) -> None:
    """The variants run together, in the largest segments, as a model's ops do."""
    whole = Graph(case.variants)
    with blaming(device.name, "say what it runs"):
        reasons = {op: why for op in computed(whole.tensors) if (why := device.refusal(op))}
    reasons = keep_state_together([whole], reasons)
    for name, last in case.variants.items():
        own = ancestors([last], set(whole.tensors))
        for op in (op for op in own & reasons.keys() if op is last or op.op == Matmul()):
            outcome.refused[name] = reasons[op]
    graph = Graph({name: op for name, op in case.variants.items() if name not in outcome.refused})
    if not graph.outputs:
        return
    ops = computed(graph.tensors)
    offloaded = [
        each for each in segments(ops, set(ops) - reasons.keys()) if each[0] not in reasons
    ]
    subject = Subject(
        graph, [region_of(graph, each) for each in offloaded], Capacity(MOST_ROWS, MOST_ROWS)
    )
    random, sources = (
        np.random.default_rng(0),
        {n: ancestors([op], ops) for n, op in graph.outputs.items()},
    )
    with trying(device, {"": subject}, host.default_threads()) as trial:
        for runs, wanted in case.steps:
            counts = Capacity(sum(len(run) for _, run in runs), wanted)
            for found in trial.step("", sample_step(graph, runs, wanted, random), counts):
                outcome.error = max(outcome.error or 0, found.error)
                for name in (name for name in sources if found.op in sources[name]):
                    if found.error > device.tolerance:
                        fault = (
                            f"{found.op.op.label} is off by {found.error:.2g} on {counts.rows} rows"
                        )
                        outcome.failed.setdefault(name, fault)


def _check_cpu(case: Case, outcome: Outcome) -> None:
    """As `compile` checks a bundle's kernels."""
    options, graph = Options(), Graph(case.variants)
    codes = {region: generate(region, options.table) for region in fuse(graph)}
    units = {code.name: kernel_unit(code, options.table) for code in codes.values()}
    toolchain = find_toolchain(options.table.machine)
    library = toolchain.load(list(units.values()), options.workers(False))
    for region, code in codes.items():
        constants = (x for x in region.inputs if isinstance(x.op, Constant))
        packed = {x: np.concatenate([slab.encode() for slab in slabs_of(x)]) for x in constants}
        KernelCheck(region, code, InProcess(library), packed).run()
