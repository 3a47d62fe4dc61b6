"""Measures how fast a GPU reads its memory, with a kernel that sums random words."""

import statistics
import time
from dataclasses import replace

import numpy as np

from lmcast.devices.gpu import launches
from lmcast.devices.gpu.drivers import Dispatch
from lmcast.devices.registry import find_device
from lmcast.formats import Stored
from lmcast.ir.graph import Region
from lmcast.ir.leaves import Input, constant
from lmcast.ir.tensor import Rows, Type
from lmcast.kernels.gpu.group import KernelSpec, WorkGroup
from lmcast.kernels.gpu.layout import VECTOR, WORD
from lmcast.kernels.gpu.render import render
from lmcast.kernels.gpu.tables import GpuTable
from lmcast.kernels.language.expression import U32

_MOST_BYTES = 1 << 30  # far more than any GPU's cache
_LOADS = 64  # of each work-item
_PASSES, _REPETITIONS = 8, 5
_ONE_ROW = np.ones(4, np.int32)


def read_bandwidth(spec: str) -> float:
    """Return the median of the bytes a second that a device reads. It fails if a sum is wrong."""
    device = find_device(spec)
    table = replace(device.table, limits=device.limits)
    group_bytes = table.group_size * _LOADS * VECTOR * WORD
    groups = min(_MOST_BYTES, table.limits.buffer_bytes, device.memory() // 2) // group_bytes
    words = np.random.default_rng(0).integers(
        1 << 32, size=groups * group_bytes // WORD, dtype=np.uint32
    )
    sums = np.empty(groups * table.group_size, np.uint32)
    launch = launches.Launch(
        kernel="read_all",
        file="read_all.cu",  # only CUDA looks at the name
        group_size=table.group_size,
        groups=groups,
        rows_per_group=1,
        axis=Rows.ALL,
        min_rows=1,
        max_rows=1,
        arguments=[launches.Indices(), launches.Weights("words"), launches.Scratch(0), 0],
        ops=[],
    )
    driver, seconds = device.open_driver(is_timed=False), []
    try:
        (kernel,) = driver.load([launch], {launch.file: render(_kernel(table, groups)).encode()})
        counts, source = driver.allocate([16, words.nbytes], is_written=False)
        (result,) = driver.allocate([sums.nbytes], is_written=True)
        driver.write(counts, 0, _ONE_ROW)
        driver.write(source, 0, words)
        run = driver.record(
            [Dispatch(driver.bind(kernel, [counts, source, result, 0]), groups)] * _PASSES
        )
        for _ in range(1 + _REPETITIONS):
            start = time.perf_counter()
            run()
            driver.read([])
            seconds.append(time.perf_counter() - start)
        driver.read([(result, 0, sums)])
    finally:
        driver.close()
    assert sums.sum(dtype=np.uint32) == words.sum(dtype=np.uint32), "the probe's sum is wrong"
    return _PASSES * words.nbytes / statistics.median(seconds[1:])


def _kernel(table: GpuTable, groups: int) -> WorkGroup:
    words = constant("words", Stored.of(np.zeros((1, 1))))
    sums = Input("sums", Type((Rows.ALL, 1)))()
    spec = KernelSpec(Region((), ()), table, Rows.ALL, {words: words, sums: 0})
    g = WorkGroup("read_all", spec, groups)
    total = g.let("total", U32(0))
    g.unroll(8)
    with g.loop("turn", 0, _LOADS) as turn:
        loaded = g.load(
            g.address(words) + ((g.x * _LOADS + turn) * g.size + g.item) * VECTOR, VECTOR
        )
        g.set(total, sum(loaded, total))
    g.set(g.address(sums).pointing_to(U32)[g.x * g.size + g.item], total)
    return g
