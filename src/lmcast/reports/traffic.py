"""Counts what passes between a bundle's ranks in a step, and estimates how long that takes."""

import math
from dataclasses import dataclass

from lmcast.bundle.manifest import Manifest
from lmcast.ir.ranks import HOST_OPS, AllReduce, GatherColumns, MergeAttention


@dataclass(frozen=True)
class Traffic:
    """The communication between the ranks in one step."""

    collectives: int = 0
    rounds: int = 0  # rounds of messages, each of which waits for the one before
    bytes: int = 0  # the bytes that reach the first rank, which receives the most


@dataclass(frozen=True)
class Link:
    """The network between the ranks. The defaults are those of 10 Gbit Ethernet."""

    bandwidth: float = 1.25e9  # bytes a second
    latency: float = 30e-6  # seconds

    def seconds(self, traffic: Traffic) -> float:
        return traffic.rounds * self.latency + traffic.bytes / self.bandwidth


def traffic_of(manifest: Manifest, rows: int) -> Traffic:
    """Return the traffic of a step of this many rows, of which one wants logits.

    A collective is counted as a binary tree of messages, whether MPI or a device runs it.
    """
    ranks, passes, received = manifest.settings.shards, list[int](), 0
    for op in (op for x in manifest.launches[manifest.programs[0].launches] for op in x.ops):
        axis, *inner = op.type.partition("[")[2].removesuffix("]").split(", ")
        count = 1 if axis == "wanted" else rows
        if (kind := HOST_OPS.get(op.op)) is AllReduce:
            size = 4 * count * math.prod(map(int, inner))
            passes.append(1 + AllReduce.is_scattered(ranks, size))
            received += (ranks - 1) * (2 * size // ranks if passes[-1] == 2 else size)
        elif kind is MergeAttention:
            passes.append(1)
            received += (ranks - 1) * 8 * count * int(inner[0])
        elif kind is GatherColumns:
            passes.append(1)
            received += 4 * sum(op.attributes["widths"][1:])
    return Traffic(len(passes), sum(passes) * math.ceil(math.log2(ranks)), received)
