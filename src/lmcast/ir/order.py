"""Puts ops in an order that can run, when some must stay together or must take turns."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from lmcast.ir.patterns import DeviceKernel
from lmcast.ir.ranks import Collective
from lmcast.ir.tensor import Tensor


def in_order(
    tensors: Sequence[Tensor], fused: Iterable[DeviceKernel] = ()
) -> dict[DeviceKernel, list[Tensor]]:
    """Return some ops as kernels in order, each with the ops among them that it waits for.

    The ops come in topological order, and keep it as far as they can. Each is a kernel of its own,
    unless a `fused` one has it. A collective waits for the one before it, so that every rank runs
    them in the same order.
    """
    owners = {tensor: DeviceKernel(tensor.op.label, (tensor,)) for tensor in tensors}
    owners |= {op: kernel for kernel in fused if kernel.result in owners for op in kernel.ops}
    numbers = {t: t.op.number for t in tensors if isinstance(t.op, Collective)}
    earlier = {b: [a] for a, b in pairwise(sorted(numbers, key=numbers.__getitem__))}

    ordered: dict[DeviceKernel, list[Tensor]] = {}
    stack = [owners[tensor] for tensor in reversed(tensors) if owners[tensor].result is tensor]
    while stack:
        kernel = stack[-1]
        read = [x.origin for op in kernel.ops for x in op.inputs] + earlier.get(kernel.result, [])
        needed = [x for x in read if owners.get(x, kernel) is not kernel]
        if waiting := [owners[x] for x in needed if owners[x] not in ordered]:
            stack += reversed(waiting)
        else:
            ordered.setdefault(stack.pop(), needed)
    return ordered


def ops_in_order(tensors: Sequence[Tensor], fused: Iterable[DeviceKernel] = ()) -> list[Tensor]:
    """Return the ops of `in_order`'s kernels, one after another."""
    return [op for kernel in in_order(tensors, fused) for op in kernel.ops]
