"""Divides ops between the CPU and a device, in as few segments as their order allows."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import TypeAlias

from lmcast.ir.entry_points import Entry
from lmcast.ir.graph import Graph, computed
from lmcast.ir.leaves import Transient
from lmcast.ir.order import in_order
from lmcast.ir.paged import StateOp, storage, writes_state
from lmcast.ir.patterns import DeviceKernel
from lmcast.ir.segment import name_of
from lmcast.ir.tensor import Tensor

# Each op that stays on the CPU, and why.
Reasons: TypeAlias = dict[Tensor, str]


def keep_state_together(graphs: Iterable[Graph], reasons: Reasons) -> Reasons:
    """Return `reasons`, extended to every op that shares state with an op on the CPU.

    State never moves between the CPU and a device, so all of its users must be on one side.
    """
    users: defaultdict[str, list[Tensor]] = defaultdict(list)
    for tensor in (tensor for graph in graphs for tensor in computed(graph.tensors)):
        for name in state_of(tensor):
            users[name].append(tensor)
    reasons, pending = dict(reasons), list(reasons)
    while pending:
        tensor = pending.pop()
        for other in (o for name in state_of(tensor) for o in users[name] if o not in reasons):
            reasons[other] = f"its state is on the CPU, with {tensor.op.label}"
            pending.append(other)
    return reasons


def state_of(tensor: Tensor) -> list[str]:
    """Return the names of the state tensors that an op reads or writes."""
    return [name_of(storage(state)) for state in StateOp.states(tensor)]


def segments(
    tensors: Sequence[Tensor], offloaded: Container[Tensor], fused: Iterable[DeviceKernel] = ()
) -> list[list[Tensor]]:
    """Divide ops, given in topological order, into runs that are all offloaded or all not.

    The CPU and the device take turns, and each runs all that it can before the other's turn.
    The ops of a `fused` kernel stay together.
    """
    kernels = in_order(tensors, fused)
    return min((_turns(kernels, offloaded, first) for first in (True, False)), key=len)


def _turns(
    kernels: Mapping[DeviceKernel, list[Tensor]], offloaded: Container[Tensor], device_first: bool
) -> list[list[Tensor]]:
    owners, turns = {op: kernel for kernel in kernels for op in kernel.ops}, dict[object, int]()
    for kernel, needed in kernels.items():
        earliest = max((turns[owners[x]] for x in needed), default=0)
        is_device_turn = (earliest % 2 == 0) == device_first
        turns[kernel] = earliest if (kernel.result in offloaded) == is_device_turn else earliest + 1
        writes = (write for op in kernel.ops for write in transient_writes(op))
        turns |= dict.fromkeys(map(owners.get, writes), turns[kernel])
    found: defaultdict[int, list[Tensor]] = defaultdict(list)
    for kernel in kernels:
        found[turns[kernel]] += kernel.ops
    return [found[turn] for turn in sorted(found)]


def transient_writes(tensor: Tensor) -> list[Tensor]:
    """Return the writes to transient state that an op reads.

    They must be in the op's segment, because a device keeps such state for only one call.
    """
    return [x for x in tensor.inputs if writes_state(x) and isinstance(storage(x).op, Transient)]


def unprofitable(
    graphs: Mapping[Entry, Graph],
    reasons: Reasons,
    fused: Sequence[DeviceKernel],
    gain: Callable[[Entry, list[Tensor]], float],
) -> list[Tensor]:
    """Return the ops of the device's segments that save no time.

    `gain` gives the seconds that a segment saves. Segments that share state are judged together.
    """
    groups: list[tuple[set[str], list[Tensor], float]] = []
    for entry, graph in graphs.items():
        tensors = computed(graph.tensors)
        for ops in segments(tensors, set(tensors) - reasons.keys(), fused):
            if ops[0] in reasons:
                continue
            state, saved = {name for op in ops for name in state_of(op)}, gain(entry, ops)
            for group in [group for group in groups if group[0] & state]:
                groups.remove(group)
                state, ops, saved = state | group[0], ops + group[1], saved + group[2]
            groups.append((state, ops, saved))
    return [op for _, ops, saved in groups if saved <= 0 for op in ops]
