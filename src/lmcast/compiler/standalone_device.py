"""Writes the tables from which the C runtime calls a bundle's device, and keeps a profile.

`native/c/devices.h` and `native/c/profile.h` declare their records.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from lmcast.bundle.manifest import (
    BUFFERS,
    DEVICE_WEIGHTS,
    Binding,
    DeviceEntry,
    DeviceLaunch,
    Manifest,
    ProgramEntry,
    SegmentEntry,
)
from lmcast.compiler.native_data import Data
from lmcast.devices.library import segments
from lmcast.devices.library.segments import SegmentInfo
from lmcast.formats import F32
from lmcast.ir.entry_points import InputName
from lmcast.native.checksum import checked_file
from lmcast.native.library import Numbers

# Each of a device's programs as its library gets it, with its code, by the name of its folder.
Described = Mapping[str, tuple[SegmentInfo, bytes]]

_EACH = ("step", "sequence", "row")


class ProfileLines:
    """Numbers the lines of a profile, of which there is one for each device and kind of kernel."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[str, str], int] = {}

    def __call__(self, device: str, op: str) -> int:
        return self._numbers.setdefault((device, op), len(self._numbers))

    def fields(self, manifest: Manifest, data: Data) -> dict[str, Numbers]:
        """Return `Standalone`'s fields for the profile. A device's launch counts its copies."""
        labels = ("copy" if isinstance(x, DeviceLaunch) else x.label for x in manifest.launches)
        lines = [
            [self(x.device, label)] for x, label in zip(manifest.launches, labels, strict=True)
        ]
        names = [list(map(data.add_text, line)) for line in self._numbers]
        return {"launch_lines": data.add_records(lines), "line_names": data.add_records(names)}


@dataclass(frozen=True)
class DeviceTables:
    """Adds a device's segments and launches to `native.bin`."""

    manifest: Manifest
    device: DeviceEntry
    described: Described
    data: Data
    lines: ProfileLines

    def fields(self, folder: Path) -> dict[str, Numbers]:
        """Return `Standalone`'s fields for the device, whose weights are in the folder."""
        data, infos = self.data, [info for info, _ in self.described.values()]
        sizes = self.device.buffers | {"scratch": max((i.scratch for i in infos), default=0)}
        return {
            "device_name": data.add_text(infos[0].device if infos else ""),
            "device_sizes": [sizes[buffer] for buffer in segments.BUFFERS],
            "device_weights": checked_file(folder / DEVICE_WEIGHTS),
            "device_segments": data.add_records(self._segment(*x) for x in self.described.values()),
            "device_launches": data.add_records(self._launches()),
        }

    def _segment(self, info: SegmentInfo, code: bytes) -> tuple[int, ...]:
        """Return a C `Segment`."""
        data, name, lines = self.data, self.device.name, list[list[int]]()
        for first, op in enumerate(info.ops):
            label = "+".join(each.label for each in info.ops[first:][: op.kernel_ops])
            lines += [[self.lines(name, label)]] * op.kernel_ops
        parts = map(data.add, (bytes(info.c_tensors()), bytes(info.c_ops()), code))
        ranges = sum((*parts, data.add_records(lines)), ())
        return info.may_round, self.lines(name, "whole segments"), *ranges

    def _launches(self) -> Iterator[tuple[int, ...]]:
        """Yield a C `DeviceLaunch` for each of each program's, in order."""
        for number, program in enumerate(self.manifest.programs):
            for index, launch in enumerate(self.manifest.launches[program.launches]):
                if isinstance(launch, DeviceLaunch):
                    segment = launch.segment
                    inputs = (segment.inputs.get(n) for n in (InputName.LASTS, InputName.POSITIONS))
                    lasts = next((self.manifest.tensors[x.tensor].offset for x in inputs if x), -1)
                    how = _EACH.index(segment.each), launch.rows == "wanted", segment.window or 0
                    variants = self.data.add_records(self._variants(program, segment))
                    yield number, index, *how, lasts, *variants

    def _variants(self, program: ProgramEntry, segment: SegmentEntry) -> Iterator[tuple[int, ...]]:
        """Yield a C `Variant` for each shape that a launch is compiled for."""
        records, folders = self.data.add_records, list(self.described)
        outputs = {n: x for n, x in segment.outputs.items() if n not in segment.hidden_outputs}
        for variant in segment.variants:
            info, _ = self.described[variant.program]
            yield (
                *(variant.rows, variant.length or 0, folders.index(variant.program)),
                *records(info.places(self.device.tensors, segment.state)),
                *records(
                    (info.inputs[n], *self._copy(program, x)) for n, x in segment.inputs.items()
                ),
                *records((info.outputs[n], *self._copy(program, x)) for n, x in outputs.items()),
            )

    def _copy(self, program: ProgramEntry, binding: Binding) -> tuple[int, ...]:
        """Return the host's side of a C `Copy`."""
        tensor = program.tensors.get(binding.tensor) or self.manifest.tensors[binding.tensor]
        pitch, size = (F32.row_bytes(math.prod(x)) for x in (tensor.shape[1:], binding.shape))
        return (
            BUFFERS.index(tensor.buffer),
            tensor.offset + F32.row_bytes(binding.start),
            pitch,
            size,
        )
