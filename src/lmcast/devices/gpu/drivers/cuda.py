"""The driver for NVIDIA's GPUs, through the CUDA driver API."""

import contextlib
import ctypes
import time
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from lmcast.devices.gpu import cubins
from lmcast.devices.gpu.drivers import Adapter, Dispatch, Driver, lost
from lmcast.devices.gpu.launches import Launch
from lmcast.devices.protocol import Files
from lmcast.errors import DeviceError, needing_extra
from lmcast.formats import Array
from lmcast.kernels.gpu.tables import CUDA

with needing_extra("cuda", cubins.PACKAGES, "the device cuda"):
    from cuda.bindings import driver as cu

_Result, _Attribute = cu.CUresult, cu.CUdevice_attribute

# The first driver for CUDA 13, whose cubins no older one loads.
_LEAST_VERSION, _LEAST_DRIVER = 13000, "580"

# Of the free memory, this much is left for the kernels, the graphs and other programs.
_RESERVED_BYTES = 512 << 20

_ALIGNMENT = 256

# After one of these, every call in the process fails.
_LOST = (
    _Result.CUDA_ERROR_LAUNCH_FAILED,
    _Result.CUDA_ERROR_LAUNCH_TIMEOUT,
    _Result.CUDA_ERROR_ILLEGAL_ADDRESS,
    _Result.CUDA_ERROR_MISALIGNED_ADDRESS,
    _Result.CUDA_ERROR_ILLEGAL_INSTRUCTION,
    _Result.CUDA_ERROR_ECC_UNCORRECTABLE,
    _Result.CUDA_ERROR_CONTEXT_IS_DESTROYED,
    _Result.CUDA_ERROR_DEVICE_UNAVAILABLE,
    _Result.CUDA_ERROR_UNKNOWN,
)

_OTHER_DEVICE = "or use --device webgpu or cpu"
_REMEDIES = {
    _Result.CUDA_ERROR_NO_DEVICE: (
        f"found no NVIDIA GPU; check CUDA_VISIBLE_DEVICES, {_OTHER_DEVICE}"
    ),
    _Result.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH: (
        "found a driver whose library and kernel module differ in version; restart the machine"
    ),
    _Result.CUDA_ERROR_STUB_LIBRARY: (
        "found the toolkit's stub in place of the driver; take its folder out of LD_LIBRARY_PATH"
    ),
}


def _checked(results: tuple[Any, ...]) -> Any:
    """Return the first value that a call gives after its status, or raise the status."""
    status, *values = results
    if status == _Result.CUDA_SUCCESS:
        return values[0] if values else None
    if status == _Result.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError
    if status in _LOST:
        raise lost("cuda", status.name)
    remedy = _REMEDIES.get(
        status, f"got {status.name} from the driver; update that, {_OTHER_DEVICE}"
    )
    raise DeviceError(f"the device cuda {remedy}")


def adapters() -> list[Adapter]:
    try:
        version = _checked(cu.cuDriverGetVersion())
    except RuntimeError as cause:  # the bindings load the driver's library at their first call
        raise DeviceError(
            f"the device cuda found no NVIDIA driver; install version {_LEAST_DRIVER} or later, "
            f"{_OTHER_DEVICE}"
        ) from cause
    name = f"CUDA {version // 1000}.{version % 1000 // 10}"
    if version < _LEAST_VERSION:
        raise DeviceError(
            f"the device cuda found a driver for {name}, which is too old; install version "
            f"{_LEAST_DRIVER} or later, {_OTHER_DEVICE}"
        )
    _checked(cu.cuInit(0))
    count = _checked(cu.cuDeviceGetCount())
    return [_adapter(int(_checked(cu.cuDeviceGet(number))), name) for number in range(count)]


def _adapter(handle: int, driver: str) -> Adapter:
    name = _checked(cu.cuDeviceGetName(256, handle)).partition(b"\0")[0].decode(errors="replace")
    is_integrated = _checked(
        cu.cuDeviceGetAttribute(_Attribute.CU_DEVICE_ATTRIBUTE_INTEGRATED, handle)
    )
    description = f"{name} (sm_{architecture(handle)}, {driver})"
    memory = partial(_free_memory, handle)
    return Adapter(handle, description, CUDA.limits, memory, shares_memory=bool(is_integrated))


def architecture(handle: int) -> int:
    """Return a GPU's compute capability, such as 86 for 8.6."""
    major, minor = (
        int(_checked(cu.cuDeviceGetAttribute(attribute, handle)))
        for attribute in (
            _Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            _Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    return major * 10 + minor


@cache
def _context_of(handle: int) -> Any:
    """Return a GPU's primary context. Making it is slow, so the process keeps it."""
    return _checked(cu.cuDevicePrimaryCtxRetain(handle))


def _free_memory(handle: int) -> int:
    _checked(cu.cuCtxSetCurrent(_context_of(handle)))
    return max(0, int(_checked(cu.cuMemGetInfo())) - _RESERVED_BYTES)


class _Address(NamedTuple):
    """A buffer. It is no plain integer, so that it differs from an offset among the arguments."""

    value: int


class _Bound(NamedTuple):
    function: Any
    group_size: int
    arguments: tuple[tuple[int, ...], tuple[type, ...]]  # their values and their C types


class _Cuda(Driver[_Address, _Bound]):
    """A stream in a GPU's primary context. Any thread may call it, so each call selects that."""

    def __init__(self, adapter: Adapter) -> None:
        super().__init__(adapter)
        self._architecture, self._held = architecture(adapter.handle), contextlib.ExitStack()
        self._context = _context_of(adapter.handle)
        self._select()
        flags = int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._stream = self._hold(cu.cuStreamCreate(flags), cu.cuStreamDestroy)
        self._free = weakref.finalize(self, _free, self._context, self._stream, self._held)
        self._free.atexit = False

    def allocate(self, sizes: Sequence[int], is_written: bool) -> list[_Address]:
        """Cut the buffers from one allocation, since the driver rounds each up to 2 MiB."""
        self._select()
        starts = [0, *accumulate(size + -size % _ALIGNMENT for size in sizes)]
        first = int(self._hold(cu.cuMemAlloc(starts[-1]), cu.cuMemFree))
        return [_Address(first + start) for start in starts[:-1]]

    def write(self, buffer: _Address, offset: int, data: Array) -> None:
        self._select()
        target = buffer.value + offset
        _checked(cu.cuMemcpyHtoDAsync(target, data.ctypes.data, data.nbytes, self._stream))

    def read(self, copies: Sequence[tuple[_Address, int, Array]]) -> None:
        self._select()
        for buffer, offset, array in copies:
            source = buffer.value + offset
            _checked(cu.cuMemcpyDtoHAsync(array.ctypes.data, source, array.nbytes, self._stream))
        _checked(cu.cuStreamSynchronize(self._stream))

    def load(self, launches: Sequence[Launch], files: Files) -> list[tuple[Any, int]]:
        images, kernels = (
            cubins.cubins_for(self._architecture, [x.file for x in launches], files),
            [],
        )
        self._select()
        for launch, image in zip(launches, images, strict=True):
            module = self._hold(cu.cuModuleLoadData(image), cu.cuModuleUnload)
            function = _checked(cu.cuModuleGetFunction(module, launch.kernel.encode()))
            kernels.append((function, launch.group_size))
        return kernels

    def bind(self, kernel: tuple[Any, int], arguments: Sequence[_Address | int]) -> _Bound:
        values = tuple(x if isinstance(x, int) else x.value for x in arguments)
        types = tuple(ctypes.c_int if isinstance(x, int) else ctypes.c_void_p for x in arguments)
        return _Bound(*kernel, (values, types))

    def record(self, dispatches: Sequence[Dispatch[_Bound]]) -> Callable[[], None]:
        """Capture the launches as one CUDA graph."""
        self._select()
        # In the other modes, the capture would fail if another model were freed meanwhile.
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _checked(cu.cuStreamBeginCapture(self._stream, mode))
        try:
            for dispatch in dispatches:
                self._launch(dispatch)
        finally:
            captured = cu.cuStreamEndCapture(self._stream)
        graph = self._hold(captured, cu.cuGraphDestroy)
        runnable = self._hold(cu.cuGraphInstantiate(graph, 0), cu.cuGraphExecDestroy)

        def run() -> None:
            self._select()
            _checked(cu.cuGraphLaunch(runnable, self._stream))

        return run

    def timed(self, dispatches: Sequence[Dispatch[_Bound]]) -> list[tuple[float, float]]:
        self.read([])
        with contextlib.ExitStack() as held:

            def mark() -> Any:
                held.callback(cu.cuEventDestroy, event := _checked(cu.cuEventCreate(0)))
                _checked(cu.cuEventRecord(event, self._stream))
                return event

            start, events = time.perf_counter(), [mark()]
            for dispatch in dispatches:
                self._launch(dispatch)
                events.append(mark())
            self.read([])
            times = [start + _checked(cu.cuEventElapsedTime(events[0], e)) / 1000 for e in events]
        return list(pairwise(times))

    def close(self) -> None:
        self._free()

    def _select(self) -> None:
        _checked(cu.cuCtxSetCurrent(self._context))

    def _hold(self, results: tuple[Any, ...], free: Callable[[Any], object]) -> Any:
        """Return what a call has made, and have `close` free it."""
        self._held.callback(free, made := _checked(results))
        return made

    def _launch(self, dispatch: Dispatch[_Bound]) -> None:
        (function, size, arguments), groups = dispatch
        _checked(
            cu.cuLaunchKernel(function, groups, 1, 1, size, 1, 1, 0, self._stream, arguments, 0)
        )


def _free(context: Any, stream: Any, held: contextlib.ExitStack) -> None:
    """Free all that a driver holds. Errors do not matter here, since the GPU may be lost."""
    cu.cuCtxSetCurrent(context)
    cu.cuStreamSynchronize(stream)
    held.close()


def open_driver(adapter: Adapter, is_timed: bool) -> Driver[Any, Any]:
    return _Cuda(adapter)
