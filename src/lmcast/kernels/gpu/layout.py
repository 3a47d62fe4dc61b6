"""How the tensors that never leave the GPU lie in its memory: rounded activations and state.

They differ from the CPU's layouts so that each word has one writer, and 16-byte loads are aligned.
"""

import math
from dataclasses import dataclass
from typing import Self

from lmcast.formats import BlockedInt8, Paged
from lmcast.formats.activations import BLOCK
from lmcast.ir import memory
from lmcast.ir.tensor import Tensor
from lmcast.kernels.gpu.ops import SplitAttention
from lmcast.kernels.language.expression import Expr, Operand

WORD = 4  # bytes
VECTOR = 4  # the words in the widest load

# A block of rounded activations is a record of 12 words: eight of codes, the scale, the sum of each
# half's rounded values, and a spare one.
RECORD, RECORD_SCALE, RECORD_SUMS = 12, 8, 9


def row_words(tensor: Tensor, width: int | None = None) -> int:
    """Return the words in a row of a tensor, or in `width` of its columns."""
    width = tensor.width if width is None else width
    return -(-width // BLOCK) * RECORD if isinstance(tensor.format, BlockedInt8) else width


def size_of(tensor: Tensor, rows: int = 0) -> int:
    """Return a tensor's bytes on the GPU, with `rows` as the length of its run-time axis."""
    if isinstance(tensor.format, Paged):
        return tensor.dim(0) * tensor.dim(1) * TileLayout.of(tensor).words * WORD
    if isinstance(tensor.op, SplitAttention):
        rows = tensor.op.stored_rows(rows)
    return rows * row_words(tensor) * WORD if tensor.rows else memory.size_of(tensor)


@dataclass(frozen=True)
class TileLayout:
    """The layout of a *tile*, which is one head of a state tensor in one block.

    A position's values are padded to whole words. A tile is [position][word] or, if its format is
    transposed, [run of words][position][word in the run], so that adjacent work-items read adjacent
    positions. An int8 tile ends with its float16 scales, as [position][scale].
    """

    format: Paged
    block_size: int
    head_size: int

    @classmethod
    def of(cls, state: Tensor) -> Self:
        assert isinstance(state.format, Paged)
        return cls(state.format, state.dim(2), state.dim(3))

    @property
    def per_word(self) -> int:
        return WORD // self.format.element.row_bytes(1)

    @property
    def value_words(self) -> int:
        """The words of one position's values."""
        return -(-self.head_size // self.per_word)

    @property
    def scale_words(self) -> int:
        """The words of one position's scales."""
        return -(-self.format.scales_per_position(self.head_size) // 2)

    @property
    def run(self) -> int:
        """The most words of a position that one aligned load can take."""
        return math.gcd(self.value_words, self.words, VECTOR)

    @property
    def words(self) -> int:
        return self.block_size * (self.value_words + self.scale_words)

    def value_at(self, offset: Expr, word: Expr) -> Expr:
        """Return where a word of values lies in the tile, for the position at a block `offset`."""
        if self.format.transposed:
            return (word // self.run * self.block_size + offset) * self.run + word % self.run
        return offset * self.value_words + word

    def scale_at(self, offset: Expr, word: Operand) -> Expr:
        """Return where a word of two scales lies in the tile."""
        return offset * self.scale_words + word + self.block_size * self.value_words
