"""Segments for the device. State is an input and an output, which are bound to the same memory."""

import json
from dataclasses import asdict

import numpy as np

from lmcast.devices.addresses import Addressing, path_of
from lmcast.devices.onnx.builder import Shape
from lmcast.devices.onnx.feeds import SPARE_CELLS, Feed, Kind
from lmcast.devices.onnx.translator import Translator
from lmcast.devices.protocol import Files
from lmcast.formats import Grouped, Paged
from lmcast.ir.leaves import Input
from lmcast.ir.paged import Attention, storage
from lmcast.ir.segment import Segment, lasts, name_of
from lmcast.ir.tensor import Tensor


class Pools(Translator):
    """State that lasts only for the step is just the step's own rows."""

    def __init__(self, segment: Segment) -> None:
        super().__init__(segment)
        self.feeds: dict[Feed, tuple[str, str]] = {}  # each one's name and axis

    def write(self, tensor: Tensor, x: str) -> str:
        rows = self.stored(tensor, x)
        if not lasts(tensor):
            return rows
        cells = self.b.input(f"{self.feed('write', tensor)}.cells", "i8", [self.rows(tensor), 1])
        places = self._places(tensor, self.b("Unsqueeze", cells, [2]), (-1, 1))
        pool = self.b("ScatterND", self.pool(tensor.inputs[0]), places, rows)
        self.b.output(f"{name_of(storage(tensor))}.written", pool, *_pool_type(tensor))
        return pool

    def attend(self, tensor: Tensor, q: str) -> str:
        caches, rows = tensor.inputs[1:3], self.rows(tensor)
        if lasts(caches[0]):
            name = self.feed("attention", tensor)
            length = self.segment.length or f"{name}.length"
            keys, values = (self.seen(cache, name, length) for cache in caches)
        else:
            name, length = self.feed("own_rows", tensor), rows
            keys, values = (self.by_head(self.values[cache]) for cache in caches)
        return self.dense(
            tensor, q, keys, values, self.b.input(f"{name}.mask", "f4", [rows, length])
        )

    def project(self, tensor: Tensor, x: str) -> str:
        """ONNX Runtime loses a NaN when it rounds activations, so one from a cache is put back."""
        result, (rows, matrix) = super().project(tensor, x), tensor.inputs
        rounds = self.segment.int8_activations and isinstance(matrix.format, Grouped)
        if not (rounds and isinstance(rows.origin.op, Attention | Input)):
            return result
        return self.b("Add", result, self.b("Mul", self.b("ReduceSum", x, [1], keepdims=1), 0.0))

    def seen(self, cache: Tensor, feed: str, length: int | str) -> str:
        """The cells that attention reads."""
        cells = self.b.input(f"{feed}.cells", "i8", [length])
        return self.b("Gather", self.pool(cache), self._places(cache, cells, (-1, 1)))

    def history(self, tensor: Tensor) -> list[str]:
        b, name, taps = self.b, self.feed("history", tensor), len(tensor.inputs) - 4
        cells = b.input(f"{name}.cells", "i8", [self.rows(tensor), taps])
        cells = self._places(tensor.inputs[0], b("Unsqueeze", cells, [2]), (-1,))
        every = b(
            "Reshape", b("Gather", self.pool(tensor.inputs[0]), cells), [-1, taps * tensor.width]
        )
        return b.several(taps, "Split", every, [tensor.width] * taps, axis=1)

    def by_head(self, rows: str) -> str:
        return self.b("Transpose", rows, perm=[1, 0, 2])

    def _places(self, cache: Tensor, cells: str, shape: tuple[int, ...]) -> str:
        """The pool's rows for every head of some cells. The heads are broadcast from a `shape`."""
        heads = cache.dim(1)
        return self.b("Add", self.b("Mul", cells, [heads]), np.arange(heads).reshape(shape))

    def pool(self, cache: Tensor) -> str:
        return self.values[cache] or self.b.input(name_of(cache), *_pool_type(cache))

    def rows(self, op: Tensor) -> int | str:
        return self.shape(op.inputs[-2])[0]

    def feed(self, kind: Kind, op: Tensor) -> str:
        cache = next(x for x in op.inputs if isinstance(x.format, Paged))
        written = path_of(cache.inputs[2]) if kind == "own_rows" else ()
        own = Feed(
            kind, Addressing.of(op), cache.dim(0) * cache.dim(2), self.segment.length, written
        )
        return self.feeds.setdefault(own, (f"{kind}{len(self.feeds)}", str(op.inputs[-2].rows)))[0]


def _pool_type(cache: Tensor) -> tuple[object, Shape]:
    assert isinstance(cache.format, Paged)
    blocks, heads, cells, size = map(cache.dim, range(4))
    return cache.format.element.dtype, [(blocks * cells + SPARE_CELLS) * heads, size]


def program_files(segment: Segment) -> Files:
    model = (pools := Pools(segment)).model()
    content = {
        "capacity": asdict(segment.capacity) if segment.is_static else None,
        "axes": {n: str(t.rows) for n, t in (segment.inputs | segment.outputs).items() if t.rows},
        "feeds": [[*entry, asdict(each)] for each, entry in pools.feeds.items()],
    }
    return {"model.onnx": model.SerializeToString(), "inputs.json": json.dumps(content).encode()}
