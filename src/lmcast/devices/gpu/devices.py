"""The three GPU devices, which differ in their tables and their drivers.

An argument is a list with commas. It may pick a GPU, by its number or by a part of its name, and
give `memory=BYTES` in place of the GPU's free memory. CUDA's may name architectures too.
"""

import contextlib
import importlib
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

from lmcast.devices.gpu import cubins
from lmcast.devices.gpu.drivers import Adapter, Driver
from lmcast.devices.gpu.runner import GpuRuntime
from lmcast.devices.protocol import Context, Device, Files, Runtime
from lmcast.errors import DeviceError, LmcastError, UsageError
from lmcast.formats import Array
from lmcast.ir.segment import Segment
from lmcast.ir.tensor import Tensor
from lmcast.kernels.gpu import tables
from lmcast.kernels.gpu.tables import GpuTable, Limits
from lmcast.plan.slabs import slabs_of
from lmcast.plan.work import Speeds
from lmcast.units import in_units, read_size

if TYPE_CHECKING:
    from lmcast.devices.gpu.program import Compiler

# `memory` leaves a margin, and changes a little between two calls. So a model is refused without
# trying only if it needs this many times as much.
_OVERDRAFT = 4 / 3


class Gpu(Device):
    """A device that runs generated kernels, on weights in the CPU's layout."""

    stages = ("source",)
    takes_every_op = True
    speeds = Speeds(bytes=60e9, macs=400e9, link=8e9, call=200e-6)  # a laptop's integrated GPU

    table: ClassVar[GpuTable]
    driver_name: ClassVar[str]
    assumed_limits: ClassVar[Limits]  # for a plan that is made without a GPU

    def __init__(self, argument: str = "") -> None:
        super().__init__(argument)
        items, self._given_memory = argument.split(","), None
        for item in [item for item in items if item.startswith("memory=")]:
            try:
                self._given_memory = read_size(item.removeprefix("memory="))
            except ValueError as cause:
                raise UsageError(f"bad option: in --device, {item!r:.80} ({cause})") from cause
            items.remove(item)
        self._choice = ",".join(items)

    @property
    def recorded_argument(self) -> str:
        """The choice of a GPU alone. The rest says how to compile, and not how to run."""
        return self._choice

    @cached_property
    def adapter(self) -> Adapter:
        """The GPU that the argument picks. With no choice, the ranks on a host take turns."""
        found: list[Adapter] = self._driver.adapters()
        choice = self._choice.strip().lower()
        if not choice:
            return self._usable(found[self.ordinal % max(1, sum(a.is_gpu for a in found))])
        for index, adapter in enumerate(found):
            if choice == str(index) if choice.isdigit() else choice in adapter.name.lower():
                return self._usable(adapter)
        listed = ", ".join(f"{index} ({adapter.name})" for index, adapter in enumerate(found))
        raise DeviceError(f"{self.name} has no device {self._choice!r:.80}; it has {listed}")

    def hardware(self) -> str:
        return self.adapter.name

    def memory(self) -> int:
        return self._free_memory if self._given_memory is None else self._given_memory

    def planned_memory(self) -> int | None:
        with contextlib.suppress(LmcastError):
            return self.memory()
        return None

    def shares_memory(self) -> bool:
        return self.adapter.shares_memory

    def largest_tensor(self) -> int:
        return self.limits.buffer_bytes

    def refusal(self, op: Tensor) -> str | None:
        return self._compiler.refusal(op)

    def pack(self, constant: Tensor) -> Iterable[Array]:
        return (slab.encode() for slab in slabs_of(constant))

    def size(self, leaf: Tensor) -> int:
        from lmcast.kernels.gpu.layout import size_of

        return size_of(leaf)

    def scratch(self, segment: Segment) -> int:
        return self._compiler.scratch(segment)

    def compile(self, segment: Segment) -> Files:
        return self._compiler.files(segment)

    def stage(self, segment: Segment, name: str) -> Files:
        return {n: text for n, text in self._compiler.files(segment).items() if ".json" not in n}

    def identity(self) -> str:
        return f"{self.name} {self.limits}"

    def open(self, context: Context) -> Runtime:
        tensors = (*context.weights.values(), *context.state.values())
        needed = context.scratch + sum(tensor.size for tensor in tensors)
        if needed > (free := self.memory()) * _OVERDRAFT:
            raise MemoryError(f"it needs {in_units(needed)}, and has {in_units(free)}")
        driver = self.open_driver(context.trace.is_on)
        try:
            return GpuRuntime(self.name, driver, context)
        except BaseException:
            driver.close()
            raise

    def open_driver(self, is_timed: bool) -> Driver[Any, Any]:
        """Start a queue of work on the GPU. Only one that `is_timed` can time its launches."""
        driver: Driver[Any, Any] = self._driver.open_driver(self.adapter, is_timed)
        return driver

    def _usable(self, adapter: Adapter) -> Adapter:
        """Return an adapter, or raise DeviceError if no kernel could run on it."""
        least = {"group_size": tables.LEAST_GROUP_SIZE, "shared_bytes": 16 << 10, "buffers": 8}
        for name, value in least.items():
            if (found := getattr(adapter.limits, name)) < value:
                raise DeviceError(
                    f"the device {self.name} cannot use {adapter.name}, whose "
                    f"{name.replace('_', ' ')} is {found} and not at least {value}; "
                    "use --device cpu"
                )
        return adapter

    @cached_property
    def _driver(self) -> ModuleType:
        return importlib.import_module(f"lmcast.devices.gpu.drivers.{self.driver_name}")

    @cached_property
    def _free_memory(self) -> int:
        return self.adapter.memory()

    @cached_property
    def limits(self) -> Limits:
        """The limits to compile for, which are the GPU's as far as the kernels make use of them."""
        try:
            offered = self.adapter.limits
        except LmcastError:
            offered = self.assumed_limits
        limits = Limits._make(map(min, offered, self.table.limits))
        return limits._replace(
            group_size=1 << limits.group_size.bit_length() - 1,
            buffer_bytes=limits.buffer_bytes // 256 * 256,
        )

    @cached_property
    def _compiler(self) -> "Compiler":
        from lmcast.devices.gpu.program import Compiler

        return Compiler(replace(self.table, limits=self.limits))


class OpenCl(Gpu):
    """The GPUs of edge boxes, through OpenCL 1.2 or later."""

    table, driver_name, assumed_limits = tables.OPENCL, "opencl", tables.OPENCL.limits


class WebGpu(Gpu):
    """Any GPU with a driver for Vulkan, Metal or DirectX 12."""

    table, driver_name, assumed_limits = tables.WGSL, "webgpu", tables.WGSL_LEAST


class Cuda(Gpu):
    """NVIDIA's GPUs. A bundle for them can be compiled on a machine that has none."""

    table, driver_name, assumed_limits = tables.CUDA, "cuda", tables.CUDA.limits
    compiles_without_hardware = True
    speeds = Speeds(bytes=300e9, macs=5e12, link=12e9, call=50e-6)  # a small desktop card

    def __init__(self, argument: str = "") -> None:
        items = argument.split(",")
        named = [item for item in items if re.fullmatch(r"sm_\d{2,3}", item)]
        self._named = sorted({int(item.removeprefix("sm_")) for item in named})
        others = [item for item in items if item not in named]
        for item in (item for item in others if re.match(r"(?i)\s*(sm|compute)[_-]?\d", item)):
            raise UsageError(f"bad option: in --device, {item!r:.80} (expected a name like sm_86)")
        super().__init__(",".join(others))

    @cached_property
    def architectures(self) -> list[int]:
        """Those that a bundle gets cubins for: the named ones, or the GPU's, or some usual ones."""
        for architecture in self._named:
            cubins.require_supported(architecture)
        with contextlib.suppress(LmcastError):
            return self._named or [self._driver.architecture(self.adapter.handle)]
        return list(cubins.DEFAULT_ARCHITECTURES)

    def planned_memory(self) -> int | None:
        """Named architectures mean another machine, so the memory here says nothing."""
        return self._given_memory if self._named else super().planned_memory()

    def compile(self, segment: Segment) -> Files:
        return cubins.with_cubins(super().compile(segment), self.architectures)

    def identity(self) -> str:
        return f"{super().identity()} {self.architectures} {cubins.compiler_version()}"

    def _usable(self, adapter: Adapter) -> Adapter:
        if (architecture := self._driver.architecture(adapter.handle)) < cubins.OLDEST:
            cubins.require_supported(architecture)
        return adapter
