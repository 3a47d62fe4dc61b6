"""The levels that codes stand for, and the search for the line that fits them to some weights."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lmcast.formats.plain import Array

# The search maps each group's largest weight this far past the outermost level, in even steps,
# and keeps what gives the least error. Going past it clips that weight, and refines the rest.
_STRETCHES = (0.0, 0.4, -0.4, 0.8, -0.8, 1.2)

# Finer formats gain too little from the search to pay for its time.
_SEARCHED_BITS = 5


@dataclass(frozen=True)
class Levels:
    """The integers from `lowest` that fit `bits` bits. Code 0 is the lowest."""

    bits: int
    lowest: int

    @property
    def count(self) -> int:
        return 1 << self.bits

    def of(self, codes: Array) -> Array:
        return np.add(codes, np.float32(self.lowest), dtype=np.float32)

    def codes(self, levels: Array) -> Array:
        """The inverse of `of`. It may overwrite `levels`."""
        levels -= np.float32(self.lowest)
        return levels.astype(np.uint8)

    def snap(self, values: Array) -> Array:
        """The nearest levels. It may overwrite `values`."""
        np.rint(values, out=values)
        clipped: Array = values.clip(self.lowest, self.lowest + self.count - 1, out=values)
        return clipped

    def nearest(
        self, values: Array, steps: Array, bases: Array | None, out: Array | None = None
    ) -> Array:
        values = values if bases is None else np.subtract(values, bases, out=out)
        return self.snap(np.multiply(values, inverse(steps), out=out))

    def search(self, columns: Array, weights: Array | None) -> tuple[Array, Array | None]:
        """A step, and a base if levels start at 0, for each group along the first axis."""
        high, low = columns.max(axis=0), columns.min(axis=0)
        with np.errstate(over="ignore", invalid="ignore"):
            if self.lowest:
                return self._step(columns, weights, np.where(high > -low, high, low)), None
            return self._line(columns, weights, np.minimum(low, 0), np.maximum(high, 0))

    def _step(self, columns: Array, weights: Array | None, largest: Array) -> Array:
        if self.count > 1 << _SEARCHED_BITS:
            return np.asarray(largest / np.float32(self.lowest))
        best, best_gain = np.zeros_like(largest), np.zeros_like(largest)
        levels = None  # its memory is used again: fresh pages cost more than the arithmetic
        for stretch in _STRETCHES:
            reach = np.float32(self.lowest * (1 + 2 * stretch / self.count))
            levels = self.nearest(columns, largest / reach, None, levels)
            # For fixed levels the least-squares step is Σ l·w / Σ l², and it takes
            # step × Σ l·w off the squared error.
            weighted = levels if weights is None else levels * weights
            overlap = _dot(weighted, columns)
            steps = overlap * inverse(_dot(weighted, levels))
            best = np.where(steps * overlap > best_gain, steps, best)
            best_gain = np.maximum(steps * overlap, best_gain)
        return np.asarray(best)

    def _line(
        self, columns: Array, weights: Array | None, low: Array, high: Array
    ) -> tuple[Array, Array]:
        shares = np.ones_like(columns) * (1 if weights is None else weights)
        shares *= inverse(shares.sum(axis=0))
        mean, least = _dot(shares, columns), np.full_like(low, np.inf)
        best_steps, best_bases = (high - low) / (self.count - 1), low
        for stretch in _STRETCHES:
            trial = (high - low) / np.float32(self.count - 1 + stretch)
            levels = self.nearest(columns, trial, low + trial * (stretch / 2))
            middle = _dot(shares, levels)
            centred = (levels - middle) * shares
            steps = np.maximum(_dot(centred, columns) * inverse(_dot(centred, levels)), 0)
            steps = np.where(steps > 0, steps, trial)  # if all fell on one level
            bases = np.minimum(mean - steps * middle, 0)
            error = _dot(shares, np.square(levels * steps + bases - columns))
            best_steps = np.where(error < least, steps, best_steps)
            best_bases = np.where(error < least, bases, best_bases)
            least = np.minimum(error, least)
        return best_steps, best_bases


@dataclass(frozen=True)
class Codebook(Levels):
    """Sixteen signed integers of `bits` bits, closer together near zero, where most weights are."""

    name: str
    entries: tuple[int, ...]

    @property
    def count(self) -> int:
        return len(self.entries)

    def of(self, codes: Array) -> Array:
        return np.array(self.entries, np.float32).take(codes)

    def codes(self, levels: Array) -> Array:
        return self._tables[0].take(self._halves(levels))

    def snap(self, values: Array) -> Array:
        return self._tables[1].take(self._halves(values))

    def _halves(self, values: Array) -> Array:
        values -= np.float32(self.lowest)
        values += values
        return values.clip(0, (2 << self.bits) - 1, out=values).astype(np.intp)

    @cached_property
    def _tables(self) -> tuple[Array, Array]:
        """The nearest code and level for each half unit. They change only between two of those."""
        middles = np.arange(2 << self.bits) / 2 + 0.25 + self.lowest
        codes = np.abs(middles[:, None] - self.entries).argmin(axis=1).astype(np.uint8)
        return codes, self.of(codes)


# About a fifth less squared error than int4. Six bits let 16-bit sums hold two steps on AVX2.
NL = Codebook(6, -32, "nl", (-32, -25, -20, -16, -12, -9, -6, -3, 0, 3, 6, 9, 13, 17, 22, 28))

# That of GGUF's IQ4_NL and IQ4_XS.
IQ = Codebook(
    8, -128, "iq", (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
)

CODEBOOKS = {codebook.name: codebook for codebook in (NL, IQ)}


def inverse(numbers: Array) -> Array:
    """1 ÷ each number, or 0 where that might not be finite."""
    usable = np.abs(numbers) > 1e-30
    return np.asarray(np.divide(1, numbers, out=np.zeros_like(numbers), where=usable))


def _dot(a: Array, b: Array) -> Array:
    return np.asarray(np.einsum("k...,k...->...", a, b))
