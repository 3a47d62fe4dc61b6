"""The table that says how the GPU computes each op. It is the only list of ops in this back end."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from lmcast.ir import attention, experts, ops, paged, recurrent
from lmcast.ir.greedy import Greedy
from lmcast.ir.hadamard import Hadamard
from lmcast.ir.tensor import Op, Tensor, rule_for
from lmcast.kernels.gpu import routing, row_ops
from lmcast.kernels.gpu.attention import attention_kernel, attention_refusal, merge_splits
from lmcast.kernels.gpu.group import ALL_ROWS, KernelSpec, WorkGroup
from lmcast.kernels.gpu.matvec import matvec_kernel
from lmcast.kernels.gpu.ops import FEW_ROWS, MergeSplits, SplitAttention, split_attention
from lmcast.kernels.gpu.recurrent import convolve_kernel, scan_kernel
from lmcast.kernels.gpu.rows import rows_kernel
from lmcast.kernels.gpu.strip import Strip
from lmcast.kernels.gpu.tables import GpuTable
from lmcast.kernels.gpu.tiles import tile_kernel

Generate = Callable[[KernelSpec], WorkGroup]


@dataclass(frozen=True)
class Rule:
    """How the GPU computes one kind of op. A rule gives one of its first three fields.

    - `emit` writes a row op's code into a row kernel.
    - `kernels` are for a region that starts with the op. Each is listed under the most rows that it
      is used for, which is a power of two. With `fuses`, the region takes in pointwise ops.
    - `rewrite` replaces the op with others, given its new operands.

    `refusal` returns the reason why one use of the op cannot run here, or None if it can.
    """

    emit: Callable[[Strip, Tensor], None] | None = None
    kernels: Mapping[int, Generate] = field(default_factory=dict)
    rewrite: Callable[[Tensor, tuple[Tensor, ...]], Tensor] | None = None
    fuses: bool = False
    refusal: Callable[[Tensor, GpuTable], str | None] | None = None


_one_row, _four_rows = partial(matvec_kernel, rows=1), partial(matvec_kernel, rows=4)
_decode, _prefill = (partial(attention_kernel, is_decode=flag) for flag in (True, False))

# An op with no entry takes that of its nearest base class.
RULES: Mapping[type[Op], Rule] = {
    ops.Matmul: Rule(kernels={1: _one_row, 16: _four_rows, ALL_ROWS: tile_kernel}, fuses=True),
    experts.StackedMatmul: Rule(kernels={16: _one_row, ALL_ROWS: tile_kernel}, fuses=True),
    ops.Embed: Rule(kernels={ALL_ROWS: row_ops.embed_kernel}),
    paged.Attention: Rule(rewrite=split_attention, refusal=attention_refusal),
    SplitAttention: Rule(kernels={FEW_ROWS: _decode, ALL_ROWS: _prefill}),
    recurrent.RecurrentConvolve: Rule(kernels={ALL_ROWS: convolve_kernel}, fuses=True),
    recurrent.Scan: Rule(kernels={ALL_ROWS: scan_kernel}),
    MergeSplits: Rule(merge_splits),
    ops.Pointwise: Rule(row_ops.pointwise),
    ops.RmsNorm: Rule(row_ops.rms_norm),
    ops.Centre: Rule(row_ops.centre),
    Hadamard: Rule(row_ops.hadamard),
    ops.Quantise: Rule(row_ops.quantise),
    ops.Mean: Rule(row_ops.mean),
    ops.Select: Rule(row_ops.select),
    ops.Adapt: Rule(row_ops.adapt),
    ops.Reorder: Rule(row_ops.reorder),
    ops.Choose: Rule(row_ops.choose),
    ops.Angles: Rule(row_ops.angles),
    ops.Rope: Rule(row_ops.rope),
    attention.JoinHeads: Rule(row_ops.join_heads),
    attention.ScaleByPosition: Rule(row_ops.scale_by_position),
    paged.CacheWrite: Rule(row_ops.cache_write),
    paged.Convolve: Rule(row_ops.convolve),
    experts.Route: Rule(routing.route),
    experts.Pick: Rule(routing.pick),
    experts.Normalise: Rule(routing.normalise),
    experts.Combine: Rule(routing.combine),
    Greedy: Rule(routing.greedy),
}


def rule_of(tensor: Tensor) -> Rule:
    """Return the rule for a tensor's op, which is empty if the GPU has none."""
    return rule_for(tensor.op, RULES) or Rule()


def refusal(tensor: Tensor, table: GpuTable) -> str | None:
    """Return the reason why the GPU cannot compute a tensor, or None if it can."""
    rule = rule_of(tensor)
    if not (rule.emit or rule.kernels or rule.rewrite):
        return "it has no kernel"
    return rule.refusal(tensor, table) if rule.refusal else None


def _emit(s: Strip, tensor: Tensor) -> None:
    emit = rule_of(tensor).emit
    assert emit, f"{tensor.op.label} has no `emit` in the GPU's rules"
    emit(s, tensor)


_ROW_KERNELS = {ALL_ROWS: partial(rows_kernel, emit=_emit)}


def kernels_of(first: Tensor) -> Mapping[int, Generate]:
    """Return the kernels of a region that starts with this op, by the most rows that each takes."""
    return rule_of(first).kernels or _ROW_KERNELS
