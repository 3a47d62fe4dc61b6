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


class Profile:
    """The library adds to `seconds`, and the engine calls `record` after each step."""

    def __init__(self, launches: Sequence[LaunchEntry]) -> None:
        self.seconds = np.zeros(len(launches))
        self._launches = launches
        self._times = {phase: np.zeros(len(launches)) for phase in ("prefill", "decode")}
        self._steps: dict[str, list[tuple[int, int, int, int]]] = defaultdict(list)

    def record(self, positions: Sequence[int], slots: Sequence[int], wanted: int) -> None:
        lengths = {slot: position + 1 for slot, position in zip(slots, positions, strict=True)}
        phase = "decode" if len(lengths) == len(slots) == wanted else "prefill"
        attended = sum(positions) + len(positions)
        self._steps[phase].append((len(slots), wanted, sum(lengths.values()), attended))
        self._times[phase] += self.seconds
        self.seconds[:] = 0

    def phases(self) -> dict[str, dict[tuple[str, str], KernelTime]]:
        """For prefill and for decode, the totals of each (kernel, ops)."""
        found: dict[str, dict[tuple[str, str], KernelTime]] = {}
        for phase, steps in self._steps.items():
            rows, wanted, cached, attended = np.array(steps).T
            kernels = found[phase] = defaultdict(KernelTime)
            for launch, seconds in zip(self._launches, self._times[phase], strict=True):
                counts = wanted if launch.rows == "wanted" else rows
                runs, total = int(np.count_nonzero(counts)), kernels[launch.kernel, launch.ops]
                total.launches += runs
                total.seconds += seconds
                total.bytes += (
                    runs * launch.weight_bytes + int(cached.sum()) * launch.position_bytes
                )
                total.macs += int(counts.sum()) * launch.row_macs
                total.macs += int(attended.sum()) * launch.position_macs
        return found
