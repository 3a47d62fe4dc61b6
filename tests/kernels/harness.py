"""Builds generated C and runs it on buffers that end at a guard page."""

import ctypes
import mmap
import subprocess
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from lmcast.ir.check import check_graph
from lmcast.ir.graph import Graph
from lmcast.ir.leaves import Constant
from lmcast.kernels.cpu.targets import TABLES
from lmcast.native import host
from lmcast.native.check import InProcess, KernelCheck
from lmcast.native.library import kernel_unit
from lmcast.native.toolchain import find_toolchain
from lmcast.passes.fuse import fuse
from lmcast.plan.launches import generate
from lmcast.plan.slabs import slabs_of
from lmcast.progress import Workers
from tests.marks import slow
from tests.native import executable, qemu, unoptimised

_LIBC = ctypes.CDLL(None)
_REQUEST_TILES = 158, 0x1023, 18  # arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)


def runnable(table):
    """Return the table if this CPU or QEMU has its instructions, and otherwise its emulation."""
    is_real = table.machine == "aarch64" or not host.missing_features(table.machine, table.features)
    if is_real and table.matrix_rows:
        is_real = _LIBC.syscall(*_REQUEST_TILES) == 0
    return table if is_real else table.emulated()


def on_tables(*names, slow_on=()):
    """Return a mark that runs a test once for each of the named instruction tables."""
    tables = [runnable(TABLES[name]) for name in names]
    tables += [slow(runnable(TABLES[name])) for name in slow_on]
    return pytest.mark.parametrize("table", tables, ids=lambda table: table.name)


# `every_width` leaves out the tables that differ from one that it has only in the dot product.
every_table = on_tables(*(name for name in TABLES if name != "portable"))
_WIDEST = (
    "avx512" if host.missing_features("x86_64", TABLES["avx512-vnni"].features) else "avx512-vnni"
)
every_width = on_tables(_WIDEST, "avx2", "neon", slow_on=["x86-64"])


def guarded(size):
    """Return so many bytes of memory that end at a page whose access would crash."""
    pages = -(-size // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 1) * mmap.PAGESIZE), np.uint8)
    end = pages * mmap.PAGESIZE
    assert _LIBC.mprotect(ctypes.c_void_p(memory.ctypes.data + end), mmap.PAGESIZE, 0) == 0
    return memory[end - size : end]


def build(codes, table):
    # Inlining the portable definition of every instruction would take minutes.
    with unoptimised() if table.name.endswith("emulated") else nullcontext():
        units = [kernel_unit(code, table) for code in codes]
    return find_toolchain(table.machine).build(units, Workers(2))


def load(codes, table):
    """Build the kernels, and return a function that runs one, in this process or under QEMU."""
    content = build(codes, table)
    path = Path(tempfile.mkdtemp(dir=find_toolchain().cache.folder), "kernels.so")
    path.write_bytes(content)
    if table.machine in (None, host.machine()):
        return InProcess(ctypes.CDLL(str(path)))
    return partial(_under_qemu, path, table)


def _under_qemu(library, table, kernel, buffers, workspace, rows, threads):
    """Run a kernel in `remote.c`, which reads the buffers from a pipe and sends them back."""
    names = [name for phase in kernel.phases for name in phase]
    command = [*qemu(table.name), executable(Path(__file__).with_name("remote.c"), table.machine)]
    command += [library, str(rows), str(threads), *names]
    arrays = [*buffers, workspace]
    sizes = np.array([len(arrays), *map(len, arrays)], np.int64)
    sent = b"".join(array.tobytes() for array in (sizes, *arrays))
    returned = subprocess.run(command, input=sent, stdout=subprocess.PIPE, check=True).stdout
    parts = np.split(np.frombuffer(returned, np.uint8), np.cumsum(sizes[1:-1]))
    changes = [(buffer, part != buffer, part) for buffer, part in zip(arrays, parts, strict=True)]
    for buffer, changed, part in changes:  # views overlap, so copy only the changed bytes
        buffer[changed] = part[changed]


def packed(tensor):
    """Return a constant's bytes as `weights.bin` would hold them, before a guard page."""
    data = np.concatenate([slab.encode() for slab in slabs_of(tensor)])
    memory = guarded(len(data))
    memory[:] = data
    return memory


def checks(table, *outputs):
    """Return a `KernelCheck` for each kernel of the graph with these outputs."""
    graph = Graph({f"y{index}": tensor for index, tensor in enumerate(outputs)})
    check_graph(graph)
    codes = {region: generate(region, table) for region in fuse(graph)}
    library = load({code.name: code for code in codes.values()}.values(), table)
    return [
        KernelCheck(
            region,
            code,
            library,
            {x: packed(x) for x in region.inputs if isinstance(x.op, Constant)},
            guarded,
        )
        for region, code in codes.items()
    ]
