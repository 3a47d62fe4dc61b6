"""Describes a planned model as a bundle's manifest."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any, cast

from lmcast.bundle import manifest as entries
from lmcast.bundle.manifest import CPU, Manifest
from lmcast.compiler.arrange import Offload, Part
from lmcast.compiler.planning import Planned
from lmcast.devices.protocol import Device
from lmcast.devices.registry import device_errors
from lmcast.families.multimodal import placeholders
from lmcast.ir.entry_points import Entry, OutputName
from lmcast.ir.graph import Graph, Region, computed
from lmcast.ir.leaves import AdapterWeights, BlockTable, Input, Leaf, LongRopeMode
from lmcast.ir.memory import shape_of, size_of
from lmcast.ir.ops import Embed, matrix_of
from lmcast.ir.paged import StateOp, changes_state, storage, table_of, window_of
from lmcast.ir.tensor import Capacity, Columns, Tensor
from lmcast.plan.launches import (
    DeviceLaunch,
    HostLaunch,
    KernelLaunch,
    Launch,
    Place,
    Plan,
    Program,
)
from lmcast.plan.work import work_of
from lmcast.sources import Checkpoint
from lmcast.version import __version__


def describe(checkpoint: Checkpoint, planned: Planned, identities: Sequence[str] = ()) -> Manifest:
    """Return a plan's manifest, as yet without libraries, files and the source's digests.

    `identities` are those of the other ranks' bundles.
    """
    plan, lowered, entry = planned.plan, planned.lowered, _Entries(planned)
    parts = planned.arrangement.parts.values() if lowered.settings.split else ()
    family, device = checkpoint.config["model_type"], _device_entry(planned)
    modes = (tensor.op for tensor in plan.places if isinstance(tensor.op, LongRopeMode))
    tables = (matrix_of(t) for t in plan.graphs[Entry.STEP].tensors if t.op == Embed())
    return Manifest(
        producer=f"lmcast {__version__}",
        source=entries.Source(
            name=checkpoint.short_name,
            base=checkpoint.base.short_name if checkpoint.base else None,
            mmproj=checkpoint.mmproj and Path(checkpoint.mmproj).name,
            revision=checkpoint.revision,
            family=family,
        ),
        settings=lowered.settings.changed(device=device.spec) if device else lowered.settings,
        vocabulary=plan.vocabulary,
        end_tokens=list(checkpoint.end_tokens),
        special_tokens=dict(checkpoint.tokenizer.special_tokens) if checkpoint.tokenizer else {},
        buffers={name: plan.sizes[name] for name in entries.BUFFERS},
        libraries=[],
        files={},
        state=entry.state(),
        images=lowered.images,
        placeholders=placeholders(checkpoint.config, plan.vocabulary),
        suppressed_tokens=[id for id in checkpoint.suppressed_tokens if 0 <= id < plan.vocabulary],
        needs_tokens=sum(not isinstance(table, AdapterWeights) for table in tables) > 1,
        long_rope_length=next((op.length for op in modes), None),
        entry_points={name: _entry_point(name, graph) for name, graph in plan.graphs.items()},
        layers=entry.layers(),
        programs=[entry.program(program) for program in plan.programs],
        launches=[entry.launch(launch) for launch in plan.launches],
        tensors={
            entry.name(tensor): _tensor(tensor, place, plan.shapes[tensor])
            for tensor, place in plan.places.items()
        },
        split_programs=list(map(entry.split_program, parts)),
        device=device,
        parameters=lowered.parameters,
        pooling=checkpoint.pooling,
        encoder=lowered.encoder,
        shard=_shard(planned, identities) if lowered.settings.shards > 1 else None,
    )


def _entry_point(entry: Entry, graph: Graph) -> entries.EntryPoint:
    """Return an entry point's inputs and outputs. Outputs without rows are state, and left out."""
    inputs = (tensor.op.name for tensor in graph.tensors if isinstance(tensor.op, Input))
    outputs = (str(name) for name, tensor in graph.outputs.items() if tensor.rows)
    return entries.EntryPoint(
        inputs={entry.short_name(name): name for name in inputs},
        outputs={OutputName(entry.short_name(name)): name for name in outputs},
    )


def _shard(planned: Planned, identities: Sequence[str]) -> entries.Shard:
    pairs = zip_longest((planned, *planned.others), ("", *identities))
    ranks = [
        entries.RankEntry(
            identity=identity or "",
            sizes={b: rank.sizes[b] for b in entries.BUFFERS},
            on_device=sum(rank.layout.sizes.values()) if rank.layout else None,
        )
        for rank, identity in pairs
    ]
    return entries.Shard(rank=planned.lowered.rank, ranks=[] if planned.lowered.rank else ranks)


def _device_entry(planned: Planned) -> entries.DeviceEntry | None:
    if not (layout := planned.layout):
        return None
    with device_errors(layout.device.name, "report on a segment"):
        segments, names = planned.arrangement.segments, planned.arrangement.segment_names
        reports = {names[key]: dict(layout.device.report(s)) for key, s in segments.items()}
    return layout.entry.changed(
        reports={name: report for name, report in reports.items() if report},
        static_inputs=planned.lowered.contents.static_inputs,
    )


class TensorNames:
    """Gives each tensor of a plan its name in the manifest.

    A leaf, an output and a layer's result keep their names, and other tensors are numbered. A view
    of some columns is named like `%7[:,8:16]`.
    """

    def __init__(self, plan: Plan) -> None:
        graphs = plan.graphs.values()
        tensors = (tensor for graph in graphs for tensor in computed(graph.tensors))
        named = (item for graph in graphs for item in {**graph.marks, **graph.outputs}.items())
        self._names = {tensor: f"%{index}" for index, tensor in enumerate(tensors)}
        self._names |= {tensor.origin: name for name, tensor in named}

    def __call__(self, tensor: Tensor) -> str:
        owner = storage(tensor)
        name = owner.op.name if isinstance(owner.op, Leaf) else self._names[owner]
        is_part = isinstance(tensor.base.op, Columns)
        return f"{name}[:,{tensor.offset}:{tensor.offset + tensor.width}]" if is_part else name


@dataclass(frozen=True)
class _Entries:
    """Builds the manifest's entries for the parts of one plan."""

    planned: Planned

    @property
    def plan(self) -> Plan:
        return self.planned.plan

    @cached_property
    def _indices(self) -> dict[Region, int]:
        return {launch.region: index for index, launch in enumerate(self.plan.launches)}

    @cached_property
    def name(self) -> TensorNames:
        return TensorNames(self.plan)

    def _temporary(self, launch: Launch) -> str:
        """Return the name of the scratch bytes that a launch needs only while it runs."""
        return f"temporary.{self._indices[launch.region]}"

    def state(self) -> list[entries.StateEntry]:
        tensors = (tensor for graph in self.plan.graphs.values() for tensor in graph.tensors)
        written = [(table_of(t), StateOp.states(t)[0]) for t in filter(changes_state, tensors)]
        return [
            entries.StateEntry(
                kind=tensor.op.kind,
                table=tensor.op.name,
                blocks=tensor.op.blocks,
                block_size=tensor.op.block_size,
                window=tensor.op.window,
                tensors=[self.name(state) for table, state in written if table is tensor],
            )
            for tensor in self.plan.places
            if isinstance(tensor.op, BlockTable)
        ]

    def layers(self) -> list[entries.LayerEntry]:
        return [
            entries.LayerEntry(name=name, tensor=self.name(tensor), rows=str(tensor.rows))
            for name, tensor in self.plan.graphs[Entry.STEP].marks.items()
        ]

    def program(self, program: Program) -> entries.ProgramEntry:
        tensors = {}
        for key, life in program.lifetimes.items():
            if isinstance(key, Tensor):
                name, format = self.name(key), key.format.name
                shape = shape_of(key, program.capacity.of(key))
            else:
                name, shape, format = self._temporary(cast(Launch, key)), [life.size], "bytes"
            place = {"buffer": "scratch", "offset": program.offsets[key], **asdict(life)}
            tensors[name] = entries.ScratchEntry(shape=shape, format=format, **place)
        return entries.ProgramEntry(
            **self._shared(program.name, program.graph, program.capacity, program.launches),
            scratch=program.scratch,
            tensors=tensors,
        )

    def split_program(self, part: Part) -> entries.ProgramSummary:
        first, device = self._indices[part.regions[0]], self.planned.lowered.device
        launches = range(first, first + len(part.regions))
        program = next(program for program in self.plan.programs if first in program.launches)
        start = first - program.launches.start
        ends = [
            program.offsets[key] + life.size
            for key, life in program.lifetimes.items()
            if life.first < start + len(launches) and start <= life.last
        ]
        segments = self.planned.arrangement.segments_of(part)
        on_device = max(map(device.scratch, segments), default=0) if device else 0
        shared = self._shared(part.name, part.graph, part.shape.capacity, launches)
        return entries.ProgramSummary(
            **shared, length=part.shape.length, scratch=max(ends, default=0) + on_device
        )

    def _shared(
        self, name: str, graph: Entry, capacity: Capacity, launches: range
    ) -> dict[str, Any]:
        """Return the fields that whole programs and split ones have in common."""
        devices = Counter[str]()
        for launch in (self.plan.launches[index] for index in launches):
            count = len(launch.region.tensors) if isinstance(launch, DeviceLaunch) else 1
            devices[self._device(launch)] += count
        place = {"first_launch": launches.start, "launch_count": len(launches)}
        counts = {"ops": devices.total(), "devices": dict(devices)}
        return {"name": name, "graph": graph, **asdict(capacity), **place, **counts}

    def _device(self, launch: Launch) -> str:
        if isinstance(launch, DeviceLaunch):
            return self._offloaded_to.name
        return entries.HOST if isinstance(launch, HostLaunch) else CPU

    @property
    def _offloaded_to(self) -> Device:
        assert self.planned.lowered.device
        return self.planned.lowered.device

    def launch(self, launch: Launch) -> entries.AnyLaunch:
        temporary = [self._temporary(launch)] if launch.temporary(1) else []
        shared: dict[str, Any] = {
            "device": self._device(launch),
            "rows": str(launch.rows),
            "arguments": [*map(self.name, launch.arguments), *temporary],
        }
        if isinstance(launch, DeviceLaunch):
            offload = self.planned.arrangement.offloads[launch.region]
            return entries.DeviceLaunch(
                **shared,
                ops=list(map(self._op, offload.cut.ops)),
                work=[work_of([op], self._offloaded_to.size) for op in offload.cut.ops],
                segment=self._segment(offload),
            )
        tensors = launch.region.tensors
        shared |= {"ops": list(map(self._op, tensors)), "work": [work_of(tensors)]}
        if isinstance(launch, KernelLaunch):
            partials = launch.code.partials if launch.context else None
            return entries.KernelLaunch(**shared, kernel=launch.code.name, partials=partials)
        return entries.HostLaunch(**shared)

    def _op(self, tensor: Tensor) -> entries.OpEntry:
        return entries.OpEntry(
            op=tensor.op.label,
            inputs=list(map(self.name, tensor.inputs)),
            output=self.name(tensor),
            type=str(tensor.type),
            attributes=asdict(tensor.op),
            reason=self.planned.lowered.reasons.get(tensor),
        )

    def _segment(self, offload: Offload) -> entries.SegmentEntry:
        def binding(tensor: Tensor) -> entries.Binding:
            rows, shape = tensor.rows and str(tensor.rows), shape_of(tensor)[1:]
            name = self.name(tensor.origin)
            return entries.Binding(tensor=name, rows=rows, start=tensor.offset, shape=shape)

        cut, step = offload.cut, self.plan.graphs[Entry.STEP]
        names = self.planned.arrangement.segment_names
        window = window_of(cut.ops[0]) if offload.each == "sequence" else None
        return entries.SegmentEntry(
            each=offload.each,
            window=window,
            variants=[
                entries.Variant(rows=s.capacity.rows, length=s.length, program=names[str(s)])
                for s in offload.segments.values()
            ],
            inputs={name: binding(tensor) for name, tensor in cut.inputs.items()},
            outputs={name: binding(tensor) for name, tensor in cut.outputs.items()},
            hidden_outputs=_hidden_outputs(step, offload),
            state=dict(cut.state),
        )


def _hidden_outputs(step: Graph, offload: Offload) -> list[str]:
    """Return a segment's outputs that are layers' results, and that no other launch reads."""
    ops, marks = set(offload.cut.ops), set(step.marks.values())
    outputs = offload.cut.outputs.items()
    return [name for name, t in outputs if t in marks and ops.issuperset(step.readers[t])]


def _tensor(tensor: Tensor, place: Place, shape: list[int]) -> entries.TensorEntry:
    size, format = size_of(tensor, shape[0]), tensor.format.name
    return entries.TensorEntry(**asdict(place), size=size, shape=shape, format=format)
