"""What the GPU's two matmul kernels share: their addresses, and the pointwise ops that follow."""

from collections.abc import Mapping

from lmcast.ir.experts import ExpertMatmul, StackedMatmul
from lmcast.ir.graph import Region
from lmcast.ir.ops import Product
from lmcast.ir.tensor import Tensor
from lmcast.kernels.gpu.group import WorkGroup
from lmcast.kernels.gpu.layout import row_words
from lmcast.kernels.gpu.pointer import Pointer
from lmcast.kernels.language.expression import F32, I64, Expr, Operand, where
from lmcast.kernels.pointwise import pointwise_value

# The choice of a slot whose expert is on another rank. Such a slot gives zeros.
ABSENT = -1


class Cluster:
    """Matmuls whose results meet in a later op, with the ops that follow them.

    A plain matmul is treated as a stack of one matrix, which the one slot of every row chooses. A
    launch computes the `outputs` of those slots that choose one of its `matrices`.
    """

    def __init__(self, region: Region, piece: range | None) -> None:
        self.region, first = region, region.tensors[0]
        self.matmuls = [tensor for tensor in region.tensors if isinstance(tensor.op, Product)]
        self.stack = first.op if isinstance(first.op, StackedMatmul) else None
        height = Product.factors(first).weights.dim(0)
        self._piece = piece = piece or range(height)
        self._stride = stride = height // self.stack.count if self.stack else height
        self.slots = first.width // stride
        self.outputs = range(stride) if self.stack else piece
        self.matrices = range(piece.start // stride, -(-piece.stop // stride))
        self.may_be_absent = isinstance(op := first.op, ExpertMatmul) and op.count < op.total

    def choice(self, g: WorkGroup, row: Expr, slot: Expr) -> Expr:
        """Return the matrix that a slot chooses, or `ABSENT`."""
        if not isinstance(op := self.stack, ExpertMatmul):
            return slot
        experts = op.operands(self.matmuls[0]).experts
        assert experts
        index = g.let("choice", g.row(experts, row)[slot].to(I64) - op.first)
        return where((index >= 0) & (index < op.count), index, ABSENT)

    def weights_row(self, choice: Operand, output: Expr) -> Expr:
        """Return the row of the launch's weights that gives one output of the chosen matrix."""
        return output + choice * self._stride - self._piece.start

    def input(self, g: WorkGroup, matmul: Tensor, row: Expr, slot: Expr) -> Pointer:
        """Return the activations that a slot is multiplied by, which all slots may share."""
        x, weights = Product.factors(matmul)
        start = slot * row_words(x, weights.width) if x.width > weights.width else 0
        return g.pointer("input", g.row(x, row) + start)

    def finish(
        self,
        g: WorkGroup,
        sums: Mapping[Tensor, Expr],
        choice: Operand,
        row: Expr,
        slot: Expr,
        output: Expr,
    ) -> None:
        """Add any biases to one output's sums, and run the pointwise ops on them."""
        values = {matmul: g.let("result", total) for matmul, total in sums.items()}
        for matmul, value in values.items():
            if self.stack and (bias := self.stack.operands(matmul).bias):
                with g.when(I64(choice) > ABSENT):
                    g.set(value, value + g.row(bias, row)[output + choice * self._stride])
        finish(g, self.region, values, row, g.let("column", output + slot * self._stride))


def finish(
    g: WorkGroup, region: Region, known: Mapping[Tensor, Expr], row: Expr, column: Expr
) -> None:
    """Run a region's pointwise ops on the `known` results at one place, and store its outputs."""
    values = dict(known)
    for tensor in region.tensors:
        if tensor not in values:
            operands = (
                values[x.base] if x.base in values else g.row(x, row)[column] for x in tensor.inputs
            )
            values[tensor] = g.let("value", F32(pointwise_value(tensor.op, *operands)))
        if tensor in region.outputs:
            g.set(g.row(tensor, row)[column], values[tensor])
