"""The inputs and the attention of an image tower."""

from lmcast.formats import I32, Paged, Plain
from lmcast.ir import ops
from lmcast.ir.entry_points import Entry, InputName
from lmcast.ir.leaves import Input
from lmcast.ir.paged import BLOCK_SIZE, Attention, CacheWrite
from lmcast.ir.tensor import Rows, Tensor, Type
from lmcast.nn.layers import Layers
from lmcast.nn.state import column, transient
from lmcast.nn.weights import Weights


class Tower(Layers):
    """Builds the graph of one run of an image tower.

    Each row is a patch, and each wanted row is a result, which becomes one token's embedding. The
    family's tiler supplies the inputs, under the names that are given to `column` and `rows`.
    """

    def __init__(self, weights: Weights, kv: Plain, rows: int) -> None:
        super().__init__(weights)
        self._kv, self._blocks = kv, -(-rows // BLOCK_SIZE)
        self._positions, self._lasts, self._slots = map(
            self.column, (InputName.POSITIONS, InputName.LASTS, InputName.SLOTS)
        )
        self._table = Input(
            Entry.TOWER.tensor_name(InputName.TABLE), Type((1, self._blocks), I32)
        )()

    def column(self, name: str) -> Tensor:
        """Return an input that has one integer for each patch."""
        return column(name, entry=Entry.TOWER)

    def rows(self, name: str, width: int) -> Tensor:
        """Return an input that has `width` floats for each patch."""
        return Input(Entry.TOWER.tensor_name(name), Type((Rows.ALL, width)))()

    def wanted(self, *shape: int) -> Tensor:
        """Return the input that lists, for each result, the patch or patches that it comes from."""
        return Input(Entry.TOWER.tensor_name(InputName.WANTED), Type((Rows.WANTED, *shape), I32))()

    def convolve_patches(self, name: str, side: int, width: int) -> Tensor:
        """Embed the patches with a convolution whose stride is its size, and so with a matmul."""
        shape = width, 3, side, side
        matrix = self.weights.moved(f"{name}.weight", shape, lambda w: w.reshape(width, -1))
        return ops.Matmul()(self.rows(InputName.PIXELS, matrix.width), matrix)

    def attend(
        self, name: str, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None
    ) -> Tensor:
        """Attend over the patches, and concatenate the heads.

        Keys and values are laid out as in a KV cache, so that the text model's kernel serves.
        """
        caches = []
        for part, x in {"keys": k, "values": v}.items():
            format = Paged(self._kv, transposed=part == "keys")
            cache = transient(f"{name}.{part}", x, format, self._blocks)
            caches.append(CacheWrite()(cache, x, self._positions, self._slots, self._table))
        op = Attention(q.dim(2) ** -0.5 if scale is None else scale)
        return op(q, *caches, self._lasts, self._slots, self._table).reshape(q.width)
