"""The layers from which families are built. Each takes the name of its module in the checkpoint."""

from dataclasses import dataclass

from lmcast.formats import I32, Plain
from lmcast.ir import ops
from lmcast.ir.leaves import Constant, Input, State
from lmcast.ir.tensor import Op, Rows, Tensor, Type
from lmcast.models.rope import RopeConfig
from lmcast.models.weights import Weights


@dataclass(frozen=True)
class Paging:
    """The KV pool: room for `sequences` of `context` positions each."""

    format: Plain
    context: int
    sequences: int
    cells: int = 32  # positions in a block: two of the widest vectors, or a cache line of float16

    @property
    def table_length(self) -> int:
        return -(-self.context // self.cells)

    @property
    def blocks(self) -> int:
        return self.sequences * self.table_length


class Network:
    """A step's table of rows, and the layers that can be applied to them."""

    def __init__(self, weights: Weights, paging: Paging) -> None:
        self.weights, self.paging = weights, paging
        self.tokens = Input("tokens", Type((Rows.ALL,), I32))()
        self.positions = Input("positions", Type((Rows.ALL,), I32))()
        self.slots = Input("slots", Type((Rows.ALL,), I32))()
        self.wanted = Input("wanted", Type((Rows.WANTED,), I32))()
        self.tables = Input("tables", Type((paging.sequences, paging.table_length), I32))()

    def embed(self, table: Tensor) -> Tensor:
        return ops.Embed()(table, self.tokens)

    def logits(self, x: Tensor, head: Tensor) -> Tensor:
        return ops.Matmul()(ops.Select()(x, self.wanted), head)

    def linear(self, name: str, x: Tensor, width: int, bias: bool) -> Tensor:
        y = ops.Matmul()(x, self.weights.take(f"{name}.weight", width, x.width))
        return ops.Add()(y, self.weights.take(f"{name}.bias", width)) if bias else y

    def rms_norm(self, name: str, x: Tensor, eps: float) -> Tensor:
        return ops.RmsNorm(eps)(x, self.weights.take(f"{name}.weight", x.dim(-1)))

    def gated_mlp(self, name: str, x: Tensor, width: int, activation: Op, bias: bool) -> Tensor:
        gate = self.linear(f"{name}.gate_proj", x, width, bias)
        up = self.linear(f"{name}.up_proj", x, width, bias)
        return self.linear(f"{name}.down_proj", ops.Mul()(activation(gate), up), x.width, bias)

    def angles(self, name: str, rope: RopeConfig, head_size: int) -> Tensor:
        values = rope.frequencies(head_size)
        frequencies = Constant(f"{name}.frequencies", Type(values.shape), values.__getitem__)()
        return ops.Angles()(self.positions, frequencies)

    def heads(self, name: str, x: Tensor, count: int, size: int, bias: bool) -> Tensor:
        return self.linear(name, x, count * size, bias).reshape(count, size)

    def attend(self, name: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Causal attention over a cache that this layer declares. The heads come back joined."""
        paging, heads, size = self.paging, k.dim(1), k.dim(2)
        keys = State(
            f"{name}.keys", Type((paging.blocks, heads, size, paging.cells), paging.format)
        )
        values = State(
            f"{name}.values", Type((paging.blocks, heads, paging.cells, size), paging.format)
        )
        where = self.positions, self.slots, self.tables
        k = ops.CacheWrite(transposed=True)(keys(), k, *where)
        v = ops.CacheWrite(transposed=False)(values(), v, *where)
        return ops.Attention(scale=size**-0.5)(q, k, v, *where).reshape(q.width)
