"""The CPU back end, which writes a kernel for each region that `passes.fuse` makes.

`RULES` says how each op is computed, and is the only list of ops here. A region's first op chooses
the kernel's loop nest. The row ops in the region are then emitted into that nest, one by one.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from lmcast.ir import experts, ops, paged, recurrent
from lmcast.ir.attention import JoinHeads, ScaleByPosition
from lmcast.ir.graph import Region
from lmcast.ir.hadamard import Hadamard
from lmcast.ir.tensor import Op, Tensor, rule_for
from lmcast.kernels.cpu import routing, row_ops
from lmcast.kernels.cpu.attention import attention_kernel
from lmcast.kernels.cpu.kernel import Kernel
from lmcast.kernels.cpu.loops import copy
from lmcast.kernels.cpu.matmul import matmul_kernel
from lmcast.kernels.cpu.recurrent import convolution_kernel, scan_kernel
from lmcast.kernels.cpu.rows import rows_kernel
from lmcast.kernels.cpu.stacked_matmul import stacked_kernel
from lmcast.kernels.cpu.strip import EmitOps, Strip
from lmcast.kernels.cpu.targets import InstructionTable


@dataclass(frozen=True)
class Rule:
    """How the CPU computes one kind of op.

    A row op gives `emit`, which writes its code for one strip. Any other op gives `kernel`, which
    writes the loop nest of a region that starts with it.
    """

    emit: Callable[[Strip, Tensor], None] | None = None
    kernel: Callable[[Region, InstructionTable, EmitOps], Kernel] = rows_kernel


# An op with no entry takes that of its nearest base class.
RULES: Mapping[type[Op], Rule] = {
    ops.Matmul: Rule(kernel=matmul_kernel),
    ops.Pointwise: Rule(row_ops.pointwise),
    ops.RmsNorm: Rule(row_ops.rms_norm),
    ops.Centre: Rule(row_ops.centre),
    ops.Mean: Rule(row_ops.mean),
    Hadamard: Rule(row_ops.hadamard),
    ops.Quantise: Rule(row_ops.quantise),
    ops.Select: Rule(row_ops.select),
    ops.Embed: Rule(row_ops.embed),
    ops.Adapt: Rule(row_ops.adapt),
    ops.Reorder: Rule(row_ops.reorder),
    ops.Choose: Rule(row_ops.choose),
    ops.Angles: Rule(row_ops.angles),
    ops.Rope: Rule(row_ops.rope),
    paged.CacheWrite: Rule(row_ops.cache_write),
    paged.Convolve: Rule(row_ops.convolve),
    paged.Attention: Rule(kernel=attention_kernel),
    recurrent.RecurrentConvolve: Rule(kernel=convolution_kernel),
    recurrent.Scan: Rule(kernel=scan_kernel),
    JoinHeads: Rule(row_ops.join_heads),
    ScaleByPosition: Rule(row_ops.scale_by_position),
    experts.StackedMatmul: Rule(kernel=stacked_kernel),
    experts.Route: Rule(routing.route),
    experts.Pick: Rule(routing.pick),
    experts.Normalise: Rule(routing.normalise),
    experts.Softmax: Rule(routing.softmax),
    experts.Combine: Rule(routing.combine),
}


def generate(region: Region, table: InstructionTable) -> Kernel:
    """Return the kernel that computes a region with one instruction set."""
    return _rule_for(region.tensors[0].op).kernel(region, table, _emit_ops)


def _emit_ops(strip: Strip, tensors: Iterable[Tensor]) -> None:
    """Emit each op on a strip. A value that the strip already holds is at most stored."""
    for tensor in tensors:
        if tensor not in strip.values:
            emit = _rule_for(tensor.op).emit
            assert emit, f"{tensor.op.label} must be the first op of its region"
            emit(strip, tensor)
        elif tensor in strip.f.region.outputs:
            target, width = strip.in_memory(tensor), strip.width_of(tensor)
            copy(strip.f, target, strip.values[tensor], width, strip.lanes)


def _rule_for(op: Op) -> Rule:
    if rule := rule_for(op, RULES):
        return rule
    raise NotImplementedError(f"{op.label} has no entry in lmcast.kernels.cpu.RULES")
