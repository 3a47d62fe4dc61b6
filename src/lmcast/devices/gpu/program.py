"""Compiles a segment into the source of each kernel, and a list of launches."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import msgspec

from lmcast.cache import key_of
from lmcast.devices.gpu import launches as stored
from lmcast.devices.gpu.placement import Placement, place
from lmcast.devices.gpu.regions import fits_buffers, fused
from lmcast.errors import DeviceError
from lmcast.formats.panels import PADDING
from lmcast.ir.experts import StackedMatmul
from lmcast.ir.graph import Region, clusters
from lmcast.ir.memory import arguments, panels_of
from lmcast.ir.segment import Segment, name_of
from lmcast.ir.tensor import Tensor
from lmcast.kernels.gpu import rules
from lmcast.kernels.gpu.group import Common, KernelSpec
from lmcast.kernels.gpu.layout import WORD, size_of
from lmcast.kernels.gpu.render import render
from lmcast.kernels.gpu.tables import GpuTable
from lmcast.plan.work import rows_of

_SUFFIXES = {"cuda": ".cu", "wgsl": ".wgsl", "opencl": ".cl"}


@dataclass(frozen=True)
class _Kernel:
    """A rendered kernel. Its name ends in a hash of its source, so programs can share it."""

    name: str
    source: str
    group_size: int
    groups: int
    rows_per_group: int


class Compiler:
    """Compiles segments for one table. Equal regions share a kernel, in all the segments."""

    def __init__(self, table: GpuTable) -> None:
        self._table, self._kernels = table, dict[Hashable, _Kernel]()

    def refusal(self, op: Tensor) -> str | None:
        """Return the reason why the GPU cannot run an op, or None if it can."""
        for matrix in (x for x in op.inputs if panels_of(x)):
            rows = _piece_unit(op, matrix) if rules.rule_of(op).kernels else matrix.dim(0)
            if _bytes_of(matrix, rows) > self._table.limits.buffer_bytes:
                return "its matrix cannot be divided to fit the GPU's buffers"
        return rules.refusal(op, self._table)

    def scratch(self, segment: Segment) -> int:
        """Return the bytes of scratch that a segment needs."""
        buffer_bytes = self._table.limits.buffer_bytes
        return place(segment, fused(segment, self._table), buffer_bytes).scratch_size

    def files(self, segment: Segment) -> dict[str, bytes]:
        """Return a segment's launches, and a file of source for each of its kernels."""
        table, files, launches = self._table, {}, []
        plan = fused(segment, table)
        places = place(segment, plan, table.limits.buffer_bytes)
        for whole in plan.regions:
            least = 1
            for most, generate in rules.kernels_of(whole.tensors[0]).items():
                if least > segment.capacity.of(whole.tensors[0]):
                    break
                for spec in self._specs(whole, places):
                    kernel = self._kernel(generate, spec)
                    files[file := kernel.name + _SUFFIXES[table.language]] = kernel.source.encode()
                    numbers = (plan.op_numbers.get(tensor) for tensor in spec.region.tensors)
                    launches.append(
                        stored.Launch(
                            kernel=kernel.name,
                            file=file,
                            group_size=kernel.group_size,
                            groups=kernel.groups,
                            rows_per_group=kernel.rows_per_group,
                            axis=spec.axis,
                            min_rows=least,
                            max_rows=most,
                            arguments=_arguments(spec, places),
                            ops=[number for number in numbers if number is not None],
                        )
                    )
                least = most + 1
        ends = {**segment.inputs, **{name: plan.graph.outputs[name] for name in segment.outputs}}
        content = stored.LaunchList(
            version=stored.VERSION,
            limits={name: int(value) for name, value in table.limits._asdict().items()},
            scratch={n: places.in_scratch(t) for n, t in ends.items() if t not in places.indices},
            columns={name_of(x): offset for x, offset in places.indices.items() if x.rows},
            tables={name_of(x): offset for x, offset in places.indices.items() if not x.rows},
            indices_size=places.indices_size,
            vectors={name_of(x): offset for x, offset in places.vectors.items()},
            launches=launches,
        )
        return files | {stored.LAUNCHES_FILE: msgspec.json.encode(content)}

    def _specs(self, whole: Region, places: Placement) -> Iterator[KernelSpec]:
        """Yield a region's launches. It has several if its matrices are too many or too large."""
        table = self._table
        is_one = fits_buffers(whole, table) and len(self._pieces(whole)) == 1
        for region in [whole] if is_one else clusters(whole):
            homes = {tensor: places.of(tensor)[0] for tensor in arguments(region)}
            for piece in self._pieces(region):
                spec = KernelSpec(region, table, rows_of(region.tensors), homes, piece)
                if len(spec.buffers) > table.limits.buffers:
                    raise DeviceError(
                        f"the kernel for {region} needs {len(spec.buffers)} buffers, and the GPU "
                        f"allows {table.limits.buffers}; compile with a smaller --chunk"
                    )
                yield spec

    def _pieces(self, region: Region) -> list[range | None]:
        """Return the ranges of rows into which a cluster's matrices are cut to fit a buffer."""
        matrices, limit = list(filter(panels_of, region.inputs)), self._table.limits.buffer_bytes
        if all(size_of(matrix) <= limit for matrix in matrices):
            return [None]
        largest = max(matrices, key=size_of)
        unit, height = _piece_unit(region.tensors[0], largest), largest.dim(0)
        rows = limit // _bytes_of(largest, unit) * unit
        return [range(start, min(start + rows, height)) for start in range(0, height, rows)]

    def _kernel(self, generate: rules.Generate, spec: KernelSpec) -> _Kernel:
        sharing = tuple(
            home if isinstance(home, Common) else (home is tensor, spec.buffers.index(home))
            for tensor, home in spec.homes.items()
        )
        if (key := (generate, spec.region.signature, sharing, spec.piece)) not in self._kernels:
            g = generate(spec)
            if (size := WORD * sum(g.shared_words.values())) > self._table.limits.shared_bytes:
                raise DeviceError(
                    f"the kernel for {spec.region} needs {size} bytes of shared memory, and the "
                    f"GPU has {self._table.limits.shared_bytes}; use --device cpu"
                )
            source = render(g)
            name = f"{g.name}_{key_of(source)[:12]}"
            source = source.replace(f"{g.name}(", f"{name}(")
            self._kernels[key] = _Kernel(name, source, g.size, g.groups, g.rows_per_group)
        return self._kernels[key]


def _piece_unit(op: Tensor, matrix: Tensor) -> int:
    """Return the fewest rows of a matrix that must stay together, such as those of one expert."""
    return matrix.dim(0) // op.op.count if isinstance(op.op, StackedMatmul) else PADDING


def _bytes_of(matrix: Tensor, rows: int) -> int:
    panels = panels_of(matrix)
    assert panels
    return panels.size(rows)


def _arguments(spec: KernelSpec, places: Placement) -> list[stored.AnyBuffer | int]:
    def buffer(home: Hashable) -> stored.AnyBuffer:
        if isinstance(home, int):
            return stored.Scratch(home)
        if not isinstance(home, Tensor):
            return stored.Indices() if home is Common.INDICES else stored.Vectors()
        if not panels_of(home):
            return stored.StateBuffer(name_of(home))
        if not (piece := spec.piece):
            return stored.Weights(name_of(home))
        return stored.Weights(
            name_of(home), _bytes_of(home, piece.start), _bytes_of(home, piece.stop)
        )

    return [*map(buffer, spec.buffers), *(places.of(tensor)[1] // WORD for tensor in spec.placed)]
