"""Cut a step into the pieces of its layers, for toolchains that take only small graphs."""

from dataclasses import dataclass
from typing import Literal

from lmcast.ir.graph import Graph, ancestors, computed
from lmcast.ir.ops import Add, Select
from lmcast.ir.paged import Attention, Convolve
from lmcast.ir.tensor import Rows, Tensor

Each = Literal["step", "sequence", "row"]


@dataclass(frozen=True)
class Piece:
    name: str
    tensors: list[Tensor]
    each: Each = "step"  # for what it runs once


def last_mixed(graph: Graph) -> Tensor | None:
    """The residual stream once the last mixer's result is in it. Rows never meet after that."""
    mixers = [t for t in graph.tensors if isinstance(t.op, Attention | Convolve)]
    after, streams = set(mixers[-1:]), set(graph.marks.values())
    for tensor in graph.tensors:
        if any(x in after for x in tensor.inputs):
            if isinstance(tensor.op, Add) and any(x.origin in streams for x in tensor.inputs):
                return tensor
            after.add(tensor)
    return None


def split(graph: Graph, is_chunk: bool) -> list[Piece]:
    """The embedding goes with the first layer, and the head with the last."""
    last, kinds = len(graph.marks) - 2, list[object]()
    layers: list[list[Tensor]] = [[] for _ in range(last + 1)]
    final: list[Tensor] = []
    for tensor in computed(graph.tensors):
        is_final = is_chunk and tensor.rows is Rows.WANTED and tensor.op != Select()
        (final if is_final else layers[min(max(graph.layers[tensor], 0), last)]).append(tensor)

    pieces = []
    for index, tensors in enumerate(layers):
        attention = next((t for t in tensors if isinstance(t.op, Attention)), None)
        if attention is None:
            has_state = any(isinstance(tensor.op, Convolve) for tensor in tensors)
            pieces.append(Piece(f"layer{index}" + "_conv" * has_state, tensors))
            continue
        kind = attention.op, *(x.type for x in attention.inputs)
        kinds += [kind] * (kind not in kinds)
        before = ancestors(attention.inputs, set(tensors))
        pieces += [
            Piece(f"layer{index}_pre", [t for t in tensors if t in before]),
            Piece(f"attention{kinds.index(kind) or ''}", [attention], "sequence"),
            Piece(f"layer{index}_post", [t for t in tensors if t not in {*before, attention}]),
        ]
    return [piece for piece in (*pieces, Piece("final", final, "row")) if piece.tensors]
