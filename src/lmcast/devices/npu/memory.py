"""Places in the chip's memories, and the two allocators that work as instructions are emitted."""

from typing import NamedTuple

from lmcast.devices.npu.costs import rounded
from lmcast.devices.npu.isa import Span

ALIGNMENT = 32

# Beside DRAM's regions, which count from 0.
L1, L2 = -2, -1
SCRATCH, BOUNDS = 0, 1  # the second holds what the host works out for attention

# Of constants and state. Other buffers' tags count round from the next.
LASTING_TAG = 1


class DoesNotFit(Exception):
    def __init__(self, memory: str, needed: int, room: int) -> None:
        super().__init__(f"{memory}, where it needs {needed:,} bytes and there are {room:,}")


def span(region: int, start: int, size: int) -> Span:
    return (first := (region << 48) + start), first + size


def tag_of(number: int) -> int:
    return LASTING_TAG + 1 + number % (255 - LASTING_TAG)


class Area(NamedTuple):
    """A matrix of `rows` × `size` bytes, in L2 or in a region of DRAM."""

    region: int
    offset: int
    pitch: int
    rows: int
    size: int
    tag: int

    def part(self, row: int, rows: int, byte: int, size: int) -> "Area":
        """As much of it as there is."""
        offset, rows = self.offset + row * self.pitch + byte, min(rows, self.rows - row)
        return Area(self.region, offset, self.pitch, rows, min(size, self.size - byte), self.tag)

    @property
    def span(self) -> Span:
        return span(self.region, self.offset, (self.rows - 1) * self.pitch + self.size)


class Box(NamedTuple):
    """The same bytes of each tile's L1."""

    address: int
    size: int
    tag: int

    def span(self, size: int | None = None) -> Span:
        return span(L1, self.address, size or self.size)


class Arena:
    """L1 from `start`. A box takes the lowest gap, and is given back after its last use."""

    def __init__(self, start: int, end: int) -> None:
        self._start, self._end, self._taken = start, end, list[Box]()
        self.peak = start

    def take(self, size: int, tag: int) -> Box:
        address = self._start
        for box in self._taken:
            if address + size <= box.address:
                break
            address = rounded(box.address + box.size, ALIGNMENT)
        if address + size > self._end:
            raise DoesNotFit("L1", address + size, self._end)
        self.peak = max(self.peak, rounded(address + size, ALIGNMENT))
        self._taken = sorted([*self._taken, Box(address, size, tag)])
        return Box(address, size, tag)

    def give_back(self, *boxes: Box) -> None:
        self._taken = [box for box in self._taken if box not in boxes]


class Ring:
    """A part of L2 for data on its way. The DMA can run ahead by as much as it holds."""

    def __init__(self, name: str, start: int, size: int) -> None:
        self._name, self.start, self.size, self._next = name, start, size, 0

    def take(self, rows: int, size: int, tag: int) -> Area:
        if rows * size > self.size:
            raise DoesNotFit(f"L2's ring for {self._name}", rows * size, self.size)
        at = self._next if self._next + rows * size <= self.size else 0
        self._next = rounded(at + rows * size, ALIGNMENT)
        return Area(L2, self.start + at, size, rows, size, tag)

    def rewind(self) -> None:
        self._next = 0


def rings(l2: int) -> tuple[Ring, Ring]:
    """A quarter of L2 for weights, and an eighth for all else. Tensors get the rest."""
    eighth = l2 // 8 // ALIGNMENT * ALIGNMENT
    return Ring("weights", 0, 2 * eighth), Ring("transfers", 2 * eighth, eighth)
