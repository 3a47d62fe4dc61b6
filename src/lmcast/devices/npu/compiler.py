"""Compiles one segment, in the stages tile, allocate, lower, schedule and encode."""

from dataclasses import dataclass
from functools import cached_property

from lmcast.devices.npu.allocate import Allocation, allocate, extent
from lmcast.devices.npu.chip import Chip
from lmcast.devices.npu.encode import encode
from lmcast.devices.npu.isa import Instruction
from lmcast.devices.npu.lower.kernel import lower
from lmcast.devices.npu.lower.tiling import Tiling
from lmcast.devices.npu.memory import L2
from lmcast.devices.npu.precision import packing_of, with_narrowing
from lmcast.devices.npu.program import VERSION, NpuProgram, ProgramManifest, RegionEntry
from lmcast.devices.npu.schedule import schedule
from lmcast.devices.npu.stream import Stream
from lmcast.devices.npu.tile import Tiler
from lmcast.errors import DeviceError
from lmcast.ir.graph import Graph, Region
from lmcast.ir.leaves import Constant, State
from lmcast.ir.segment import Segment, name_of
from lmcast.ir.tensor import Capacity, Tensor


def size_in_dram(chip: Chip, leaf: Tensor) -> int:
    """Return the bytes that a packed constant, or a state tensor, takes in DRAM."""
    if isinstance(leaf.op, Constant) and len(leaf.shape) == 2:
        packing = packing_of(chip, leaf)
        return packing.start + leaf.dim(0) * packing.stored(leaf.width)
    rows, size = extent(leaf, Capacity(0, 0))
    return rows * size


@dataclass
class Compilation:
    """The compilation of a segment. Each stage runs when its result is first asked for."""

    chip: Chip
    tiler: Tiler
    segment: Segment

    @cached_property
    def graph(self) -> Graph:
        return with_narrowing(self.chip, self.segment)

    @cached_property
    def kernels(self) -> dict[Region, Tiling]:
        return dict(self.tiler.kernels(self.graph, self.segment.capacity))

    @cached_property
    def allocation(self) -> Allocation:
        allocation = allocate(
            self.graph, list(self.kernels), self.segment.capacity, self.chip.l2.size
        )
        if allocation.scratch >= 1 << 31:
            raise DeviceError(
                "a program's tensors cannot fit the DMA's 2 GiB of DRAM; lower --chunk"
            )
        return allocation

    def scheduled(self) -> tuple[NpuProgram, list[Instruction]]:
        """Lower, schedule and encode the kernels. Return the program and its instructions."""
        stream, allocation = Stream(self.chip, self.allocation), self.allocation
        for number, (kernel, tiling) in enumerate(self.kernels.items()):
            first = len(stream.instructions)
            lower(stream, kernel, tiling)
            for instruction in stream.instructions[first:]:
                instruction.kernel = number
        instructions = schedule(stream.instructions)
        inputs = {name: t for name, t in self.segment.inputs.items() if t in allocation.areas}
        outputs = {name: self.graph.outputs[name] for name in self.segment.outputs}
        regions = [
            RegionEntry(
                name=name_of(t), size=size_in_dram(self.chip, t), is_state=isinstance(t.op, State)
            )
            for t in allocation.regions
        ]
        manifest = ProgramManifest(
            version=VERSION,
            chip=self.chip.name,
            capacity=self.segment.capacity,
            scratch=allocation.scratch,
            regions=regions,
            inputs={name: allocation.areas[tensor] for name, tensor in inputs.items()},
            outputs={name: allocation.areas[tensor] for name, tensor in outputs.items()},
            lists=list(stream.index_lists),
        )
        return NpuProgram(encode(self.chip.machine, instructions), manifest), instructions

    def tilings_text(self) -> str:
        """Return a line for each kernel with its tiling, for `--stop-after tile`."""
        return "".join(
            f"{kernel}: {kernel.tensors[-1].type}, {t}\n" for kernel, t in self.kernels.items()
        )

    def allocation_text(self) -> str:
        """Return a line for each tensor with its place, for `--stop-after allocate`."""
        return "".join(
            f"{t!r}: {a.rows * a.size:,} bytes at {a.offset:,} "
            f"of {'L2' if a.region == L2 else 'DRAM'}\n"
            for t, a in self.allocation.areas.items()
        )
