"""The ops that take no inputs: constants, a step's inputs, and state that outlives a step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import numpy as np

from lmcast.formats import Array
from lmcast.formats.panels import PADDING
from lmcast.ir.tensor import Op, Tensor, Type, require

# Values in a slab: 1 MiB of float32, so that NumPy's passes over it stay in the CPU's cache.
_SLAB = 1 << 18


@dataclass(frozen=True)
class Leaf(Op):
    name: str
    type: Type
    buffer: ClassVar[str]

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        require(not inputs, "a leaf takes no inputs")
        return self.type


@dataclass(frozen=True)
class Input(Leaf):
    """Written by the runtime before each step."""

    buffer: ClassVar[str] = "inputs"


@dataclass(frozen=True)
class BlockTable(Input):
    """For each slot, the blocks of one kind of state.

    Pages are handed out as a sequence grows. In any other kind each slot owns its blocks. With a
    `reach` they are a ring, from which a row reads that many positions.
    """

    kind: Literal["pages", "window", "convolution", "images"]
    blocks: int
    cells: int  # positions in a block
    reach: int | None = None


@dataclass(frozen=True)
class Regimes(Input):
    """For each row, whether its sequence is longer than `length`. A change voids the state."""

    length: int


@dataclass(frozen=True)
class State(Leaf):
    """Kept from step to step."""

    buffer: ClassVar[str] = "state"


@dataclass(frozen=True)
class Transient(State):
    """State that is written and read within one step, and so lies in scratch."""

    buffer: ClassVar[str] = "scratch"


@dataclass(frozen=True)
class Constant(Leaf):
    """Fixed at compile time. `read` fetches a range of the first axis as float32, unrounded."""

    read: Callable[[slice], Array] = field(compare=False, repr=False)
    buffer: ClassVar[str] = "weights"

    def evaluate(self, inputs: list[Array]) -> Array:
        tensor = self()
        values = np.empty((tensor.dim(0), tensor.width), np.float32)
        for rows in slabs(tensor):
            values[rows] = self.type.format.round(self.read(rows).reshape(-1, tensor.width))
        return values.reshape([tensor.dim(axis) for axis in range(len(tensor.shape))])

    def pick(self, rows: Array) -> Array:
        """Some rows of a matrix, without reading the others."""
        return self.type.format.round(np.concatenate([self.read(slice(r, r + 1)) for r in rows]))


def slabs(constant: Tensor) -> Iterator[slice]:
    """Small ranges of whole panels that cover a constant, so that it is never read all at once."""
    count = constant.dim(0)
    step = max(1, _SLAB // constant.width // PADDING) * PADDING
    for start in range(0, count, step):
        yield slice(start, min(start + step, count))
