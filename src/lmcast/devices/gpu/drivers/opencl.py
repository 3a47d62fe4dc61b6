"""The driver for OpenCL 1.2 and later, through PyOpenCL."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from lmcast.devices.gpu.drivers import Adapter, Dispatch, Driver, lost
from lmcast.devices.gpu.launches import Launch
from lmcast.devices.protocol import Files
from lmcast.errors import DeviceError, needing_extra
from lmcast.formats import Array
from lmcast.kernels.gpu.tables import OPENCL

with needing_extra("opencl", "pyopencl", "the device opencl"):
    import pyopencl as cl

_OUT_OF_MEMORY = "MEM_OBJECT_ALLOCATION_FAILURE", "OUT_OF_HOST_MEMORY", "INVALID_BUFFER_SIZE"

# OpenCL has no error of its own for a GPU that is gone, so drivers give these.
_LOST = "OUT_OF_RESOURCES", "DEVICE_NOT_AVAILABLE", "INVALID_COMMAND_QUEUE", "EXEC_STATUS_ERROR"

# A kernel with its arguments set, and the size of its work-groups.
_Bound: TypeAlias = tuple[cl.Kernel, int]


def adapters() -> list[Adapter]:
    devices: list[cl.Device] = []
    with contextlib.suppress(cl.Error):
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                devices += platform.get_devices()
    if not devices:
        raise DeviceError(
            "the device opencl found no OpenCL driver; install your GPU's, or use --device cpu"
        )
    return sorted(map(_adapter, devices), key=lambda a: (not a.is_gpu, a.shares_memory))


def _adapter(device: cl.Device) -> Adapter:
    limits = OPENCL.limits._replace(
        group_size=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        shared_bytes=device.local_mem_size,
        buffer_bytes=device.max_mem_alloc_size,
    )
    return Adapter(
        device,
        f"{device.name.strip()} ({device.platform.name}, driver {device.driver_version})",
        limits,
        # OpenCL does not say how much is free, so a quarter is left to the desktop and others.
        lambda: device.global_mem_size * 3 // 4,
        is_gpu=bool(device.type & cl.device_type.GPU),
        shares_memory=bool(device.host_unified_memory),
    )


def _build_options(device: cl.Device) -> list[str]:
    """Return the compiler's options, which turn off the optimiser of PoCL's CPU driver.

    That joins the ends of branches that hold barriers. PoCL 3.1 then sends all work-items the way
    that the first takes, so they write out of bounds.
    """
    is_pocl = device.platform.name == "Portable Computing Language"
    return ["-w", *["-cl-opt-disable"] * (is_pocl and bool(device.type & cl.device_type.CPU))]


@contextlib.contextmanager
def _errors() -> Iterator[None]:
    """Translate the driver's errors. It may allocate a buffer only when that is first used."""
    try:
        yield
    except cl.Error as cause:
        if any(word in str(cause) for word in _OUT_OF_MEMORY):
            raise MemoryError(str(cause)) from cause
        if any(word in str(cause) for word in _LOST):
            raise lost("opencl", str(cause)) from cause
        raise


class _OpenCl(Driver[cl.Buffer, _Bound]):
    def __init__(self, adapter: Adapter, is_timed: bool) -> None:
        super().__init__(adapter)
        self._context = cl.Context([adapter.handle])
        properties: Any = cl.command_queue_properties.PROFILING_ENABLE if is_timed else 0
        self._queue = cl.CommandQueue(self._context, properties=properties)
        self._buffers: list[cl.Buffer] = []
        self._copies: list[cl.Event] = []  # dropping the event of a copy would wait for that copy

    @_errors()
    def allocate(self, sizes: Sequence[int], is_written: bool) -> list[cl.Buffer]:
        flags = cl.mem_flags.READ_WRITE if is_written else cl.mem_flags.READ_ONLY
        buffers = [cl.Buffer(self._context, flags, size) for size in sizes]
        self._buffers += buffers
        return buffers

    @_errors()
    def write(self, buffer: cl.Buffer, offset: int, data: Array) -> None:
        self._copies.append(
            cl.enqueue_copy(self._queue, buffer, data, dst_offset=offset, is_blocking=False)
        )

    @_errors()
    def read(self, copies: Sequence[tuple[cl.Buffer, int, Array]]) -> None:
        try:
            self._copies += (
                cl.enqueue_copy(self._queue, array, buffer, src_offset=offset, is_blocking=False)
                for buffer, offset, array in copies
            )
        finally:
            self._queue.finish()
            self._copies.clear()

    def load(self, launches: Sequence[Launch], files: Files) -> list[tuple[cl.Program, Launch]]:
        """Build the kernels as one program, which is much quicker, with each helper in it once."""
        definitions = (text for x in launches for text in files[x.file].decode().split("\n\n"))
        with warnings.catch_warnings(action="ignore"):
            program = cl.Program(
                self._context, "\n".join(dict.fromkeys(map(str.strip, definitions)))
            ).build(_build_options(self.adapter.handle))
        return [(program, launch) for launch in launches]

    def bind(
        self, kernel: tuple[cl.Program, Launch], arguments: Sequence[cl.Buffer | int]
    ) -> _Bound:
        program, launch = kernel
        bound = cl.Kernel(program, launch.kernel)
        for index, value in enumerate(arguments):
            bound.set_arg(index, np.uint32(value) if isinstance(value, int) else value)
        return bound, launch.group_size

    def record(self, dispatches: Sequence[Dispatch[_Bound]]) -> Callable[[], None]:
        def run() -> None:
            self._enqueue(dispatches)

        return run

    def timed(self, dispatches: Sequence[Dispatch[_Bound]]) -> list[tuple[float, float]]:
        start, events = time.perf_counter(), self._enqueue(dispatches)
        self.read([])
        origin = start - events[0].profile.queued * 1e-9 if events else 0
        return [(origin + e.profile.start * 1e-9, origin + e.profile.end * 1e-9) for e in events]

    def close(self) -> None:
        with contextlib.suppress(cl.Error):  # the GPU may be lost
            self._queue.finish()
        for buffer in self._buffers:
            buffer.release()

    @_errors()
    def _enqueue(self, dispatches: Sequence[Dispatch[_Bound]]) -> list[cl.Event]:
        return [
            cl.enqueue_nd_range_kernel(self._queue, kernel, (groups * size,), (size,))
            for (kernel, size), groups in dispatches
        ]


def open_driver(adapter: Adapter, is_timed: bool) -> Driver[Any, Any]:
    return _OpenCl(adapter, is_timed)
