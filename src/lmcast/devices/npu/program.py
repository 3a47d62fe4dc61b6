"""A compiled program's files."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NotRequired, TypedDict

from msgspec import Struct

from lmcast.devices.npu.memory import Area
from lmcast.devices.npu.simulator import DramRegion, SimulationResult, simulate
from lmcast.devices.npu.table import IndexList, fill_table
from lmcast.devices.protocol import Files
from lmcast.devices.stored import parse_file, require_version
from lmcast.formats import Array
from lmcast.ir.tensor import Capacity

BINARY, MANIFEST, CHECK, STATISTICS = "program.bin", "manifest.json", "check.npz", "statistics.json"

# The version of the manifest, the check file and the statistics. The binary carries its own.
VERSION = 2


class RegionEntry(Struct, frozen=True, kw_only=True):
    """A region of DRAM that holds one constant or one state tensor."""

    name: str
    size: int
    is_state: bool


class ProgramManifest(Struct, frozen=True, kw_only=True):
    """The content of a program's `manifest.json`: what the host must set up before a run."""

    version: int
    chip: str
    capacity: Capacity
    scratch: int  # the bytes of region 0
    regions: list[RegionEntry]  # from region 2; region 1 holds attention's bounds
    inputs: dict[str, Area]  # in scratch
    outputs: dict[str, Area]
    lists: list[IndexList]  # of the state table


class DepthTime(TypedDict):
    """What one simulated run takes with some positions in the cache before it."""

    depth: int
    seconds: float
    cycles_by_op: dict[str, int]


class Statistics(TypedDict):
    """The content of a program's `statistics.json`: what one simulated run takes."""

    simulated: bool
    chip: str
    depth: int  # the positions in the cache before the run
    cycles: int
    seconds: float
    estimated_cycles: int  # by the scheduler
    roofline_cycles: dict[str, int]  # the fewest that DRAM allows, and that compute does
    share_of_roofline: float
    utilisation: dict[str, float]  # by engine
    instructions: int
    waits: int
    dram_read: int
    dram_written: int
    spilled: int
    peak_l1: int
    peak_l2: int
    compression: int | float  # of the matrices in DRAM
    timeline: dict[str, list[int]]  # by engine, the percentage of each interval that it is busy
    # The programs of format 1 lack these.
    depths: NotRequired[list[DepthTime]]  # from the least; more than one if the depth matters
    bandwidth: NotRequired[float]  # of the DRAM, in bytes a second


@dataclass(frozen=True)
class NpuProgram:
    """A segment's instructions, with their manifest."""

    binary: bytes
    manifest: ProgramManifest

    @classmethod
    def read(cls, files: Files) -> "NpuProgram":
        """Parse a program's files. Raises DeviceError if they are of another version."""
        require_version("npu", files, MANIFEST, VERSION)
        return cls(files[BINARY], parse_file("npu", files, MANIFEST, ProgramManifest))

    def time(self, inputs: Mapping[str, Array], ends: Array | None = None) -> SimulationResult:
        """Count a run's cycles without computing values. Only the integer inputs are needed.

        The binary must be in lmcast's own encoding. `ends` is as for `simulate`.
        """
        table, bounds = fill_table(self.manifest.lists, inputs)
        regions = [DramRegion(self.manifest.scratch, True), DramRegion(bounds.nbytes, False)]
        regions += (DramRegion(entry.size, entry.is_state) for entry in self.manifest.regions)
        return simulate(self.binary, table, regions, None, ends)
