"""The inner loops of attention: a tile of queries against one span of one KV head."""

import operator
from dataclasses import dataclass

from lmcast.formats import Format
from lmcast.kernels.arithmetic import across, exp2, maximum, minimum, stored_type, widen
from lmcast.kernels.cpu.loops import add_outer_product, fold, zeros
from lmcast.kernels.expression import F32, I32, I64, Expr, ceil_div, where
from lmcast.kernels.function import Function
from lmcast.kernels.tables import Table

# Long enough that a merge is 1% of a span's work, and short enough that its scores stay in L1.
SPAN = 256

# The score of a position that a query cannot see. It is finite, so that differences are never NaN.
LOWEST = -1e30


@dataclass(frozen=True)
class Heads:
    """The shape of a KV cache."""

    format: Format
    size: int
    cells: int  # positions in a block
    block: int  # values in a block, over all heads

    @property
    def partial(self) -> int:
        """A partial holds Σ p × value, the peak score, and Σ p, with p = 2^(score − peak)."""
        return self.size + 2


def span_function(table: Table, heads: Heads, queries: int) -> Function:
    """Writes each query's partial for the positions from `start`. It reads no value beyond them."""
    f, element = Function(f"span_{queries}"), stored_type(heads.format)
    q, visible = f.parameter("q", F32.pointer), f.parameter("visible", I64.pointer)
    keys, values = f.parameter("keys", element.pointer), f.parameter("values", element.pointer)
    blocks, start = f.parameter("blocks", I32.pointer), f.parameter("start", I64)
    scores, partials = f.parameter("scores", F32.pointer), f.parameter("partials", F32.pointer)
    lanes, size, cells = table.lanes, heads.size, heads.cells
    # As many vectors of sums as fit beside the shorter side of their outer product.
    fitting = (v for v in (8, 4, 2) if queries * v + min(queries, v) + 1 <= table.registers)
    width = next(fitting, 1) * lanes

    longest = f.let("longest", fold([visible[query] for query in range(queries)], maximum))
    length = f.let("length", minimum(SPAN, longest - start))
    with f.when(length <= 0):
        f.returns()

    def page(cache: Expr, offset: Expr) -> Expr:
        return cache + blocks[(start + offset) // cells].to(I64) * heads.block

    # Memory stays busy throughout. Scoring fetches this span's values, and weighing them fetches
    # the keys that come next: the next span's or, after the last, the next head's.
    is_last = f.let("is_last", longest - start <= SPAN)
    next_keys = f.let("next_keys", keys + where(is_last, I64(cells * size), 0))
    next_span = f.let("next_span", where(is_last, 0 - start, SPAN))

    with f.loop("offset", 0, length, cells) as offset:
        block, wanted = f.let("block", page(keys, offset)), f.let("wanted", page(values, offset))
        with f.loop("first", 0, cells, width) as first:
            columns = range(0, min(width, cells), lanes)
            sums = zeros(f, queries, len(columns), lanes)
            with f.loop("i", 0, size) as i:
                at = f.let("at", i * cells + first)
                f.prefetch(wanted + first * size + i * min(width, cells))
                k = [widen(heads.format, (block + at + c).load(lanes)) for c in columns]
                add_outer_product(f, sums, [q[i + query * size] for query in range(queries)], k)
            for query in range(queries):
                for total, column in zip(sums[query], columns, strict=True):
                    f.store(scores + offset + first + (query * SPAN + column), total)

    with f.loop("query", 0, queries) as index:
        row, seen = f.let("row", scores + index * SPAN), maximum(0, visible[index] - start)
        _softmax(f, lanes, cells, row, seen, length, partials + index * heads.partial + size)

    for part in range(0, size, width):
        counts = {c: min(lanes, size - c) for c in range(part, min(part + width, size), lanes)}
        sums = zeros(f, queries, len(counts), lanes)
        with f.loop("offset", 0, length, cells) as offset:
            block = f.let("block", page(values, offset))
            onward = minimum(offset + next_span, longest - 1 - start)
            wanted = f.let("wanted", page(next_keys, onward))
            with f.loop("cell", 0, f.let("cells", minimum(cells, length - offset))) as cell:
                at = f.let("at", cell * size)
                for column in range(part, min(part + width, size), 64 // element.size):
                    f.prefetch(wanted + at + column)
                v = [
                    widen(heads.format, (block + at + c).load(lanes, n)) for c, n in counts.items()
                ]
                p = [scores[offset + cell + query * SPAN] for query in range(queries)]
                add_outer_product(f, sums, p, v)
        for query in range(queries):
            for total, (column, count) in zip(sums[query], counts.items(), strict=True):
                f.store(partials + (query * heads.partial + column), total, count)
    return f


def _softmax(
    f: Function, lanes: int, cells: int, row: Expr, seen: Expr, length: Expr, out: Expr
) -> None:
    """Turn a query's scores into p, which is exactly zero past `seen`. Write their peak and sum."""
    end = f.let("end", ceil_div(length, cells) * cells)
    with f.loop("unseen", seen, end) as unseen:
        f.set(row[unseen], LOWEST)
    columns = range(0, cells, lanes)
    peaks = [f.let("peaks", F32.x(lanes)(LOWEST)) for _ in columns]
    with f.loop("i", 0, end, cells) as i:
        for peak, column in zip(peaks, columns, strict=True):
            f.set(peak, maximum(peak, (row + i + column).load(lanes)))
    largest = across(f, "largest", fold(peaks, maximum), maximum)
    total = f.let("sum", F32.x(lanes)(0))
    with f.loop("i", 0, end, cells) as i:
        p = [f.let("p", exp2((row + i + column).load(lanes) - largest)) for column in columns]
        for vector, column in zip(p, columns, strict=True):
            f.store(row + i + column, vector)
        f.set(total, total + fold(p, operator.add))
    f.set(out[0], largest)
    f.set(out[1], across(f, "sum", total, operator.add))
