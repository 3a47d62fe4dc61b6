"""Hands a checkpoint's tensors to a model, and checks that all names and shapes agree."""

import math
import re
from collections.abc import Callable, Container, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate, pairwise
from operator import itemgetter

import numpy as np

from lmcast.bundle.manifest import Parameters
from lmcast.errors import SourceError
from lmcast.formats import Array, Stored
from lmcast.ir.experts import padded
from lmcast.ir.leaves import FloatWeights, StackedWeights, constant, constant_of
from lmcast.ir.tensor import Tensor, Type
from lmcast.nn.originals import Change, Original, moved_back, unstacked


class Weights:
    """The tensors of a checkpoint, as constants of a graph. Each one must be used or ignored.

    Without `stored` tensors, as when a compile is only planned, every shape is taken on trust and
    the constants cannot be read. `finished` then names those of a model that is quantised already.
    """

    def __init__(self, stored: Mapping[str, Stored] | None, finished: Container[str] = ()) -> None:
        self._stored, self._finished = stored, finished
        self._sizes: dict[str, int] = {}  # of each tensor that has been taken
        self.originals: dict[str, Original] = {}  # of those whose constants can be turned back
        self._idle = 0  # the parameters of the experts that a token skips
        # Older checkpoints saved RoPE's frequencies. `transformers` follows the config instead.
        self._unused = {name for name in stored or () if not name.endswith("rotary_emb.inv_freq")}

    @property
    def parameters(self) -> Parameters:
        """The counts of the parameters that have been taken."""
        total = sum(self._sizes.values())
        return Parameters(total=total, active=total - self._idle)

    def take(self, name: str, *shape: int) -> Tensor:
        """Return a tensor as a constant.

        Raises SourceError if the checkpoint lacks it, or has it in another shape.
        """
        self.originals[name] = Original(shape, (name,))
        return constant(name, self._find(name, shape))

    def changed(self, name: str, width: int, change: Change, undo: Change) -> Tensor:
        """Return a vector with a function applied to its values. `undo` is the inverse."""
        self.originals[name] = Original((width,), (name,), lambda parts: parts[0].changed(undo))
        return constant(name, self._find(name, (width,)).changed(change))

    def split(self, name: str, counts: Sequence[int], *inner: int) -> list[Tensor]:
        """Cut a tensor along its first axis, into parts with `counts` rows of shape `inner`."""
        if len(counts) == 1:
            return [self.take(name, *counts, *inner)]
        stored, bounds = self._find(name, (sum(counts), *inner)), pairwise([0, *accumulate(counts)])
        parts = {f"{name}[{a}:{b}]": stored.picked(np.arange(a, b)) for a, b in bounds}
        self.originals[name] = Original(stored.shape, tuple(parts))
        return [constant(*part) for part in parts.items()]

    def router(self, name: str, experts: int, width: int) -> Tensor:
        """Return the matrix that scores a layer's experts."""
        return kept_float(self.take(name, experts, width))

    def stack(self, name: str, shape: tuple[int, int, int], depth: int, active: int) -> Tensor:
        """Return a stack of matrices as one, each with `padded` rows and `depth` columns.

        A token uses `active` of the matrices.
        """
        count, rows, width = shape
        self._idle += (count - active) * rows * width
        self.originals[name] = Original(shape, (name,), partial(unstacked, shape))
        parts = self._find(name, shape).matrices()
        stored = Stored.joined([part.padded(padded(rows), depth) for part in parts])
        return StackedWeights(name, Type(stored.shape), stored)()

    def stacked_bias(self, name: str, count: int, width: int, active: int) -> Tensor:
        """Return the biases that go with a `stack`, as one vector."""
        self._idle += (count - active) * width
        self.originals[name] = Original(
            (count, width),
            (name,),
            lambda parts: Stored.of(parts[0].read().reshape(count, -1)[:, :width]),
        )
        stored = self._find(name, (count, width)).padded(count, padded(width))
        return self.derive(name, (count * padded(width),), stored.read)

    def taps(self, name: str, width: int, count: int) -> list[Tensor]:
        """Return a depthwise convolution's weights, as one vector for each tap."""
        return self.split_taps(name, [width], count)[0]

    def split_taps(self, name: str, widths: Sequence[int], count: int) -> list[list[Tensor]]:
        """Return the `taps` for each of some adjacent parts of a convolution's channels."""
        moves: dict[str, Change] = {}
        for start, stop in pairwise([0, *accumulate(widths)]):
            channels = f"{start}:{stop}" if len(widths) > 1 else ":"
            for tap in range(count):
                moves[f"[{channels},0,{tap}]"] = itemgetter((slice(start, stop), 0, tap))
        vectors = self.moved_parts(name, (sum(widths), 1, count), moves)
        return [vectors[first : first + count] for first in range(0, len(vectors), count)]

    def spread(
        self,
        name: str,
        width: int,
        shape: tuple[int, ...] = (1,),
        change: Change = np.asarray,
        undo: Change = np.asarray,
    ) -> Tensor:
        """Return one stored number, repeated as a vector of `width` values."""
        return self.moved_parts(name, shape, {"": lambda x: x.repeat(width)}, change, undo)[0]

    def moved(self, name: str, shape: tuple[int, ...], move: Change) -> Tensor:
        """Return a small tensor with its values in other places, as after a transposition."""
        return self.moved_parts(name, shape, {"": move})[0]

    def moved_parts(
        self,
        name: str,
        shape: tuple[int, ...],
        moves: Mapping[str, Change],
        change: Change = np.asarray,
        undo: Change = np.asarray,
    ) -> list[Tensor]:
        """Return the parts that some functions pick from a small tensor, with `change` applied.

        Each function may only move, repeat or drop values. Its key ends its constant's name.
        """
        read, blank = self.whole(name, *shape), np.broadcast_to(False, shape)
        restore = partial(moved_back, shape, list(moves.values()), undo)
        self.originals[name] = Original(shape, tuple(name + key for key in moves), restore)

        def part(key: str, move: Change) -> Tensor:
            return self.derive(name + key, move(blank).shape, lambda: change(move(read())))

        return [part(*item) for item in moves.items()]

    def whole(self, name: str, *shape: int) -> Callable[[], Array]:
        """Return a function that reads all of a tensor, for use in `derive`."""
        return self._find(name, shape).read

    def derive(self, name: str, shape: tuple[int, ...], compute: Callable[[], Array]) -> Tensor:
        """Return a constant that is computed at first use. It is kept, so it should be small."""
        values = cache(lambda: np.ascontiguousarray(compute(), np.float32).reshape(shape))
        return constant(name, Stored(shape, lambda rows: values()[rows]))

    def take_tied(self, first: str, second: str, *shape: int) -> tuple[Tensor, Tensor]:
        """Return two tied tensors, of which the checkpoint may store either or both.

        As in `transformers`, they stay apart if both are stored and they differ.
        """
        present = [name for name in (first, second) if name in (self._stored or self._finished)]
        if len(present) < 2:
            only = self.take((present or [first])[0], *shape)
            return only, only
        a, b = self.take(first, *shape), self.take(second, *shape)
        if self._stored is None:
            return a, b
        one, other = self._find(first, shape), self._find(second, shape)
        if not all(np.array_equal(one.read(rows), other.read(rows)) for rows in one.slabs()):
            return a, b
        del self._sizes[second], self.originals[second]
        return a, a

    def has(self, name: str, default: bool) -> bool:
        """Return whether the model has a tensor, or `default` if only its config is known."""
        known = self._stored or self._finished
        return name in known if known else default

    def ignore(self, *prefixes: str) -> None:
        """Allow the tensors whose names have these prefixes to go unused."""
        self._unused = {name for name in self._unused if not name.startswith(prefixes)}

    def check_layer_count(self, expected: int) -> None:
        """Raise SourceError if the checkpoint has another number of layers than its config."""
        if self._stored is None:
            return
        layers = {
            found[1]
            for name in self._stored
            if (found := re.match(r"model\.layers\.(\d+)\.", name))
        }
        if len(layers) != expected:
            raise SourceError(
                f"the config has num_hidden_layers = {expected}, "
                f"but the checkpoint holds the tensors of {len(layers)} layers"
            )

    def check_all_used(self) -> None:
        """Raise SourceError if a tensor was neither used nor ignored.

        A bias of zeros is allowed, since some quantisers give one to every matrix.
        """
        stored = self._stored or {}
        needless = {n for n in self._unused if n.endswith(".bias") and not stored[n].read().any()}
        if left := sorted(self._unused - needless):
            more = f" and {len(left) - 1} more" if len(left) > 1 else ""
            raise SourceError(
                f"the checkpoint has tensors that its config does not use: {left[0]}{more}"
            )

    def _find(self, name: str, shape: tuple[int, ...]) -> Stored:
        self._sizes[name] = math.prod(shape)
        if self._stored is None:
            return Stored(shape, _unreadable)
        if name not in self._stored:
            raise SourceError(f"the checkpoint has no tensor {name}, which its config calls for")
        stored = self._stored[name]
        if stored.shape != shape:
            raise SourceError(
                f"{name} has the shape {list(stored.shape)}, but the config calls for {list(shape)}"
            )
        self._unused.discard(name)
        return stored


def kept_float(matrix: Tensor) -> Tensor:
    """Return a matrix as one that is not quantised."""
    op = constant_of(matrix)
    return FloatWeights(op.name, op.type, op.stored)()


def _unreadable(rows: slice) -> Array:
    raise SourceError("this model was built from its config alone, and has no weights")
