"""The interface of an NPU's driver, and the simulator behind it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lmcast.devices.npu.encode import machine_of
from lmcast.devices.npu.isa import Machine
from lmcast.devices.npu.memory import PERSISTENT_TAG
from lmcast.devices.npu.program import ProgramManifest
from lmcast.devices.npu.simulator import DramRegion, on_chip_memory, simulate
from lmcast.formats import Array


class Driver(ABC):
    """Holds regions of a chip's DRAM, and runs programs on them. One thread at a time calls it.

    A region and a loaded program may be any objects. Data is a flat array of bytes.
    """

    @abstractmethod
    def allocate(self, size: int, is_writable: bool) -> Any:
        """Return a new region. If it is not writable, only the host changes it."""

    @abstractmethod
    def write(self, region: Any, offset: int, data: Array) -> None:
        """Copy bytes into a region."""

    @abstractmethod
    def read(self, region: Any, offset: int, size: int) -> Array:
        """Return some bytes of a region."""

    @abstractmethod
    def load(self, binary: bytes, manifest: ProgramManifest) -> Any:
        """Return a program, ready to run. The binary is what `Npu.encode` gave."""

    @abstractmethod
    def run(self, program: Any, table: Array, regions: Sequence[Any]) -> Mapping[str, float]:
        """Run a program to its end, and return any counters for the profile, by name.

        `table` is the int32 state table, and an instruction's `region` is an index into `regions`.
        """

    def free(self, region: Any) -> None:  # noqa: B027
        """Release a region before the driver is closed."""

    def close(self) -> None:  # noqa: B027
        """Release the chip, with all its regions and programs."""


class Simulator(Driver):
    """The simulator, which takes binaries in lmcast's own encoding."""

    def __init__(self) -> None:
        self._memories: dict[Machine, Array] = {}  # the L1 and L2 of each chip

    def allocate(self, size: int, is_writable: bool) -> DramRegion:
        tags = np.zeros(size, np.uint8) if is_writable else None
        return DramRegion(size, is_writable, np.zeros(size, np.uint8), tags)

    def write(self, region: DramRegion, offset: int, data: Array) -> None:
        assert region.data is not None
        region.data[offset:][: len(data)] = data
        if region.tags is not None:
            region.tags[offset:][: len(data)] = PERSISTENT_TAG

    def read(self, region: DramRegion, offset: int, size: int) -> Array:
        assert region.data is not None
        return region.data[offset:][:size]

    def load(self, binary: bytes, manifest: ProgramManifest) -> tuple[bytes, ProgramManifest]:
        return binary, manifest

    def run(
        self, program: tuple[bytes, ProgramManifest], table: Array, regions: Sequence[DramRegion]
    ) -> Mapping[str, float]:
        (binary, manifest), (scratch, *others) = program, regions
        if (machine := machine_of(binary)) not in self._memories:
            self._memories[machine] = on_chip_memory(machine)
        assert scratch.tags is not None
        scratch.tags[: manifest.scratch] = 0  # all but the inputs is uninitialised
        for area in manifest.inputs.values():
            scratch.tags[area.offset :][: area.rows * area.size] = area.tag
        regions = replace(scratch, size=manifest.scratch), *others
        result = simulate(binary, table, regions, self._memories[machine])
        moved = result.dram_read + result.dram_written
        return {"simulated cycles": result.cycles, "simulated DRAM bytes": moved}
