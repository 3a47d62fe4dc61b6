"""The cycles for which an instruction holds its engine, as the compiler reckons them."""

from lmcast.devices.npu.isa import (
    Convert,
    Engine,
    Fields,
    Function,
    Machine,
    Map,
    Multiply,
    Narrow,
    Spread,
    Transfer,
    Unpack,
)


def ceil(a: int, b: int) -> int:
    return -(-a // b)


def rounded(a: int, unit: int) -> int:
    return a + -a % unit


def slowness(machine: Machine, type: Narrow) -> int:
    """Of the matrix unit, against int8."""
    terms = 2 if type in (Narrow.INT8_PAIR, Narrow.BF16_PAIR) else 1
    return terms * (machine.bf16_cycles if type >= Narrow.BF16 else 1)


def matrix_cycles(machine: Machine, m: int, n: int, k: int, type: Narrow, weights: int) -> int:
    """The weights' bytes stream in from L1 while the rows are multiplied."""
    products = m * slowness(machine, type) * ceil(k, machine.depth) * ceil(n, machine.width)
    return max(products, ceil(weights, machine.l1_bandwidth)) + machine.matrix_latency


def spread_cycles(machine: Machine, total: int, each: int) -> int:
    return max(ceil(total, machine.l2_bandwidth), ceil(each, machine.l1_bandwidth))


def dram_cycles(machine: Machine, rows: int, size: int) -> int:
    return ceil(rows * rounded(size, machine.burst), machine.dram_bandwidth)


def cycles(machine: Machine, f: Fields) -> int:
    match f:
        case Spread():
            return spread_cycles(machine, f.row_limit * f.size_limit, f.rows * f.size)
        case Multiply():
            return matrix_cycles(machine, f.m, f.n, f.k, f.x_type, weight_bytes(f))
        case Transfer():
            return dram_cycles(machine, f.rows, f.size)
        case Unpack():
            return dram_cycles(machine, f.rows, f.records * (f.group * f.bits // 8 + f.tail))
        case Map():
            each = machine.function_cycles if f.function >= Function.EXP else 1
            return ceil(f.outer * f.middle * f.inner, machine.lanes) * each + machine.vector_latency
        case Convert():
            return 2 * ceil(f.rows * f.width, machine.lanes) + machine.vector_latency
    return 0


def latency(machine: Machine, engine: Engine) -> int:
    """From the end of a transfer to its completion. The next may start meanwhile."""
    if engine <= Engine.STORE:
        return machine.dram_latency
    return machine.l2_latency if engine <= Engine.GATHER else 0


def weight_bytes(f: Multiply) -> int:
    if not f.scale:
        return 2 * f.n * f.k
    return f.n * (f.k // f.group) * (f.group * (1 + f.w_type) // 2 + f.scale + 4 * f.base)
