"""Groups each graph's ops into launches: fused regions on the CPU, and segments on a device."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from lmcast.compiler.lowering import Lowered
from lmcast.ir.entry_points import Entry
from lmcast.ir.graph import Graph, Region, computed
from lmcast.ir.leaves import BlockTable
from lmcast.ir.paged import table_of, window_of
from lmcast.ir.ranks import HostOp
from lmcast.ir.segment import Cut, Segment, cut_out
from lmcast.ir.tensor import Capacity, Tensor
from lmcast.passes.fuse import fuse, region_of
from lmcast.passes.partition import segments
from lmcast.passes.split import RunsPer, SplitProgram, split
from lmcast.plan.launches import Routine

_ONE_ROW = Capacity(1, 1)


@dataclass(frozen=True)
class ProgramShape:
    """The sizes that a program is compiled for."""

    capacity: Capacity
    length: int | None = None  # for a split step's attention, the most positions that it sees

    def after(self, name: str) -> str:
        """Return a program's name with this shape, such as `attention_1_256`."""
        return f"{name}_{self.capacity.rows}" + f"_{self.length}" * bool(self.length)


@dataclass(frozen=True, eq=False)
class Offload:
    """A launch on the device, with a segment for each shape that it has, smallest first."""

    program: str  # the name, without a shape, of the program that it is in
    cut: Cut
    each: RunsPer
    segments: Mapping[ProgramShape, Segment]

    def fitting(self, shape: ProgramShape) -> Segment:
        """Return the segment for a shape, or else the largest, which takes any smaller one."""
        return self.segments.get(shape) or list(self.segments.values())[-1]


@dataclass(frozen=True)
class Part:
    """A program as `lmcast plan` lists it: a whole graph, or a split-off part, at one shape."""

    name: str
    graph: Entry
    shape: ProgramShape
    regions: list[Region]


@dataclass
class Arrangement:
    """A model's ops, grouped into launches.

    `routines` has each graph's regions in order, and `offloads` has those that run on the device.
    `parts` lists the same regions by the name of the program that runs them.
    """

    routines: list[Routine] = field(default_factory=list)
    offloads: dict[Region, Offload] = field(default_factory=dict)
    parts: dict[str, Part] = field(default_factory=dict)

    @cached_property
    def segments(self) -> dict[str, Segment]:
        """The distinct segments, keyed by their printed listing."""
        return {str(s): s for offload in self.offloads.values() for s in offload.segments.values()}

    @cached_property
    def segment_names(self) -> dict[str, str]:
        """The name of each distinct segment, by its listing.

        It is that of the first program that has the segment, with a number if that has several.
        """
        sharing: dict[str, list[str]] = {}
        named: dict[str, str] = {}
        for offload in self.offloads.values():
            for shape, segment in offload.segments.items():
                named.setdefault(str(segment), shape.after(offload.program))
        for listing, name in named.items():
            sharing.setdefault(name, []).append(listing)
        return {
            listing: name + f".{number}" * (len(listings) > 1)
            for name, listings in sharing.items()
            for number, listing in enumerate(listings)
        }

    def segments_of(self, part: Part) -> list[Segment]:
        """Return the segments that a program calls on the device."""
        return [self.offloads[r].fitting(part.shape) for r in part.regions if r in self.offloads]


def arrange(lowered: Lowered) -> Arrangement:
    """Group the ops of each of a model's graphs into launches."""
    arrangement = Arrangement()
    for name, graph, capacities, programs in _versions(lowered):
        regions: list[Region] = []
        for program in programs:
            shapes, program_regions = _shapes(program, capacities, lowered), list[Region]()
            for tensors in _adjacent_runs(program.tensors, lowered):
                if tensors[0] in lowered.offloaded:
                    program_regions.append(region := region_of(graph, tensors))
                    arrangement.offloads[region] = _offload(region, program, shapes, lowered)
                elif isinstance(tensors[0].op, HostOp):
                    program_regions.append(region_of(graph, tensors))
                else:
                    program_regions += fuse(graph, tensors)
            for shape in shapes:
                label = shape.after(program.name)
                arrangement.parts.setdefault(label, Part(label, name, shape, program_regions))
            regions += program_regions
        arrangement.routines.append(Routine(name, graph, regions, capacities))
    return arrangement


def _offload(
    region: Region, program: SplitProgram, shapes: list[ProgramShape], lowered: Lowered
) -> Offload:
    """Cut a region out for the device, with a segment for each shape or for the largest."""
    cut, settings = cut_out(region, lowered.fused), lowered.settings
    is_static = bool(settings.split or (lowered.device and lowered.device.is_static))
    rounds = settings.activations == "int8"
    compiled = {
        shape: Segment(cut.graph, shape.capacity, is_static, shape.length, rounds, cut.fused)
        for shape in (shapes if is_static else shapes[-1:])
    }
    return Offload(program.name, cut, program.each, compiled)


def _adjacent_runs(tensors: list[Tensor], lowered: Lowered) -> Iterator[list[Tensor]]:
    """Yield the ops in runs that are all on the CPU or all on the device, or one host op."""
    on_host = {t for t in tensors if isinstance(t.op, HostOp) and t not in lowered.offloaded}
    for run in segments(tensors, on_host, lowered.fused):
        if run[0] in on_host:
            yield from ([tensor] for tensor in run)
        else:
            yield from segments(run, lowered.offloaded, lowered.fused)


def _versions(
    lowered: Lowered,
) -> Iterator[tuple[Entry, Graph, list[Capacity], list[SplitProgram]]]:
    """Yield each graph with its capacities and the programs that it is split into.

    A split step comes once for each capacity, since one row and a chunk are split differently.
    """
    for name, graph in lowered.graphs.items():
        capacities = lowered.capacities[name]
        if name == Entry.STEP and lowered.settings.split:
            yield from ((name, graph, [c], split(graph, c.rows > 1)) for c in capacities)
        else:
            yield name, graph, capacities, [SplitProgram(name, computed(graph.tensors))]


def _shapes(
    program: SplitProgram, capacities: Sequence[Capacity], lowered: Lowered
) -> list[ProgramShape]:
    """Return the shapes to compile a program for. Split attention has one for each length too."""
    if program.each == "row":
        return [ProgramShape(_ONE_ROW)]
    if program.each == "step":
        return list(map(ProgramShape, capacities))
    step, (attention,) = lowered.settings.chunk, program.tensors
    return [
        ProgramShape(replace(capacity, wanted=0), length)
        for capacity in dict.fromkeys((_ONE_ROW, *capacities))  # a chunk may hold decoding rows
        for most in [max(capacity.rows, _most_attended(attention, capacity.rows, lowered))]
        for length in range(capacity.rows + -capacity.rows % step, most + step, step)
    ]


def _most_attended(attention: Tensor, rows: int, lowered: Lowered) -> int:
    """Return the most positions that this many adjacent rows attend to between them."""
    tables, context = table_of(attention), lowered.settings.context
    assert isinstance(tables.op, BlockTable)
    if tables.op.kind == "images":
        return tables.width * tables.op.block_size
    return min(context, (window_of(attention) or context) + rows - 1)
