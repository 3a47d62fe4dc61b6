"""The instruction set. The encoder, the disassembler and the simulator's C header all follow this.

Addresses and sizes are bytes. One instruction runs on many tiles, at the same addresses in each.
A `tag` names the buffer that an operand belongs to. Only the simulator looks at it.
"""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, TypeAlias

# Int8 activations lie in blocks of this many codes, each followed by a float32 scale.
BLOCK = 32

NO_LIST = -1


class Machine(NamedTuple):
    """The parameters of a chip that the simulator needs. Every binary carries them."""

    clock_mhz: int
    queue_depth: int
    tiles: int
    l1: int
    l1_bandwidth: int
    depth: int
    width: int
    bf16_cycles: int
    matrix_latency: int
    lanes: int
    function_cycles: int
    vector_latency: int
    l2: int
    l2_bandwidth: int
    l2_latency: int
    dram_bandwidth: int
    dram_latency: int
    burst: int


class Engine(IntEnum):
    """A unit that works through its own queue in order. The first three share the DRAM."""

    WEIGHTS = 0  # DRAM to L2
    FETCH = 1  # DRAM to L2, for all but weight matrices
    STORE = 2  # L2 to DRAM
    SCATTER = 3  # L2 to the tiles
    GATHER = 4  # the tiles to L2
    MATRIX = 5
    VECTOR = 6


class Narrow(IntEnum):
    """A type that float32 converts to. A pair holds a rounded value, then its rounding error."""

    INT8 = 0
    INT8_PAIR = 1
    BF16 = 2
    BF16_PAIR = 3
    F16 = 4

    def size(self, count: int) -> int:
        """Return the bytes of `count` values."""
        if self <= Narrow.INT8_PAIR:
            return -(-count // BLOCK) * (BLOCK + 4) * (1 + self)
        return count * (4 if self == Narrow.BF16_PAIR else 2)


class Weight(IntEnum):
    """A type of weights that the matrix unit takes."""

    INT4 = 0
    INT8 = 1
    F16 = 2
    BF16 = 3


class Function(IntEnum):
    """A function of the operands `a` and `b`, and of the scalars `p` and `q`.

    Those from `EXP` on take `Machine.function_cycles` for each vector, and the others one cycle.
    """

    FILL = 0  # p
    SCALE = 1  # a × p
    SUM = 2  # of a, along the inner axis
    SQUARES = 3  # the sum of a², along the inner axis
    LARGEST = 4  # along the inner axis
    ADD = 5
    SUB = 6
    MUL = 7
    MAX = 8
    MIN = 9
    MASK = 10  # a where b[0] ≤ its inner index + the loop's turn × `inner` ≤ b[1], else p
    EXP = 11  # of a − b
    DIVIDE = 12  # a ÷ b, or 0 if b is 0
    RSQRT = 13  # of a × p + q
    SILU = 14
    GELU = 15
    GELU_TANH = 16
    TANH = 17  # q × tanh(a × p)


class Transfer(NamedTuple):
    """Moves rows between a region of DRAM and L2, where they are adjacent.

    With a `list`, that entry of the state table points to the rows' indices. They are read from
    `first` + the loop's turn × `rows`, and −1 stands for zeros, or for a row that is dropped.
    """

    region: int
    offset: int
    pitch: int
    rows: int
    size: int
    l2: int
    list: int
    first: int
    dram_tag: int
    l2_tag: int


class Unpack(NamedTuple):
    """Fetches rows of `records`: `group` indices of `bits` each, and `tail` more bytes.

    The palette at the region's start turns each index into a code of `wide` bits.
    """

    region: int
    offset: int
    pitch: int
    rows: int
    records: int
    group: int
    bits: int
    wide: int
    tail: int
    l2: int
    l2_tag: int


class Spread(NamedTuple):
    """Copies between a matrix in L2 and `rows` × `size` bytes in `down` × `across` tiles.

    Tile (i, j) starts at row i × `down_rows` + j × `across_rows` and byte j × `across_size`, so a
    step of 0 is a multicast. What lies past the limits reads as zeros, and is not written.
    """

    l2: int
    pitch: int
    row_limit: int
    size_limit: int
    down: int
    across: int
    rows: int
    size: int
    down_rows: int
    across_rows: int
    across_size: int
    l1: int
    l2_tag: int
    l1_tag: int


class Multiply(NamedTuple):
    """y[m][n] = x[m][k] × w[n][k], or × w[k][n] if `transposed`, plus y if it `adds`.

    Integer weights are records of `group` codes, a scale of `scale` bytes, and a float32 if it has
    a `base`. A weight is (code − 2^(bits − 1)) × scale + base.
    """

    tiles: int
    m: int
    n: int
    k: int
    x: int
    x_type: Narrow
    w: int
    w_type: Weight
    group: int
    scale: int
    base: int
    transposed: int
    y: int
    adds: int
    x_tag: int
    w_tag: int
    y_tag: int


class Map(NamedTuple):
    """Applies a function over [outer][middle][inner] float32 values. Its strides count values."""

    tiles: int
    function: Function
    outer: int
    middle: int
    inner: int
    p: float
    q: float
    y: int
    y_outer: int
    y_middle: int
    y_inner: int
    y_tag: int
    a: int
    a_outer: int
    a_middle: int
    a_inner: int
    a_tag: int
    b: int
    b_outer: int
    b_middle: int
    b_inner: int
    b_tag: int


class Convert(NamedTuple):
    """Converts `rows` × `width` float32 values at `a` to a narrow type at `y`."""

    tiles: int
    rows: int
    width: int
    a: int
    y: int
    type: Narrow
    a_tag: int
    y_tag: int


class Repeat(NamedTuple):
    """Sends the next `length` instructions as many times as the state table's `entry` says."""

    entry: int
    length: int


class Fence(NamedTuple):
    """Does nothing but wait, and so holds up what follows it in its engine's queue."""


Fields: TypeAlias = Transfer | Unpack | Spread | Multiply | Map | Convert | Repeat | Fence

# An instruction's opcode is its index here.
KINDS: tuple[type[Fields], ...] = (Transfer, Unpack, Spread, Multiply, Map, Convert, Repeat, Fence)

# A range of addresses, in one space that holds L1, L2 and each region of DRAM apart.
AddressRange: TypeAlias = tuple[int, int]


@dataclass(slots=True, eq=False)
class Instruction:
    """An instruction for an engine, with what it must wait for.

    `waits` gives a distance for each other engine: of the instructions sent to that engine before
    this one, only that many of the latest may be unfinished when this one starts.
    """

    engine: Engine
    fields: Fields
    reads: tuple[AddressRange, ...] = ()  # for the scheduler; neither is encoded
    writes: tuple[AddressRange, ...] = ()
    waits: dict[Engine, int] = field(default_factory=dict)
    kernel: int | None = None  # the number of the kernel that it is a part of, for the statistics
