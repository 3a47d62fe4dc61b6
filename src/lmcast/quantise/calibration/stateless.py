"""Rewrites the text model to run with no state, on one whole sequence at a time.

Row i is then position i, so an op that read state reads the earlier rows directly. That makes it
quick in NumPy, and gives it a gradient.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmcast.errors import UsageError
from lmcast.formats import Array, Stored
from lmcast.ir.attention import LatentAttention, SinkAttention
from lmcast.ir.graph import Graph
from lmcast.ir.leaves import Input, constant
from lmcast.ir.ops import Choose, ChooseOperands, GatherOperands, Reorder, Select
from lmcast.ir.paged import (
    Attention,
    CacheWrite,
    CacheWriteOperands,
    Convolve,
    ConvolveOperands,
    StateOp,
)
from lmcast.ir.recurrent import RecurrentConvolve, RecurrentConvolveOperands, Scan, ScanOperands
from lmcast.ir.tensor import Op, Tensor, Type, rule_for
from lmcast.quantise.calibration.scans import StatelessScan
from lmcast.quantise.calibration.stateless_op import StatelessOp

# This many rows attend at once. Each such block skips the positions after it.
_BLOCK = 128

# No score is lower than this below its row's highest, because subnormal weights are slow.
_FLOOR = -50


def stateless(graph: Graph) -> Graph:
    """Return a step's graph with no state, and with every row wanted.

    Raise UsageError if it has an op on state for which there is no rule.
    """

    def rule(tensor: Tensor, inputs: tuple[Tensor, ...]) -> Tensor | None:
        if replacement := rule_for(tensor.op, _RULES):
            return replacement(tensor.op, inputs)
        if isinstance(tensor.op, StateOp):
            raise cannot_calibrate(tensor.op)
        return None

    return graph.rewrite(rule)


def cannot_calibrate(op: Op) -> UsageError:
    """Return the error for a model that has an op which calibration has no rule for."""
    return UsageError(
        f"--calibrate and --size cannot measure a model that has the op {op.label}; "
        "leave them out, and choose its formats with --quant or a recipe"
    )


def _attention(op: Attention, inputs: tuple[Tensor, ...]) -> Tensor:
    given, sinks = op.named(inputs), inputs[:1] if isinstance(op, SinkAttention) else ()
    return StatelessAttention(op.scale, op.window)(given.queries, given.keys, given.values, *sinks)


def _latent_attention(op: LatentAttention, inputs: tuple[Tensor, ...]) -> Tensor:
    """Attend with whole keys for values, and then keep the part of each head that is a value."""
    whole = _attention(op, inputs)
    columns = np.arange(whole.width).reshape(whole.dim(1), -1)[:, : op.value_size]
    order = constant("values", Stored.of(columns.ravel()))
    return Reorder()(whole.reshape(whole.width), order).reshape(*columns.shape)


def _convolution(op: Convolve, inputs: tuple[Tensor, ...]) -> Tensor:
    given = ConvolveOperands.of(inputs)
    return StatelessConvolve()(given.history, *given.taps)


def _recurrent_convolution(op: RecurrentConvolve, inputs: tuple[Tensor, ...]) -> Tensor:
    given = RecurrentConvolveOperands.of(inputs)
    return StatelessConvolve()(given.x, *given.taps)


def _scan(op: Scan, inputs: tuple[Tensor, ...]) -> Tensor:
    _, queries, keys, values, decays, strengths, *_ = ScanOperands(*inputs)
    return StatelessScan(op.is_delta)(queries, keys, values, decays, strengths)


def _token_embeddings(op: Choose, inputs: tuple[Tensor, ...]) -> Tensor | None:
    """Drop the choice between a token's embedding and a given one, since none is given."""
    embedded, *_, given = ChooseOperands.of(inputs).options
    return embedded if isinstance(given.op, Input) else None


# What takes the place of an op, given its rewritten inputs. A write to state becomes the rows that
# it stores, so the ops that read the state get those.
_RULES: dict[type[Op], Callable[[Any, tuple[Tensor, ...]], Tensor | None]] = {
    CacheWrite: lambda op, inputs: CacheWriteOperands(*inputs).x,
    Attention: _attention,
    LatentAttention: _latent_attention,
    Convolve: _convolution,
    RecurrentConvolve: _recurrent_convolution,
    Scan: _scan,
    Select: lambda op, inputs: GatherOperands(*inputs).table,
    Choose: _token_embeddings,
}


@dataclass(frozen=True)
class StatelessAttention(StatelessOp):
    """Causal attention on the queries, keys and values of one whole sequence, with any sinks."""

    scale: float
    window: int | None

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        queries, *_ = inputs
        return queries.type

    def evaluate(self, inputs: list[Array]) -> Array:
        queries, keys, values, *sinks = inputs
        result = np.empty(queries.shape, np.float32)
        q, k, v, y = _by_head(keys.shape[1], queries, keys, values, result)
        for rows, weights in self._weights(q, k, sinks):
            y[:, :, rows] = weights @ v[:, :, : rows.stop]
        return result

    def backward(self, inputs: list[Array], gradient: Array) -> list[Array]:
        queries, keys, values, *sinks = inputs
        results = [np.zeros(x.shape, np.float32) for x in (queries, keys, values)]
        arrays = queries, keys, values, gradient, *results
        q, k, v, dy, dq, dk, dv = _by_head(keys.shape[1], *arrays)
        for rows, weights in self._weights(q, k, sinks):
            seen = slice(rows.stop)
            scores = dy[:, :, rows] @ v[:, :, seen].mT
            scores -= np.vecdot(scores, weights)[..., None]
            scores *= weights
            dq[:, :, rows] = scores @ k[:, :, seen] * self.scale
            dk[:, :, seen] += (scores.mT @ q[:, :, rows]).sum(axis=1, keepdims=True) * self.scale
            dv[:, :, seen] += (weights.mT @ dy[:, :, rows]).sum(axis=1, keepdims=True)
        return results

    def _weights(self, q: Array, k: Array, sinks: list[Array]) -> Iterator[tuple[slice, Array]]:
        """Yield each block of rows, with its softmax weights over the positions up to its end."""
        count = q.shape[2]
        for start in range(0, count, _BLOCK):
            stop = min(start + _BLOCK, count)
            back = np.arange(start, stop)[:, None] - np.arange(stop)
            is_seen = (back >= 0) & (back < (self.window or count))
            scores = (q[:, :, start:stop] * self.scale) @ k[:, :, :stop].mT
            scores += np.where(is_seen, np.float32(0), np.float32(-np.inf))
            scores -= (peaks := scores.max(axis=3, keepdims=True))
            np.exp(np.maximum(scores, _FLOOR, out=scores), out=scores)
            totals = scores.sum(axis=3, keepdims=True)
            for sink in sinks:
                totals += np.exp(np.minimum(sink.reshape(*q.shape[:2], 1, 1) - peaks, -_FLOOR))
            scores *= 1 / totals
            yield slice(start, stop), scores


def _by_head(heads: int, *arrays: Array) -> list[Array]:
    """Return a view of each array as [KV heads, the heads that share one, rows, head size]."""
    return [x.reshape(len(x), heads, -1, x.shape[2]).transpose(1, 2, 0, 3) for x in arrays]


@dataclass(frozen=True)
class StatelessConvolve(StatelessOp):
    """A causal depthwise convolution on one whole sequence. Its operands are x and the taps."""

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        x, *_ = inputs
        return Type((x.shape[0], x.width))

    def evaluate(self, inputs: list[Array]) -> Array:
        x, *taps = inputs
        x = x.reshape(len(x), -1)
        result = np.zeros_like(x)
        for back, tap in enumerate(taps[::-1][: len(x)]):
            result[back:] += x[: len(x) - back] * tap
        return result

    def backward(self, inputs: list[Array], gradient: Array) -> list[Array]:
        x, *taps = inputs
        # It is the same convolution, backwards in time.
        return [self.evaluate([gradient[::-1], *taps])[::-1].reshape(x.shape)]
