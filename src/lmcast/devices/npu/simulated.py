"""The device `npu`, whose programs run on the simulator, from Python or from C."""

from collections.abc import Sequence

import numpy as np

from lmcast.devices.addresses import Addressing
from lmcast.devices.library.segments import RunsFromC, SegmentInfo, describe_segment
from lmcast.devices.npu import Npu
from lmcast.devices.npu.driver import Driver, Simulator
from lmcast.devices.npu.simulator import device_units
from lmcast.devices.npu.table import IndexList
from lmcast.ir.segment import Segment
from lmcast.native.toolchain import Toolchain
from lmcast.progress import Workers

# The kinds of list, in the order of the enum in `native/device.c`.
_KINDS = ("select", "write", "history", "attention")


class SimulatedNpu(Npu, RunsFromC):
    """An NPU on lmcast's simulator. Each binary carries the chip's parameters."""

    def hardware(self) -> str:
        return "a simulator, whose speed is not the chip's"

    def open_driver(self) -> Driver:
        return Simulator()

    def library(self, toolchain: Toolchain, flags: Sequence[str]) -> bytes:
        return toolchain.build(device_units(flags), Workers(1))

    def described(self, segment: Segment) -> tuple[SegmentInfo, bytes]:
        """Return a segment with its code, which is the `Header` of `native/device.c` and more."""
        program = self._backend.built(segment).program
        info, manifest = describe_segment("npu", segment, holds_results=False), program.manifest
        numbers = {tensor.name: number for number, tensor in enumerate(info.tensors)}
        areas = [(info.inputs[name], area) for name, area in manifest.inputs.items()]
        areas += ((info.outputs[name], area) for name, area in manifest.outputs.items())
        counts = map(len, (manifest.regions, manifest.inputs, manifest.outputs, manifest.lists))
        records = [
            (manifest.scratch, *counts),
            *((numbers[region.name], region.size, region.is_state) for region in manifest.regions),
            *((number, a.offset, a.rows, a.size, a.tag) for number, a in areas),
            *(_list_record(index_list, info) for index_list in manifest.lists),
        ]
        return info, np.array(sum(records, ()), np.int64).tobytes() + program.binary


def _list_record(index_list: IndexList, info: SegmentInfo) -> tuple[int, ...]:
    """Return the fields of a C `List`. The chip selects no integers, so those are inputs."""
    source = index_list.source
    head = _KINDS.index(index_list.kind), index_list.rows, index_list.first_row, index_list.step
    if not isinstance(source, Addressing):
        return *head, -1, info.inputs[source], -1, -1, 0, 0
    operands = source.firsts, source.positions, source.slots, source.tables
    numbers = (info.inputs[operand.name] if operand else -1 for operand in operands)
    return *head, *numbers, source.block_size, source.window or 0
