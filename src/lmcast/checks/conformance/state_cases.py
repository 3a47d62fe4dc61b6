"""The cases of ops on state. A write to a cache is checked through the op that reads it."""

from collections.abc import Iterator

from lmcast.checks.conformance.case import Case, LeafFactory, Step
from lmcast.checks.conformance.matrix_cases import projected
from lmcast.formats import BF16, F16, F32, I8, Paged, Plain
from lmcast.ir import ops
from lmcast.ir.leaves import BlockTable, State, Transient
from lmcast.ir.paged import BLOCK_SIZE, Attention, Convolve, PartialAttention
from lmcast.ir.samples import outlying
from lmcast.ir.tensor import Rows, Tensor

SEQUENCES = (
    Step([(0, range(70))], 11),
    Step([(0, range(70, 71)), (1, range(2))], 0),
    Step([(1, range(2, 3))], 1),
    Step([(1, range(3, 40)), (0, range(71, 101))], 67),
    Step([(0, range(101, 170))], 2),
    Step([(0, range(5))], 1),  # the next sequence in that slot
)

# More sequences than the default batch, which then decode together.
_SLOTS = 9
_BATCH = (
    Step([(slot, range(3 + slot)) for slot in range(_SLOTS)], 1),
    Step([(slot, range(3 + slot, 4 + slot)) for slot in range(_SLOTS)], _SLOTS),
    Step([(8, range(12, 40))], 1),
)


def _long(chunk: int, length: int, wanted: int) -> list[Step]:
    """Return the steps of one sequence's prefill in chunks, and then of one decoded row.

    The last chunk has `wanted` wanted rows.
    """
    stops = range(chunk, length + 1, chunk)
    chunks = [Step([(0, range(s - chunk, s))], wanted if s == length else 1) for s in stops]
    return [*chunks, Step([(0, range(length, length + 1))], 1)]


# Past the default context, and then past what 16 bits can count.
_LONG, _LONGEST = 4224, 73_728

# Real models' (query heads, KV heads, head size): grouped-query attention with groups of four and
# of seven, multi-head attention with heads of 96, and multi-query attention with large heads.
_HEADS = (32, 8, 128), (14, 2, 64), (32, 32, 96), (4, 1, 256), (8, 1, 512)

_ELEMENTS = F16, BF16, I8, F32


def state_cases(make: LeafFactory) -> Iterator[Case]:
    """Yield the cases of attention, of attention on a part of a cache, and of the convolution."""
    usual = make.cache

    def awkward(
        size: int, element: Plain, table: Tensor, *bounds: Tensor, kind: type[State] = State
    ) -> Tensor:
        q, k, v = make.rows(6, size), make.view(2, size), make.view(2, size)
        return attention(make, q, k, v, element, table, *bounds, kind=kind)

    def plain(
        heads: tuple[int, int, int],
        element: Plain,
        table: Tensor,
        *bounds: Tensor,
        kind: type[State] = State,
    ) -> Tensor:
        count, kv_heads, size = heads
        q, k, v = (make.rows(n, size) for n in (count, kv_heads, kv_heads))
        return attention(make, q, k, v, element, table, *bounds, kind=kind)

    small = {
        "pages": awkward(20, F32, make.table(BLOCK_SIZE, 6)),
        "window": awkward(64, usual, make.table(BLOCK_SIZE, 5, 37)),
        "int8": awkward(40, I8, make.table(BLOCK_SIZE, 6)),
        "firsts": awkward(7, F32, make.table(BLOCK_SIZE, 6), make.column(), make.positions),
        f"{usual.name} firsts": awkward(
            64, usual, make.table(BLOCK_SIZE, 6), make.column(), make.positions
        ),
    }
    yield Case(small, SEQUENCES)

    kinds = [(heads, usual) for heads in _HEADS] + [(_HEADS[0], other) for other in _ELEMENTS]
    table = make.table(BLOCK_SIZE, 2, slots=_SLOTS)
    real = {"{} {}/{} heads of {}".format(e.name, *h): plain(h, e, table) for h, e in kinds}
    yield Case(real, _BATCH)

    pages, ring = make.table(BLOCK_SIZE, _LONG // BLOCK_SIZE + 1), make.table(BLOCK_SIZE, 44, 1100)
    long = {f"{element.name} long": _wanted_only(make, element, pages) for element in _ELEMENTS}
    yield Case(long | {"long window": _wanted_only(make, usual, ring)}, _long(264, _LONG, 70))
    pages = make.table(BLOCK_SIZE, _LONGEST // BLOCK_SIZE + 1, slots=1)
    yield Case(
        {f"{_LONGEST} positions": _wanted_only(make, usual, pages)}, _long(2048, _LONGEST, 8)
    )

    yield _extremes(make)

    lasts = make.column("lasts")
    tower = awkward(12, usual, make.table(BLOCK_SIZE, 6), lasts, kind=Transient)
    yield Case({"tower": tower}, (Step.of(70), Step.of(9)))
    patches = plain((2, 2, 72), usual, make.table(BLOCK_SIZE, 35), lasts, kind=Transient)
    yield Case({"tower of 1100 patches": patches}, (Step.of(1100),))

    def partial(heads: tuple[int, int, int], element: Plain) -> Tensor:
        table = make.table(BLOCK_SIZE, 6)
        whole = plain(heads, element, table, make.column(), make.positions)
        return PartialAttention(heads[2] ** -0.5)(*whole.inputs)

    parts = [((6, 2, 20), element) for element in _ELEMENTS] + [(_HEADS[-1], usual)]
    names = ("{} {}/{} heads of {}".format(e.name, *h) for h, e in parts)
    yield Case(dict(zip(names, (partial(*part) for part in parts), strict=True)), SEQUENCES)

    def convolved(x: Tensor, taps: int) -> Tensor:
        table = make.table(1, 69 + taps, taps)
        history, vectors = (
            make.written(x, Paged(F32), table),
            (make.constant(x.width) for _ in range(taps)),
        )
        return Convolve()(history, *vectors, make.positions, make.slots, table)

    convolutions = {
        "ring": convolved(make.view(3, 4), 4),
        "4096 wide": convolved(make.rows(128, 32), 3),
    }
    yield Case(convolutions, (*SEQUENCES, Step.of(9, outlying)))


def attention(
    make: LeafFactory,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    element: Plain,
    table: Tensor,
    *bounds: Tensor,
    kind: type[State] = State,
    gain: float = 1,
) -> Tensor:
    """Return attention over new caches, with the table's window. `gain` multiplies the scores."""
    assert isinstance(table.op, BlockTable)
    caches = (make.written(x, Paged(element, x is k), table, kind) for x in (k, v))
    op = Attention(gain * q.dim(2) ** -0.5, table.op.window)
    return op(q, *caches, *(bounds or [make.positions]), make.slots, table)


def _wanted_only(make: LeafFactory, element: Plain, table: Tensor) -> Tensor:
    """Return attention for only the wanted rows, as in a last layer. It is quick at any length."""
    assert isinstance(table.op, BlockTable)
    caches = (
        make.written(make.rows(1, 32), Paged(element, is_keys), table) for is_keys in (True, False)
    )
    where = (make.column(rows=Rows.WANTED) for _ in range(2))
    op = Attention(32**-0.5, table.op.window)
    return op(make.rows(2, 32, rows=Rows.WANTED), *caches, *where, table)


def _extremes(make: LeafFactory) -> Case:
    """Return the case of large scores, and of keys and values near or past their cache's range."""
    q, k, v = (make.rows(count, 64) for count in (2, 1, 1))
    table = make.table(BLOCK_SIZE, 1)

    def scaled(element: Plain, keys: float, values: float, gain: float = 1) -> Tensor:
        rows = ops.Scale(keys)(k), ops.Scale(values)(v)
        return attention(make, q, *rows, element, table, gain=gain / keys)

    variants, exact = {"large scores": scaled(make.cache, 1, 1, gain=16)}, {}
    for element in _ELEMENTS:
        variants[f"{element.name} outliers"] = scaled(element, 2.0**12, 2.0**12)
    for element, past in ((F16, 2.0**14), (I8, 2.0**21)):
        for part, factors in (("keys", (past, 1)), ("values", (1, past))):
            name = f"{element.name} {part} overflow"
            variants[name], exact[name] = scaled(element, *factors), scaled(F32, *factors)
    name = "overflow through a matmul"
    variants[name], exact[name] = projected(make, *(scaled(e, 1, 2.0**14) for e in (F16, F32)))
    return Case(variants, (Step.of(24),), int8_activations=True, exact=exact)
