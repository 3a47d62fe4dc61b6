"""Hands a checkpoint's tensors to a model, and sees that the two agree in every name and shape."""

import re
from collections.abc import Mapping

import numpy as np

from lmcast.errors import SourceError
from lmcast.ir.leaves import Constant, slabs
from lmcast.ir.tensor import Tensor, Type
from lmcast.sources import StoredTensor

# Older checkpoints saved RoPE's frequencies. `transformers` ignores them, and follows the config.
_DERIVED = "rotary_emb.inv_freq"


class Weights:
    def __init__(self, stored: Mapping[str, StoredTensor]) -> None:
        self._stored = stored
        self._taken: dict[str, Tensor] = {}

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._stored:
            raise SourceError(f"the checkpoint has no tensor {name}, which its config calls for")
        stored = self._stored[name]
        if stored.shape != shape:
            raise SourceError(
                f"{name} has the shape {list(stored.shape)}, but the config calls for {list(shape)}"
            )
        return self._taken.setdefault(name, Constant(name, Type(shape), stored.read)())

    def take_pair(self, first: str, second: str, *shape: int, tied: bool) -> tuple[Tensor, Tensor]:
        """Two tensors that may be one. As in `transformers`, tied ones that differ stay apart."""
        present = [name for name in (first, second) if name in self._stored]
        if tied and len(present) == 1:
            first = second = present[0]
        a, b = self.take(first, *shape), self.take(second, *shape)
        if tied and a is not b:
            one, other = self._stored[first], self._stored[second]
            if all(np.array_equal(one.read(rows), other.read(rows)) for rows in slabs(a)):
                return a, a
        return a, b

    def check_layer_count(self, expected: int) -> None:
        layers = {
            found[1] for name in self._stored if (found := re.search(r"layers\.(\d+)\.", name))
        }
        if len(layers) != expected:
            raise SourceError(
                f"config.json has num_hidden_layers = {expected}, "
                f"but the checkpoint holds the tensors of {len(layers)} layers"
            )

    def check_all_used(self) -> None:
        left = sorted(n for n in self._stored if n not in self._taken and not n.endswith(_DERIVED))
        if left:
            more = f" and {len(left) - 1} more" if len(left) > 1 else ""
            raise SourceError(
                f"the checkpoint has tensors that its config does not use: {left[0]}{more}"
            )
