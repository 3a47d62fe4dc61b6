"""Reads the weights of a graph from ONNX Runtime GenAI's builder, which names them by module."""

from itertools import accumulate, pairwise

import numpy as np

from lmcast.formats import FLOATS, Array, Stored
from lmcast.sources.file import FileArray
from lmcast.sources.integers import column_order, integer_matrix, unpack_bits
from lmcast.sources.onnx.graph import Graph, Node
from lmcast.sources.onnx.mapping import GenAiMapping, renamed

ATTENTION = "GroupQueryAttention"
NORMS = ("SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization")

# These turn the builder's names into those of a Llama in `transformers`.
_RENAMES = {
    r"\.(MatMul|Add|layernorm)\.(weight|bias).*": r".\2",
    r"\.MatMulNBits\.qweight": ".weight",  # if the builder was given GPTQ or AWQ
    r"layers\.\d+\.final_norm_layernorm": "norm",
    r"\.attn\.": ".self_attn.",
}

# The fused modules that a graph or a family may have, and the parts of each.
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def read_tensors(graph: Graph, mapping: GenAiMapping, qkv_widths: list[int]) -> dict[str, Stored]:
    """Return the graph's weights, named and fused as in the family's checkpoints.

    `qkv_widths` are the widths of Q, K and V, at which a fused projection is split.
    """
    found: dict[str, Stored] = {}
    for node in graph.nodes:
        if node.op == "MatMulNBits":
            found[node.input(1)] = _quantised(graph, node)
        elif node.op == "MatMul":
            found[node.input(1)] = _floats(graph, node.input(1), transposed=True)
        elif node.op in ("Add", "CausalConvWithState", *NORMS) or _is_float_lookup(node):
            found |= {name: _floats(graph, name) for name in filter(graph.is_constant, node.inputs)}

    renames = {**_RENAMES, **mapping.renames}
    tensors = {renamed(name, renames): tensor for name, tensor in found.items()}
    return _fused(tensors) if mapping.is_fused else _unfused(graph, tensors, qkv_widths)


def module_of(constant: str) -> str:
    """Return the module that owns a weight or a bias, named as in a Llama in `transformers`."""
    return renamed(constant, _RENAMES).rpartition(".")[0]


def is_lookup(node: Node) -> bool:
    """Return whether a node looks up the embeddings of the tokens."""
    return node.op in ("Gather", "GatherBlockQuantized") and node.input(1) == "input_ids"


def _is_float_lookup(node: Node) -> bool:
    """Return whether a node looks up float embeddings.

    If its table is not a constant, it is the head's matrix in another shape.
    """
    return node.op == "Gather" and is_lookup(node)


def _floats(graph: Graph, name: str, transposed: bool = False) -> Stored:
    values = graph.weights(name)
    format = next((plain for plain in FLOATS.values() if plain.dtype == values.dtype), None)
    if format is None or not values.shape or (transposed and len(values.shape) != 2):
        graph.refuse(f"{name} is {values.dtype} of shape {list(values.shape)}")

    def fetch(rows: slice) -> Array:
        return (values[:, rows].T if transposed else values[rows]).astype(np.float32, order="C")

    return Stored(values.shape[::-1] if transposed else values.shape, fetch, format)


def _quantised(graph: Graph, node: Node) -> Stored:
    """Return the matrix of a MatMulNBits node, in a format that holds its values exactly."""
    width, count, group = (node.attributes.get(name, 0) for name in ("K", "N", "block_size"))
    bits, name = node.attributes.get("bits", 4), node.input(1)
    if bits not in (2, 4, 8) or not all(
        isinstance(n, int) and n > 0 for n in (width, count, group)
    ):
        graph.refuse(f"{node.name} has {bits} bits in groups of {group}, for {count} × {width}")
    if any(node.inputs[5:]):
        graph.refuse(f"{node.name} has a bias of its own")
    groups, order = -(-width // group), None
    if indices := node.input(4):
        order = column_order(indices, graph.constant(indices), width, group)

    def rows(index: int, length: int, are_codes: bool = True) -> Array | FileArray:
        values = graph.weights(node.input(index))
        if values.size != count * length or (values.dtype == np.uint8) != are_codes:
            graph.refuse(f"the size or type of {node.input(index)} does not suit {node.name}")
        return values.reshape(count, length)

    codes, scales = rows(1, groups * group * bits // 8), rows(2, groups, are_codes=False)
    zeros = rows(3, -(-groups * bits // 8)) if node.input(3) else None
    return integer_matrix(
        name,
        (count, width),
        bits,
        group,
        lambda r: unpack_bits(codes[r], bits),
        lambda r: scales[r].astype(np.float32),
        None if zeros is None else lambda r: unpack_bits(zeros[r], bits)[:, :groups],
        order,
    )


def _fused(tensors: dict[str, Stored]) -> dict[str, Stored]:
    for whole, parts in FUSED.items():
        for name in [name for name in tensors if f".{parts[0]}." in name]:
            names = [name.replace(parts[0], part) for part in parts]
            if all(part in tensors for part in names):
                tensors[name.replace(parts[0], whole)] = Stored.joined(
                    list(map(tensors.pop, names))
                )
    return tensors


def _unfused(graph: Graph, tensors: dict[str, Stored], qkv_widths: list[int]) -> dict[str, Stored]:
    for whole, parts in FUSED.items():
        for name in [name for name in tensors if f".{whole}." in name]:
            count = (tensor := tensors.pop(name)).shape[0]
            widths = qkv_widths if len(parts) == len(qkv_widths) else [count // 2] * 2
            if sum(widths) != count:
                graph.refuse(f"{name} has {count} rows, and its parts need {sum(widths)}")
            for part, bounds in zip(parts, pairwise([0, *accumulate(widths)]), strict=True):
                tensors[name.replace(whole, part)] = tensor.picked(np.arange(*bounds))
    return tensors
