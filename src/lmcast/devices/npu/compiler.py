"""The stages, in order: tile, allocate, lower, schedule and encode."""

from dataclasses import asdict, dataclass
from functools import cached_property

from lmcast.devices.npu.allocate import Homes, allocate, extent
from lmcast.devices.npu.chip import Chip
from lmcast.devices.npu.encode import encode
from lmcast.devices.npu.isa import Instruction
from lmcast.devices.npu.lower import lower
from lmcast.devices.npu.lower.tiling import Tiling
from lmcast.devices.npu.memory import L2
from lmcast.devices.npu.precision import packing_of, with_narrowing
from lmcast.devices.npu.program import Program
from lmcast.devices.npu.schedule import schedule
from lmcast.devices.npu.stream import Stream
from lmcast.devices.npu.tile import Tiler
from lmcast.errors import DeviceError
from lmcast.ir.graph import Graph, Region
from lmcast.ir.leaves import Constant, State
from lmcast.ir.segment import Segment, name_of
from lmcast.ir.tensor import Capacity, Tensor


def size_in_dram(chip: Chip, leaf: Tensor) -> int:
    if isinstance(leaf.op, Constant) and len(leaf.shape) == 2:
        packing = packing_of(chip, leaf)
        return packing.start + leaf.dim(0) * packing.stored(leaf.width)
    rows, size = extent(leaf, Capacity(0, 0))
    return rows * size


@dataclass
class Compilation:
    """Each stage runs when its result is first asked for."""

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
    def homes(self) -> Homes:
        homes = allocate(self.graph, list(self.kernels), self.segment.capacity, self.chip.l2.size)
        if homes.scratch >= 1 << 31:
            raise DeviceError(
                "a program's tensors cannot fit the DMA's 2 GiB of DRAM; lower --chunk"
            )
        return homes

    def scheduled(self) -> tuple[Program, list[Instruction]]:
        stream, homes = Stream(self.chip, self.homes), self.homes
        for kernel, tiling in self.kernels.items():
            lower(stream, kernel, tiling)
        instructions = schedule(stream.instructions)
        inputs = {name: t for name, t in self.segment.inputs.items() if t in homes.areas}
        outputs = {name: self.graph.outputs[name] for name in self.segment.outputs}
        manifest = {
            "chip": self.chip.name,
            "capacity": asdict(self.segment.capacity),
            "scratch": homes.scratch,
            "regions": [
                {
                    "name": name_of(t),
                    "size": size_in_dram(self.chip, t),
                    "is_state": isinstance(t.op, State),
                }
                for t in homes.regions
            ],
            "inputs": {name: homes.areas[tensor]._asdict() for name, tensor in inputs.items()},
            "outputs": {name: homes.areas[tensor]._asdict() for name, tensor in outputs.items()},
            "lists": list(map(asdict, stream.listings)),
        }
        return Program(encode(self.chip.machine, instructions), manifest), instructions

    def tilings_text(self) -> str:
        return "".join(
            f"{kernel}: {kernel.tensors[-1].type}, {t}\n" for kernel, t in self.kernels.items()
        )

    def homes_text(self) -> str:
        return "".join(
            f"{t!r}: {a.rows * a.size:,} bytes at {a.offset:,} "
            f"of {'L2' if a.region == L2 else 'DRAM'}\n"
            for t, a in self.homes.areas.items()
        )
