"""The half of the NPU device that compiles. Running a bundle does not import it."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import msgspec

from lmcast.devices.npu import rules
from lmcast.devices.npu.check import make_check
from lmcast.devices.npu.chip import Chip
from lmcast.devices.npu.compiler import Compilation, size_in_dram
from lmcast.devices.npu.isa import Instruction, Machine
from lmcast.devices.npu.precision import packing_of, rounds
from lmcast.devices.npu.program import BINARY, CHECK, MANIFEST, STATISTICS, NpuProgram, Statistics
from lmcast.devices.npu.spool import Spool
from lmcast.devices.npu.statistics import statistics
from lmcast.devices.npu.tile import Tiler
from lmcast.devices.protocol import Files
from lmcast.formats import Array
from lmcast.ir.leaves import Constant
from lmcast.ir.segment import Segment
from lmcast.ir.tensor import Tensor
from lmcast.plan.work import Speeds

# Each rank has a device of its own, and most of their kernels are alike.
_tiler_for = lru_cache(maxsize=1)(Tiler)


class Built(NamedTuple):
    """A segment's scheduled program, with its statistics."""

    program: NpuProgram  # in lmcast's own encoding, which the simulator reads
    binary: bytes  # in the chip's
    statistics: Statistics


class Backend:
    """The compiler for one chip. It keeps each segment's results, which are asked for often."""

    def __init__(
        self, chip: Chip, encode: Callable[[Machine, Sequence[Instruction]], bytes]
    ) -> None:
        self.chip, self._encode = chip, encode
        machine, hertz = self.chip.machine, self.chip.clock_mhz * 1e6
        macs = machine.tiles * machine.depth * machine.width
        self.speeds = Speeds(machine.dram_bandwidth * hertz, macs * hertz, link=10e9, call=20e-6)
        self._tiler, self._spool = _tiler_for(chip), Spool()
        self._compilations: dict[str, Compilation] = {}
        self._built: dict[str, Built] = {}

    def refusal(self, op: Tensor) -> str | None:
        return rules.refusal(self.chip, op)

    def size(self, leaf: Tensor) -> int:
        return size_in_dram(self.chip, leaf)

    def pack(self, constant: Tensor) -> Iterable[Array]:
        assert isinstance(constant.op, Constant)
        if len(constant.shape) == 1:
            return [constant.op.evaluate([])]
        return packing_of(self.chip, constant).pack(self._spool.encoded(constant))

    def compilation(self, segment: Segment) -> Compilation:
        """Return a segment's compilation, with whichever stages have run already."""
        return self._compilations.setdefault(
            str(segment), Compilation(self.chip, self._tiler, segment)
        )

    def built(self, segment: Segment) -> Built:
        """Return a segment's scheduled program, and its statistics."""
        if (key := str(segment)) not in self._built:
            program, instructions = (compilation := self.compilation(segment)).scheduled()
            numbers = statistics(compilation, program, instructions)
            self._built[key] = Built(
                program, self._encode(self.chip.machine, instructions), numbers
            )
        return self._built[key]

    def stage(self, segment: Segment, name: str) -> Files:
        """Return the files that show a segment after one stage of the compiler."""
        if name == "tile":
            return {"tilings.txt": self.compilation(segment).tilings_text().encode()}
        if name == "allocate":
            return {"homes.txt": self.compilation(segment).allocation_text().encode()}
        program, binary, numbers = self.built(segment)
        return {
            BINARY: binary,
            MANIFEST: msgspec.json.encode(program.manifest),
            STATISTICS: msgspec.json.encode(numbers),
        }

    def compile(self, segment: Segment) -> Files:
        """Return all of a segment's files, with its check file."""
        graph = self.compilation(segment).graph
        check = make_check(segment, graph if rounds(graph) else None, self._spool.stored)
        return {**self.stage(segment, "schedule"), CHECK: check}
