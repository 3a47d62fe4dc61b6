"""Turns regions into launches: generates each distinct kernel, and gives every tensor a place."""

import hashlib
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from lmcast.bundle.manifest import Partials
from lmcast.bundle.sizes import aligned
from lmcast.formats import Paged
from lmcast.ir.check import check_regions
from lmcast.ir.entry_points import Entry, InputName, OutputName
from lmcast.ir.graph import Graph, Region
from lmcast.ir.leaves import BlockTable, Leaf
from lmcast.ir.memory import arguments, offset_of, shape_of, size_of
from lmcast.ir.ops import Embed
from lmcast.ir.paged import storage, table_of
from lmcast.ir.ranks import HostOp
from lmcast.ir.segment import is_persistent, name_of
from lmcast.ir.tensor import Capacity, Rows, Tensor
from lmcast.kernels import cpu
from lmcast.kernels.cpu.kernel import Stream
from lmcast.kernels.cpu.render import render
from lmcast.kernels.cpu.targets import InstructionTable
from lmcast.plan.memory import Lifetime, live_ranges, plan_memory
from lmcast.plan.work import rows_of


@dataclass(frozen=True)
class Routine:
    """The planner's input for a graph: its regions in order, and the capacities to plan it for."""

    entry: Entry
    graph: Graph
    regions: list[Region]
    capacities: Sequence[Capacity]  # from the smallest; each gives one program


@dataclass(frozen=True)
class Code:
    """A kernel's C source. Its name has a hash of the source, so equal kernels compile once."""

    name: str
    source: str = field(compare=False)
    # For each phase, the names of the function that counts its tasks and the one that runs a task.
    phases: tuple[tuple[str, str], ...]
    workspace: int = field(compare=False)
    partials: Partials | None = field(compare=False)
    streams: tuple[Stream, ...] = field(default=(), compare=False)


# Generating a kernel takes a tenth of a second, and the same ones recur for each rank and for each
# plan that `--memory` tries.
_GENERATED: dict[Hashable, Code] = {}


@dataclass(frozen=True, eq=False)
class Launch:
    """One item of a program, which computes a region. Its subclass says who runs it."""

    region: Region

    @property
    def rows(self) -> Rows:
        """Whether it runs on all the rows, or only on the wanted ones."""
        return rows_of(self.region.tensors)

    @property
    def arguments(self) -> list[Tensor]:
        """The tensors that it needs in the CPU's buffers: what goes in and what comes out."""
        crossing = (*self.region.inputs, *self.region.outputs)
        return [t for t in crossing if not (is_persistent(t) or isinstance(t.format, Paged))]

    def temporary(self, rows: int) -> int:
        """Return the bytes of scratch that it needs only while it runs."""
        return 0


@dataclass(frozen=True, eq=False)
class KernelLaunch(Launch):
    """A kernel on the CPU, whose constants and state are in the CPU's buffers too."""

    code: Code
    context: int | None = None  # set if its temporary grows with a context chosen at load time

    @property
    def arguments(self) -> list[Tensor]:
        return arguments(self.region)

    def temporary(self, rows: int) -> int:
        return self.code.partials.size(rows, self.context) if self.code.partials else 0


@dataclass(frozen=True, eq=False)
class DeviceLaunch(Launch):
    """A segment on a device, which keeps its own constants and state."""


@dataclass(frozen=True, eq=False)
class HostLaunch(Launch):
    """One op of `ir.ranks`, which Python runs."""


@dataclass(frozen=True)
class Place:
    """Where a tensor lies: in which of the runtime's buffers, and how many bytes into it."""

    buffer: str
    offset: int


@dataclass(frozen=True)
class Program:
    """A graph's launches, with their scratch memory planned for one capacity."""

    graph: Entry
    capacity: Capacity
    launches: range  # indices into the plan's launches
    scratch: int  # in bytes
    places: list[list[Place]]  # for each launch, the places of its kernel's arguments
    lifetimes: Mapping[Hashable, Lifetime]  # of scratch tensors, and of launches' temporaries
    offsets: Mapping[Hashable, int]  # of the same, in the scratch buffer

    @property
    def name(self) -> str:
        return f"{self.graph}_{self.capacity.rows}"


@dataclass(frozen=True)
class Plan:
    """All of a model's launches and programs, and the layout of the buffers that they share."""

    graphs: Mapping[Entry, Graph]
    table: InstructionTable  # the instruction set of the kernels
    launches: list[Launch]
    programs: list[Program]
    places: Mapping[Tensor, Place]  # of all that is not scratch; every program shares these
    shapes: Mapping[Tensor, list[int]]  # of those, with room for the largest program
    sizes: Mapping[str, int]  # the bytes of each buffer

    @cached_property
    def kernels(self) -> dict[Code, KernelLaunch]:
        """Each distinct kernel, with a launch of it."""
        return {launch.code: launch for launch in self.launches if isinstance(launch, KernelLaunch)}

    @property
    def result(self) -> Tensor:
        """What a step gives for its wanted rows: their logits, or their pooled results."""
        outputs = self.graphs[Entry.STEP].outputs
        return (outputs.get(OutputName.POOLED) or outputs[OutputName.LOGITS]).origin

    @property
    def vocabulary(self) -> int:
        """The number of logits or, in a model that has none, of rows in the table of tokens."""
        step = self.graphs[Entry.STEP]
        if OutputName.LOGITS in step.outputs:
            return self.result.width
        lookups = (Embed.operands(tensor) for tensor in step.tensors if tensor.op == Embed())
        return min(t.dim(0) for t, ids in lookups if name_of(ids) == InputName.TOKENS)


def plan(
    routines: Sequence[Routine],
    offloaded: Container[Region],
    table: InstructionTable,
    context: int | None = None,
) -> Plan:
    """Plan the routines' launches and memory. The `offloaded` regions run on a device.

    Only one program runs at a time, so all share their inputs, outputs and scratch. `context` is
    given if the loader may choose another, and the block tables are therefore wider than it needs.
    """
    launches: list[Launch] = []
    programs: list[Program] = []
    places: dict[Tensor, Place] = {}
    shapes: dict[Tensor, list[int]] = {}
    sizes = dict.fromkeys(("weights", "inputs", "outputs", "state"), 0)
    for routine in routines:
        check_regions(routine.graph, routine.regions, offloaded)
        first = len(launches)
        launches += [_launch(region, offloaded, table, context) for region in routine.regions]
        largest = max(r.capacities[-1] for r in routines if r.graph is routine.graph)
        results = {tensor.origin for tensor in routine.graph.outputs.values()}
        # In order of use, so that a decode step reads the weights from first to last.
        for tensor in (t.origin for launch in launches[first:] for t in launch.arguments):
            usual = tensor.op.buffer if isinstance(tensor.op, Leaf) else "scratch"
            buffer = "outputs" if tensor in results else usual
            if buffer != "scratch" and tensor not in places:
                places[tensor] = Place(buffer, sizes[buffer])
                shapes[tensor] = shape_of(tensor, largest.of(tensor))
                sizes[buffer] += aligned(size_of(tensor, largest.of(tensor)))
        programs += [
            _program(routine.entry, launches, first, places, c) for c in routine.capacities
        ]
    sizes["scratch"] = max(program.scratch for program in programs)
    graphs = {routine.entry: routine.graph for routine in routines}
    return Plan(graphs, table, launches, programs, places, shapes, sizes)


def _launch(
    region: Region, offloaded: Container[Region], table: InstructionTable, context: int | None
) -> Launch:
    if region in offloaded:
        return DeviceLaunch(region)
    if any(isinstance(tensor.op, HostOp) for tensor in region.tensors):
        return HostLaunch(region)
    code = generate(region, table)
    return KernelLaunch(region, code, context if code.partials and _sees_text(region) else None)


def _sees_text(region: Region) -> bool:
    """Return whether an attention reads a sequence's own positions, and not an image's."""
    tables = table_of(region.tensors[0]).op
    return isinstance(tables, BlockTable) and tables.kind != "images"


def retargeted(plan: Plan, table: InstructionTable) -> Plan:
    """Return the plan with kernels for another instruction set. Every tensor keeps its place."""
    if table is plan.table:
        return plan
    launches = [
        replace(launch, code=generate(launch.region, table))
        if isinstance(launch, KernelLaunch)
        else launch
        for launch in plan.launches
    ]
    return replace(plan, table=table, launches=launches)


def generate(region: Region, table: InstructionTable) -> Code:
    """Return a region's kernel for an instruction set.

    It is generated once for each signature. Different signatures may still give the same code.
    """
    if not (code := _GENERATED.get(key := (region.signature, table))):
        if len(_GENERATED) > 1024:
            _GENERATED.clear()
        code = _GENERATED[key] = _generated(region, table)
    return code


def _generated(region: Region, table: InstructionTable) -> Code:
    kernel = cpu.generate(region, table)
    functions = [f for phase in kernel.phases for f in (phase.count, phase.task)]
    for f in functions:
        f.name = f"KERNEL_{f.name}"
    source = render(functions, table)
    name = f"{kernel.name}_{hashlib.sha256((table.name + source).encode()).hexdigest()[:12]}"
    for f in functions:
        f.name = f.name.replace("KERNEL", name)
    phases = tuple((phase.count.name, phase.task.name) for phase in kernel.phases)
    source = f"/* {region} */\n" + source.replace("KERNEL", name)
    return Code(name, source, phases, kernel.workspace, kernel.partials, kernel.streams)


def _program(
    entry: Entry,
    all_launches: list[Launch],
    start: int,
    fixed: Mapping[Tensor, Place],
    capacity: Capacity,
) -> Program:
    """Return the program of the launches from `start` on, with its scratch laid out.

    The tensors in `fixed` already have their places, outside scratch.
    """
    launches = all_launches[start:]
    held = {tensor.origin for launch in launches for tensor in launch.arguments} - fixed.keys()
    lifetimes: dict[Hashable, Lifetime] = {
        storage(tensor): Lifetime(size_of(tensor, capacity.of(tensor)), first, last)
        for tensor, (first, last) in live_ranges([launch.region for launch in launches]).items()
        if storage(tensor) in held
    }
    growing: dict[Hashable, Lifetime] = {}
    for index, launch in enumerate(launches):
        if size := launch.temporary(capacity.rows):
            grows = isinstance(launch, KernelLaunch) and launch.context
            (growing if grows else lifetimes)[launch] = Lifetime(size, index, index)
    offsets, scratch = plan_memory(lifetimes)
    # What the loader sizes comes last, so that it can grow without moving anything else.
    offsets |= dict.fromkeys(growing, scratch)
    scratch += max((aligned(life.size) for life in growing.values()), default=0)
    lifetimes |= growing

    def place(tensor: Tensor) -> Place:
        whole = fixed.get(tensor.origin) or Place("scratch", offsets[tensor.origin])
        return Place(whole.buffer, whole.offset + offset_of(tensor))

    def places(launch: Launch) -> list[Place]:
        found = list(map(place, launch.arguments if isinstance(launch, KernelLaunch) else ()))
        return [*found, Place("scratch", offsets[launch])] if launch in offsets else found

    indices, lists = range(start, len(all_launches)), [places(launch) for launch in launches]
    return Program(entry, capacity, indices, scratch, lists, lifetimes, offsets)
