"""An NPU: a grid of matrix tiles, whose memories and streams are planned ahead."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmcast.devices.npu import encode
from lmcast.devices.npu.driver import Driver
from lmcast.devices.npu.isa import Instruction, Machine
from lmcast.devices.npu.runtime import NpuRuntime
from lmcast.devices.protocol import Context, Device, Files, Runtime
from lmcast.formats import Array
from lmcast.formats.arithmetic import Arithmetic
from lmcast.ir.segment import Segment
from lmcast.ir.tensor import Tensor
from lmcast.plan.work import Speeds

if TYPE_CHECKING:
    from lmcast.devices.npu.backend import Backend
    from lmcast.devices.npu.chip import Chip


class Npu(Device):
    """A device for which lmcast's NPU compiler makes the programs. Its argument names a chip file.

    A subclass gives the chip's driver, and may give its own encoding of the instructions. Only the
    compiler reads the chip file.
    """

    is_static = True
    stages = ("tile", "allocate", "schedule")
    tolerance = 1e-2  # a large attention rounds its softmax weights to bf16
    default_chip = "small"  # the chip file, if the argument names none

    @abstractmethod
    def open_driver(self) -> Driver:
        """Return the driver that holds the chip's DRAM and runs its programs."""

    def encode(self, machine: Machine, instructions: Sequence[Instruction]) -> bytes:
        """Return a program's binary for the driver. Several threads may call this at once."""
        return encode.encode(machine, instructions)

    def disassemble(self, binary: bytes) -> Iterable[str]:
        """Return a binary as lines of text, for `lmcast npu disasm`."""
        return encode.disassemble(binary)

    @property
    def recorded_argument(self) -> str:
        return Path(self.argument).name

    @cached_property
    def arithmetic(self) -> Arithmetic:  # type: ignore[override]
        from lmcast.devices.npu.precision import arithmetic_of

        return arithmetic_of(self._chip)

    @property
    def speeds(self) -> Speeds:  # type: ignore[override]
        return self._backend.speeds

    def stated_memory(self) -> int | None:
        return self._chip.dram.size

    def refusal(self, op: Tensor) -> str | None:
        return self._backend.refusal(op)

    def size(self, leaf: Tensor) -> int:
        return self._backend.size(leaf)

    def pack(self, constant: Tensor) -> Iterable[Array]:
        return self._backend.pack(constant)

    def scratch(self, segment: Segment) -> int:
        return self._backend.compilation(segment).allocation.scratch

    def report(self, segment: Segment) -> Mapping[str, Any]:
        return self._backend.built(segment).statistics

    def stage(self, segment: Segment, name: str) -> Files:
        return self._backend.stage(segment, name)

    def compile(self, segment: Segment) -> Files:
        return self._backend.compile(segment)

    def identity(self) -> str:
        return f"{super().identity()} {self._chip.model_dump_json()}"

    def open(self, context: Context) -> Runtime:
        return NpuRuntime(self.open_driver(), context)

    @cached_property
    def _chip(self) -> "Chip":
        from lmcast.devices.npu.chip import read_chip

        return read_chip(self.argument or self.default_chip)

    @cached_property
    def _backend(self) -> "Backend":
        from lmcast.devices.npu.backend import Backend

        return Backend(self._chip, self.encode)
