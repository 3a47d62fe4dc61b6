"""Undoes the variations in layout that llama.cpp accepts in a file of any architecture."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from lmcast.families.gguf.keys import TextKeys
from lmcast.families.gguf.tensor_names import Names
from lmcast.formats import Stored
from lmcast.sources.gguf.file import File

_PARTS = "attn_q", "attn_k", "attn_v"


def with_scales_folded(file: File, names: Names) -> File:
    """Multiply each matrix by any tensor `scale` beside it, as NVFP4 and FP8 files have them.

    A scale that the family has a name for is part of its model, and stays. An `input_scale` says
    how activations would be rounded, which lmcast does in its own way.
    """
    tensors = {n: tensor for n, tensor in file.tensors.items() if not n.endswith(".input_scale")}
    for name in file.tensors:
        matrix = tensors.get(weight := name.removesuffix(".scale") + ".weight")
        if not (name.endswith(".scale") and matrix and len(matrix.shape) > 1) or names.lists(name):
            continue
        flat, scales = matrix.flat or matrix, tensors.pop(name).read().ravel()
        if len(scales) not in (1, matrix.shape[0], flat.shape[0]):
            file.fail(f"{name} has {len(scales)} numbers, which does not suit {weight}")
        scaled = flat.scaled(np.repeat(scales, flat.shape[0] // len(scales)))
        tensors[weight] = Stored.stack(scaled, matrix.shape[0]) if matrix.flat else scaled
    return replace(file, tensors=tensors)


def with_qkv_as_in_family(file: File, names: Names) -> File:
    """Cut each attention layer's `attn_qkv` apart, or join its parts if the family has it whole."""
    keys, tensors = TextKeys(file), dict(file.tensors)
    is_fused = names.to_gguf("model.layers.0.self_attn.qkv_proj.weight") is not None
    for layer in (i for i in range(keys.layers) if f"blk.{i}.attn_output.weight" in tensors):
        for kind in ("weight", "bias"):
            whole, *parts = (f"blk.{layer}.{name}.{kind}" for name in ("attn_qkv", *_PARTS))
            if is_fused and whole not in tensors and all(part in tensors for part in parts):
                if len({tensors[part].shape[1:] for part in parts}) == 1:
                    tensors[whole] = Stored.joined([tensors.pop(part) for part in parts])
            elif whole in tensors and not is_fused:
                norm = tensors.get(f"blk.{layer}.attn_k_norm.weight")  # layers may differ in size
                heads = keys.by_layer("attention.head_count_kv", keys.heads)[layer]
                rows = heads * (norm.shape[0] if norm else keys.head_size)
                tensors |= cut(file, whole, parts[0], dict.fromkeys(parts[1:], rows))
                del tensors[whole]
    return replace(file, tensors=tensors)


def cut(file: File, name: str, first: str, others: Mapping[str, int]) -> dict[str, Stored]:
    """Return the parts of a tensor. The `others` have so many rows, and the `first` the rest."""
    tensor = file.tensors[name]
    counts = {first: tensor.shape[0] - sum(others.values()), **others}
    for part in (part for part, rows in counts.items() if rows <= 0):
        file.fail(f"the sizes leave no rows of {name} for {part}")
    bounds = pairwise([0, *accumulate(counts.values())])
    return {part: tensor.sliced(range(*ends)) for part, ends in zip(counts, bounds, strict=True)}
