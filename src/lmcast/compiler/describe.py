"""A plan as a manifest."""

from dataclasses import asdict, dataclass
from functools import cached_property

from lmcast.bundle import manifest as entries
from lmcast.bundle.manifest import Manifest
from lmcast.compiler.lowering import Planned
from lmcast.devices.cpu.plan import Launch, Place, Plan, Program, shape_of, size_of
from lmcast.ir.graph import computed
from lmcast.ir.leaves import BlockTable, Input, Leaf, Regimes
from lmcast.ir.ops import Matmul
from lmcast.ir.paged import Attention, CacheWrite, reach, storage
from lmcast.ir.tensor import Columns, Tensor
from lmcast.kernels.cpu.kernel import arguments
from lmcast.sources import Checkpoint
from lmcast.version import __version__


def describe(checkpoint: Checkpoint, planned: Planned) -> Manifest:
    """All but the libraries and the files, which only a compile makes."""
    plan, entry = planned.plan, _Entries(planned.plan)
    family = checkpoint.config["model_type"]
    regimes = (tensor.op for tensor in plan.graph.tensors if isinstance(tensor.op, Regimes))
    return Manifest(
        producer=f"lmcast {__version__}",
        source=entries.Source(name=checkpoint.name, revision=checkpoint.revision, family=family),
        settings=planned.settings,
        vocabulary=plan.graph.outputs["logits"].width,
        end_tokens=list(checkpoint.end_tokens),
        special_tokens=dict(checkpoint.tokenizer.special_tokens) if checkpoint.tokenizer else {},
        buffers={name: plan.sizes[name] for name in entries.BUFFERS},
        libraries=[],
        files={},
        state=entry.state(),
        regime_length=next((op.length for op in regimes), None),
        layers=entry.layers(),
        programs=[entry.program(program) for program in plan.programs],
        launches=[entry.launch(index, launch) for index, launch in enumerate(plan.launches)],
        tensors={
            entry.name(tensor): _tensor(tensor, place, plan.programs[-1].rows)
            for tensor, place in plan.places.items()
        },
    )


@dataclass(frozen=True)
class _Entries:
    plan: Plan

    @cached_property
    def _names(self) -> dict[Tensor, str]:
        graph = self.plan.graph
        names = {tensor: f"%{index}" for index, tensor in enumerate(computed(graph.tensors))}
        return names | {t.origin: name for name, t in {**graph.marks, **graph.outputs}.items()}

    def name(self, tensor: Tensor) -> str:
        owner = storage(tensor)
        name = owner.op.name if isinstance(owner.op, Leaf) else self._names[owner]
        is_part = isinstance(tensor.base.op, Columns)
        return f"{name}[:,{tensor.offset}:{tensor.offset + tensor.width}]" if is_part else name

    def state(self) -> list[entries.StateEntry]:
        readers = self.plan.graph.readers
        return [
            entries.StateEntry(
                kind=tensor.op.kind,
                table=tensor.op.name,
                blocks=tensor.op.blocks,
                cells=tensor.op.cells,
                reach=tensor.op.reach,
                tensors=[self.name(r) for r in readers[tensor] if isinstance(r.op, CacheWrite)],
            )
            for tensor in self.plan.graph.tensors
            if isinstance(tensor.op, BlockTable)
        ]

    def layers(self) -> list[entries.LayerEntry]:
        stored = {
            t: i for i, launch in enumerate(self.plan.launches) for t in launch.region.outputs
        }
        marks = self.plan.graph.marks
        return [entries.LayerEntry(tensor=name, launch=stored[t]) for name, t in marks.items()]

    def program(self, program: Program) -> entries.ProgramEntry:
        launches, tensors = self.plan.launches, {}
        for key, life in program.lifetimes.items():
            if isinstance(key, Tensor):
                name = self.name(key)
                shape, format = shape_of(key, program.rows), key.format.name
            else:
                name, shape, format = _temporary(life.first), [life.size], "bytes"
            tensors[name] = entries.ScratchEntry(
                buffer="scratch",
                offset=program.offsets[key],
                shape=shape,
                format=format,
                **asdict(life),
            )
        return entries.ProgramEntry(
            name=f"step_{program.rows}",
            rows=program.rows,
            ops=len(launches),
            scratch=program.scratch,
            devices={"cpu": len(launches)},
            inputs=[t.op.name for t in self.plan.places if isinstance(t.op, Input)],
            outputs=list(self.plan.graph.outputs),
            tensors=tensors,
        )

    def launch(self, index: int, launch: Launch) -> entries.LaunchEntry:
        region = launch.region
        matrices = [t.inputs[1] for t in region.tensors if isinstance(t.op, Matmul)]
        attentions = [t for t in region.tensors if isinstance(t.op, Attention)]
        caches = [cache for attention in attentions for cache in attention.inputs[1:3]]
        temporary = [_temporary(index)] if launch.code.kernel.temporary.size(1) else []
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
            window=next(map(reach, attentions), None),
        )


def _temporary(launch: int) -> str:
    return f"temporary.{launch}"


def _tensor(tensor: Tensor, place: Place, rows: int) -> entries.TensorEntry:
    return entries.TensorEntry(
        buffer=place.buffer,
        offset=place.offset,
        size=size_of(tensor, rows),
        shape=shape_of(tensor, rows),
        format=tensor.format.name,
    )
