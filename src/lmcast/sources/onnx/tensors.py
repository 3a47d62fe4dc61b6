"""The weights of a graph from the builder, which names each after its module."""

import re
from collections.abc import Mapping
from itertools import accumulate, pairwise

import numpy as np

from lmcast.formats import FLOATS, Array, Stored
from lmcast.sources.file import FileArray
from lmcast.sources.integers import integer_matrix, unpack_bits
from lmcast.sources.onnx.graph import Graph, Node

NORMS = ("SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization")

_RENAMES = {
    r"\.(MatMul|Add|layernorm)\.(weight|bias).*": r".\2",
    r"layers\.\d+\.final_norm_layernorm": "norm",
    r"\.attn\.": ".self_attn.",
}
_LFM2_RENAMES = {
    r"\.(operator|ffn)_layernorm": r".\1_norm",
    r"\.([qk])_norm": r".\1_layernorm",
    r"^model\.norm": "model.embedding_norm",
    r"\.o_proj": ".out_proj",
    r"mlp\.gate_proj": "feed_forward.w1",
    r"mlp\.up_proj": "feed_forward.w3",
    r"mlp\.down_proj": "feed_forward.w2",
}

# What one tensor may stand for. Phi-3 alone has them so in `transformers`.
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def read_tensors(graph: Graph, family: str, qkv_widths: list[int]) -> dict[str, Stored]:
    found: dict[str, Stored] = {}
    for node in graph.nodes:
        if node.op == "MatMulNBits":
            found[node.input(1)] = _quantised(graph, node)
        elif node.op == "MatMul":
            found[node.input(1)] = _floats(graph, node.input(1), transposed=True)
        elif node.op in ("Add", "CausalConvWithState", *NORMS) or _is_float_lookup(node):
            found |= {name: _floats(graph, name) for name in filter(graph.is_constant, node.inputs)}

    renames = _RENAMES | (_LFM2_RENAMES if family == "lfm2" else {})
    tensors = {_renamed(name, renames): tensor for name, tensor in found.items()}
    return _fused(tensors) if family == "phi3" else _apart(graph, tensors, qkv_widths)


def module_of(constant: str) -> str:
    """The module that owns a weight or a bias, as Llama's would be named in `transformers`."""
    return _renamed(constant, _RENAMES).rpartition(".")[0]


def _renamed(name: str, renames: Mapping[str, str]) -> str:
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def is_lookup(node: Node) -> bool:
    return node.op in ("Gather", "GatherBlockQuantized") and node.input(1) == "input_ids"


def _is_float_lookup(node: Node) -> bool:
    """If its table is no constant, that is the head's matrix in another shape."""
    return node.op == "Gather" and is_lookup(node)


def _floats(graph: Graph, name: str, transposed: bool = False) -> Stored:
    values = graph.weights(name)
    format = next((each for each in FLOATS.values() if each.dtype == values.dtype), None)
    if format is None or not values.shape or (transposed and len(values.shape) != 2):
        graph.refuse(f"{name} is {values.dtype} of shape {list(values.shape)}")

    def fetch(rows: slice) -> Array:
        return (values[:, rows].T if transposed else values[rows]).astype(np.float32, order="C")

    return Stored(values.shape[::-1] if transposed else values.shape, fetch, format)


def _quantised(graph: Graph, node: Node) -> Stored:
    width, count, group = (node.attributes.get(name, 0) for name in ("K", "N", "block_size"))
    bits, name = node.attributes.get("bits", 4), node.input(1)
    if bits not in (2, 4, 8) or not all(
        isinstance(n, int) and n > 0 for n in (width, count, group)
    ):
        graph.refuse(f"{node.name} has {bits} bits in groups of {group}, for {count} × {width}")
    if any(node.inputs[4:]):
        graph.refuse(f"{node.name} has a bias or a column order of its own")
    groups = -(-width // group)

    def rows(index: int, each: int, are_codes: bool = True) -> Array | FileArray:
        values = graph.weights(node.input(index))
        if values.size != count * each or (values.dtype == np.uint8) != are_codes:
            graph.refuse(f"the size or type of {node.input(index)} does not suit {node.name}")
        return values.reshape(count, each)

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
    )


def _fused(tensors: dict[str, Stored]) -> dict[str, Stored]:
    for whole, parts in FUSED.items():
        for name in [name for name in tensors if f".{parts[0]}." in name]:
            names = [name.replace(parts[0], part) for part in parts]
            if all(each in tensors for each in names):
                tensors[name.replace(parts[0], whole)] = Stored.joined(
                    list(map(tensors.pop, names))
                )
    return tensors


def _apart(graph: Graph, tensors: dict[str, Stored], qkv_widths: list[int]) -> dict[str, Stored]:
    for whole, parts in FUSED.items():
        for name in [name for name in tensors if f".{whole}." in name]:
            count = (tensor := tensors.pop(name)).shape[0]
            widths = qkv_widths if len(parts) == len(qkv_widths) else [count // 2] * 2
            if sum(widths) != count:
                graph.refuse(f"{name} has {count} rows, and its parts need {sum(widths)}")
            for part, bounds in zip(parts, pairwise([0, *accumulate(widths)]), strict=True):
                tensors[name.replace(whole, part)] = tensor.picked(np.arange(*bounds))
    return tensors
