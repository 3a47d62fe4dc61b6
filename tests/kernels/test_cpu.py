"""Compares each CPU kernel with the interpreter, on awkward shapes.

Every buffer ends at a guard page, and unused cache positions, outputs and workspaces hold NaN.
"""

import ctypes
import difflib
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from lmcast.compiler.options import Options
from lmcast.formats import BF16, F16, F32, I8, I32, MXFP4, Q8, Grouped, Paged
from lmcast.formats.panels import Panels
from lmcast.ir import experts, ops
from lmcast.ir.attention import ScaleByPosition
from lmcast.ir.graph import Graph
from lmcast.ir.hadamard import Hadamard
from lmcast.ir.leaves import Constant, Input, State
from lmcast.ir.memory import arguments
from lmcast.ir.paged import Attention, CacheWrite, Convolve
from lmcast.ir.tensor import Columns, Type
from lmcast.kernels.cpu.targets import TABLES
from lmcast.native import host
from lmcast.native.check import KernelError
from lmcast.native.memory import allocate
from lmcast.passes.fuse import fuse
from lmcast.plan.launches import generate
from tests.graphs import constant, lowered, rows
from tests.kernels.harness import build, checks, every_table, every_width, load, on_tables
from tests.native import unoptimised

few = settings(max_examples=2, phases=[Phase.explicit, Phase.generate])

INT4, INT6, INT8 = (Grouped(bits, 32) for bits in (4, 6, 8))
FORMATS = st.sampled_from(
    [F32, F16, BF16, *(Grouped(bits, group) for bits in (4, 6, 8) for group in (32, 64, 128))]
)
ROW_COUNTS = st.lists(st.integers(1, 40), min_size=1, max_size=3).map(lambda n: (1, 7, 23, *n))
CACHES = st.sampled_from([F16, BF16, F32, I8])
WINDOWS = st.none() | st.integers(1, 400)
THREADS = st.sampled_from([1, 2, 3, 64])


def weights(name, *shape, format=F32):
    return constant(name, np.random.default_rng(list(name.encode())).standard_normal(shape), format)


def activations(depth, format):
    return rows("x", depth, format=Q8 if isinstance(format, Grouped) else F32)


def paging(blocks=20):
    tables = Input("tables", Type((8, blocks), I32))()
    return rows("positions", format=I32), rows("slots", format=I32), tables


def caches(heads, size, format, blocks=160):
    formats = {"keys": Paged(format, transposed=True), "values": Paged(format)}
    return [State(name, Type((blocks, heads, 32, size), f))() for name, f in formats.items()]


def run(table, outputs, row_counts, threads=2):
    for check in checks(table, *outputs):
        check.run(row_counts, threads)


@on_tables("avx512-vnni", "avx2", "neon", "neon-i8mm")
@few
@given(FORMATS, st.integers(1, 150), st.integers(1, 300), ROW_COUNTS, THREADS)
@example(INT4, 47, 2500, (8, 131), 2)
@example(INT6, 33, 70, (2, 19), 64)
@example(Grouped(8, 128), 65, 1170, (3, 26), 3)
@example(BF16, 17, 33, (15, 130), 1)
def test_matmul_with_bias_and_residual(table, format, outputs, depth, row_counts, threads):
    y = ops.Matmul()(activations(depth, format), weights("w", outputs, depth, format=format))
    y = ops.Add()(rows("residual", outputs), ops.Add()(y, weights("bias", outputs)))
    run(table, [y], row_counts, threads)


@on_tables(Options().table.name, "neon")
@pytest.mark.parametrize(("format", "first"), [(MXFP4, 0), (F16, 2)], ids=["mxfp4", "f16-shard"])
def test_experts_with_more_rows_than_a_band_and_with_none(table, format, first):
    op, chosen = experts.ExpertMatmul(3, 3 + 2 * first, first), rows("experts", 2, format=I32)
    x = activations(75, format)
    gate, up = (op(x, weights(name, 3 * 64, 75, format=format), chosen) for name in "gu")
    h = ops.Mul()(ops.Silu()(gate), up)
    h = ops.Quantise()(h) if format == MXFP4 else h
    y = op(h, weights("d", 3 * 96, 64, format=format), chosen, weights("bias", 3 * 96))
    run(table, [experts.Combine(75)(y, rows("shares", 2))], (1, 9, 700), threads=3)


@every_width
def test_a_rotation_alone_and_between_two_matmuls(table):
    h = ops.Gelu()(ops.Matmul()(activations(40, INT8), weights("up", 139, 40, format=INT8)))
    y = ops.Matmul()(ops.Quantise()(Hadamard()(h)), weights("down", 20, 139, format=INT8))
    run(table, [Hadamard()(rows("alone", 75)), y], (1, 23))


@every_width
def test_the_row_ops_of_routing(table):
    scores, positions = rows("scores", 21), rows("positions", format=I32)
    chosen = experts.Route(5, groups=7, kept_groups=3)(scores)
    picked = experts.Pick()(experts.Sigmoid()(scores), chosen)
    shares = experts.Softmax()(experts.Pick()(weights("factors", 21), experts.Route(4)(scores)))
    scaled = ScaleByPosition(0.1, 1000)(scores, positions)
    run(table, [chosen, experts.Normalise(1e-6)(picked), shares, scaled], (1, 23))


@on_tables(Options().table.name, "neon")
@pytest.mark.parametrize("name", ["nl4g32k", "iq4g32", "int2g16km", "int5g128z-f32"])
def test_each_kind_of_format_with_each_kind_of_activations(table, name):
    matrix, x = weights("w", 47, 603, format=Grouped.named(name)), rows("x", 603)
    order = constant("order", np.random.default_rng(0).permutation(603))
    rounded = ops.Quantise(halves="g16" in name)(ops.Reorder()(x, order))
    embedded = ops.Embed()(matrix, rows("tokens", format=I32))
    run(table, [ops.Matmul()(rounded, matrix), ops.Matmul()(x, matrix), embedded], (1, 2, 3, 8, 29))


@every_table
@pytest.mark.parametrize("format", [INT4, INT8], ids=lambda format: format.name)
def test_the_largest_codes_and_activations_do_not_saturate(table, format):
    signs = np.where(np.arange(32) % 2, 1.0, -1.0)[:, None]
    # One weight sets each group's scale, and the rest land on the highest code.
    matrix = constant("w", signs * np.where(np.arange(64) % 32, 1.0, -1.001), format)
    y = ops.Matmul()(activations(64, format), matrix)
    (check,) = checks(table, y)
    x = np.repeat(signs[:24].astype(np.float32), 64, axis=1)
    for count in (1, 24):
        found = check.launch({ops.Matmul.operands(y).x: x[:count]}, count, 1)[y].view(np.float32)
        assert np.allclose(found, (x[:count] @ matrix.op.evaluate([]).T).ravel(), rtol=1e-5)


@every_width
@few
@given(FORMATS, st.integers(1, 150), st.integers(1, 100), ROW_COUNTS)
def test_gate_and_up(table, format, outputs, depth, row_counts):
    x = activations(depth, format)
    gate, up = (ops.Matmul()(x, weights(name, outputs, depth, format=format)) for name in "gu")
    run(table, [ops.Quantise()(ops.Mul()(ops.Silu()(gate), up))], row_counts)


@every_width
@few
@given(st.integers(1, 3), st.integers(1, 50), CACHES, ROW_COUNTS)
@example(5, 32, F16, (1, 30))
@example(2, 37, I8, (1, 30))
@example(3, 21, BF16, (1, 30))
def test_qkv_with_rope_and_cache_writes(table, heads, half, kv, row_counts):
    x, size, where = activations(40, INT4), 2 * half, paging()
    angles, partial = rows("angles", size), rows("partial", 2 * -(-half // 2))

    def project(name, count, format):
        return ops.Matmul()(x, weights(name, count * size, 40, format=format)).reshape(count, size)

    keys, values = caches(heads, size, kv)
    outputs = [
        ops.Rope(start=half // 2)(
            ops.RmsNorm(1e-6)(project("q", 2 * heads, INT4), weights("gain", size)), partial
        ),
        CacheWrite()(keys, ops.Rope()(project("k", heads, INT4), angles), *where),
        CacheWrite()(values, project("v", heads, INT8), *where),
    ]
    run(table, outputs, row_counts)


@every_width
@few
@given(st.integers(1, 3), st.integers(1, 9), st.integers(1, 130), CACHES, THREADS, WINDOWS)
@example(2, 3, 64, F16, 2, None)
@example(1, 8, 64, I8, 2, 300)
@example(3, 1, 96, BF16, 2, 5)
@example(1, 14, 10, F32, 3, None)
@example(2, 4, 16, F16, 64, None)
def test_attention(table, heads, group, size, kv, threads, window):
    q, where = rows("q", heads * group, size), paging(-(-(window + 36) // 32) if window else 20)
    firsts = [rows("firsts", format=I32)] * (threads != 2)
    y = Attention(size**-0.5, window)(q, *caches(heads, size, kv), *firsts, *where).reshape(q.width)
    run(table, [y, ops.Quantise()(y)], (1, 2, 8, 9, 37), threads)


@every_width
@few
@given(st.integers(1, 4), st.sampled_from([1, 8, 32]), st.integers(1, 5))
def test_convolution(table, heads, size, count):
    where, width = paging(blocks=count + 9), heads * size
    history = State("history", Type((400, heads, 1, size), Paged(F32)))()
    written = CacheWrite()(history, rows("x", heads, size), *where)
    y = Convolve()(written, *(weights(f"tap {i}", width) for i in range(count)), *where)
    run(table, [ops.Mul()(y, Columns(3, width)(rows("gates", width + 7)))], (1, 2, 23))


@every_width
def test_pointwise_ops_hold_from_tiny_values_to_huge_ones(table):
    x = rows("x", 203)
    values = np.r_[0, np.geomspace(1e-6, 1e6, 101), -np.geomspace(1e-6, 1e6, 101)].astype(
        np.float32
    )
    ys = [
        op(x) for op in (ops.Silu(), ops.Gelu(), ops.GeluTanh(), ops.SoftCap(30.0), ops.Scale(0.3))
    ]
    for y, check in zip(ys, checks(table, *ys), strict=True):
        found = check.launch({x: values[None]}, 1, 1)[y].view(np.float32)
        assert np.allclose(
            found,
            y.op.evaluate([values.astype(np.float64)]),
            rtol=1e-5,
            atol=5e-7 * (y.op == ops.Gelu()) + 1e-12,
        )


@every_width
@few
@given(FORMATS, st.integers(1, 70), st.integers(1, 200))
@example(INT6, 33, 75)
def test_row_kernels(table, format, vocabulary, width):
    x = ops.Embed()(weights("table", vocabulary, width, format=format), rows("tokens", format=I32))
    normed = ops.RmsNorm(1e-5)(ops.Add()(x, rows("residual", width)), weights("gain", width))
    selected = ops.Select()(normed, rows("wanted", format=I32))
    chosen = ops.Choose()(
        rows("long_rope", format=I32), weights("short", width), weights("long", width)
    )
    angles = ops.Angles(1.2)(rows("positions", format=I32), chosen)
    pooled = ops.Mean()(ops.Select()(ops.Centre()(x), rows("squares", 4, format=I32)))
    clamped = ops.Clamp()(pooled, weights("low", width), weights("high", width))
    run(table, [ops.Quantise()(normed), selected, angles, clamped], (1, 5))


@pytest.mark.parametrize("name", ["avx512-vnni", "avx512", "avx-vnni", "avx2"])
def test_a_table_that_this_cpu_may_lack_builds_with_no_header_of_intrinsics(tiny, name):
    table = TABLES[name]
    graph = lowered(tiny, quant="int4", size="135kB")
    codes = {c.name: c for c in (generate(r, table) for r in fuse(graph))}.values()
    users = {p: next(c for c in codes if p in c.source) for p in table.instructions}
    unread = (replace(c, source=c.source.replace("immintrin", "absent")) for c in users.values())
    with unoptimised():
        assert build({*unread}, table).startswith(b"\x7fELF")


@pytest.mark.parametrize("format", [INT4, F16], ids=lambda format: format.name)
def test_the_table_for_a_vendor_changes_only_the_prefetches(format):
    plain = TABLES["avx512-vnni"]
    y = ops.Matmul()(activations(100, format), weights("w", 40, 100, format=format))
    (region,) = (region for region in fuse(Graph({"y": y})) if y in region.outputs)
    codes = [generate(region, table) for table in (plain, plain.by_vendor["GenuineIntel"])]
    lines = [code.source.replace(code.name, "kernel").splitlines() for code in codes]
    changed = [line for line in difflib.ndiff(*lines) if line[0] in "+-"]
    assert changed
    assert plain.identity != plain.by_vendor["GenuineIntel"].identity
    assert [line for line in changed if not re.search("prefetch|within", line)] == []


@pytest.mark.parametrize("name", ["avx2", "neon-i8mm"])
def test_the_portable_definitions_of_the_instructions_give_the_same_results(name):
    """The tests above run the machine's instructions, and this one the C that defines them."""
    x = activations(100, INT4)
    ys = [ops.Matmul()(x, weights(f.name, 40, 100, format=f)) for f in (INT4, INT6, INT8)]
    run(TABLES[name].emulated(), ys, (1, 23))


@pytest.mark.parametrize("wrong", [("+ load_", "- load_"), ("i < 40", "i < 32")])
def test_the_check_catches_a_wrong_or_a_missing_value(wrong):
    table = TABLES["portable"]
    (check,) = checks(table, ops.Add()(rows("a", 40), rows("b", 40)))
    check.run()
    assert wrong[0] in check.code.source
    broken = replace(check.code, source=check.code.source.replace(*wrong))
    with pytest.raises(KernelError, match="wrong add"):
        replace(check, execute=load([broken], table)).run()


def call_tasks(check, buffers, row_count, tasks=None):
    """Run a kernel's last phase on given buffers. `tasks` is a slice of its tasks."""
    addresses = [buffers[tensor].ctypes.data for tensor in arguments(check.region)]
    shared = (
        (ctypes.c_void_p * (len(addresses) + 1))(*addresses),
        ctypes.c_int64(row_count),
        ctypes.c_int64(1),
    )
    count, run_task = (check.execute.library[name] for name in check.code.phases[-1])
    workspace = np.empty(check.code.workspace, np.uint8)
    for task in range(count(*shared))[tasks or slice(None)]:
        run_task(*shared, ctypes.c_int64(task), ctypes.c_void_p(workspace.ctypes.data))


@on_tables("portable")
def test_a_task_reads_just_the_weights_that_its_streams_name(table):
    x = rows("x", 64)
    gate, up, lone = (
        ops.Matmul()(x, weights(name, outputs, 64, format=format))
        for name, outputs, format in (("g", 96, F32), ("u", 96, F16), ("v", 160, BF16))
    )
    with unoptimised():
        (check,) = checks(table, ops.Mul()(ops.Silu()(gate), up), lone)
    tensors, streams = arguments(check.region), check.code.streams
    assert len(streams) == 3
    for task in range(streams[-1].tasks.stop):
        buffers = {t: np.zeros(t.width, np.float32) for t in check.region.outputs}
        buffers |= {t: np.zeros_like(data) for t, data in check.packed.items()}
        buffers[x] = np.ones(64, np.float32)
        named = {t: data.copy() for t, data in buffers.items()}
        for stream in (stream for stream in streams if task in stream.tasks):
            start, matrix = stream.tasks.index(task) * stream.task_bytes, tensors[stream.argument]
            part = slice(start, start + stream.task_bytes)
            named[matrix][part] = check.packed[matrix][part]
        for memory in (named, buffers | check.packed):
            call_tasks(check, memory, 1, slice(task, task + 1))
        assert any(buffers[t].any() for t in check.region.outputs)
        assert all(np.array_equal(named[t], buffers[t]) for t in check.region.outputs)


def unpacked_checks(table, *outputs):
    """Return `checks` without packing the constants, which may be too large for that."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tests.kernels.harness.packed", lambda tensor: None)
        return checks(table, *outputs)


@on_tables("avx2" if host.machine() == "x86_64" else "aarch64")
def test_weights_and_logits_past_4_gib_use_64_bit_offsets(table):
    outputs, depth, count = 1 << 26, 64, 18
    matrix, tokens = Constant("w", Type((outputs, depth), INT8), None)(), rows("tokens", format=I32)
    x, layout = activations(depth, INT8), Panels(INT8, depth)
    y, embedded = ops.Matmul()(x, matrix), ops.Embed()(matrix, tokens)
    last, values = (
        weights("last", 32, depth, format=INT8).op,
        weights("x", count, depth).op.evaluate([]),
    )
    buffers = {
        matrix: allocate(layout.size(outputs), "weights"),
        y: allocate(count * outputs * 4, "logits").view(np.float32).reshape(count, outputs),
        x: Q8.encode(values),
        tokens: np.array([outputs - 1], np.int32),
        embedded: np.empty(depth, np.float32),
    }
    assert min(buffers[matrix].nbytes, buffers[y].nbytes) > 1 << 32
    buffers[matrix][layout.size(outputs - 32) :] = layout.pack(INT8.encode(last.stored.read()))
    matmul, embed = unpacked_checks(table, y, embedded)
    call_tasks(matmul, buffers, count, slice(-2, None))
    call_tasks(embed, buffers, 1)
    assert np.allclose(buffers[y][:, -32:], Q8.round(values) @ last.evaluate([]).T, atol=1e-3)
    assert np.array_equal(buffers[embedded], last.evaluate([])[-1])


@on_tables("avx2" if host.machine() == "x86_64" else "aarch64")
def test_a_cache_past_4_gib_uses_64_bit_offsets(table):
    blocks, size = 1 << 22, 32  # 2³² values in each cache
    x, where = rows("x", 1, size), paging(blocks=1)
    keys, values = caches(1, size, F16, blocks + 1)
    written = CacheWrite()(keys, x, *where), CacheWrite()(values, x, *where)
    y = Attention(1.0)(x, *written, *where)
    buffers = {cache: allocate((blocks + 1) * 32 * size * 2, "cache") for cache in (keys, values)}
    buffers |= dict(zip(where, np.array([[0], [0], [blocks]], np.int32), strict=True))
    buffers |= {x: np.arange(size, dtype=np.float32), y: np.empty(size, np.float32)}
    for check in checks(table, y):
        call_tasks(check, buffers, 1)
    assert np.array_equal(buffers[values][-32 * size * 2 :].view(np.float16)[:size], buffers[x])
    assert np.array_equal(buffers[y], buffers[x])
