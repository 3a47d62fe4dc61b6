"""Where the time of the steps goes, kernel by kernel, and how fast each kernel works."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lmcast.bundle.manifest import Manifest
from lmcast.formats import Array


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

    def __init__(self, manifest: Manifest) -> None:
        self.seconds = np.zeros(len(manifest.launches))
        self._manifest = manifest
        self._times: dict[tuple[str, str], Array] = defaultdict(lambda: np.zeros_like(self.seconds))
        self._steps: dict[tuple[str, str], list[_Step]] = defaultdict(list)

    def record(
        self, graph: str, positions: Sequence[int], slots: Sequence[int], wanted: Sequence[int]
    ) -> None:
        text = "decode" if len(set(slots)) == len(slots) == len(wanted) else "prefill"
        phase = graph, text if graph == "step" else graph
        self._steps[phase].append(_Step(positions, slots, wanted))
        self._times[phase] += self.seconds
        self.seconds[:] = 0

    def phases(self) -> dict[str, dict[tuple[str, str], KernelTime]]:
        """For prefill, decode and the tower, the totals of each (kernel, ops)."""
        found: dict[str, dict[tuple[str, str], KernelTime]] = {}
        for (graph, phase), steps in self._steps.items():
            own = self._manifest.programs_of(graph)[0].launches
            launches, times = self._manifest.launches[own], self._times[graph, phase][own]
            kinds = {(launch.rows, launch.window) for launch in launches}
            work = {kind: np.array([step.work(*kind) for step in steps]).T for kind in kinds}
            kernels = found[phase] = defaultdict(KernelTime)
            for launch, seconds in zip(launches, times, strict=True):
                rows, cached, attended = work[launch.rows, launch.window]
                runs, total = int(np.count_nonzero(rows)), kernels[launch.kernel, launch.label]
                total.launches += runs
                total.seconds += seconds
                total.bytes += runs * launch.weight_bytes + cached.sum() * launch.position_bytes
                total.macs += rows.sum() * launch.row_macs + attended.sum() * launch.position_macs
        return found
