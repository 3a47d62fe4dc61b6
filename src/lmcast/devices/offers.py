"""Offers ops to a device, singly and as the patterns of its fused kernels."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from lmcast.devices.protocol import Device
from lmcast.formats import Grouped, Paged
from lmcast.ir.graph import Graph, computed
from lmcast.ir.leaves import Constant
from lmcast.ir.ops import Matmul, matrix_of
from lmcast.ir.paged import Attention, StateOp
from lmcast.ir.patterns import DeviceKernel, claimed
from lmcast.ir.ranks import Collective, HostOp
from lmcast.ir.tensor import MODEL_OPS, Tensor
from lmcast.passes.partition import Reasons, keep_state_together


class Answer(NamedTuple):
    """The reason for each op that stays on the CPU, and the device's fused kernels."""

    reasons: Reasons
    fused: list[DeviceKernel]


def not_offered(device: Device, op: Tensor, may_round: bool) -> str | None:
    """Return why a device is not asked about an op, or None if it is.

    `may_round` says whether `--activations` lets a matmul's input be rounded to integers.
    """
    if isinstance(op.op, HostOp):
        is_offered = device.has_links and isinstance(op.op, Collective)
        return None if is_offered else "it is between the ranks"
    if not device.takes_every_op:
        if op.op.label not in MODEL_OPS:
            return "this device is not offered this op"
        for format in (x.format for x in op.inputs):
            if isinstance(format, Grouped) and format.is_for_sources:
                return f"this device is not offered {format.name}"
    return _against_arithmetic(device, op, may_round)


def offer(
    device: Device,
    graphs: Collection[Graph],
    barred: Mapping[Tensor, str],
    may_fuse: Callable[[DeviceKernel], bool] = lambda kernel: True,
) -> Answer:
    """Offer a device all the ops but those that are `barred`, each for a reason.

    A fused kernel is given up if the state of one of its ops must stay on the CPU.
    """
    barred, ops = dict(barred), (op for graph in graphs for op in computed(graph.tensors))
    refused = {op: str(why) for op in ops if op not in barred and (why := device.refusal(op))}

    def accepts(kernel: DeviceKernel) -> bool:
        if not (barred.keys().isdisjoint(kernel.ops) and may_fuse(kernel)):
            return False
        if why := device.fused_refusal(kernel):
            refused.update((op, f"in {kernel.name}, {why}") for op in kernel.ops if op in refused)
        return not why

    while True:
        fused = [kernel for graph in graphs for kernel in claimed(graph, device.patterns, accepts)]
        taken = {op for kernel in fused for op in kernel.ops}
        left = {op: why for op, why in refused.items() if op not in taken}
        reasons = keep_state_together(graphs, barred | left)
        if taken.isdisjoint(reasons):
            return Answer(reasons, fused)
        barred |= {op: why for op, why in reasons.items() if op in taken}


def _against_arithmetic(device: Device, op: Tensor, may_round: bool) -> str | None:
    """Return how an op's formats differ from those that the device states, or None."""
    arithmetic = device.arithmetic
    for matrix in (x for x in op.inputs if isinstance(x.op, Constant) and len(x.shape) == 2):
        if not arithmetic.takes(matrix.format):
            return f"the device takes no {matrix.format.name} weights"
    for cache in StateOp.states(op) if arithmetic.cache and isinstance(op.op, Attention) else ():
        if isinstance(cache.format, Paged) and cache.format.element.name != arithmetic.cache:
            return f"the device's cache is {arithmetic.cache}, and not {cache.format.element.name}"
    if arithmetic.largest_code and op.op == Matmul():
        matrix_op = matrix_of(op)
        if isinstance(matrix_op.type.format, Grouped) and not may_round:
            return "--activations float forbids the device's rounding"
        is_unscaled = arithmetic.is_static and matrix_op.input_scale is None
        if isinstance(matrix_op.type.format, Grouped) and is_unscaled:
            return "calibration has measured no scale for its input"
    return None
