"""A plan as a manifest."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import cast

from lmcast.bundle import manifest as entries
from lmcast.bundle.manifest import Manifest
from lmcast.compiler.lowering import Planned
from lmcast.devices.cpu.plan import Launch, Place, Plan, Program, shape_of, size_of
from lmcast.ir.graph import STEP, computed
from lmcast.ir.leaves import AdapterWeights, BlockTable, Input, Leaf, Regimes
from lmcast.ir.ops import Embed, Matmul, matrix_of
from lmcast.ir.paged import Attention, CacheWrite, storage
from lmcast.ir.tensor import Columns, Tensor
from lmcast.kernels.cpu.kernel import arguments
from lmcast.sources import Checkpoint
from lmcast.version import __version__


def describe(checkpoint: Checkpoint, planned: Planned) -> Manifest:
    """All but the libraries and the files, which only a compile makes."""
    plan, entry = planned.plan, _Entries(planned.plan)
    family = checkpoint.config["model_type"]
    regimes = (tensor.op for tensor in plan.places if isinstance(tensor.op, Regimes))
    tables = (matrix_of(t) for t in plan.graphs[STEP].tensors if t.op == Embed())
    return Manifest(
        producer=f"lmcast {__version__}",
        source=entries.Source(
            name=checkpoint.name,
            mmproj=checkpoint.mmproj,
            revision=checkpoint.revision,
            family=family,
        ),
        settings=planned.settings,
        vocabulary=plan.logits.width,
        end_tokens=list(checkpoint.end_tokens),
        special_tokens=dict(checkpoint.tokenizer.special_tokens) if checkpoint.tokenizer else {},
        buffers={name: plan.sizes[name] for name in entries.BUFFERS},
        libraries=[],
        files={},
        state=entry.state(),
        images=planned.images,
        needs_tokens=sum(not isinstance(table, AdapterWeights) for table in tables) > 1,
        regime_length=next((op.length for op in regimes), None),
        layers=entry.layers(),
        programs=[entry.program(program) for program in plan.programs],
        launches=[entry.launch(launch) for launch in plan.launches],
        tensors={
            entry.name(tensor): _tensor(tensor, place, plan.shapes[tensor])
            for tensor, place in plan.places.items()
        },
    )


@dataclass(frozen=True)
class _Entries:
    plan: Plan

    @cached_property
    def _names(self) -> dict[Tensor | Launch, str]:
        graphs = self.plan.graphs.values()
        tensors = (tensor for graph in graphs for tensor in computed(graph.tensors))
        named = (item for graph in graphs for item in {**graph.marks, **graph.outputs}.items())
        return {
            **{launch: f"temporary.{index}" for index, launch in enumerate(self.plan.launches)},
            **{tensor: f"%{index}" for index, tensor in enumerate(tensors)},
            **{tensor.origin: name for name, tensor in named},
        }

    def name(self, tensor: Tensor) -> str:
        owner = storage(tensor)
        name = owner.op.name if isinstance(owner.op, Leaf) else self._names[owner]
        is_part = isinstance(tensor.base.op, Columns)
        return f"{name}[:,{tensor.offset}:{tensor.offset + tensor.width}]" if is_part else name

    def state(self) -> list[entries.StateEntry]:
        tensors = (tensor for graph in self.plan.graphs.values() for tensor in graph.tensors)
        writes = [tensor for tensor in tensors if isinstance(tensor.op, CacheWrite)]
        return [
            entries.StateEntry(
                kind=tensor.op.kind,
                table=tensor.op.name,
                blocks=tensor.op.blocks,
                cells=tensor.op.cells,
                reach=tensor.op.reach,
                tensors=[self.name(write) for write in writes if write.inputs[-1] is tensor],
            )
            for tensor in self.plan.places
            if isinstance(tensor.op, BlockTable)
        ]

    def layers(self) -> list[entries.LayerEntry]:
        stored = {
            t: i for i, launch in enumerate(self.plan.launches) for t in launch.region.outputs
        }
        marks = self.plan.graphs[STEP].marks
        return [entries.LayerEntry(tensor=name, launch=stored[t]) for name, t in marks.items()]

    def program(self, program: Program) -> entries.ProgramEntry:
        graph, tensors = self.plan.graphs[program.graph], {}
        for key, life in program.lifetimes.items():
            if isinstance(key, Tensor):
                name, format = self.name(key), key.format.name
                shape = shape_of(key, program.capacity.of(key))
            else:
                name, shape, format = self._names[cast(Launch, key)], [life.size], "bytes"
            place = {"buffer": "scratch", "offset": program.offsets[key], **asdict(life)}
            tensors[name] = entries.ScratchEntry(shape=shape, format=format, **place)
        return entries.ProgramEntry(
            name=program.name,
            graph=program.graph,
            rows=program.capacity.rows,
            wanted=program.capacity.wanted,
            first_launch=program.launches.start,
            ops=len(program.launches),
            scratch=program.scratch,
            devices={"cpu": len(program.launches)},
            inputs=[t.op.name for t in graph.tensors if isinstance(t.op, Input)],
            outputs=list(graph.outputs),
            tensors=tensors,
        )

    def launch(self, launch: Launch) -> entries.LaunchEntry:
        region = launch.region
        matrices = [t.inputs[1] for t in region.tensors if isinstance(t.op, Matmul)]
        # What cross-attention reads depends on the images, and not on a row's position.
        tables = {t: t.inputs[-1].op for t in region.tensors if isinstance(t.op, Attention)}
        attentions = [t for t, table in tables.items() if getattr(table, "kind", "") != "images"]
        caches = [cache for attention in attentions for cache in attention.inputs[1:3]]
        temporary = [self._names[launch]] if launch.code.kernel.temporary.size(1) else []
        return entries.LaunchEntry(
            kernel=launch.code.name,
            rows=str(launch.rows),
            arguments=[*map(self.name, arguments(region)), *temporary],
            ops=[
                entries.OpEntry(
                    op=tensor.op.label,
                    inputs=list(map(self.name, tensor.inputs)),
                    output=self.name(tensor),
                    type=str(tensor.type),
                    attributes=asdict(tensor.op),
                )
                for tensor in region.tensors
            ],
            weight_bytes=sum(size_of(matrix, 0) for matrix in matrices),
            row_macs=sum(matrix.dim(0) * matrix.width for matrix in matrices),
            position_bytes=sum(size_of(c, 0) // (c.dim(0) * c.dim(2)) for c in caches),
            position_macs=sum(2 * attention.width for attention in attentions),
            window=next((getattr(table, "reach", None) for table in tables.values()), None),
        )


def _tensor(tensor: Tensor, place: Place, shape: list[int]) -> entries.TensorEntry:
    size, format = size_of(tensor, shape[0]), tensor.format.name
    return entries.TensorEntry(**asdict(place), size=size, shape=shape, format=format)
