"""Decides which ops stay on the CPU, and why: the user's choice, the device's refusal or cost."""

import math
from collections.abc import Mapping, Sequence

from lmcast.compiler.options import Options
from lmcast.devices.offers import Answer, not_offered, offer
from lmcast.devices.protocol import Device
from lmcast.devices.registry import device_errors
from lmcast.ir.entry_points import Entry
from lmcast.ir.experts import Combine, Route
from lmcast.ir.graph import Graph, computed
from lmcast.ir.memory import size_of
from lmcast.ir.patterns import DeviceKernel
from lmcast.ir.ranks import HostOp
from lmcast.ir.tensor import MODEL_OPS, Capacity, Rows, Tensor
from lmcast.passes.partition import Reasons, unprofitable
from lmcast.passes.split import split
from lmcast.plan.work import CPU_SPEEDS, rows_of, work_of

# `--offload cost` judges by a typical request, with this many tokens in its prompt and its answer.
_PROMPT, _ANSWER = 512, 128


def divide(
    graphs: Mapping[Entry, Graph],
    capacities: Mapping[Entry, Sequence[Capacity]],
    device: Device,
    options: Options,
) -> Answer:
    """Decide which ops stay on the CPU. All others run on the device, singly or fused."""
    barred: Reasons = {}
    with device_errors(device.name, "say what it runs"):
        for name, graph in graphs.items():
            routed = _routed(graph)
            for op in computed(graph.tensors):
                reason = (
                    (_experts_reason(graph.layers[op], device, options) if op in routed else None)
                    or _fixed_reason(name, graph, op, options)
                    or not_offered(device, op, options.activations == "int8")
                    or _size_reason(op, device, capacities[name][-1])
                )
                if reason:
                    barred[op] = reason
        programs = _programs_of_ops(graphs[Entry.STEP]) if options.split else {}

        def in_one_program(kernel: DeviceKernel) -> bool:
            return len(set(map(programs.get, kernel.ops))) == 1

        reasons, fused = offer(device, graphs.values(), barred, in_one_program)
        if options.offload == "cost":

            def gain(name: Entry, ops: list[Tensor]) -> float:
                runs = _runs(name, capacities[name][-1])
                return sum(
                    n * _gain(graphs[name], ops, device, capacity) for capacity, n in runs.items()
                )

            losing = unprofitable(graphs, reasons, fused, gain)
            losing = [op for op in losing if not isinstance(op.op, HostOp)]
            reasons |= dict.fromkeys(losing, "its segment would not pay for its transfers")
    return Answer(reasons, [kernel for kernel in fused if kernel.result not in reasons])


def _programs_of_ops(step: Graph) -> dict[Tensor, tuple[int, ...]]:
    """Return the numbers of the split programs that each op is in, for one row and for a chunk."""
    found: dict[Tensor, tuple[int, ...]] = {}
    for is_chunk in (False, True):
        for number, program in enumerate(split(step, is_chunk)):
            found |= {op: (*found.get(op, ()), number) for op in program.tensors}
    return found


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


def _size_reason(op: Tensor, device: Device, capacity: Capacity) -> str | None:
    """Return why an op is too large for a device, or None if it is not."""
    sizes = (size_of(x.origin, capacity.of(x)) for x in (op, *op.inputs) if x.rows)
    if max(sizes, default=0) > (device.largest_tensor() or math.inf):
        return "its rows pass the size of the device's buffers"
    return None


def _fixed_reason(name: Entry, graph: Graph, op: Tensor, options: Options) -> str | None:
    """Return why the options keep an op on the CPU, or None if they do not.

    They say nothing about the ops between the ranks, which all ranks must place alike.
    """
    if isinstance(op.op, HostOp):
        return None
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
        saved += CPU_SPEEDS.seconds(work_of([op]), rows, _PROMPT) - device.cost(op, rows, _PROMPT)
    crossing = {x.base for op in ops for x in op.inputs if x.origin not in in_segment}
    crossing |= {op for op in ops if not graph.readers[op] or set(graph.readers[op]) - in_segment}
    moved = sum(size_of(x, capacity.of(x)) for x in crossing if x.rows)
    return saved - moved / device.speeds.link - device.speeds.call
