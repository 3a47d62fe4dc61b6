"""Cuts a step into small programs, layer by layer, for toolchains that take only small graphs."""

from dataclasses import dataclass
from typing import Literal

from lmcast.ir.graph import Graph, ancestors, computed
from lmcast.ir.ops import Add, Select
from lmcast.ir.paged import Attention, Convolve, PartialAttention, reads_state
from lmcast.ir.tensor import Op, Rows, Tensor, rule_for

# How often a program runs: once in a step, once for each sequence, or once for each wanted row.
RunsPer = Literal["step", "sequence", "row"]

# A layer with no attention is named after its op on state: by the name here, or else by its label.
_SHORT_NAMES: dict[type[Op], str] = {Convolve: "conv"}


@dataclass(frozen=True)
class SplitProgram:
    """The ops of one program of a split step, such as `layer3_pre` or `attention`."""

    name: str
    tensors: list[Tensor]
    each: RunsPer = "step"


def residual_after_last_mixer(graph: Graph) -> Tensor | None:
    """Return the residual stream just after the last op that reads state is added to it.

    From there on, no row affects another. The result is None if there is no such point.
    """
    mixers = [tensor for tensor in graph.tensors if reads_state(tensor)]
    after, streams = set(mixers[-1:]), set(graph.marks.values())
    for tensor in graph.tensors:
        if any(x in after for x in tensor.inputs):
            if isinstance(tensor.op, Add) and any(x.origin in streams for x in tensor.inputs):
                return tensor
            after.add(tensor)
    return None


def split(graph: Graph, is_chunk: bool) -> list[SplitProgram]:
    """Return the programs of a step in order, for a chunk of rows or else for one row.

    A layer with attention gives three: the attention, what comes before it and what comes after.
    The embedding goes with the first layer. For one row the head goes with the last layer, and for
    a chunk the ops on the wanted rows are a program of their own.
    """
    last = len(graph.marks) - 2
    layers: list[list[Tensor]] = [[] for _ in range(last + 1)]
    final: list[Tensor] = []
    for tensor in computed(graph.tensors):
        is_final = is_chunk and tensor.rows is Rows.WANTED and tensor.op != Select()
        (final if is_final else layers[min(max(graph.layers[tensor], 0), last)]).append(tensor)

    programs = []
    kinds: dict[object, int] = {}  # attentions of one kind get one name, and so share a program
    for index, tensors in enumerate(layers):
        attention = next((t for t in tensors if isinstance(t.op, Attention)), None)
        if attention is None:
            programs.append(SplitProgram(f"layer{index}{_suffix(tensors)}", tensors))
            continue
        kind = kinds.setdefault((attention.op, *(x.type for x in attention.inputs)), len(kinds))
        before = ancestors(attention.inputs, set(tensors))
        # Only the host knows how many of a sequence's positions a rank holds, so one size serves.
        each: RunsPer = "step" if isinstance(attention.op, PartialAttention) else "sequence"
        programs += [
            SplitProgram(f"layer{index}_pre", [t for t in tensors if t in before]),
            SplitProgram(f"attention{kind or ''}", [attention], each),
            SplitProgram(
                f"layer{index}_post", [t for t in tensors if t not in {*before, attention}]
            ),
        ]
    return [
        program for program in (*programs, SplitProgram("final", final, "row")) if program.tensors
    ]


def _suffix(layer: list[Tensor]) -> str:
    """Return a suffix such as "_conv", which names a layer's op on state if it has one."""
    op = next((tensor.op for tensor in layer if reads_state(tensor)), None)
    return f"_{rule_for(op, _SHORT_NAMES) or op.label}" if op else ""
