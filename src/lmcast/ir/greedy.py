"""The op that picks the likeliest token on a GPU, so that a greedy step copies back no logits."""

from dataclasses import dataclass

import numpy as np

from lmcast.formats import I32, Array
from lmcast.ir.ops import RowOp, require_activations
from lmcast.ir.tensor import Tensor, Type


@dataclass(frozen=True)
class Greedy(RowOp):
    """Gives the index of a row's first highest logit, or −1 if any logit is not finite.

    It never gives one of the `excluded` tokens.
    """

    excluded: tuple[int, ...] = ()

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        (logits,) = inputs
        require_activations(logits)
        return Type(logits.shape[:1], I32)

    def evaluate(self, inputs: list[Array]) -> Array:
        (logits,) = inputs
        allowed = np.where(np.isin(np.arange(logits.shape[1]), self.excluded), -np.inf, logits)
        return np.where(np.isfinite(logits).all(axis=1), allowed.argmax(axis=1), -1)
