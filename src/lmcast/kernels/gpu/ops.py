"""The two ops into which the GPU divides every kind of attention. No other graph has them."""

from dataclasses import dataclass
from typing import NamedTuple

from lmcast.ir.attention import SinkAttention
from lmcast.ir.ops import RowOp
from lmcast.ir.paged import Attention, PartialAttention
from lmcast.ir.tensor import Tensor, Type

# In a step of up to FEW_ROWS rows, this many work-groups share each row's positions.
FEW_ROWS, SPLITS = 8, 32

# After a head's sums come its peak score, its total weight, and the number of splits in use.
PEAK, TOTAL, USED = range(3)


@dataclass(frozen=True)
class SplitAttention(Attention):
    """Attention before the softmax is normalised, for each split of a row's positions.

    With p = 2^(score − peak), a head's sums are Σ p × value, and its total is Σ p. The result for
    a row in a split is stored as row number split × FEW_ROWS + row.
    """

    value_size: int = 0

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        rows, heads, _ = super().infer(inputs).shape
        return Type((rows, heads, self.value_size + USED + 1))

    def stored_rows(self, rows: int) -> int:
        """Return the rows that the result needs room for, in steps of up to so many rows."""
        return max(rows, (SPLITS - 1) * FEW_ROWS + min(rows, FEW_ROWS))


class MergeOperands(NamedTuple):
    """The operands of `MergeSplits`."""

    splits: Tensor
    sinks: Tensor | None = None


@dataclass(frozen=True)
class MergeSplits(RowOp):
    """Adds up a `SplitAttention`'s splits in order, with any sinks, and normalises the result.

    If it `is_partial`, the result is that of a `PartialAttention`, with the peak and the total.
    """

    is_partial: bool = False

    @staticmethod
    def operands(tensor: Tensor) -> MergeOperands:
        return MergeOperands(*tensor.inputs)

    def fusion_width(self, result: Tensor) -> int | None:
        return 1

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        splits = MergeOperands(*inputs).splits
        return Type((*splits.shape[:2], splits.dim(2) - 1 - USED * (not self.is_partial)))


def split_attention(tensor: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
    """Return the two ops that replace an attention, whose operands have become `inputs`."""
    op = tensor.op
    assert isinstance(op, Attention)
    is_partial = isinstance(op, PartialAttention)
    size = tensor.dim(2) - USED * is_partial
    splits = SplitAttention(op.scale, op.window, size).apply(op.named(inputs))
    sinks, *_ = inputs
    return MergeSplits(is_partial).apply(
        MergeOperands(splits, sinks if isinstance(op, SinkAttention) else None)
    )
