"""What a package imports to put lmcast's NPU compiler on its own chip. See `docs/npu.md`."""

from lmcast.devices.npu import Npu, isa
from lmcast.devices.npu.driver import Driver, Simulator
from lmcast.devices.npu.program import ProgramManifest

__all__ = ["Driver", "Npu", "ProgramManifest", "Simulator", "isa"]
