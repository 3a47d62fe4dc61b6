"""The GPU's code to read weight matrices, which lie in the same panels as the CPU's."""

from dataclasses import dataclass
from functools import cache, partial

from lmcast.formats import Grouped, Plain, panels
from lmcast.formats.activations import BLOCK
from lmcast.formats.grouped import Field
from lmcast.formats.panels import PANEL, QUAD
from lmcast.ir.memory import panels_of
from lmcast.ir.tensor import Tensor
from lmcast.kernels.arithmetic import each_byte
from lmcast.kernels.gpu.group import WorkGroup
from lmcast.kernels.gpu.layout import WORD
from lmcast.kernels.gpu.pointer import Pointer
from lmcast.kernels.language.expression import U32, Expr, Operand
from lmcast.kernels.unpack import WeightBlock, byte_of


@dataclass(frozen=True)
class PanelReader:
    """A reader of `lanes` adjacent outputs in one panel, from lane `first`. A lane is an output."""

    g: WorkGroup
    format: Plain | Grouped
    panel: Pointer
    first: Expr
    lanes: int

    @classmethod
    def of(cls, g: WorkGroup, matrix: Tensor, output: Expr, lanes: int = 1) -> "PanelReader":
        """Return a reader of a matrix's outputs from number `output`, a multiple of `lanes`."""
        layout, output = panels_of(matrix), g.let("output", output)
        assert layout
        panel = g.address(matrix) + output // PANEL * (layout.panel_bytes // WORD)
        return cls(
            g, layout.format, g.pointer("panel", panel), g.let("lane", output % PANEL), lanes
        )

    def floats(self, k: Operand) -> list[Expr]:
        """Return each lane's weight at depth `k` of a float matrix, as float32."""
        assert isinstance(self.format, Plain)
        return self._numbers(self.panel, self.format, k)

    def block(self, index: Expr) -> list[WeightBlock]:
        """Return each lane's weights in one block of an integer matrix. The lanes share loads."""
        g, format, at, fields = self.g, self.format, self.panel, dict[Field, Pointer]()
        assert isinstance(format, Grouped)
        for length, header in panels.headers(format).items():
            run_words = panels.run_bytes(format, length, length) // WORD
            at, index = g.pointer("run", at + index // length * run_words), index % length
            for field in header:
                fields[field], at = at, at + panels.field_bytes(field) // WORD

        @cache
        def words(offset: Operand) -> list[Expr]:
            return g.load(at + (offset // WORD + self.first), self.lanes)

        @cache
        def numbers(field: Field, part: Operand) -> list[Expr]:
            return self._numbers(fields[field], field.element, part if field.every < BLOCK else 0)

        def word(lane: int, offset: Operand) -> Expr:
            return words(offset)[lane]

        def number(lane: int, field: Field, part: Operand) -> Expr:
            return numbers(field, part)[lane]

        return [
            WeightBlock(format, partial(word, i), partial(number, i)) for i in range(self.lanes)
        ]

    def weights(self, k: Expr, count: int) -> list[Expr]:
        """Return one lane's float32 weights at `count` successive depths from `k`, in any format.

        `count` is 1 or 4, and `k` is a multiple of it, so that they all lie in one quad.
        """
        g = self.g
        if isinstance(self.format, Plain):
            return [self.floats(k + i)[0] for i in range(count)]
        (block,), part = self.block(k // BLOCK), k % BLOCK // min(BLOCK, self.format.group)
        word = g.let("word", block.bytes(k % BLOCK // QUAD) >> (k % QUAD * 8).to(U32))
        step, floor = g.let("level_step", block.step(part)), g.let("lowest", block.floor(part))
        return [byte_of(word, i) * step + floor for i in range(count)]

    def _numbers(self, start: Pointer, element: Plain, row: Operand) -> list[Expr]:
        """Return each lane's number as float32, in one row of a table of [rows][16] numbers."""
        g, per_word = self.g, WORD // element.row_bytes(1)
        at = start + (self.first // per_word + row * (PANEL // per_word))
        words = g.load(at, max(1, self.lanes // per_word))
        places = range(per_word) if self.lanes > 1 else [self.first % per_word]
        return [g.let("number", g.widen(element, word, i)) for word in words for i in places]


def signed_bytes(block: WeightBlock, quad: int | Expr) -> Expr:
    """Return a quad of weights as signed bytes, for a dot product. See `signed_floor`."""
    return block.bytes(quad) ^ each_byte(0x80) if _passes_127(block.format) else block.bytes(quad)


def signed_floor(block: WeightBlock, part: Operand) -> Expr:
    """Return the value of a weight whose signed byte is 0."""
    floor = block.floor(part)
    return floor + block.step(part) * 128.0 if _passes_127(block.format) else floor


def _passes_127(format: Grouped) -> bool:
    book = format.codebook
    return max(book.entries) - book.lowest > 127 if book else format.bits == 8
