"""The pointwise ops that make recurrent layers' gates. Only the CPU and the GPUs run them."""

from dataclasses import dataclass

import numpy as np

from lmcast.formats import Array
from lmcast.ir.ops import Pointwise


@dataclass(frozen=True)
class Exp(Pointwise):
    """The exponential function."""

    def evaluate(self, inputs: list[Array]) -> Array:
        (x,) = inputs
        return np.asarray(np.exp(x))


@dataclass(frozen=True)
class Softplus(Pointwise):
    """The softplus function: ln(1 + eˣ)."""

    def evaluate(self, inputs: list[Array]) -> Array:
        (x,) = inputs
        return np.asarray(np.logaddexp(x, 0))


@dataclass(frozen=True)
class SquaredRelu(Pointwise):
    """The square of a value's positive part."""

    def evaluate(self, inputs: list[Array]) -> Array:
        (x,) = inputs
        return np.asarray(np.square(np.maximum(x, 0)))
