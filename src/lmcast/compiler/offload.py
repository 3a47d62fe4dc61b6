"""Decides which ops stay on the CPU, and why: the user's choice, the device's refusal or cost."""

import math
from collections.abc import Mapping, Sequence

from lmcast.compiler.options import Options
from lmcast.devices.protocol import Device
from lmcast.devices.registry import device_errors
from lmcast.formats import MXFP4
from lmcast.ir.entry_points import Entry
from lmcast.ir.experts import Combine, Route
from lmcast.ir.graph import Graph, computed
from lmcast.ir.memory import size_of
from lmcast.ir.paged import PartialAttention
from lmcast.ir.ranks import HostOp
from lmcast.ir.tensor import MODEL_OPS, Capacity, Rows, Tensor
from lmcast.passes.partition import Reasons, keep_state_together, unprofitable
from lmcast.plan.work import Speeds, rows_of, work_of

# The speeds of two recent x86-64 cores. Fixed figures keep a plan the same on every machine.
_CPU = Speeds(bytes=25e9, macs=150e9)

# `--offload cost` judges by a typical request, with this many tokens in its prompt and its answer.
_PROMPT, _ANSWER = 512, 128


def cpu_reasons(
    graphs: Mapping[Entry, Graph],
    capacities: Mapping[Entry, Sequence[Capacity]],
    device: Device,
    options: Options,
) -> Reasons:
    """Return the reason for each op that stays on the CPU. All others run on the device."""
    reasons: Reasons = {}
    with device_errors(device.name, "say what it runs"):
        for name, graph in graphs.items():
            routed = _routed(graph)
            for op in computed(graph.tensors):
                reason = (
                    (op in routed and _experts_reason(graph.layers[op], device, options))
                    or _fixed_reason(name, graph, op, options)
                    or _device_reason(op, device, capacities[name][-1])
                )
                if reason:
                    reasons[op] = str(reason)
        reasons = keep_state_together(graphs.values(), reasons)
        if options.offload == "cost":

            def gain(name: Entry, ops: list[Tensor]) -> float:
                runs = _runs(name, capacities[name][-1])
                return sum(
                    n * _gain(graphs[name], ops, device, capacity) for capacity, n in runs.items()
                )

            losing = unprofitable(graphs, reasons, gain)
            reasons |= dict.fromkeys(losing, "its segment would not pay for its transfers")
    return reasons


def _routed(graph: Graph) -> set[Tensor]:
    """Return the ops from each choice of experts up to the sum of their results."""
    found: set[Tensor] = set()
    for tensor in graph.tensors:
        follows = any(x in found and not isinstance(x.op, Combine) for x in tensor.inputs)
        if follows or isinstance(tensor.op, Route):
            found.add(tensor)
    return found


def _experts_reason(layer: int, device: Device, options: Options) -> str | None:
    """Return why a layer's experts stay on the CPU, or None if they need not."""
    if not device.takes_every_op:
        return "this device is not offered experts"
    if options.cpu_moe:
        return "--cpu-moe keeps experts there"
    if layer < options.n_cpu_moe:
        return f"--n-cpu-moe keeps the experts of layers before {options.n_cpu_moe} there"
    return None


def _device_reason(op: Tensor, device: Device, capacity: Capacity) -> str | None:
    """Return why a device cannot run an op, or None if it can."""
    if not device.takes_every_op:
        if op.op.label not in MODEL_OPS:
            return "this device is not offered this op"
        if any(x.format == MXFP4 for x in op.inputs):
            return f"this device is not offered {MXFP4.name}"
    sizes = (size_of(x.origin, capacity.of(x)) for x in (op, *op.inputs) if x.rows)
    if max(sizes, default=0) > (device.largest_tensor() or math.inf):
        return "its rows pass the size of the device's buffers"
    return device.refusal(op)


def _fixed_reason(name: Entry, graph: Graph, op: Tensor, options: Options) -> str | None:
    """Return why the options, or sharding, keep an op on the CPU, or None if they do not."""
    if isinstance(op.op, HostOp):
        return "it is between the ranks"
    if isinstance(op.op, PartialAttention):
        return "its cache is split by position"
    for kind in (kind for kind in options.on_cpu if isinstance(op.op, MODEL_OPS.get(kind, ()))):
        return f"on_cpu names {kind}"
    if name == Entry.TOWER and Entry.TOWER in options.on_cpu:
        return "on_cpu names the tower"
    if options.ngl == 0:
        return "-ngl is 0"
    if options.ngl > 0 and name == Entry.STEP:
        first = len(graph.marks) - 1 - options.ngl  # llama.cpp too offloads the last layers
        if max(graph.layers[op], 0) < first:
            return f"-ngl leaves layers before {first} out"
    return None


def _runs(name: Entry, largest: Capacity) -> dict[Capacity, float]:
    """Return how often the typical request runs an entry point at each capacity."""
    if name != Entry.STEP or largest.rows == 1:
        return {largest: 1}
    return {Capacity(largest.rows, 1): _PROMPT / largest.rows, Capacity(1, 1): _ANSWER}


def _gain(graph: Graph, ops: list[Tensor], device: Device, capacity: Capacity) -> float:
    """Return the seconds that one call of a segment saves, less those of its transfers."""
    in_segment, saved = set(ops), 0.0
    for op in ops:
        rows = capacity.wanted if rows_of([op]) is Rows.WANTED else capacity.rows
        saved += _CPU.seconds(work_of([op]), rows, _PROMPT) - device.cost(op, rows, _PROMPT)
    crossing = {x.base for op in ops for x in op.inputs if x.origin not in in_segment}
    crossing |= {op for op in ops if not graph.readers[op] or set(graph.readers[op]) - in_segment}
    moved = sum(size_of(x, capacity.of(x)) for x in crossing if x.rows)
    return saved - moved / device.speeds.link - device.speeds.call
