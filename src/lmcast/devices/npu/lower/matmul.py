"""Each tile keeps its sums, while activations and weights stream through two buffers each."""

from itertools import cycle

from lmcast.devices.npu.constants import Packing
from lmcast.devices.npu.costs import rounded
from lmcast.devices.npu.isa import BLOCK, Narrow
from lmcast.devices.npu.lower.tiling import Tiling
from lmcast.devices.npu.memory import LASTING_TAG, Area, Box
from lmcast.devices.npu.precision import Narrowing, packing_of
from lmcast.devices.npu.stream import Pattern, Stream
from lmcast.ir.graph import Region
from lmcast.ir.ops import Matmul
from lmcast.ir.tensor import Tensor

# The weights' ring holds at least this many blocks: one in use, one arriving, and one to spare.
_BLOCKS = 3


class Operands:
    """What the matmuls of a kernel read."""

    def __init__(self, stream: Stream, kernel: Region) -> None:
        self.x = kernel.tensors[0].inputs[0]
        assert isinstance(self.x.op, Narrowing)
        self.type: Narrow = self.x.op.type
        matmuls = (tensor for tensor in kernel.tensors if tensor.op == Matmul())
        self.packings: dict[Tensor, Packing] = {
            m: packing_of(stream.chip, m.inputs[1]) for m in matmuls
        }
        self.unit = max(BLOCK, *(packing.group for packing in self.packings.values()))
        self.depth = rounded(self.x.width, self.unit)
        self.block = stream.weights.size // _BLOCKS

    def weights(self, depth: int) -> int:
        """The most bytes of one output."""
        return max(packing.widened(depth) for packing in self.packings.values())

    def most_fetched(self, outputs: int, step: int) -> int:
        """The depth of the largest block for so many outputs, in whole steps."""
        return self.block // (outputs * self.weights(step)) * step


class Products(Operands):
    def __init__(self, stream: Stream, kernel: Region, tiling: Tiling) -> None:
        super().__init__(stream, kernel)
        self._stream, self._tiling = stream, tiling
        sizes = (
            tiling.rows * self.type.size(tiling.depth),
            tiling.columns * self.weights(tiling.depth),
        )
        self._buffers = cycle([[stream.take(size) for size in sizes] for _ in range(2)])

    def compute(self, matmul: Tensor, sums: Box, row: int, column: int) -> None:
        stream, t, packing, matrix = (
            self._stream,
            self._tiling,
            self.packings[matmul],
            matmul.inputs[1],
        )
        pitch, x = packing.stored(matrix.width), stream.homes.area(self.x)
        whole = Area(
            stream.homes.region(matrix), packing.start, pitch, matmul.width, pitch, LASTING_TAG
        )
        outputs = min(t.across * t.columns, matmul.width)
        fetched = max(t.depth, self.most_fetched(outputs, t.depth))
        for start in range(0, self.depth, fetched):
            block = stream.fetch_weights(whole, packing, column, outputs, start, fetched)
            for k in range(start, min(start + fetched, self.depth), t.depth):
                depth, (rows, weights) = min(t.depth, self.depth - k), next(self._buffers)
                down = Pattern(t.down, t.across, t.rows, self.type.size(depth), down_rows=t.rows)
                across = Pattern(
                    t.down, t.across, t.columns, packing.widened(depth), across_rows=t.columns
                )
                stream.load(x, row, self.type.size(k), down, rows)
                stream.load(block, 0, packing.widened(k - start), across, weights)
                stream.multiply(
                    (t.rows, t.columns, depth), (rows, self.type), (weights, packing), sums, k > 0
                )
