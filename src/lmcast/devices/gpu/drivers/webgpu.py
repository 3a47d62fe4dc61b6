"""The driver for WebGPU, through wgpu, which runs on Vulkan, Metal or DirectX 12."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from lmcast.devices.gpu import launches as stored
from lmcast.devices.gpu.drivers import Adapter, Dispatch, Driver, lost
from lmcast.devices.protocol import Files
from lmcast.errors import DeviceError, needing_extra
from lmcast.formats import Array
from lmcast.kernels.gpu.tables import Limits
from lmcast.native import host

with needing_extra("webgpu", "wgpu", "the device webgpu"):
    import wgpu
    from wgpu.backends.wgpu_native.extras import set_instance_extras

_BEST_FIRST = "DiscreteGPU", "IntegratedGPU", "Unknown", "CPU"

# wgpu does not report how wide an adapter's subgroups are. WebGPU promises four, and these vendors'
# GPUs have at least this many, by PCI id: NVIDIA, AMD, Apple and Intel.
_LEAST_SUBGROUP, _SUBGROUPS = 4, {0x10DE: 32, 0x1002: 32, 0x106B: 32, 0x8086: 8}

# An allocation fails once this percentage of the system's budget for the GPU's memory is in use.
_BUDGET_PERCENT = 95

# The free memory is measured in buffers of this size, and taken to be at most that many of them.
_PROBE_BYTES, _MOST_PROBES = 128 << 20, 2048

# A system resets a GPU whose command buffer runs for seconds, so each holds only so many launches.
_LAUNCHES_IN_SUBMISSION = 64


class _Losses(logging.Handler):
    """Notes each lost device. wgpu only logs one, and would abort the process at a submit."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.reasons: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if "device was lost" in (message := record.getMessage()):
            self.reasons.append(message.partition("\n")[2].strip() or "the driver gave no reason")


_losses = _Losses()


@cache
def adapters() -> list[Adapter]:
    # Mesa's layer for ordering GPUs complains on standard error if there is no desktop.
    os.environ.setdefault("NODEVICE_SELECT", "1")
    logging.getLogger("wgpu").addHandler(_losses)
    with contextlib.suppress(RuntimeError):  # the program has started wgpu itself
        set_instance_extras(backends=["Primary"], budget_for_device_creation=_BUDGET_PERCENT)
    found = [a for a in wgpu.gpu.enumerate_adapters_sync() if a.info["backend_type"] != "OpenGL"]
    if not found:
        raise DeviceError(
            "the device webgpu found no GPU with a driver for Vulkan, Metal or DirectX 12; install "
            "your GPU's, or use --device cpu"
        )
    found.sort(key=lambda adapter: _BEST_FIRST.index(adapter.info["adapter_type"]))
    return list(map(_adapter, found))


def _adapter(handle: wgpu.GPUAdapter) -> Adapter:
    info, offered = handle.info, handle.limits
    subgroup = _SUBGROUPS.get(info["vendor_id"], _LEAST_SUBGROUP)
    limits = Limits(
        group_size=min(
            offered["max-compute-invocations-per-workgroup"],
            offered["max-compute-workgroup-size-x"],
        ),
        shared_bytes=offered["max-compute-workgroup-storage-size"],
        buffers=offered["max-storage-buffers-per-shader-stage"],
        buffer_bytes=min(offered["max-storage-buffer-binding-size"], offered["max-buffer-size"]),
        subgroup=subgroup if "subgroup" in handle.features else 1,
        f16="shader-f16" in handle.features,
    )
    driver = ", ".join(filter(None, [info["backend_type"], info["description"]]))
    is_discrete = info["adapter_type"] == "DiscreteGPU"
    return Adapter(
        handle,
        f"{info['device']} ({driver})",
        limits,
        partial(_free_memory, handle) if is_discrete else lambda: host.free_memory() * 3 // 4,
        is_gpu=info["adapter_type"] != "CPU",
        shares_memory=not is_discrete,
    )


@cache
def _device_of(handle: wgpu.GPUAdapter, losses: int) -> wgpu.GPUDevice:
    """Return an adapter's device. Each has a thread for good, so all share one until it is lost."""
    features = sorted({"subgroup", "shader-f16"} & handle.features)
    return handle.request_device_sync(required_features=features)


def _free_memory(handle: wgpu.GPUAdapter) -> int:
    """Return nine tenths of what can be allocated. WebGPU does not tell, so this tries it."""
    device, buffers = _device_of(handle, len(_losses.reasons)), list[wgpu.GPUBuffer]()
    with contextlib.suppress(wgpu.GPUOutOfMemoryError):
        while len(buffers) < _MOST_PROBES:
            buffers.append(device.create_buffer(size=_PROBE_BYTES, usage="STORAGE"))
    for buffer in buffers:
        buffer.destroy()
    return len(buffers) * _PROBE_BYTES * 9 // 10


class _Bound(NamedTuple):
    pipeline: wgpu.GPUComputePipeline
    group: wgpu.GPUBindGroup


class _WebGpu(Driver[wgpu.GPUBuffer, _Bound]):
    def __init__(self, adapter: Adapter) -> None:
        super().__init__(adapter)
        self._earlier_losses = len(_losses.reasons)
        self._device = _device_of(adapter.handle, self._earlier_losses)
        self._queue, self._buffers = self._device.queue, list[wgpu.GPUBuffer]()
        self._staging = self._buffer(16, "COPY_DST|MAP_READ")

    def allocate(self, sizes: Sequence[int], is_written: bool) -> list[wgpu.GPUBuffer]:
        return [self._buffer(size + -size % 16, "STORAGE|COPY_DST|COPY_SRC") for size in sizes]

    def write(self, buffer: wgpu.GPUBuffer, offset: int, data: Array) -> None:
        with self._errors():
            self._queue.write_buffer(buffer, offset, data)

    def read(self, copies: Sequence[tuple[wgpu.GPUBuffer, int, Array]]) -> None:
        """Gather the arrays in one buffer that the host can map. Mapping it waits for the queue."""
        starts = np.cumsum([0, *(array.nbytes for *_, array in copies)]).tolist()
        if starts[-1] > self._staging.size:
            self._staging.destroy()
            self._staging = self._buffer(starts[-1], "COPY_DST|MAP_READ")
        with self._errors():
            encoder = self._device.create_command_encoder()
            encoder.clear_buffer(self._staging, 0, 4)
            for (buffer, offset, array), start in zip(copies, starts, strict=False):
                encoder.copy_buffer_to_buffer(buffer, offset, self._staging, start, array.nbytes)
            self._submit(encoder.finish())
            self._staging.map_sync("READ_NOSYNC")
            try:
                content = self._staging.read_mapped(0, max(4, starts[-1]), copy=False)
                for (*_, array), start in zip(copies, starts, strict=False):
                    array[...] = np.ndarray(array.shape, array.dtype, content, start)
            finally:
                self._staging.unmap()

    def load(
        self, launches: Sequence[stored.Launch], files: Files
    ) -> list[wgpu.GPUComputePipeline]:
        return [self._pipeline(launch, files) for launch in launches]

    def _pipeline(self, launch: stored.Launch, files: Files) -> wgpu.GPUComputePipeline:
        kinds = [
            "storage" if isinstance(x, stored.Scratch | stored.StateBuffer) else "read-only-storage"
            for x in launch.arguments
            if not isinstance(x, int)
        ]
        entries = [
            {"binding": index, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for index, kind in enumerate([*kinds, "uniform"])
        ]
        with self._errors():
            device = self._device
            bindings = device.create_bind_group_layout(entries=entries)
            module = device.create_shader_module(code=files[launch.file].decode())
            pipeline: wgpu.GPUComputePipeline = device.create_compute_pipeline(
                layout=device.create_pipeline_layout(bind_group_layouts=[bindings]),
                compute={"module": module, "entry_point": launch.kernel},
            )
            return pipeline

    def bind(
        self, kernel: wgpu.GPUComputePipeline, arguments: Sequence[wgpu.GPUBuffer | int]
    ) -> _Bound:
        offsets = np.array([x for x in arguments if isinstance(x, int)], np.int32)
        uniform = self._buffer(offsets.nbytes + -offsets.nbytes % 16, "UNIFORM|COPY_DST")
        self.write(uniform, 0, offsets)
        buffers = (*(x for x in arguments if not isinstance(x, int)), uniform)
        entries = [{"binding": i, "resource": {"buffer": x}} for i, x in enumerate(buffers)]
        with self._errors():
            layout = kernel.get_bind_group_layout(0)
            return _Bound(kernel, self._device.create_bind_group(layout=layout, entries=entries))

    def record(self, dispatches: Sequence[Dispatch[_Bound]]) -> Callable[[], None]:
        """A command buffer runs only once, so the next run's are encoded while the GPU works."""
        step = _LAUNCHES_IN_SUBMISSION
        runs = [dispatches[start : start + step] for start in range(0, len(dispatches), step)]
        ready: list[wgpu.GPUCommandBuffer] = []

        def run() -> None:
            with self._errors():
                commands, ready[:] = ready[:] or map(self._encoded, runs), []
                for command_buffer in commands:
                    self._submit(command_buffer)
                ready[:] = [self._encoded(run) for run in runs]

        return run

    def close(self) -> None:
        for buffer in self._buffers:
            buffer.destroy()

    def _buffer(self, size: int, usage: str) -> wgpu.GPUBuffer:
        with self._errors():
            self._buffers.append(self._device.create_buffer(size=size, usage=usage))
        return self._buffers[-1]

    def _encoded(self, dispatches: Sequence[Dispatch[_Bound]]) -> wgpu.GPUCommandBuffer:
        """Encode some launches. A grid that is too long for one dimension is folded into two."""
        encoder = self._device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        longest = self._device.limits["max-compute-workgroups-per-dimension"]
        for (pipeline, group), groups in dispatches:
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, group)
            folds = -(-groups // longest)
            compute.dispatch_workgroups(-(-groups // folds), folds)
        compute.end()
        commands: wgpu.GPUCommandBuffer = encoder.finish()
        return commands

    def _submit(self, commands: wgpu.GPUCommandBuffer) -> None:
        self._require_alive()
        self._queue.submit([commands])

    def _require_alive(self) -> None:
        if reasons := _losses.reasons[self._earlier_losses :]:
            raise lost("webgpu", reasons[0])

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except wgpu.GPUOutOfMemoryError as cause:
            raise MemoryError from cause
        finally:
            self._require_alive()


def open_driver(adapter: Adapter, is_timed: bool) -> Driver[Any, Any]:
    return _WebGpu(adapter)
