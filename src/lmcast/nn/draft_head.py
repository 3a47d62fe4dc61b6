"""The draft head of a model that was trained for multi-token prediction (MTP).

It is one more layer, with a KV cache of its own. Its row at position p takes the model's last
hidden state there and the token at p + 1, and predicts the token at p + 2. It shares the model's
embedding table and output head.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lmcast.ir import ops
from lmcast.ir.attention import JoinHeads
from lmcast.ir.entry_points import Entry, InputName, OutputName
from lmcast.ir.graph import Graph
from lmcast.ir.leaves import Input, constant_of
from lmcast.ir.tensor import Rows, Tensor, Type
from lmcast.nn.network import Network
from lmcast.nn.state import column

# The names of all the head's tensors begin with this.
PREFIX = "mtp."

# The matrix that joins a hidden state and an embedding. A checkpoint without it has no head.
PROJECTION = f"{PREFIX}fc"


@dataclass(frozen=True)
class DraftHead:
    """The parts of a text model from which its draft head is built."""

    table: Tensor
    output_head: Tensor
    last_norm: Tensor  # the result of the model's own, which is an `RmsNorm`
    norm: Callable[[str, Tensor], Tensor]  # the family's RMS norm, given a module's name
    layer: Callable[[str, Tensor], Tensor]  # a layer with attention, given its name

    def graph(self, net: Network) -> Graph:
        """Return the head's graph. It shares the step's tokens, addresses and wanted rows."""
        width, last_norm = self.table.width, self.last_norm.op
        weight = ops.RmsNorm.operands(self.last_norm).weight
        values = constant_of(weight).stored.read

        # A row is the last layer's result, or else the head's own, which is normalised already.
        rows = Input(Entry.DRAFT.tensor_name(InputName.EMBEDDINGS), Type((Rows.ALL, width)))()
        normalised = last_norm(rows, net.weights.derive(f"{PREFIX}model_norm", (width,), values))
        hidden = ops.Choose()(column(InputName.GIVEN, entry=Entry.DRAFT), normalised, rows)
        parts = (
            self.norm(f"{PREFIX}pre_fc_norm_embedding", net.embed(self.table)).reshape(1, width),
            self.norm(f"{PREFIX}pre_fc_norm_hidden", hidden).reshape(1, width),
        )
        x = net.linear(PROJECTION, JoinHeads(width)(*parts).reshape(2 * width), width)
        result = self.norm(f"{PREFIX}norm", self.layer(f"{PREFIX}layers.0", x))

        # Quantising may scale the output head's columns, and divide the last norm's weights by as
        # much. So the result is divided by those weights as they are now, and multiplied by them
        # as they will be.
        inverses = net.weights.derive(
            f"{PREFIX}model_norm.inverse",
            (width,),
            lambda: np.divide(1, v := values(), out=np.zeros_like(v), where=abs(v) > 1e-20),
        )
        rescaled = ops.Mul()(ops.Mul()(result, inverses), weight)
        outputs = {
            OutputName.DRAFT_LOGITS: net.logits(rescaled, self.output_head),
            OutputName.DRAFT_HIDDEN: ops.Select()(result, net.wanted),
        }
        return Graph({Entry.DRAFT.tensor_name(name): y for name, y in outputs.items()})
