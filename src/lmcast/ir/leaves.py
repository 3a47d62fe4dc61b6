"""The ops that take no inputs: constants, a step's inputs, and state that outlives a step."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal, TypeAlias

import numpy as np

from lmcast.formats import Array, Coded, Grouped, Plain, Stored
from lmcast.ir.tensor import Op, Tensor, Type, require

StateKind: TypeAlias = Literal["pages", "window", "convolution", "images", "recurrent"]

# After a module's name, this names the vector that rescales the columns of its input.
BALANCE_SUFFIX = ".balance"


@dataclass(frozen=True)
class Leaf(Op):
    """An op with no inputs, whose result has a name and a fixed type."""

    name: str
    type: Type
    buffer: ClassVar[str]  # the runtime's buffer that holds it

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        require(not inputs, "a leaf takes no inputs")
        return self.type


@dataclass(frozen=True)
class Input(Leaf):
    """A tensor that the runtime writes before each step."""

    buffer: ClassVar[str] = "inputs"


@dataclass(frozen=True)
class BlockTable(Input):
    """An input that lists, for each slot, the blocks of one kind of state that its sequence holds.

    Pages are allocated from a shared pool as a sequence grows. Any other kind has enough blocks
    for every slot. With a `window` the table is a ring buffer, from which a row reads that many
    positions. `ir.recurrent` defines the table of recurrent state.
    """

    kind: StateKind
    blocks: int  # in the pool, over all slots
    block_size: int  # in positions
    window: int | None = None


@dataclass(frozen=True)
class LongRopeMode(Input):
    """An input that is 1 for each row whose sequence is longer than `length`.

    Such rows take LongRoPE's long factors. When a sequence's mode changes, its state must be
    computed again.
    """

    length: int


@dataclass(frozen=True)
class State(Leaf):
    """A tensor that keeps its values from step to step, such as a layer's KV cache."""

    buffer: ClassVar[str] = "state"


@dataclass(frozen=True)
class Transient(State):
    """State that is written and read within one step, and so lies in scratch."""

    buffer: ClassVar[str] = "scratch"


@dataclass(frozen=True)
class Constant(Leaf):
    """A tensor that is fixed at compile time, such as a weight matrix.

    `stored` has its values before they are rounded to the format of its type. For a device with
    static activations, a matrix also has the `input_scale` of what it multiplies.
    """

    stored: Stored = field(compare=False, repr=False)
    input_scale: float | None = None
    buffer: ClassVar[str] = "weights"

    def evaluate(self, inputs: list[Array]) -> Array:
        values = np.empty(self.stored.shape, np.float32)
        for rows in self.stored.slabs():
            values[rows] = self.rounded(rows)
        return values

    def pick(self, rows: Array) -> Array:
        """Return the rounded rows of a matrix that have these indices, and read no others."""
        return np.concatenate([self.rounded(slice(row, row + 1)) for row in rows])

    def rounded(self, rows: slice) -> Array:
        """Return a range of rows as float32, after rounding them to the constant's format."""
        if self.stored.format == (format := self.type.format):
            return self.stored.read(rows)
        assert isinstance(format, Plain | Grouped)
        encoded = self.stored.encoded(rows, format, self.name)
        return encoded.decode() if isinstance(encoded, Coded) else encoded.astype(np.float32)


@dataclass(frozen=True)
class AdapterWeights(Constant):
    """A LoRA adapter's weights, which keep their format whichever one the model's weights get."""


@dataclass(frozen=True)
class FloatWeights(Constant):
    """A small matrix that stays float, since its errors matter most, as those of a router do."""


@dataclass(frozen=True)
class StackedWeights(Constant):
    """Many matrices of one shape, such as a layer's experts, one below another."""


def constant_of(tensor: Tensor) -> Constant:
    """Return the op of a tensor that is known to be a constant."""
    assert isinstance(tensor.op, Constant)
    return tensor.op


def constant(name: str, stored: Stored) -> Tensor:
    """Return a float32 constant with the stored values."""
    return Constant(name, Type(stored.shape), stored)()
