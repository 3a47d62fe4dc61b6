"""From graphs to launches: fuse, generate each distinct kernel, and give every tensor a place."""

import hashlib
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from lmcast.formats import F32, Grouped, Paged, Plain
from lmcast.formats.panels import Panels
from lmcast.ir.check import check_regions
from lmcast.ir.graph import STEP, Graph, Region
from lmcast.ir.leaves import Constant, Leaf
from lmcast.ir.paged import storage
from lmcast.ir.tensor import Capacity, Rows, Tensor
from lmcast.kernels import cpu
from lmcast.kernels.cpu.kernel import Kernel, arguments
from lmcast.kernels.render import render
from lmcast.kernels.tables import Table
from lmcast.passes.fuse import fuse
from lmcast.passes.plan_memory import Lifetime, aligned, live_ranges, plan_memory


@dataclass(frozen=True, eq=False)
class Code:
    """A kernel as C. Its symbols are named after its content, so equal kernels cache as one."""

    kernel: Kernel
    name: str
    source: str


@dataclass(frozen=True, eq=False)
class Launch:
    region: Region
    code: Code

    @property
    def rows(self) -> Rows:
        return next(tensor.rows for tensor in self.region.tensors if tensor.rows)


@dataclass(frozen=True)
class Place:
    buffer: str
    offset: int


@dataclass(frozen=True)
class Program:
    """A graph's launches at one capacity. `places` has a list for each launch."""

    graph: str
    capacity: Capacity
    launches: range  # of the plan's
    scratch: int
    places: list[list[Place]]
    lifetimes: Mapping[Hashable, Lifetime]  # of scratch tensors, and of launches' temporaries
    offsets: Mapping[Hashable, int]

    @property
    def name(self) -> str:
        return f"{self.graph}_{self.capacity.rows}"


@dataclass(frozen=True)
class Plan:
    graphs: Mapping[str, Graph]
    table: Table
    launches: list[Launch]
    programs: list[Program]
    places: Mapping[Tensor, Place]  # of all that is not scratch; every program shares these
    shapes: Mapping[Tensor, list[int]]  # of those, with room for the largest program
    sizes: Mapping[str, int]

    @cached_property
    def kernels(self) -> dict[Code, Launch]:
        """Each distinct kernel, with a launch of it."""
        return {launch.code: launch for launch in self.launches}

    @property
    def logits(self) -> Tensor:
        return self.graphs[STEP].outputs["logits"].origin


def plan(
    graphs: Mapping[str, Graph], table: Table, capacities: Mapping[str, Sequence[Capacity]]
) -> Plan:
    """Each graph's capacities go from small to large. Only one program runs at a time."""
    code_for = _Codes(table)
    launches: list[Launch] = []
    programs: list[Program] = []
    places: dict[Tensor, Place] = {}
    shapes: dict[Tensor, list[int]] = {}
    sizes = dict.fromkeys(("weights", "inputs", "outputs", "state"), 0)
    for name, graph in graphs.items():
        regions, largest = fuse(graph), capacities[name][-1]
        check_regions(graph, regions)
        # In order of use, so that a decode step reads the weights from first to last.
        results = {tensor.origin for tensor in graph.outputs.values()}
        for tensor in (tensor for region in regions for tensor in arguments(region)):
            own = tensor.op.buffer if isinstance(tensor.op, Leaf) else "scratch"
            buffer = "outputs" if tensor in results else own
            if buffer != "scratch" and tensor not in places:
                places[tensor] = Place(buffer, sizes[buffer])
                shapes[tensor] = shape_of(tensor, largest.of(tensor))
                sizes[buffer] += aligned(size_of(tensor, largest.of(tensor)))
        first = len(launches)
        launches += [Launch(region, code_for(region)) for region in regions]
        programs += [_program(name, launches, first, places, each) for each in capacities[name]]
    sizes["scratch"] = max(program.scratch for program in programs)
    return Plan(graphs, table, launches, programs, places, shapes, sizes)


class _Codes:
    """Generates a kernel once for each signature. Different ones may still give the same code."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._by_signature: dict[Hashable, Code] = {}
        self._by_name: dict[str, Code] = {}

    def __call__(self, region: Region) -> Code:
        if region.signature not in self._by_signature:
            code = generate(region, self._table)
            self._by_signature[region.signature] = self._by_name.setdefault(code.name, code)
        return self._by_signature[region.signature]


def generate(region: Region, table: Table) -> Code:
    kernel = cpu.generate(region, table)
    functions = [f for phase in kernel.phases for f in (phase.count, phase.task)]
    for f in functions:
        f.name = f"KERNEL_{f.name}"
    source = render(functions, table)
    name = f"{kernel.name}_{hashlib.sha256(source.encode()).hexdigest()[:12]}"
    for f in functions:
        f.name = f.name.replace("KERNEL", name)
    return Code(kernel, name, f"/* {region} */\n" + source.replace("KERNEL", name))


def panels_of(tensor: Tensor) -> Panels | None:
    """The layout of a constant matrix. Every other tensor lies row by row."""
    if isinstance(tensor.op, Constant) and len(tensor.shape) == 2:
        assert isinstance(tensor.format, Plain | Grouped)
        return Panels(tensor.format, tensor.width)
    return None


def shape_of(tensor: Tensor, rows: int) -> list[int]:
    return [rows if isinstance(length, Rows) else length for length in tensor.shape]


def offset_of(tensor: Tensor) -> int:
    """How many bytes into its origin a view starts."""
    return F32.row_bytes(tensor.offset)


def size_of(tensor: Tensor, rows: int) -> int:
    if panels := panels_of(tensor):
        return panels.size(tensor.dim(0))
    if isinstance(tensor.format, Paged):
        blocks, heads, cells, size = map(tensor.dim, range(4))
        return blocks * heads * tensor.format.tile_bytes(cells, size)
    assert not isinstance(tensor.format, Grouped)
    first, *others = shape_of(tensor, rows)
    return first * tensor.format.row_bytes(math.prod(others))


def _program(
    graph: str, so_far: list[Launch], start: int, fixed: Mapping[Tensor, Place], capacity: Capacity
) -> Program:
    launches = so_far[start:]
    lifetimes: dict[Hashable, Lifetime] = {
        storage(tensor): Lifetime(size_of(tensor, capacity.of(tensor)), first, last)
        for tensor, (first, last) in live_ranges([launch.region for launch in launches]).items()
        if storage(tensor) not in fixed
    }
    for index, launch in enumerate(launches):
        if size := launch.code.kernel.temporary.size(capacity.rows):
            lifetimes[launch] = Lifetime(size, index, index)
    offsets, scratch = plan_memory(lifetimes)

    def places(launch: Launch) -> list[Place]:
        found = [
            fixed.get(t) or Place("scratch", offsets[t.origin] + offset_of(t))
            for t in arguments(launch.region)
        ]
        return [*found, Place("scratch", offsets[launch])] if launch in offsets else found

    own, lists = range(start, len(so_far)), [places(launch) for launch in launches]
    return Program(graph, capacity, own, scratch, lists, lifetimes, offsets)
