"""Changes to a tensor's values or layout between `transformers` and GGUF."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmcast.families.gguf.keys import Values
from lmcast.families.gguf.tensor_names import Names
from lmcast.formats import Stored
from lmcast.nn.config import Config


def _unchanged(tensor: Stored, config: object) -> Stored:
    return tensor


@dataclass(frozen=True)
class Transform:
    """A difference between how GGUF and `transformers` store some tensors, and its conversions.

    `read` takes the file's tensor and the config's fields, and `write` takes the checkpoint's
    tensor and the validated config. Either one may be left out.
    """

    pattern: str  # a regular expression, which is searched for in the tensor's GGUF name
    read: Callable[[Stored, Values], Stored] = _unchanged
    write: Callable[[Stored, Any], Stored] = _unchanged

    # Whether the family's build function makes the same change as `write` when it takes the tensor.
    # Calibrated values come out of the graph, so the export must not change those a second time.
    is_in_graph: bool = False

    def applies_to(self, name: str) -> bool:
        return bool(re.search(self.pattern, name))


def tensors_from_gguf(
    tensors: Mapping[str, Stored], names: Names, transforms: Sequence[Transform], fields: Values
) -> dict[str, Stored]:
    """Return a file's tensors as `transformers` has them.

    A name that is not known is kept, so that building the model reports the tensor as unused.
    """
    found = {}
    for name, tensor in tensors.items():
        for transform in reversed(transforms):
            if transform.applies_to(name):
                tensor = transform.read(tensor, fields)
        found[names.from_gguf(name) or name] = tensor
    return found


def tensor_to_gguf(
    name: str, tensor: Stored, transforms: Sequence[Transform], config: object
) -> Stored:
    """Return a checkpoint's tensor as GGUF stores it under `name`."""
    for transform in transforms:
        if transform.applies_to(name):
            tensor = transform.write(tensor, config)
    return tensor


def norm_offset(pattern: str) -> Transform:
    """Return the transform of norms that multiply by 1 plus their weights. GGUF stores that sum."""
    return Transform(
        pattern,
        read=lambda norm, fields: norm.changed(lambda weights: weights - 1),
        write=lambda norm, config: norm.changed(lambda weights: weights + 1),
        is_in_graph=True,
    )


def _transpose_heads(tensor: Stored, head_size: int, first_axis: int) -> Stored:
    """Permute each head's rows: reshape them to [first_axis, rest], and transpose that."""
    rows = tensor.shape[0]
    if head_size % 2 or rows % head_size:
        return tensor  # building the model refuses it, with a better message
    grids = np.arange(rows).reshape(-1, first_axis, head_size // first_axis)
    return tensor.picked(grids.swapaxes(1, 2).ravel())


def _separate_pairs(tensor: Stored, fields: Values) -> Stored:
    return _transpose_heads(tensor, fields["head_dim"], fields["head_dim"] // 2)


def interleaved(tensor: Stored, head_size: int) -> Stored:
    """Return a checkpoint's Q or K with the two rows of each of RoPE's pairs side by side."""
    return _transpose_heads(tensor, head_size, 2)


def _interleave_pairs(tensor: Stored, config: Config) -> Stored:
    return interleaved(tensor, config.heads(0)[2])


# In `transformers`, RoPE pairs a head's value i with its value i + half. For some architectures
# llama.cpp pairs neighbours instead, so its converter permutes the rows of Q and K.
INTERLEAVED_ROPE = Transform(r"\.attn_[qk]\.[^.]*$", _separate_pairs, _interleave_pairs)


def _convolution_to_linear(tensor: Stored, fields: Values) -> Stored:
    rows, width = tensor.shape[0], math.prod(tensor.shape[1:])
    return tensor.changed(lambda w: np.moveaxis(w, 1, -1).reshape(-1, width), rows, width)


def _linear_to_convolution(tensor: Stored, config: object) -> Stored:
    side = math.isqrt(math.prod(tensor.shape[1:]) // 3)
    shape = tensor.shape[0], 3, side, side
    return tensor.changed(lambda w: np.moveaxis(w.reshape(-1, side, side, 3), 3, 1), *shape)


# For a tower that embeds patches with a linear layer on [y, x, colour]. GGUF stores the layer as a
# convolution on [colour, y, x].
PATCHES_AS_CONVOLUTION = Transform(
    r"^v\.patch_embd\.weight$", _convolution_to_linear, _linear_to_convolution
)
