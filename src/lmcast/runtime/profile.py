"""Where the time of the steps goes, kernel by kernel, and how fast each kernel works."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lmcast.bundle.manifest import LaunchEntry


@dataclass
class KernelTime:
    """`bytes` counts weights once a step and the KV cache once a sequence: the least to be read."""

    launches: int = 0
    seconds: float = 0
    bytes: int = 0
    macs: int = 0


@dataclass(frozen=True)
class _Step:
    positions: Sequence[int]
    slots: Sequence[int]
    wanted: Sequence[int]

    def work(self, axis: str, window: int | None) -> tuple[int, int, int]:
        """The rows on an axis, and the positions read: once a sequence, and once a row."""
        rows = self.wanted if axis == "wanted" else range(len(self.slots))
        ends = [self.positions[row] + 1 for row in rows]
        seen = [min(end, window or end) for end in ends]
        return (
            len(rows),
            sum({self.slots[row]: n for row, n in zip(rows, seen, strict=True)}.values()),
            sum(seen),
        )


class Profile:
    """The library adds to `seconds`, and the engine calls `record` after each step."""

    def __init__(self, launches: Sequence[LaunchEntry]) -> None:
        self.seconds = np.zeros(len(launches))
        self._launches = launches
        self._times = {phase: np.zeros(len(launches)) for phase in ("prefill", "decode")}
        self._steps: dict[str, list[_Step]] = defaultdict(list)

    def record(self, positions: Sequence[int], slots: Sequence[int], wanted: Sequence[int]) -> None:
        phase = "decode" if len(set(slots)) == len(slots) == len(wanted) else "prefill"
        self._steps[phase].append(_Step(positions, slots, wanted))
        self._times[phase] += self.seconds
        self.seconds[:] = 0

    def phases(self) -> dict[str, dict[tuple[str, str], KernelTime]]:
        """For prefill and for decode, the totals of each (kernel, ops)."""
        found: dict[str, dict[tuple[str, str], KernelTime]] = {}
        for phase, steps in self._steps.items():
            kinds = {(launch.rows, launch.window) for launch in self._launches}
            work = {kind: np.array([step.work(*kind) for step in steps]).T for kind in kinds}
            kernels = found[phase] = defaultdict(KernelTime)
            for launch, seconds in zip(self._launches, self._times[phase], strict=True):
                rows, cached, attended = work[launch.rows, launch.window]
                runs, total = int(np.count_nonzero(rows)), kernels[launch.kernel, launch.label]
                total.launches += runs
                total.seconds += seconds
                total.bytes += runs * launch.weight_bytes + cached.sum() * launch.position_bytes
                total.macs += rows.sum() * launch.row_macs + attended.sum() * launch.position_macs
        return found
