"""Lays out a device's weights and state, and writes the packed weights."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import xxhash

from lmcast.bundle.manifest import DeviceEntry, TensorEntry
from lmcast.devices.protocol import Device
from lmcast.devices.registry import device_errors, plugin_of
from lmcast.errors import DeviceError
from lmcast.files import write_at
from lmcast.formats import Array
from lmcast.ir.graph import Region
from lmcast.ir.leaves import Constant, Leaf
from lmcast.ir.memory import shape_of
from lmcast.ir.paged import storage
from lmcast.ir.segment import Segment, is_persistent, name_of
from lmcast.ir.tensor import Tensor

_ALIGNMENT = 256


@dataclass(frozen=True)
class Layout:
    """The place of each constant and state tensor on a device, and the size of each buffer."""

    device: Device
    tensors: Mapping[Tensor, TensorEntry]
    sizes: Mapping[str, int]

    @property
    def constants(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if isinstance(tensor.op, Constant)]

    @property
    def entry(self) -> DeviceEntry:
        """The layout as a bundle's manifest records it."""
        return DeviceEntry(
            name=self.device.name,
            argument=self.device.recorded_argument,
            plugin=plugin_of(self.device),
            buffers=dict(self.sizes),
            tensors={name_of(tensor): entry for tensor, entry in self.tensors.items()},
            activations=self.device.arithmetic.activations,
            memory=self.device.stated_memory(),
            runs_from_c=self.device.runs_from_c,
        )

    def write(self, descriptor: int, constant: Tensor) -> str:
        """Pack a constant into an open file, and return a digest of its bytes."""
        entry, digest, done = self.tensors[constant], xxhash.xxh3_128(), 0
        for chunk in self._packed(constant):
            data = chunk if isinstance(chunk, bytes) else np.ascontiguousarray(chunk).tobytes()
            if done + len(data) > entry.size:
                raise DeviceError(
                    f"the device {self.device.name} packs {name_of(constant)} into more than "
                    f"the {entry.size:,} bytes of its size"
                )
            write_at(descriptor, data, entry.offset + done)
            digest.update(data)
            done += len(data)
        return digest.hexdigest()

    def _packed(self, constant: Tensor) -> Iterable[Array | bytes]:
        with device_errors(self.device.name, f"pack {name_of(constant)}"):
            yield from self.device.pack(constant)


def lay_out(device: Device, regions: Iterable[Region], segments: Iterable[Segment]) -> Layout:
    """Place the constants and state that some regions use, and size the segments' scratch."""
    tensors, sizes = dict[Tensor, TensorEntry](), {"weights": 0, "state": 0}
    leaves = dict.fromkeys(
        storage(x) for region in regions for x in region.inputs if is_persistent(x)
    )
    with device_errors(device.name, "plan its memory"):
        for leaf in leaves:
            assert isinstance(leaf.op, Leaf)
            buffer, size = leaf.op.buffer, int(device.size(leaf))
            tensors[leaf] = TensorEntry(
                buffer=buffer,
                offset=sizes[buffer],
                size=size,
                shape=shape_of(leaf),
                format=leaf.format.name,
            )
            sizes[buffer] += size + -size % _ALIGNMENT
        sizes["scratch"] = max(map(device.scratch, segments), default=0)
    return Layout(device, tensors, sizes)
