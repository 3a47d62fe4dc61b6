"""The base of every GPU kernel: its parameters, and what a work-group's items do together."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from enum import Enum
from typing import TypeVar

from lmcast import formats
from lmcast.ir.graph import Region
from lmcast.ir.leaves import Constant
from lmcast.ir.memory import argument_of
from lmcast.ir.tensor import Rows, Tensor
from lmcast.kernels.arithmetic import minimum, widen
from lmcast.kernels.gpu.layout import VECTOR, WORD, row_words
from lmcast.kernels.gpu.pointer import Pointer
from lmcast.kernels.gpu.tables import GpuTable
from lmcast.kernels.language.expression import (
    F32,
    I32,
    I64,
    U32,
    Expr,
    Operand,
    Type,
    ceil_div,
    where,
)
from lmcast.kernels.language.function import Function

Part = TypeVar("Part")

# As `rows_per_group`, this gives every work-group all of a step's rows.
ALL_ROWS = 1 << 30

# How many values a work-item combines in one round of a reduction through shared memory.
_FAN_IN = 16


class Common(Enum):
    """A read-only buffer that holds many small tensors, since a kernel can use only few buffers."""

    INDICES = "indices"  # the number of rows and of wanted rows, and then the integer inputs
    VECTORS = "vectors"  # the constants that are not matrices


@dataclass(frozen=True)
class KernelSpec:
    """What a kernel is generated for.

    `homes` gives the buffer of each of the region's arguments: a `Common` one, a scratch buffer by
    its number, or the tensor itself if it is a matrix or state with a buffer of its own. With a
    `piece`, the matrices' buffers hold only those rows, and the kernel computes only their part.
    """

    region: Region
    table: GpuTable
    axis: Rows
    homes: Mapping[Tensor, Hashable]
    piece: range | None = None

    @property
    def buffers(self) -> list[Hashable]:
        """The buffers that are the kernel's first parameters."""
        return list(dict.fromkeys([Common.INDICES, *self.homes.values()]))

    @property
    def placed(self) -> list[Tensor]:
        """The tensors whose offsets, in words, are the kernel's other parameters."""
        return [tensor for tensor, home in self.homes.items() if home is not tensor]


class WorkGroup(Function):
    """A kernel that is being generated, as one of its work-groups sees it.

    It has `groups` work-groups for each `rows_per_group` rows. `x` numbers those, `y` numbers the
    runs of rows, and `item` is the work-item's index in its group. The count of `rows` is read from
    a buffer and spare groups end at once, so a recorded launch serves smaller steps too. Groups
    that differ only in their rows are launched together, so that they find the weights in cache.
    """

    def __init__(
        self, name: str, spec: KernelSpec, groups: int, rows_per_group: int = 1, size: int = 0
    ) -> None:
        super().__init__(name, "exported")
        self.table, self.groups, self.rows_per_group = spec.table, groups, rows_per_group
        self.size = size or spec.table.group_size
        self.read_only: set[Expr] = set()
        self.shared_words: dict[Expr, int] = {}  # the length of each array in shared memory
        self._named_arrays: dict[str, Expr] = {}
        buffers = {home: self._buffer(home) for home in spec.buffers}
        offsets = {tensor: self.parameter("offset", I64) for tensor in spec.placed}
        self._addresses = {
            tensor: Pointer(buffers[home], offset=offsets.get(tensor, 0))
            for tensor, home in spec.homes.items()
        }
        self.item, number = (self._name(name, I64) for name in ("item", "group"))
        counts = Pointer(buffers[Common.INDICES], I32)
        self.rows = self.let("rows", counts[int(spec.axis is Rows.WANTED)].to(I64))
        runs = self.let("runs", ceil_div(self.rows, rows_per_group))
        self.x, self.y = self.let("x", number // runs), self.let("y", number % runs)
        with self.when(self.x >= groups):
            self.returns()

    def _buffer(self, home: Hashable) -> Expr:
        is_matrix = isinstance(home, Tensor) and isinstance(home.op, Constant)
        name = "matrix" if is_matrix else "state" if isinstance(home, Tensor) else "scratch"
        buffer = self.parameter(home.value if isinstance(home, Common) else name, U32.pointer)
        if is_matrix or isinstance(home, Common):
            self.read_only.add(buffer)
        return buffer

    def address(self, tensor: Tensor) -> Pointer:
        """Return a pointer to a tensor's floats or integers, or to its words if it is packed."""
        is_matrix = isinstance(tensor.op, Constant) and len(tensor.shape) == 2
        element = {"f32": F32, "i32": I32}.get(tensor.format.name, U32)
        is_packed = is_matrix or isinstance(tensor.format, formats.Paged)
        return self._addresses[argument_of(tensor)].pointing_to(U32 if is_packed else element)

    def row(self, tensor: Tensor, row: Operand) -> Pointer:
        """Return a pointer to one row of a tensor. A constant vector is the same for every row."""
        return self.address(tensor) + (row * row_words(tensor.origin) if tensor.rows else 0)

    def index(self, column: Tensor, row: Operand) -> Expr:
        """Load a row's entry of a tensor of integers, such as its position."""
        return self.let("index", self.row(column, row)[0].to(I64))

    def pointer(self, name: str, pointer: Pointer) -> Pointer:
        """Compute a pointer's offset here, once."""
        return replace(pointer, offset=self.let(name, I64(pointer.offset)))

    def set(self, target: Expr, value: Operand) -> None:
        if target.kind == "bitcast":  # a `Pointer`'s value
            target, value = target.operands[0], target.type(value).bits_as(U32)
        super().set(target, value)

    def load(self, pointer: Pointer, count: int) -> list[Expr]:
        """Load adjacent values. Four are one load, and must be aligned to 16 bytes."""
        if count != VECTOR:
            return [self.let("value", pointer[index]) for index in range(count)]
        words = self.let("words", Expr("load", U32.x(count), (pointer.array, I64(pointer.offset))))
        return [pointer.value_of(words.lane(index)) for index in range(count)]

    def builtin(self, name: str, type: Type, *operands: Expr) -> Expr:
        """Call one of the table's `instructions`."""
        return Expr("math", type, operands, name)

    def widen(self, format: formats.Plain, word: Expr, index: Operand = 0) -> Expr:
        """Return value number `index` of those that a word holds in a plain format, as float32."""
        bits = 8 * format.row_bytes(1)
        if bits == 8 * WORD:
            return word.bits_as(F32)
        if format == formats.I8:
            return ((word << _unsigned(24 - index * 8)).bits_as(I32) >> 24).to(F32)
        stored = word >> _unsigned(index * bits) & (1 << bits) - 1
        if format == formats.F16 and self.table.limits.f16:
            return self.builtin("half", F32, stored)
        return widen(format, stored)

    def shared(self, name: str, element: Type, count: int) -> Pointer:
        """Return the array of this name in the memory that the group shares.

        Every use of a name gets the same array, so a barrier must come between two uses.
        """
        if name not in self._named_arrays:
            self._named_arrays[name] = self._name(name, U32.pointer)
        array = self._named_arrays[name]
        self.shared_words[array] = max(count, self.shared_words.get(array, 0))
        return Pointer(array, element)

    def barrier(self, for_scratch: bool = False) -> None:
        """Wait for the group's writes to shared memory and, with `for_scratch`, to scratch.

        Every work-item must reach it, so the branches around it may depend only on `x`, `y`, `rows`
        and the results of `uniform`.
        """
        self._add("barrier", count=for_scratch)

    def uniform(self, name: str, value: Expr) -> Expr:
        """Return an integer that all work-items have computed alike, in a way that proves it."""
        is_needed = "uniform" in self.table.instructions
        return self.let(name, self.builtin("uniform", I64, value) if is_needed else value)

    def unroll(self, count: int) -> None:
        """Ask the compiler to unroll the next loop so many times. The source stays short."""
        self._add("unroll", count=count)

    @contextmanager
    def shared_loop(self, name: str, count: int) -> Iterator[Expr]:
        """Open a loop over `count` indices, which the work-items divide among them."""
        with self.turns(-(-count // self.size)) as turn:
            index = self.let(name, self.item + turn * self.size)
            with self.when(index < count) if count % self.size else nullcontext():
                yield index

    @contextmanager
    def turns(self, count: int) -> Iterator[Operand]:
        """Repeat a block in every work-item, so that it may hold barriers."""
        if count == 1:
            yield 0
            return
        self.unroll(min(count, 4))
        with self.loop("turn", 0, count) as turn:
            yield turn

    def divided(self, parts: Sequence[Part], counts: Sequence[int]) -> Iterator[tuple[Part, Expr]]:
        """Give each part its count of the work-groups, and yield it with its own `x`.

        A work-group ends with its part.
        """
        start = 0
        for part, count in zip(parts[:-1], counts, strict=False):
            with self.when(self.x < start + count):
                yield part, self.x - start
                self.returns()
            start += count
        yield parts[-1], self.x - start

    def exchange(
        self, value: Expr, combine: Callable[[Expr, Expr], Expr], first: int, team: int
    ) -> int:
        """Combine a variable in place with those of the work-items `first`, 2 × `first`, ... away.

        That goes as far as the subgroup or the `team` does. Return how far it went.
        """
        while first < min(team, self.table.limits.subgroup):
            other = self.let("other", self.builtin("shuffle_xor", value.type, value, U32(first)))
            self.set(value, combine(value, other))
            first *= 2
        return first

    def reduce(
        self, name: str, value: Expr, combine: Callable[[Expr, Expr], Expr], team: int = 0
    ) -> Expr:
        """Combine a value from each work-item of a team, in a fixed order, and give all the result.

        A team is so many adjacent work-items, which is a power of two, or by default the group.
        """
        team, value = team or self.size, self.let(name, value)
        span = self.exchange(value, combine, 1, team)
        while span < team:
            count, partial = (
                min(_FAN_IN, team // span),
                self.shared("partial", value.type, self.size),
            )
            with self.when((self.item % span).equals(0)):
                self.set(partial[self.item // span], value)
            self.barrier()
            span *= count
            first = self.let("first", self.item // span * count)
            self.set(value, partial[first])
            self.unroll(count - 1)
            with self.loop("i", 1, count) as i:
                self.set(value, combine(value, partial[first + i]))
            self.barrier()
        return value

    def floats(self, row: Pointer, start: Expr, width: int, padding: int) -> list[Expr]:
        """Load four floats of a row from `start`, with zeros up to a multiple of `padding`."""
        if width % padding == 0:
            return self.load(row + start, VECTOR)
        columns = (start + index for index in range(VECTOR))
        return [
            self.let("value", where(c < width, row[minimum(c, width - 1)], 0.0)) for c in columns
        ]


def _unsigned(number: Operand) -> Operand:
    return number.to(U32) if isinstance(number, Expr) else number


def power_of_two_below(number: int) -> int:
    """Return the largest power of two that is at most a positive number."""
    return 1 << number.bit_length() - 1
