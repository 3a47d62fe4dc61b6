"""The layers of a text model that depend on each row's token, position or sequence."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lmcast.bundle.pooling import Pooling
from lmcast.formats import F32, Paged
from lmcast.formats.activations import BLOCK
from lmcast.ir import ops
from lmcast.ir.attention import SinkAttention
from lmcast.ir.entry_points import MROPE_INPUTS, Entry, InputName
from lmcast.ir.graph import Graph
from lmcast.ir.leaves import Input
from lmcast.ir.paged import BLOCK_SIZE, Attention, CacheWrite, Convolve
from lmcast.ir.tensor import Columns, Mark, Rows, Tensor, Type
from lmcast.nn.layers import Layers, angles_by_axis, vector
from lmcast.nn.rope import MropeSection, RopeConfig, mrope_axes
from lmcast.nn.state import AddressInputs, Limits, column, declare
from lmcast.nn.weights import Weights


@dataclass(frozen=True)
class Cache:
    """One layer's KV cache, once this step's rows are in it. Later layers may attend to it too."""

    keys: Tensor
    values: Tensor
    tables: Tensor
    window: int | None
    bounds: tuple[Tensor, ...]  # each row's first position to attend to (optional), and its last


@dataclass(frozen=True)
class ImageRows:
    """What a text model does with the rows of an image, besides taking their embeddings."""

    # If set, the rows are rotated with M-RoPE. This section serves a config that states none.
    mrope_section: MropeSection | None = None
    # How many of the first layers get a deep-stack feature of each row added to their result.
    # The features follow the row's embedding, in the tower's results and in the step's input.
    deepstack_layers: int = 0


PLAIN_IMAGE_ROWS = ImageRows()


class Network(Layers):
    """Builds the graph of one step of a text model.

    A step runs a table of rows, each of which is one token of some sequence, so one graph serves
    both prefill and decode. Only the *wanted* rows, which the caller lists, get logits or,
    in a model that has a `pooling`, a vector or a score.
    """

    def __init__(
        self,
        weights: Weights,
        limits: Limits,
        image_rows: ImageRows = PLAIN_IMAGE_ROWS,
        pooling: Pooling | None = None,
    ) -> None:
        super().__init__(weights)
        self._image_rows, self.pooling = image_rows, pooling
        self.limits, self.addresses = limits, AddressInputs(limits)
        self.tokens, self.wanted = column(InputName.TOKENS), column(InputName.WANTED, Rows.WANTED)
        self.image_caches: dict[str, Tensor] = {}  # the outputs of the cross entry point
        self.build_draft_head: Callable[[], Graph] | None = None  # set if the model has one
        self._angles: dict[tuple[RopeConfig, int], Tensor] = {}

    def embed(self, table: Tensor, scale: float | None = None) -> Tensor:
        """Look up each row's token in a table, and multiply the result by `scale`."""
        x = ops.Embed()(table, self.tokens)
        return x if scale is None else ops.Scale(scale)(x)

    def input_rows(self, table: Tensor, scale: float | None = None) -> Tensor:
        """Return the first layer's input: each token's embedding, or the one given for its row."""
        x = self.embed(table, scale)
        if not self.pooling:
            x = ops.Choose()(self._is_given, x, self._given(0, table.width))
        return self.mark("embedding", x)

    def add_deepstack(self, layer: int, x: Tensor) -> Tensor:
        """Add to a layer's result the deep-stack features of images, if the layer has any."""
        if layer >= self._image_rows.deepstack_layers:
            return x
        features = self._given(1 + layer, x.width)
        return ops.Add()(x, ops.Choose()(self._is_given, self._zeros(x.width), features))

    def logits(self, x: Tensor, head: Tensor, cap: float | None = None) -> Tensor:
        """Apply the output head to the wanted rows, and then the soft cap if there is one."""
        y = ops.Matmul()(ops.Select()(x, self.wanted), head)
        return y if cap is None else ops.SoftCap(cap)(y)

    def mark(self, name: str, x: Tensor) -> Tensor:
        """Name a layer's result, so that verification, calibration and splitting can find it."""
        return Mark(name)(x)

    def rotate(self, x: Tensor, rope: RopeConfig) -> Tensor:
        """Apply RoPE to the heads of `x`, at each row's position or, with M-RoPE, positions."""
        return ops.Rope()(x, self.angles(rope, x.dim(2)))

    def angles(self, rope: RopeConfig, head_size: int) -> Tensor:
        """Return RoPE's cosines and sines for each row, which all layers share."""
        key = rope, head_size
        if key not in self._angles:
            self._angles[key] = self._new_angles(f"rope.{len(self._angles)}", *key)
        return self._angles[key]

    def cache(
        self,
        name: str,
        k: Tensor,
        v: Tensor,
        window: int | None = None,
        bidirectional: bool = False,
    ) -> Cache:
        """Declare a layer's KV cache, and write this step's keys and values to it.

        If `bidirectional`, the rows of an image also attend to the later rows of that image.
        In an encoder, every row attends both ways.
        """
        limits = self.limits
        window = window if window and window < limits.longest_context else None
        if window and not limits.whole_texts:
            tables = self.addresses.ring("window", window, BLOCK_SIZE)
        else:
            tables = self.addresses.whole_sequences()
        keys = self.addresses.write(f"{name}.keys", k, Paged(limits.kv, transposed=True), tables)
        values = self.addresses.write(f"{name}.values", v, Paged(limits.kv), tables)
        if limits.whole_texts:
            bounds = self.addresses.bounds if window else (self.addresses.ends,)
            return Cache(keys, values, tables, None, bounds)
        if bidirectional and limits.bidirectional_rows:
            firsts, lasts = self.addresses.bounds
            if not window:  # `firsts` is for the layers that have one
                return Cache(keys, values, tables, None, (lasts,))
            widened = window + limits.bidirectional_rows - 1
            return Cache(keys, values, tables, widened, (firsts, lasts))
        return Cache(keys, values, tables, window, (self.addresses.positions,))

    def image_cache(
        self, name: str, project: Callable[[Tensor], tuple[Tensor, Tensor]], width: int
    ) -> Cache:
        """Declare a cross-attention layer's KV cache, which the cross entry point fills.

        `project` turns rows of the tower's results, of `width` values each, into keys and values.
        """
        tables, (positions, slots), states = self.addresses.images(), self.addresses.cross, []
        rows = self.addresses.once(
            Input(Entry.CROSS.tensor_name(InputName.EMBEDDINGS), Type((Rows.ALL, width)))
        )
        for part, x in zip(("keys", "values"), project(rows), strict=True):
            states.append(
                declare(f"{name}.{part}", x, Paged(self.limits.kv, part == "keys"), tables)
            )
            self.image_caches[f"{name}.{part}"] = CacheWrite()(
                states[-1], x, positions, slots, tables
            )
        return Cache(states[0], states[1], tables, None, self.addresses.bounds)

    def attend(
        self, q: Tensor, cache: Cache, scale: float | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        """Attend over a cache, and concatenate the heads. `scale` defaults to 1 ÷ √head size.

        `sinks` has one more score for each head, whose value is zero.
        """
        kind = SinkAttention if sinks else Attention
        op = kind(q.dim(2) ** -0.5 if scale is None else scale, cache.window)
        addresses = *cache.bounds, self.addresses.slots, cache.tables
        return op.apply((sinks, q, cache.keys, cache.values, addresses)).reshape(q.width)

    def after_an_image(self, x: Tensor) -> Tensor:
        """Return `x` in the rows that follow an image in their sequence, and else zeros."""
        return ops.Choose()(self._is_after_an_image, self._zeros(x.width), x)

    def convolve(self, name: str, x: Tensor, taps: int, bias: bool) -> Tensor:
        """Apply a causal depthwise convolution, whose earlier rows are kept in a ring buffer."""
        tables, size = (
            self.addresses.ring("convolution", taps, block_size=1),
            math.gcd(x.width, BLOCK),
        )
        groups = x.reshape(x.width // size, size)  # small enough for a matmul's epilogue
        history = self.addresses.write(f"{name}.history", groups, Paged(F32), tables)
        vectors = self.weights.taps(f"{name}.weight", x.width, taps)
        y = Convolve()(history, *vectors, self.addresses.positions, self.addresses.slots, tables)
        return ops.Add()(y, self.weights.take(f"{name}.bias", x.width)) if bias else y

    @cached_property
    def _is_after_an_image(self) -> Tensor:
        return column(InputName.AFTER_IMAGE)

    @cached_property
    def _is_given(self) -> Tensor:
        return column(InputName.GIVEN)

    @cached_property
    def _mrope_positions(self) -> list[Tensor]:
        return [column(name) for name in MROPE_INPUTS]

    def _given(self, part: int, width: int) -> Tensor:
        """Return a part of the rows that are given: the embedding, or a deep-stack feature."""
        parts = 1 + self._image_rows.deepstack_layers
        type = Type((Rows.ALL, parts * width))
        rows = self.addresses.once(Input(InputName.EMBEDDINGS.value, type))
        return rows if parts == 1 else Columns(part * width, width)(rows)

    def _zeros(self, width: int) -> Tensor:
        return self.addresses.once(vector("zeros", np.zeros(width)).op)

    def _new_angles(self, name: str, rope: RopeConfig, head_size: int) -> Tensor:
        rotation, original = rope.rotation(head_size), rope.original_max_position_embeddings
        frequencies = vector(f"{name}.frequencies", rotation.frequencies)
        if rotation.long_frequencies is not None and original < self.limits.longest_context:
            long = vector(f"{name}.long_frequencies", rotation.long_frequencies)
            frequencies = ops.Choose()(self.addresses.long_rope_mode(original), frequencies, long)
        op, section = ops.Angles(rotation.scale), self._image_rows.mrope_section
        if section is None:
            return op(self.addresses.positions, frequencies)
        axes = mrope_axes(rope.mrope_section or section, frequencies.dim(-1))
        return angles_by_axis(name, [op(at, frequencies) for at in self._mrope_positions], axes)
