"""Declares a model's state, such as its KV cache, and the inputs that say where it lies."""

from dataclasses import dataclass
from typing import Literal

from lmcast.bundle.sizes import Sizes, StateShape
from lmcast.errors import SourceError
from lmcast.formats import F32, I32, Paged, Plain
from lmcast.ir.entry_points import Entry, InputName
from lmcast.ir.leaves import BlockTable, Input, LongRopeMode, State, StateKind, Transient
from lmcast.ir.paged import BLOCK_SIZE, CacheWrite
from lmcast.ir.recurrent import Column
from lmcast.ir.tensor import Op, Rows, Tensor, Type


@dataclass(frozen=True)
class Limits:
    """The sizes that a model's state must have room for."""

    kv: Plain  # the format of the KV cache
    context: int  # positions in the longest sequence
    sequences: int  # how many can run at once, each in a slot
    rows: int  # in the largest step
    kv_tokens: int  # positions in the pool of pages, over all sequences
    bidirectional_rows: int = 0  # the most rows that attend to each other bidirectionally
    image_positions: int = 0  # positions in one sequence's cross-attention cache
    trained_context: int = 0  # the model's own context
    is_resizable: bool = False  # whether the loader may choose other sizes
    has_experts: bool = False
    draft_head: bool = False  # whether a head for multi-token prediction is built, if there is one
    resume_points: bool = False  # whether there is room for them beside a full batch
    whole_texts: bool = False  # whether each sequence runs in one step, so that no state is kept

    @property
    def longest_context(self) -> int:
        """The longest context that the graph must serve."""
        return max(self.context, self.trained_context) if self.is_resizable else self.context


def column(name: str, rows: Rows = Rows.ALL, entry: Entry = Entry.STEP) -> Tensor:
    """Return an input of an entry point that has one integer for each row."""
    return Input(entry.tensor_name(name), Type((rows,), I32))()


def declare(name: str, x: Tensor, format: Paged, tables: Tensor) -> Tensor:
    """Declare state for heads like those of `x`, with every block that `tables` can name."""
    assert isinstance(tables.op, BlockTable)
    return State(name, Type((tables.op.blocks, x.dim(1), tables.op.block_size, x.dim(2)), format))()


def transient(name: str, x: Tensor, format: Paged, blocks: int) -> Tensor:
    """Declare a cache for heads like those of `x`, which lasts only while a step reads it."""
    return Transient(name, Type((blocks, x.dim(1), BLOCK_SIZE, x.dim(2)), format))()


class AddressInputs:
    """The inputs that give each row's position and slot, and the block tables of all state."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.positions, self.slots = column(InputName.POSITIONS), column(InputName.SLOTS)
        self.bounds = column(InputName.FIRSTS), column(InputName.LASTS)
        self.ends = column(InputName.ENDS)
        self.cross = [
            column(name, entry=Entry.CROSS) for name in (InputName.POSITIONS, InputName.SLOTS)
        ]
        self._leaves: dict[Op, Tensor] = {}

    def once(self, leaf: Op) -> Tensor:
        """Return the same tensor to every layer that asks for this input or constant."""
        return self._leaves.setdefault(leaf, leaf())

    def pages(self) -> Tensor:
        """Return the block table of the paged KV cache, whose blocks all sequences share."""
        return self._table("tables", "pages", self.limits.longest_context, BLOCK_SIZE, None)

    def whole_sequences(self) -> Tensor:
        """Return the block table of a cache that holds every position of a sequence."""
        if not (limits := self.limits).whole_texts:
            return self.pages()
        type = Type((limits.sequences, -(-limits.longest_context // BLOCK_SIZE)), I32)
        return self.once(Input(InputName.TABLE.value, type))

    def ring(self, kind: Literal["window", "convolution"], window: int, block_size: int) -> Tensor:
        """Return the block table of a ring buffer, for layers that read `window` positions.

        A ring has room for a step's rows and for the window before the first of them, even if that
        window starts in the middle of a block.
        """
        positions = min(
            window - 1 + self.limits.rows + block_size - 1, max(self.limits.longest_context, window)
        )
        return self._table(f"tables.{kind}_{window}", kind, positions, block_size, window)

    def images(self) -> Tensor:
        """Return the block table of the cross-attention cache, which holds the images."""
        return self._table("tables.images", "images", self.limits.image_positions, BLOCK_SIZE, None)

    @property
    def of_recurrent(self) -> tuple[Tensor, Tensor, Tensor]:
        """The positions, the slots and the block table, as an op on recurrent state takes them."""
        tables = self._table("tables.recurrent", "recurrent", len(Column), 1, None)
        return self.positions, self.slots, tables

    def recurrent(self, name: str, *shape: int) -> Tensor:
        """Declare float32 recurrent state, of which each block has this shape of three axes."""
        *_, tables = self.of_recurrent
        assert isinstance(tables.op, BlockTable)
        return State(name, Type((tables.op.blocks, *shape), Paged(F32)))()

    def write(self, name: str, x: Tensor, format: Paged, tables: Tensor) -> Tensor:
        """Declare a state tensor, write the heads of `x` to it, and return the updated state."""
        if (limits := self.limits).whole_texts:  # each text may end in a block that is not full
            state = transient(name, x, format, limits.rows // BLOCK_SIZE + limits.sequences)
        else:
            state = declare(name, x, format, tables)
        return CacheWrite()(state, x, self.positions, self.slots, tables)

    def long_rope_mode(self, length: int) -> Tensor:
        """Return the input that says whether each row's sequence is longer than `length`."""
        if any(isinstance(op, LongRopeMode) and op.length != length for op in self._leaves):
            raise SourceError("in config.json, the layers switch to LongRoPE at different lengths")
        return self.once(LongRopeMode(InputName.LONG_ROPE.value, Type((Rows.ALL,), I32), length))

    def _table(
        self, name: str, kind: StateKind, positions: int, block_size: int, window: int | None
    ) -> Tensor:
        """Return a block table with room for `positions` in every slot."""
        limits, width = self.limits, -(-positions // block_size)
        sizes = Sizes(limits.context, limits.kv_tokens, limits.sequences, limits.resume_points)
        blocks = StateShape(kind, block_size, window, width).blocks(sizes)
        type = Type((limits.sequences, width), I32)
        return self.once(BlockTable(name, type, kind, blocks, block_size, window))
