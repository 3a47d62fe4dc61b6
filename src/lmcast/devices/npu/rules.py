"""Which ops a chip runs, and how. An op that has no entry in `RULES` stays on the CPU."""

from collections.abc import Callable
from dataclasses import dataclass

from lmcast.devices.npu.chip import Chip
from lmcast.devices.npu.isa import Function
from lmcast.devices.npu.lower import row_ops
from lmcast.devices.npu.lower.attention import attend
from lmcast.devices.npu.lower.kernel_pass import Emit
from lmcast.devices.npu.precision import Narrowing, packing_of, takes
from lmcast.formats import F32, FLOATS, Paged
from lmcast.ir import ops
from lmcast.ir.paged import Attention, CacheWrite, Convolve, PartialAttention
from lmcast.ir.tensor import Op, Tensor


@dataclass(frozen=True)
class Rule:
    """How the NPU runs one kind of op."""

    emit: Emit
    function: str | None = None  # that the vector unit must have, by its name in a chip's file
    refusal: Callable[[Chip, Tensor], str | None] = lambda chip, op: None
    is_columnwise: bool = False  # whether a tile may take any columns, whatever its fusion width


def refusal(chip: Chip, op: Tensor) -> str | None:
    """Return why a chip cannot run an op, or None if it can."""
    if not (rule := RULES.get(type(op.op))):
        return "the chip has no instruction for it"
    if rule.function and rule.function not in chip.vector.functions:
        return f"the vector unit has no {rule.function}"
    return rule.refusal(chip, op)


def _select_refusal(chip: Chip, op: Tensor) -> str | None:
    select = ops.Select.operands(op)
    if select.table.format != F32 or len(select.indices.shape) > 1:
        return "the DMA picks only single rows of floats"
    return None


def _matmul_refusal(chip: Chip, op: Tensor) -> str | None:
    matrix = ops.Matmul.operands(op).weights
    if not takes(chip, matrix.format):
        return f"the matrix unit takes no {matrix.format.name}"
    if matrix.dim(0) * packing_of(chip, matrix).stored(matrix.width) >= 1 << 31:
        return "its matrix is past the DMA's 2 GiB"
    return None


def _attention_refusal(chip: Chip, op: Tensor) -> str | None:
    format = Attention.operands(op).keys.format
    assert isinstance(format, Paged)
    if "bf16" not in chip.matrix.activations:
        return "it needs bf16 among the matrix unit's activations"
    is_taken = format.element in FLOATS.values() and takes(chip, format.element)
    return None if is_taken else f"the matrix unit takes no {format.element.name} cache"


def _write_refusal(chip: Chip, op: Tensor) -> str | None:
    assert isinstance(op.format, Paged)
    return None if op.format.element in FLOATS.values() else "its cache is int8"


def _norm_refusal(chip: Chip, op: Tensor) -> str | None:
    if 2 * F32.row_bytes(op.dim(-1)) + 256 > chip.tiles.l1:
        return f"its row of {op.dim(-1)} and its weights do not fit L1"
    return None


RULES: dict[type[Op], Rule] = {
    ops.Add: Rule(row_ops.binary(Function.ADD)),
    ops.Mul: Rule(row_ops.binary(Function.MUL)),
    ops.Scale: Rule(row_ops.scale),
    ops.Clamp: Rule(row_ops.clamp),
    ops.SoftCap: Rule(row_ops.soft_cap, "tanh"),
    ops.Silu: Rule(row_ops.unary(Function.SILU), "exp"),
    ops.Gelu: Rule(row_ops.unary(Function.GELU), "erf"),
    ops.GeluTanh: Rule(row_ops.unary(Function.GELU_TANH), "tanh"),
    ops.RmsNorm: Rule(row_ops.rms_norm, "rsqrt", _norm_refusal),
    ops.Centre: Rule(row_ops.centre, refusal=_norm_refusal),
    ops.Rope: Rule(row_ops.rope),
    ops.Select: Rule(row_ops.select, refusal=_select_refusal, is_columnwise=True),
    # A pass computes all its matmuls before its other ops, so their results are there already.
    ops.Matmul: Rule(lambda kernel_pass, op: kernel_pass.boxes[op], refusal=_matmul_refusal),
    CacheWrite: Rule(row_ops.cache_write, refusal=_write_refusal),
    Attention: Rule(attend, "exp", _attention_refusal),
    PartialAttention: Rule(attend, "exp", _attention_refusal),
    Convolve: Rule(row_ops.convolve, is_columnwise=True),
    Narrowing: Rule(row_ops.narrow),  # the NPU's compiler adds these itself
}
