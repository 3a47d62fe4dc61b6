"""The interface that a device implements. `docs/plugins.md` walks through an example."""

import hashlib
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from lmcast.bundle.manifest import DeviceEntry, TensorEntry
from lmcast.devices.weights import float_weights
from lmcast.formats import F32, Array
from lmcast.formats.arithmetic import UNSTATED
from lmcast.ir.memory import shape_of
from lmcast.ir.patterns import DeviceKernel
from lmcast.ir.segment import Segment
from lmcast.ir.tensor import Tensor
from lmcast.native.memory import allocate
from lmcast.plan.work import Speeds, work_of
from lmcast.trace import Trace

# The files of a compiled segment, by name.
Files: TypeAlias = Mapping[str, bytes]


@dataclass(frozen=True)
class Call:
    """One run of a segment. Names are the segment's, and arrays hold only this call's rows."""

    rows: int
    wanted: int
    inputs: Mapping[str, Array]  # contiguous, and not to be changed
    outputs: Mapping[str, Array]  # to be filled; those that nobody needs now are left out
    state: Mapping[str, str]  # from the segment's names for state to those of `Context.state`
    trace: Trace


# A loaded segment. Calling it runs the segment once.
Program: TypeAlias = Callable[[Call], None]


@dataclass(frozen=True)
class Ranks:
    """A device's place among the ranks of a sharded bundle."""

    rank: int = 0
    count: int = 1
    ordinal: int = 0  # its place among the ranks on this host
    # Sends some bytes to every rank, and returns those of each. Either all of the ranks call it
    # while they open, to learn how to reach each other, or none does.
    exchange: Callable[[bytes], Sequence[bytes]] = lambda own: [own]


@dataclass(frozen=True)
class Context:
    """The weights, state and scratch that a device must hold to run a bundle."""

    file: Path  # holds what `pack` gave for each of the weights, at its offset
    weights: Mapping[str, TensorEntry]
    state: Mapping[str, TensorEntry]
    scratch: int  # the most bytes that any segment asked for
    threads: int
    trace: Trace
    ranks: Ranks = field(default_factory=Ranks)

    @classmethod
    def of(
        cls, entry: DeviceEntry, file: Path, threads: int, trace: Trace, ranks: Ranks | None = None
    ) -> "Context":
        """Return the context of a manifest's device, whose packed weights are in `file`."""
        weights, state = entry.tensors_in("weights"), entry.tensors_in("state")
        return cls(file, weights, state, entry.buffers["scratch"], threads, trace, ranks or Ranks())

    def packed(self, name: str) -> Array:
        """Return the bytes that `Device.pack` gave for a constant."""
        return self.packed_range(name, 0, self.weights[name].size)

    def packed_range(self, name: str, start: int, stop: int) -> Array:
        """Return a range of a constant's packed bytes.

        They are read and not mapped, since a mapped file that shrinks kills the process.
        """
        entry = self.weights[name]
        content = allocate(stop - start, "weights", huge=False)
        with self.file.open("rb") as file:
            file.seek(entry.offset + start)
            file.readinto(content.data)
        return content


class Runtime(ABC):
    """A device with a bundle's weights and state on it. One thread at a time calls it."""

    @abstractmethod
    def load(self, files: Files) -> Program:
        """Load a compiled segment. It is called once for each distinct one, before any runs."""

    def flush(self) -> None:  # noqa: B027
        """Add to the calls' traces the events that were not known while they ran."""

    def close(self) -> None:  # noqa: B027
        """Release everything that the runtime holds on the device."""


class Device(ABC):
    """A back end that compiles and runs segments of a model, while the CPU runs the rest.

    `argument` is what follows the colon in `--device NAME:ARGUMENT`. Only `hardware`, `memory` and
    `open` may need the hardware itself.
    """

    name = ""  # as it is registered
    arithmetic = UNSTATED  # the number formats that it wants
    patterns: Mapping[str, str] = {}  # of its fused kernels, by name; see `ir.patterns`
    has_links = False  # whether it is offered the collectives of a sharded model
    is_static = False  # whether each segment is compiled once for each capacity
    stages: tuple[str, ...] = ()  # the stages of its compiler that `--stop-after` may name
    tolerance = 1e-4  # the error allowed in an op's result, as a share of a row's largest value
    speeds = Speeds()  # from which `cost` estimates
    takes_every_op = False  # whether it is offered more than the model ops and their formats
    compiles_without_hardware = False
    runs_from_c = False  # whether it is a `RunsFromC`
    ordinal = 0  # with shards, its rank's place among those on this host

    def __init__(self, argument: str = "") -> None:
        self.argument = argument

    @property
    def recorded_argument(self) -> str:
        """The argument as a bundle keeps it, and gives it to the device when it is run."""
        return self.argument

    @abstractmethod
    def hardware(self) -> str:
        """Describe the hardware in words, or raise if it is not there."""

    @abstractmethod
    def refusal(self, op: Tensor) -> str | None:
        """Return why the device cannot run an op of these types and shapes, or None if it can."""

    def fused_refusal(self, kernel: DeviceKernel) -> str | None:
        """Return why the device cannot run a match of its `patterns`, or None if it can."""
        return None

    @abstractmethod
    def compile(self, segment: Segment) -> Files:
        """Compile a segment into files. Several threads may call this at once.

        The files need not hold constants, which reach the runtime through `pack`.
        """

    @abstractmethod
    def open(self, context: Context) -> Runtime:
        """Load the weights, and make room for the state."""

    def memory(self) -> int | None:
        """Return the bytes of its memory that a model may take by default, or None if unknown."""
        return None

    def stated_memory(self) -> int | None:
        """Return the bytes of memory that its description gives it, which `plan` compares with."""
        return None

    def planned_memory(self) -> int | None:
        """Return the bytes that a compile divides the model to fit, or None not to divide it."""
        return None

    def shares_memory(self) -> bool:
        """Return whether its buffers may take up the host's memory."""
        return True

    def largest_tensor(self) -> int | None:
        """Return the most bytes that a state tensor or an op's result may take, or None."""
        return None

    def cost(self, op: Tensor, rows: int, depth: int) -> float:
        """Estimate an op's seconds, for `rows` rows that each attend to `depth` positions."""
        return self.speeds.seconds(work_of([op], self.size), rows, depth)

    def pack(self, constant: Tensor) -> Iterable[Array | bytes]:
        """Return a constant's bytes in chunks. By default they are float32, row by row."""
        return float_weights(constant)

    def size(self, leaf: Tensor) -> int:
        """Return the most bytes that a packed constant, or a state tensor, takes."""
        return F32.row_bytes(math.prod(shape_of(leaf)))

    def scratch(self, segment: Segment) -> int:
        """Return the bytes that a segment needs while it runs, if the device plans them."""
        return 0

    def report(self, segment: Segment) -> Mapping[str, Any]:
        """Return JSON for `plan`, which shows its `seconds` and its `timeline`.

        A timeline gives, for each engine, the percentage of each interval in which it is busy.
        """
        return {}

    def stage(self, segment: Segment, name: str) -> Files:
        """Return what the device's compiler has made of a segment after one of its `stages`."""
        raise NotImplementedError(name)

    def identity(self) -> str:
        """Return a version string. Compiled segments are cached for as long as it is the same."""
        source = Path(inspect.getfile(type(self))).read_bytes()
        return f"{self.name}:{self.argument} {hashlib.sha256(source).hexdigest()}"
