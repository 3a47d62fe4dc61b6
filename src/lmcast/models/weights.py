"""Hands a checkpoint's tensors to a model, and sees that the two agree in every name and shape."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate, pairwise

import numpy as np

from lmcast.errors import SourceError
from lmcast.formats import Array
from lmcast.ir.leaves import Constant, slabs
from lmcast.ir.tensor import Tensor, Type
from lmcast.sources import StoredTensor

Reader = Callable[[slice], Array]


class Weights:
    """Without `stored` tensors it takes the config's word, and its constants cannot be read."""

    def __init__(self, stored: Mapping[str, StoredTensor] | None) -> None:
        self._stored = stored
        # Older checkpoints saved RoPE's frequencies. `transformers` follows the config instead.
        self._unused = {name for name in stored or () if not name.endswith("rotary_emb.inv_freq")}

    def take(
        self, name: str, *shape: int, change: Callable[[Array], Array] = lambda x: x
    ) -> Tensor:
        read = self._reader(name, shape)
        return Constant(name, Type(shape), lambda rows: change(read(rows)))()

    def split(self, name: str, counts: Sequence[int], *inner: int) -> list[Tensor]:
        """One stored tensor, cut along its first axis."""
        if len(counts) == 1:
            return [self.take(name, *counts, *inner)]
        read = self._reader(name, (sum(counts), *inner))

        def part(start: int, stop: int) -> Tensor:
            def read_part(rows: slice) -> Array:
                return read(slice(start + rows.start, start + rows.stop))

            return Constant(f"{name}[{start}:{stop}]", Type((stop - start, *inner)), read_part)()

        return [part(*bounds) for bounds in pairwise([0, *accumulate(counts)])]

    def taps(self, name: str, width: int, count: int) -> list[Tensor]:
        """A depthwise convolution's weights, as one vector for each tap."""
        read = self._reader(name, (width, 1, count))

        def tap(index: int) -> Tensor:
            return Constant(
                f"{name}[:,0,{index}]", Type((width,)), lambda r: read(r)[:, 0, index]
            )()

        return [tap(index) for index in range(count)]

    def spread(
        self,
        name: str,
        width: int,
        shape: tuple[int, ...] = (1,),
        change: Callable[[Array], Array] = lambda x: x,
    ) -> Tensor:
        """One stored number, as a vector."""
        stored = self.whole(name, *shape)
        return self.derive(name, (width,), lambda: change(stored()).repeat(width))

    def whole(self, name: str, *shape: int) -> Callable[[], Array]:
        """Reads all of a tensor, for `derive`."""
        return partial(self._reader(name, shape), slice(None))

    def derive(self, name: str, shape: tuple[int, ...], compute: Callable[[], Array]) -> Tensor:
        """A constant that is computed at its first use, and kept. It should be a small one."""
        values = cache(lambda: np.ascontiguousarray(compute(), np.float32).reshape(shape))
        return Constant(name, Type(shape), lambda rows: values()[rows])()

    def take_tied(self, first: str, second: str, *shape: int) -> tuple[Tensor, Tensor]:
        """Two tensors that should be one. As in `transformers`, they stay apart if they differ."""
        present = [name for name in (first, second) if name in (self._stored or ())]
        if len(present) < 2:
            only = self.take((present or [first])[0], *shape)
            return only, only
        a, b = self.take(first, *shape), self.take(second, *shape)
        one, other = self._reader(first, shape), self._reader(second, shape)
        return a, a if all(np.array_equal(one(rows), other(rows)) for rows in slabs(a)) else b

    def ignore(self, *prefixes: str) -> None:
        """Allow tensors that `transformers` also leaves unused."""
        self._unused = {name for name in self._unused if not name.startswith(prefixes)}

    def check_layer_count(self, expected: int) -> None:
        if self._stored is None:
            return
        layers = {
            found[1]
            for name in self._stored
            if (found := re.match(r"model\.layers\.(\d+)\.", name))
        }
        if len(layers) != expected:
            raise SourceError(
                f"config.json has num_hidden_layers = {expected}, "
                f"but the checkpoint holds the tensors of {len(layers)} layers"
            )

    def check_all_used(self) -> None:
        if left := sorted(self._unused):
            more = f" and {len(left) - 1} more" if len(left) > 1 else ""
            raise SourceError(
                f"the checkpoint has tensors that its config does not use: {left[0]}{more}"
            )

    def _reader(self, name: str, shape: tuple[int, ...]) -> Reader:
        if self._stored is None:
            return _unreadable
        if name not in self._stored:
            raise SourceError(f"the checkpoint has no tensor {name}, which its config calls for")
        stored = self._stored[name]
        if stored.shape != shape:
            raise SourceError(
                f"{name} has the shape {list(stored.shape)}, but the config calls for {list(shape)}"
            )
        self._unused.discard(name)
        return stored.read


def _unreadable(rows: slice) -> Array:
    raise SourceError("this model was built from its config alone, and has no weights")
