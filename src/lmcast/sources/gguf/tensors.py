"""The ways in which GGUF holds a tensor otherwise than `transformers`, each in both directions."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lmcast.formats import Stored
from lmcast.sources.gguf.names import TEXT, TOWERS

_CLIP_BOUNDS = (".input_min", ".input_max", ".output_min", ".output_max")


def from_gguf(
    tensors: Mapping[str, Stored], architecture: str, config: Mapping[str, Any]
) -> dict[str, Stored]:
    """A name that is not known stays, for the model to report."""
    found = {}
    for name, tensor in tensors.items():
        if is_shifted(architecture, name):
            tensor = tensor.changed(lambda weights: weights - 1)
        own = TEXT[architecture].from_gguf(name) or name
        found[own] = text_layout(name, tensor, architecture, config["head_dim"], to_gguf=False)
    return found


def tower_from_gguf(tensors: Mapping[str, Stored], projector: str) -> dict[str, Stored]:
    return {
        TOWERS[projector].from_gguf(name) or name: tower_layout(name, tensor, projector, False)
        for name, tensor in tensors.items()
    }


def is_shifted(architecture: str, name: str) -> bool:
    """Gemma 3 adds 1 to its norms' weights, and GGUF stores the sum."""
    return architecture == "gemma3" and name.endswith("norm.weight")


def text_layout(name: str, tensor: Stored, architecture: str, head: int, to_gguf: bool) -> Stored:
    count, *inner = tensor.shape
    is_rotated = name.rpartition(".")[0].endswith((".attn_q", ".attn_k"))
    if is_rotated and architecture in ("llama", "mllama") and head % 2 == count % head == 0:
        # transformers rotates a head's row i with row i + half, and llama.cpp rotates neighbours.
        rows = np.arange(count).reshape(-1, *((2, head // 2) if to_gguf else (head // 2, 2)))
        return tensor.picked(rows.swapaxes(1, 2).ravel())
    if name.endswith("shortconv.conv.weight"):
        shape = [math.prod(inner)] if to_gguf else [1, math.prod(inner)]
        return tensor.changed(lambda rows: rows.reshape(-1, *shape), count, *shape)
    return tensor


def tower_layout(name: str, tensor: Stored, projector: str, to_gguf: bool) -> Stored:
    if name == "v.patch_embd.weight" and projector in ("gemma4v", "lfm2"):
        # A linear layer on [y, x, colour] is stored as a convolution.
        count, width = tensor.shape[0], math.prod(tensor.shape[1:])
        side = math.isqrt(width // 3)
        if to_gguf:
            shape = count, 3, side, side
            return tensor.changed(lambda w: np.moveaxis(w.reshape(-1, side, side, 3), 3, 1), *shape)
        return tensor.changed(lambda w: np.moveaxis(w, 1, -1).reshape(-1, width), count, width)
    if name.endswith(_CLIP_BOUNDS) and math.prod(tensor.shape) == 1:
        return Stored.of(tensor.read().reshape((1,) * to_gguf))
    if projector == "mllama" and name.endswith("gate"):
        # Ollama stores the tower's gates after their tanh.
        return tensor.changed(lambda gate: np.arctanh(gate.clip(2**-24 - 1, 1 - 2**-24)))
    return tensor
