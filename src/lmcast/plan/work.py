"""Counts the bytes that ops read and the products that they compute, and estimates their time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from lmcast.bundle.manifest import Work
from lmcast.ir.experts import ExpertMatmul
from lmcast.ir.leaves import BlockTable
from lmcast.ir.memory import size_of
from lmcast.ir.ops import Gather, Product
from lmcast.ir.paged import Attention, StateOp, table_of
from lmcast.ir.ranks import LocalAddresses
from lmcast.ir.recurrent import RecurrentOp
from lmcast.ir.tensor import Rows, Tensor


@dataclass(frozen=True)
class Speeds:
    """A device's estimated speeds, for `--offload cost`. The defaults suit a small PCIe card."""

    bytes: float = 50e9  # bytes a second, from its own memory
    macs: float = 500e9  # multiply-accumulates a second
    link: float = 4e9  # bytes a second, to or from the host
    call: float = 100e-6  # seconds, to start a segment and wait for it

    def seconds(self, work: Work, rows: int, depth: int) -> float:
        """Return the roofline time of some work, for rows that attend to `depth` positions."""
        seen = min(depth, work.window or depth)
        moved = work.weight_bytes + rows * work.row_bytes + seen * work.position_bytes
        return max(
            moved / self.bytes, rows * (work.row_macs + seen * work.position_macs) / self.macs
        )


# The speeds of two recent x86-64 cores. Fixed figures keep a plan the same on every machine.
CPU_SPEEDS = Speeds(bytes=25e9, macs=150e9)


def work_of(ops: Sequence[Tensor], size: Callable[[Tensor], int] = size_of) -> Work:
    """Return the work of ops that run as one launch. `size` gives the bytes of a matrix or a cache.

    Any other op than a matmul or an attention counts only for the rows and the recurrent state that
    it reads and writes. Of a layer's experts, only those of one row count.
    """
    products = (op for op in ops if isinstance(op.op, Product))
    matrices = [(Product.factors(op).weights, _share_in_use(op)) for op in products]
    tables = {op: _block_table(op) for op in ops if isinstance(op.op, Attention)}
    # What cross-attention reads depends on the images, and not on a row's position.
    attentions = [op for op, table in tables.items() if not (table and table.kind == "images")]
    groups = {op: _group_size(op) for op in attentions}
    caches = {cache: ranks for op, ranks in groups.items() for cache in StateOp.states(op)}
    recurrent = [x for op in ops if isinstance(op.op, RecurrentOp) for x in StateOp.states(op)]
    read = {x.base for op in ops for x in _operands_read_in_full(op)}
    crossing = read ^ set(ops)  # a tensor that stays among the ops need not reach memory
    return Work(
        rows=str(rows_of(ops)),
        weight_bytes=sum(int(size(matrix) * share) for matrix, share in matrices),
        row_bytes=sum(size_of(x, 1) for x in crossing if x.rows),
        row_macs=sum(int(matrix.dim(0) * matrix.width * share) for matrix, share in matrices),
        position_bytes=sum(size(c) // (c.dim(0) * c.dim(2) * n) for c, n in caches.items()),
        position_macs=sum(
            2 * Attention.operands(op).queries.width // ranks for op, ranks in groups.items()
        ),
        window=next((table.window if table else None for table in tables.values()), None),
        sequence_bytes=sum(2 * size(state) // state.dim(0) for state in recurrent),
    )


def rows_of(ops: Sequence[Tensor]) -> Rows:
    """Return the rows on which some ops run together: the wanted ones, if all ops run on those."""
    return Rows.WANTED if all(_rows_of_op(op) is Rows.WANTED for op in ops) else Rows.ALL


def _share_in_use(product: Tensor) -> Fraction:
    """Return the share of an op's weights that one row is multiplied by, on average."""
    if isinstance(op := product.op, ExpertMatmul) and (experts := op.operands(product).experts):
        return Fraction(experts.width, op.total)
    return Fraction(1)


def _rows_of_op(op: Tensor) -> Rows | None:
    """Return the rows of the result, or of the operands if it has none, as with a cache write."""
    return next((x.rows for x in (op, *op.inputs) if x.rows), None)


def _block_table(attention: Tensor) -> BlockTable | None:
    """Return the scheduler's table for an attention. A tower's has a plain input instead."""
    table = table_of(attention).op
    return table if isinstance(table, BlockTable) else None


def _group_size(attention: Tensor) -> int:
    """Return among how many ranks context parallelism divides the positions of an attention."""
    table = StateOp.addresses(attention).tables.op
    return table.group_size if isinstance(table, LocalAddresses) else 1


def _operands_read_in_full(op: Tensor) -> Sequence[Tensor]:
    return [Gather.operands(op).indices] if isinstance(op.op, Gather) else op.inputs
