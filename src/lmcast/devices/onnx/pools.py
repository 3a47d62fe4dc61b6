"""Compiles a segment for the ONNX device, which keeps each state tensor as a pool.

A pool is both an input and an output of the graph, and the runtime binds the two to one buffer.
"""

import math

import msgspec
import numpy as np

from lmcast.devices.addresses import Addressing, IndexInput
from lmcast.devices.onnx import Onnx
from lmcast.devices.onnx.builder import Shape
from lmcast.devices.onnx.feeds import (
    INPUTS_FILE,
    MODEL_FILE,
    SPARE_INDICES,
    VERSION,
    Feed,
    FeedKind,
    ProgramInputs,
)
from lmcast.devices.onnx.translator import Translator
from lmcast.devices.protocol import Files
from lmcast.formats import F16, Grouped, Paged
from lmcast.formats.plain import F16_LIMIT
from lmcast.ir.leaves import Input
from lmcast.ir.ops import Matmul
from lmcast.ir.paged import Attention, CacheWrite, StateOp, storage, window_of
from lmcast.ir.segment import Segment, is_persistent, name_of
from lmcast.ir.tensor import Tensor


class PoolTranslator(Translator):
    """A translator that scatters rows into pools and gathers from them, by the host's indices.

    Transient state needs no pool: its value is just the rows that the step writes to it.
    """

    def __init__(self, segment: Segment, device: Onnx) -> None:
        super().__init__(segment, device)
        self.feeds: dict[object, Feed] = {}  # ops that are addressed alike share one

    def write(self, tensor: Tensor) -> str:
        b, write = self.builder, CacheWrite.operands(tensor)
        rows = self._as_stored(tensor, self.values[write.x])
        if not is_persistent(tensor):
            return rows
        indices = b.input(self.feed("write", tensor).indices_name, "i8", [self._rows(tensor), 1])
        head_indices = self._head_indices(tensor, b("Unsqueeze", indices, [2]), (-1, 1))
        pool = b("ScatterND", self._pool(write.cache), head_indices, rows)
        b.output(f"{name_of(storage(tensor))}.written", pool, *_pool_type(tensor))
        return pool

    def attend(self, tensor: Tensor) -> str:
        attention, rows = Attention.operands(tensor), self._rows(tensor)
        caches = attention.keys, attention.values
        if is_persistent(attention.keys):
            feed = self.feed("attention", tensor)
            length = self.segment.length or f"{feed.indices_name}.length"
            keys, values = (self.gather(cache, feed, length) for cache in caches)
        else:
            feed, length = self.feed("transient_attention", tensor), rows
            keys, values = (self.heads_first(self.values[cache]) for cache in caches)
        mask = self.builder.input(feed.mask_name, "f4", [rows, length])
        return self._masked_attention(tensor, keys, values, mask)

    def history(self, tensor: Tensor) -> list[str]:
        b, (state,), taps = self.builder, StateOp.states(tensor), window_of(tensor)
        assert taps
        feed = self.feed("history", tensor)
        indices = b.input(feed.indices_name, "i8", [self._rows(tensor), taps])
        head_indices = self._head_indices(state, b("Unsqueeze", indices, [2]), (-1,))
        rows = b("Gather", self._pool(state), head_indices)
        rows = b("Reshape", rows, [-1, taps * tensor.width])
        return b.several(taps, "Split", rows, [tensor.width] * taps, axis=1)

    def finish_matmul(self, tensor: Tensor, product: str) -> str:
        """Restore a NaN from an overflowed cache, which ONNX Runtime loses in rounding to int8."""
        b, matmul = self.builder, Matmul.operands(tensor)
        rounds = self.segment.int8_activations and isinstance(matmul.weights.format, Grouped)
        if not (rounds and isinstance(matmul.x.origin.op, Attention | Input)):
            return product
        zero_or_nan = b("Mul", b("ReduceSum", self.values[matmul.x], [1], keepdims=1), 0.0)
        return b("Add", product, zero_or_nan)

    def gather(self, cache: Tensor, feed: Feed, length: int | str) -> str:
        """Return the keys or values that attention reads, as [heads, length, head size]."""
        indices = self.builder.input(feed.indices_name, "i8", [length])
        pool = self._pool(cache)
        return self.builder("Gather", pool, self._head_indices(cache, indices, (-1, 1)))

    def heads_first(self, rows: str) -> str:
        """Transpose [rows, heads, head size] to [heads, rows, head size]."""
        return self.builder("Transpose", rows, perm=[1, 0, 2])

    def feed(self, kind: FeedKind, op: Tensor) -> Feed:
        """Return the feed for an op on state, and add it if no earlier op needed the same."""
        state, axis = StateOp.states(op)[0], StateOp.addresses(op).slots.rows
        assert axis
        addressing, pool_size, key_positions = Addressing.of(op), state.dim(0) * state.dim(2), None
        if kind == "transient_attention":
            key_positions = IndexInput.of(CacheWrite.operands(state).positions)
        name = f"{kind}{len(self.feeds)}"
        feed = Feed(
            kind=kind,
            axis=axis,
            indices_name=f"{name}.indices",
            mask_name=f"{name}.mask",
            addressing=addressing,
            pool_size=pool_size,
            length=self.segment.length,
            key_positions=key_positions,
        )
        return self.feeds.setdefault((kind, addressing, pool_size, key_positions), feed)

    def _as_stored(self, cache: Tensor, x: str) -> str:
        """Return rows in a cache's number type, with NaN for values beyond its range."""
        assert isinstance(cache.format, Paged)
        if cache.format.element != F16:
            return x
        b = self.builder
        return b.cast(b("Where", b("Less", b("Abs", x), F16_LIMIT), x, math.nan), np.float16)

    def _masked_attention(self, tensor: Tensor, keys: str, values: str, mask: str) -> str:
        """Attend to [heads, length, head size], with an additive mask of [rows, length]."""
        assert isinstance(tensor.op, Attention)
        b, attention = self.builder, Attention.operands(tensor)
        heads, kv_heads, size = tensor.dim(1), attention.keys.dim(1), tensor.dim(2)
        keys, values = (b("Unsqueeze", b.cast(x, np.float32), [1]) for x in (keys, values))
        q = b("Mul", self.values[attention.queries], float(tensor.op.scale))
        q = b("Reshape", self.heads_first(q), [kv_heads, heads // kv_heads, -1, size])
        keys = b("Transpose", keys, perm=[0, 1, 3, 2])  # which ONNX Runtime folds into the matmul
        weights = b("Softmax", b("Add", b("MatMul", q, keys), mask), axis=-1)
        result = b("Reshape", b("MatMul", weights, values), [heads, -1, size])
        result = b("Transpose", result, perm=[1, 0, 2])
        if attention.firsts is None:
            return result
        # A row whose first position is past its last attends to nothing, and must give zeros.
        attends = b("Equal", b("ReduceMax", mask, [1], keepdims=1), 0.0)
        return b("Mul", result, b("Unsqueeze", b.cast(attends, np.float32), [2]))

    def _head_indices(self, state: Tensor, indices: str, shape: tuple[int, ...]) -> str:
        """Return the pool's row for each index and each head. The heads have this `shape`."""
        b, heads = self.builder, state.dim(1)
        return b("Add", b("Mul", indices, [heads]), np.arange(heads).reshape(shape))

    def _pool(self, state: Tensor) -> str:
        return self.values[state] or self.builder.input(name_of(state), *_pool_type(state))

    def _rows(self, op: Tensor) -> int | str:
        return self.shape(StateOp.addresses(op).slots)[0]


def _pool_type(state: Tensor) -> tuple[object, Shape]:
    assert isinstance(state.format, Paged)
    blocks, heads, block_size, size = map(state.dim, range(4))
    return state.format.element.dtype, [(blocks * block_size + SPARE_INDICES) * heads, size]


def program_files(segment: Segment, device: Onnx) -> Files:
    """Compile a segment into an ONNX graph, and the description of its inputs."""
    model = (translator := PoolTranslator(segment, device)).model()
    inputs = ProgramInputs(
        version=VERSION,
        capacity=segment.capacity if segment.is_static else None,
        axes={name: t.rows for name, t in (segment.inputs | segment.outputs).items() if t.rows},
        feeds=list(translator.feeds.values()),
    )
    return {MODEL_FILE: model.SerializeToString(), INPUTS_FILE: msgspec.json.encode(inputs)}
