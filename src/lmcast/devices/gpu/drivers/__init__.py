"""The drivers, each of which is the few calls that the runner needs from one GPU library.

A driver's module has `adapters()`, which lists the GPUs with the best first, and `open_driver`.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from lmcast.devices.gpu.launches import Launch
from lmcast.devices.protocol import Files
from lmcast.errors import DeviceError
from lmcast.formats import Array
from lmcast.kernels.gpu.tables import Limits

Buffer = TypeVar("Buffer")
Bound = TypeVar("Bound")


@dataclass(frozen=True)
class Adapter:
    """One GPU, or a program that imitates one on the CPU."""

    handle: Any  # the library's own
    name: str  # with its driver's version
    limits: Limits
    memory: Callable[[], int]  # returns the bytes that a model may take
    is_gpu: bool = True
    shares_memory: bool = False  # with the CPU


class Dispatch(NamedTuple, Generic[Bound]):
    """A kernel with its arguments, and how many work-groups to start."""

    bound: Bound
    groups: int


class Driver(ABC, Generic[Buffer, Bound]):
    """One queue of work on a GPU. A failure to allocate is a MemoryError."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter

    @abstractmethod
    def allocate(self, sizes: Sequence[int], is_written: bool) -> list[Buffer]:
        """Return a buffer of each size. `is_written` says whether kernels may write to them."""

    @abstractmethod
    def write(self, buffer: Buffer, offset: int, data: Array) -> None:
        """Queue a copy to the GPU. The array must stay as it is until the next `read`."""

    @abstractmethod
    def read(self, copies: Sequence[tuple[Buffer, int, Array]]) -> None:
        """Wait for all that is queued, and fill each array from an offset in a buffer."""

    @abstractmethod
    def load(self, launches: Sequence[Launch], files: Files) -> list[Any]:
        """Return the kernel of each launch, from their program's files."""

    @abstractmethod
    def bind(self, kernel: Any, arguments: Sequence[Buffer | int]) -> Bound:
        """Give a kernel its arguments."""

    @abstractmethod
    def record(self, dispatches: Sequence[Dispatch[Bound]]) -> Callable[[], None]:
        """Return a function that queues these launches, in order."""

    @abstractmethod
    def close(self) -> None:
        """Free all that the driver holds."""

    def timed(self, dispatches: Sequence[Dispatch[Bound]]) -> list[tuple[float, float]]:
        """Run some launches, and return when each began and ended by `time.perf_counter`.

        Unless a driver has timers of its own, this waits for each launch, and counts that too.
        """
        times = []
        for dispatch in dispatches:
            run, start = self.record([dispatch]), time.perf_counter()
            run()
            self.read([])
            times.append((start, time.perf_counter()))
        return times


def lost(device: str, cause: str) -> DeviceError:
    """Return the error for a GPU that has stopped working while it was in use."""
    return DeviceError(
        f"the device {device} has lost its GPU ({cause}); start lmcast again, and if that recurs, "
        "update the driver, lower --chunk or use --device cpu"
    )
