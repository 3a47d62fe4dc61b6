"""The CPU's kernel for matmuls that share an input, and for the row ops that follow them.

A task is one *strip* of adjacent output columns, for one *band* of adjacent rows. It computes that
rectangle of products into its thread's workspace, and then runs the epilogue, which is the row ops,
on each row of it. In decode there is one band, so the tasks divide the weights among them, and each
weight is read once.

The inner loops depend on the formats, and are in `float_product`, `widening_product` and
`integer_product`.
"""

import math
from dataclasses import dataclass

from lmcast.formats import BlockedInt8, Format, Grouped
from lmcast.formats.panels import PANEL, Panels
from lmcast.ir.graph import Region, clusters
from lmcast.ir.memory import argument_of, arguments, panels_of
from lmcast.ir.ops import Gelu, Matmul, Product, RowOp
from lmcast.ir.tensor import Tensor
from lmcast.kernels.arithmetic import minimum
from lmcast.kernels.cpu.float_product import float_product
from lmcast.kernels.cpu.integer_product import integer_product
from lmcast.kernels.cpu.kernel import Kernel, Phase, PhaseFunction, Stream, Task, band_for_threads
from lmcast.kernels.cpu.strip import EmitOps, Strip
from lmcast.kernels.cpu.targets import InstructionTable
from lmcast.kernels.cpu.widening_product import widening_product
from lmcast.kernels.language.expression import F32, U8, Expr, ceil_div
from lmcast.kernels.language.function import Function

# The most rows in a band. With this many, unpacking the weights is about 1% of a task's work.
BAND = 128

# Bands are halved, down to this, until every thread has a few tasks.
SMALLEST_BAND = 16

# The exact GELU is a long chain of dependent instructions. A strip of this many tiles has enough
# such chains to keep the core busy.
_GELU_TILES = 4


@dataclass(frozen=True)
class Branch:
    """Matmuls whose results meet in a later op, with the ops that follow them.

    Q, K and V are three branches. The gate and up projections are one, since they are multiplied.
    """

    tensors: tuple[Tensor, ...]
    tile: int  # the columns of the widest tile that the inner loops use

    @property
    def matmuls(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if isinstance(tensor.op, Matmul)]

    @property
    def columns(self) -> int:
        return self.tensors[0].width

    @property
    def strip_width(self) -> int:
        """The narrowest strip that cuts no tile, and no columns that an op must see together."""
        row_ops = ((t.op, t) for t in self.tensors if isinstance(t.op, RowOp))
        tiles = _GELU_TILES if any(isinstance(t.op, Gelu) for t in self.tensors) else 1
        return math.lcm(
            self.tile * tiles, *(op.fusion_width(t) or self.columns for op, t in row_ops)
        )

    @property
    def strip_count(self) -> int:
        return -(-self.columns // self.strip_width)


def matmul_kernel(region: Region, table: InstructionTable, emit_ops: EmitOps) -> Kernel:
    """Return the kernel for a region of matmuls. Strips are numbered through all branches."""
    branches = _branches(region, max(table.integer_tile.panels, table.float_tile.panels) * PANEL)
    strips = sum(branch.strip_count for branch in branches)

    count = PhaseFunction("count", region)
    count.returns(
        ceil_div(count.rows, band_for_threads(count, BAND, SMALLEST_BAND, strips)) * strips
    )

    f = Task("task", region)
    band = band_for_threads(f, BAND, SMALLEST_BAND, strips)
    first = f.let("first", f.index // strips * band)
    rows = f.let("band_rows", minimum(band, f.rows - first))
    strip = f.let("strip", f.index % strips)
    first_strip, streams = 0, list[Stream]()
    for branch in branches:
        with f.when(strip < first_strip + branch.strip_count):
            start = f.let("start", (strip - first_strip) * branch.strip_width)
            _compute_strip(f, table, branch, first, rows, start, emit_ops)
            f.returns()
        for matmul in branch.matmuls:
            argument = arguments(region).index(argument_of(Matmul.operands(matmul).weights))
            task_bytes = branch.strip_width // PANEL * layout_of(matmul).panel_bytes
            streams.append(
                Stream(argument, range(first_strip, first_strip + branch.strip_count), task_bytes)
            )
        first_strip += branch.strip_count

    products = (
        max(len(branch.matmuls) * branch.strip_width for branch in branches) * BAND * F32.size
    )
    return Kernel("matmul", (Phase(count, f),), workspace=products, streams=tuple(streams))


def _branches(region: Region, tile: int) -> list[Branch]:
    ordered = sorted(clusters(region), key=lambda part: region.tensors.index(part.tensors[0]))
    return [Branch(part.tensors, tile) for part in ordered]


def _compute_strip(
    f: Task,
    table: InstructionTable,
    branch: Branch,
    first: Expr,
    rows: Expr,
    start: Expr,
    emit_ops: EmitOps,
) -> None:
    """Emit the products and the epilogue for `rows` rows from `first`, at column `start`."""
    columns = f.let("columns", minimum(branch.strip_width, branch.columns - start))
    results = {}
    for index, matmul in enumerate(branch.matmuls):
        x, weights = Matmul.operands(matmul)
        layout = layout_of(matmul)
        area = f.workspace.pointing_to(F32) + rows * (index * branch.strip_width)
        results[matmul] = f.let("products", area)
        f.call(
            product_function(table, layout, branch.strip_width, x.format),
            f.row(x, first),
            rows,
            f.address(weights).pointing_to(U8) + start // PANEL * layout.panel_bytes,
            columns,
            results[matmul],
        )
    last = branch.columns - (branch.strip_count - 1) * branch.strip_width
    # The epilogue is unrolled for a fixed width, so a narrower last strip gets a copy of it.
    for width in sorted({min(branch.strip_width, branch.columns), last}):
        with f.when(columns.equals(width)), f.loop("row", 0, rows) as row:
            values = {t: f.let("y", y + row * branch.strip_width) for t, y in results.items()}
            emit_ops(Strip(f, table.lanes, first + row, start, width, values), branch.tensors)


def layout_of(product: Tensor) -> Panels:
    """Return the layout of the weights that an op multiplies by."""
    layout = panels_of(Product.factors(product).weights)
    assert layout
    return layout


def product_function(
    table: InstructionTable, layout: Panels, stride: int, x_format: Format
) -> Function:
    """Return the inner loops that suit the formats of the activations and the weights."""
    if isinstance(x_format, BlockedInt8):
        return integer_product(table, layout, stride, x_format)
    product = widening_product if isinstance(layout.format, Grouped) else float_product
    return product(table, layout, stride)
