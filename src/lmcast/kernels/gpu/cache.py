"""The GPU's code to read and write paged state, such as the KV cache."""

from dataclasses import dataclass

from lmcast import formats
from lmcast.formats.paged import GROUP
from lmcast.ir.paged import StateOp
from lmcast.ir.tensor import Tensor
from lmcast.kernels.arithmetic import checked_f16, magnitude, maximum, minimum, narrowed
from lmcast.kernels.gpu.group import WorkGroup
from lmcast.kernels.gpu.layout import TileLayout
from lmcast.kernels.gpu.pointer import Pointer
from lmcast.kernels.language.expression import F32, I32, I64, U32, Expr, where


@dataclass(frozen=True)
class Entry:
    """One head of one position in a state tensor, which lies at a block `offset` in a `tile`."""

    g: WorkGroup
    layout: TileLayout
    tile: Pointer
    offset: Expr

    def read(self, word: Expr, count: int) -> list[Expr]:
        """Return the float32 values in `count` words from `word`, which lie in one run."""
        g, layout, element = self.g, self.layout, self.layout.format.element
        words = g.load(self.tile + layout.value_at(self.offset, word), count)
        values = [g.widen(element, w, i) for w in words for i in range(layout.per_word)]
        if layout.scale_words:
            group = word * layout.per_word // GROUP
            scales = self.tile[layout.scale_at(self.offset, group // 2)]
            scale = g.let("scale", g.widen(formats.F16, scales, group % 2))
            values = [value * scale for value in values]
        return [g.let("value", value) for value in values]

    def value(self, index: Expr) -> Expr:
        """Return one of the head's values, as float32."""
        found, *others = self.read(index // self.layout.per_word, 1)
        for place, other in enumerate(others, 1):
            found = where((index % self.layout.per_word).equals(place), other, found)
        return found

    def write(self, word: Expr, head: Pointer) -> None:
        """Store one word for the float32 `head`. The words of scales follow those of values."""
        g, layout = self.g, self.layout
        with g.when(word < layout.value_words):
            g.set(self.tile[layout.value_at(self.offset, word)], self._packed(word, head))
        if layout.scale_words:
            with g.otherwise():
                pair = g.let("pair", word - layout.value_words)
                low, high = (self._scale(pair * 2 + i, head) for i in range(2))
                g.set(self.tile[layout.scale_at(self.offset, pair)], low | high << 16)

    def _packed(self, word: Expr, head: Pointer) -> Expr:
        g, count, size = self.g, self.layout.per_word, self.layout.head_size
        values = [head[word * count + i] for i in range(count)]
        if size % count:
            columns = (word * count + i for i in range(count))
            values = [where(c < size, head[minimum(c, size - 1)], 0.0) for c in columns]
        values = [g.let("value", value) for value in values]
        if count == 1:
            return values[0].bits_as(U32)
        if count == 2:
            low, high = (narrowed(self.layout.format.element, x).to(U32) for x in values)
            return low | high << 16
        scale = g.let("scale", g.widen(formats.F16, self._scale(word * count // GROUP, head)))
        inverse = g.let("inverse", where(scale > 0.0, 1.0 / scale, 0.0))
        return packed_bytes([rounded(g, value * inverse) for value in values])

    def _scale(self, group: Expr, head: Pointer) -> Expr:
        """Return the bits of a group's float16 scale. Each work-item that needs it works it out."""
        g, stop = self.g, minimum((group + 1) * GROUP, self.layout.head_size)
        largest = g.let("largest", I32(0))
        with g.loop("i", group * GROUP, stop) as i:
            g.set(largest, maximum(magnitude_bits(head[i]), largest))
        return g.let("stored", checked_f16(largest.bits_as(F32) * (1 / 127)).to(U32))


class Cache:
    """A state tensor, as one row's sequence sees it. `op` is the op that gives the addresses."""

    def __init__(self, g: WorkGroup, state: Tensor, op: Tensor, row: Expr) -> None:
        _, slots, tables = StateOp.addresses(op)
        self.layout, self._g, self._state, self._entries = (
            TileLayout.of(state),
            g,
            state,
            tables.width,
        )
        self._table = g.pointer("table", g.address(tables) + g.index(slots, row) * tables.width)

    def find(self, head: Expr, position: Expr) -> Entry:
        g, layout = self._g, self.layout
        block = self._table[position // layout.block_size % self._entries].to(I64)
        tile = g.address(self._state) + (block * self._state.dim(1) + head) * layout.words
        return Entry(g, layout, g.pointer("tile", tile), g.let("at", position % layout.block_size))


def magnitude_bits(x: Expr) -> Expr:
    """Return a float's magnitude as an integer that orders alike, and in which NaN is largest.

    A GPU's compiler may assume that floats are never NaN, so their maximum could lose one.
    """
    return magnitude(x).bits_as(I32)


def rounded(g: WorkGroup, x: Expr) -> Expr:
    """Return the nearest int8 code, ties to even."""
    code = g.builtin("rint", F32, minimum(127.0, maximum(-127.0, x)))
    return g.let("code", code.to(I32))


def packed_bytes(codes: list[Expr]) -> Expr:
    """Return a word of four int8 codes."""
    a, b, c, d = ((code.bits_as(U32) & 0xFF) << 8 * index for index, code in enumerate(codes))
    return a | b | c | d
