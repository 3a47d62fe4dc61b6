"""Runs a binary on a model of its chip. The work is in `native/`, which is built on first use."""

import ctypes
from collections.abc import Sequence
from ctypes import c_char, c_float, c_int64, c_void_p
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from lmcast.devices.npu.encode import c_header, machine_of
from lmcast.devices.npu.isa import Engine, Machine
from lmcast.errors import DeviceError
from lmcast.formats import Array
from lmcast.native import host
from lmcast.native.library import native_files
from lmcast.native.toolchain import Unit, find_toolchain
from lmcast.progress import Workers

_BINS = 120  # the intervals of a timeline, as in `simulator.h`

_FLAGS = "-O3", "-std=gnu11", "-fno-math-errno", "-fno-strict-aliasing", "-ffp-contract=fast"


class SimulationError(DeviceError):
    """A binary did what no chip allows."""


@dataclass(frozen=True)
class DramRegion:
    """A region of simulated DRAM. It has no data when only cycles are counted.

    Each byte has the tag of the buffer that was last written there. Constants have no tags.
    """

    size: int
    is_writable: bool
    data: Array | None = None
    tags: Array | None = None


class _Memory(ctypes.Structure):
    """The `Memory` of `simulator.h`."""

    _fields_ = (("data", c_void_p), ("tags", c_void_p), ("size", c_int64), ("is_writable", c_int64))


class SimulationResult(ctypes.Structure):
    """The counters of one run, as the `Result` of `simulator.h`."""

    _fields_ = (
        *(
            (name, c_int64)
            for name in ("cycles", "instructions", "dram_read", "dram_written", "macs")
        ),
        ("peak_l1", c_int64),
        ("peak_l2", c_int64),
        ("busy", c_int64 * len(Engine)),
        ("timeline", c_float * _BINS * len(Engine)),
        ("error", c_char * 320),
        ("ends", c_void_p),
    )


def on_chip_memory(machine: Machine) -> Array:
    """Allocate a chip's L2 and every tile's L1, with a tag for each byte."""
    size = 2 * (machine.l2 + machine.tiles * machine.l1)
    try:
        return np.zeros(size, np.uint8)
    except MemoryError as cause:
        raise DeviceError(
            f"simulating this chip's L1 and L2 takes {size:,} bytes, which this machine lacks; "
            "`lmcast plan` times it without them"
        ) from cause


def simulate(
    binary: bytes,
    table: Array,
    regions: Sequence[DramRegion],
    memory: Array | None,
    ends: Array | None = None,
) -> SimulationResult:
    """Run a binary, and raise SimulationError if it does what no chip allows.

    Without the chip's `memory` it computes no values, and counts the same cycles. `ends` gets the
    cycle at which each instruction finishes.
    """
    machine = machine_of(binary)
    if min(value for name, value in machine._asdict().items() if "latency" not in name) < 1:
        raise SimulationError("the binary's chip has a size or a rate below 1")
    assert memory is None or len(memory) >= 2 * (machine.l2 + machine.tiles * machine.l1)

    def address(array: Array | None) -> c_void_p:
        return c_void_p(None if array is None else array.ctypes.data)

    words, result = np.frombuffer(binary, np.int32, len(binary) // 4)[2:], SimulationResult()
    result.ends = address(ends)
    dram = (_Memory * len(regions))(
        *(_Memory(address(r.data), address(r.tags), r.size, r.is_writable) for r in regions)
    )
    counted = (address(words), c_int64(len(words)), address(table), c_int64(len(table)))
    _library().simulate(*counted, dram, c_int64(len(dram)), address(memory), ctypes.byref(result))
    if result.error:
        raise SimulationError(f"the NPU's simulator stopped: {result.error.decode()}")
    return result


def device_units(flags: Sequence[str]) -> list[Unit]:
    """Return the C files of the simulator as a device's library, for some instructions' flags."""
    folder = Path(__file__).parent / "native"
    headers = {
        "isa.h": c_header(),
        "simulator.h": (folder / "simulator.h").read_text(),
        "lmcast_device.h": native_files()["lmcast_device.h"],
    }
    sources = sorted(folder.glob("*.c"))
    return [Unit(path.stem, path.read_text(), (*_FLAGS, *flags), headers) for path in sources]


@cache
def _library() -> ctypes.CDLL:
    features = "avx2", "fma", "f16c"
    flags = [] if host.missing_features("x86_64", features) else [f"-m{name}" for name in features]
    return find_toolchain(None).load(units := device_units(flags), Workers(len(units)))
