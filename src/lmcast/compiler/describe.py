"""A plan as the entries of a manifest."""

from lmcast.bundle.manifest import LaunchEntry, ProgramEntry, TensorEntry
from lmcast.devices.cpu.plan import Launch, Plan, shape_of, size_of
from lmcast.ir.leaves import Leaf
from lmcast.ir.ops import Attention, Matmul


def programs(plan: Plan) -> list[ProgramEntry]:
    return [
        ProgramEntry(name=f"step_{p.rows}", rows=p.rows, scratch=p.scratch) for p in plan.programs
    ]


def tensors(plan: Plan) -> dict[str, TensorEntry]:
    names = {tensor.origin: name for name, tensor in plan.graph.outputs.items()}
    return {
        tensor.op.name if isinstance(tensor.op, Leaf) else names[tensor]: TensorEntry(
            buffer=place.buffer,
            offset=place.offset,
            shape=shape_of(tensor, plan.programs[-1].rows),
            format=tensor.format.name,
        )
        for tensor, place in plan.places.items()
    }


def launch(launch: Launch) -> LaunchEntry:
    matrices = [t.inputs[1] for t in launch.region.tensors if isinstance(t.op, Matmul)]
    attentions = [t for t in launch.region.tensors if isinstance(t.op, Attention)]
    values = [attention.inputs[2] for attention in attentions]
    return LaunchEntry(
        kernel=launch.code.name,
        ops=str(launch.region),
        rows=str(launch.rows),
        weight_bytes=sum(size_of(matrix, 0) for matrix in matrices),
        row_macs=sum(matrix.dim(0) * matrix.width for matrix in matrices),
        position_bytes=sum(2 * size_of(v, 0) // (v.dim(0) * v.dim(2)) for v in values),
        position_macs=sum(2 * attention.width for attention in attentions),
    )
