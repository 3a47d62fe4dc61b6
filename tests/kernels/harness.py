"""Builds generated C and runs it on buffers that end at a guard page."""

import ctypes
import mmap
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from lmcast.devices.cpu import host
from lmcast.devices.cpu.check import KernelCheck
from lmcast.devices.cpu.library import kernel_unit
from lmcast.devices.cpu.plan import generate
from lmcast.devices.cpu.toolchain import find_toolchain
from lmcast.devices.slabs import slabs_of
from lmcast.ir.check import check_graph
from lmcast.ir.graph import Graph
from lmcast.ir.leaves import Constant
from lmcast.kernels.tables import TABLES
from lmcast.passes.fuse import fuse
from lmcast.progress import Workers

_LIBC = ctypes.CDLL(None)

# Each table on its own instructions, or on their portable meanings if this CPU lacks them.
every_table = pytest.mark.parametrize(
    "table",
    [t.emulated() if host.lacking(t.machine, t.features) else t for t in TABLES.values()],
    ids=lambda table: table.name,
)


def guarded(size):
    pages = -(-size // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 1) * mmap.PAGESIZE), np.uint8)
    end = pages * mmap.PAGESIZE
    assert _LIBC.mprotect(ctypes.c_void_p(memory.ctypes.data + end), mmap.PAGESIZE, 0) == 0
    return memory[end - size : end]


def build(codes, table):
    units = [kernel_unit(code, table) for code in codes]
    if table.name.endswith("emulated"):  # inlining each instruction's meaning takes minutes
        units = [
            replace(u, flags=(*u.flags, "-O0", "-fno-sanitize=all", "-Dalways_inline=noinline"))
            for u in units
        ]
    return find_toolchain(table.machine).build(units, Workers(2))


def load(codes, table):
    content = build(codes, table)
    path = Path(tempfile.mkdtemp(dir=find_toolchain(None).cache.folder), "kernels.so")
    path.write_bytes(content)
    return ctypes.CDLL(str(path))


def packed(tensor):
    data = np.concatenate([slab.encode() for slab in slabs_of(tensor)])
    memory = guarded(len(data))
    memory[:] = data
    return memory


def checks(table, *outputs):
    """A check for each kernel of the graph with these outputs."""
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
