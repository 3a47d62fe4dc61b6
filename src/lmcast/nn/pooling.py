"""Turns the last layer's rows into one vector for each text, or one score for each pair."""

import math
from collections.abc import Callable

import numpy as np

from lmcast.bundle.pooling import DenseActivation, Pooling
from lmcast.errors import SourceError
from lmcast.formats import F32, Paged
from lmcast.ir import ops
from lmcast.ir.attention import MeanOfRows
from lmcast.ir.entry_points import InputName
from lmcast.ir.tensor import Op, Tensor
from lmcast.nn.layers import vector
from lmcast.nn.network import Network
from lmcast.nn.state import column
from lmcast.nn.weights import kept_float

# The output head's rows for a reranker's `answers`, or else a decoder's classifier.
SCORE = "score.weight"

ACTIVATIONS: dict[DenseActivation, Op] = {
    "identity": ops.Scale(1.0),
    "tanh": ops.SoftCap(1.0),
    "gelu": ops.Gelu(),
    "silu": ops.Silu(),
}

# PyTorch divides a vector by its length, or by this if that is less.
_LEAST_LENGTH = 1e-12


def pooled(
    net: Network, x: Tensor, pooling: Pooling, classifier: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return the vector or the score of each wanted row's text.

    `classifier` is the family's, which takes the row that the filler picks for a text.
    """
    y = _mean(net, x) if pooling.mode == "mean" else ops.Select()(x, net.wanted)
    if pooling.mode is None or pooling.answers:
        return classifier(y)
    for index, layer in enumerate(pooling.dense):
        y = net.exact_linear(f"dense.{index}", y, layer.width, layer.has_bias)
        y = ACTIVATIONS[layer.activation](y)
    if pooling.task == "rerank" and y.width != 1:
        raise SourceError(f"a reranker gives one score, but this one's last layer gives {y.width}")
    if not pooling.normalises:
        return ops.Scale(1.0)(y)  # an output cannot be a layer's result too
    weight = vector("normalise", np.full(y.width, y.width**-0.5))
    return ops.RmsNorm(_LEAST_LENGTH**2 / y.width)(y, weight)


def decoder_score(net: Network, x: Tensor, answers: int, cap: float | None) -> Tensor:
    """Return a decoder's score: its classifier's, or that of one answer against any other."""
    rows = net.weights.split(SCORE, [1] * max(1, answers), x.width)
    scores = [ops.Matmul()(x, kept_float(row)) for row in rows]
    first, *other = (ops.SoftCap(cap)(score) if cap and answers else score for score in scores)
    return ops.Add()(first, ops.Scale(-1.0)(*other)) if other else first


def _mean(net: Network, x: Tensor) -> Tensor:
    """Return the mean of a text's rows, as attention that weighs all positions alike."""
    size, addresses = math.gcd(x.width, 64), net.addresses
    heads, tables = x.reshape(x.width // size, size), addresses.whole_sequences()
    keys = addresses.write("pooling.keys", heads, Paged(F32, transposed=True), tables)
    values = addresses.write("pooling.values", heads, Paged(F32), tables)
    columns = column(InputName.POOLED_FROM), addresses.positions, addresses.slots
    queries, *where = (ops.Select()(rows, net.wanted) for rows in (x, *columns))
    queries = queries.reshape(x.width // size, size)
    return MeanOfRows()(queries, keys, values, *where, tables).reshape(x.width)
