"""The integer levels that weight codes stand for, and the search for a group's best scale.

A weight is approximated as step × level + base, with one step and one base for each group.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lmcast.formats.plain import Array

# The search tries putting each group's largest weight this many steps past the outermost level, as
# if the levels were evenly spaced, and keeps the try with the least error. Going past the level
# clips that one weight, but gives all the others a finer step.
_STRETCHES = (0.0, 0.4, -0.4, 0.8, -0.8, 1.2)

# With one step for a row, the search tries to cover these shares of the row's range.
_COVERED = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4)

# Signed levels of more bits than this gain too little from the search to pay for its time.
_SEARCHED_BITS = 5


@dataclass(frozen=True)
class Levels:
    """The evenly spaced levels of `bits` bits: the integers from `lowest`, which has code 0."""

    bits: int
    lowest: int

    @property
    def count(self) -> int:
        return 1 << self.bits

    def of(self, codes: Array) -> Array:
        """Return the level of each code, as float32."""
        return np.add(codes, np.float32(self.lowest), dtype=np.float32)

    def codes(self, levels: Array) -> Array:
        """Return the code of each level. It may overwrite `levels`."""
        levels -= np.float32(self.lowest)
        return levels.astype(np.uint8)

    def snap(self, values: Array) -> Array:
        """Return the level that is nearest to each value. It may overwrite `values`."""
        np.rint(values, out=values)
        clipped: Array = values.clip(self.lowest, self.lowest + self.count - 1, out=values)
        return clipped

    def nearest(
        self, values: Array, steps: Array, bases: Array | None, out: Array | None = None
    ) -> Array:
        """Return the level for which step × level + base is nearest to each value."""
        values = values if bases is None else np.subtract(values, bases, out=out)
        return self.snap(np.multiply(values, inverse(steps), out=out))

    def search(self, columns: Array, weights: Array | None) -> tuple[Array, Array | None]:
        """Return the best step for each group, and its base too if the levels start at 0.

        A group's values lie along the first axis of `columns`. `weights` says how much the error of
        each value counts.
        """
        high, low = columns.max(axis=0), columns.min(axis=0)
        with np.errstate(over="ignore", invalid="ignore"):
            if self.lowest:
                return self._fit_step(columns, weights, np.where(high > -low, high, low)), None
            return self._fit_step_and_base(
                columns, weights, np.minimum(low, 0), np.maximum(high, 0)
            )

    def search_rows(self, values: Array, weights: Array | None) -> tuple[Array, Array]:
        """Return the best positive step for each whole row, and a base that is whole steps.

        Signed levels have a base of 0. `weights` says how much the error of each column counts.
        """
        low, high = values.min(axis=1, initial=0), values.max(axis=1, initial=0)
        span = np.maximum(high, -low) if self.lowest else high - low
        whole = span / np.float32(self.lowest + self.count - 1)
        zeros = np.zeros_like(low) if self.lowest else np.rint(-low * inverse(whole))
        if self.count > 1 << _SEARCHED_BITS:
            return whole, -zeros * whole

        def error(share: float) -> Array:
            scaled = values * inverse(whole * share)[:, None] + zeros[:, None]
            squares = np.square((self.snap(scaled.copy()) - scaled) * share)
            return np.asarray((squares if weights is None else squares * weights).sum(axis=1))

        best = np.argmin(list(map(error, _COVERED)), axis=0)
        steps = whole * np.array(_COVERED, np.float32)[best]
        return steps, -zeros * steps

    def _fit_step(self, columns: Array, weights: Array | None, largest: Array) -> Array:
        """Return each group's step for signed levels, which maps `largest` to the lowest level."""
        if self.count > 1 << _SEARCHED_BITS:
            return np.asarray(largest / np.float32(self.lowest))
        best, best_gain = np.zeros_like(largest), np.zeros_like(largest)
        levels = None  # reused as a buffer, since fresh pages cost more than the arithmetic
        for stretch in _STRETCHES:
            outermost = np.float32(self.lowest * (1 + 2 * stretch / self.count))
            levels = self.nearest(columns, largest / outermost, None, levels)
            # For fixed levels the least-squares step is Σ l·w / Σ l², and it takes
            # step × Σ l·w off the squared error.
            weighted = levels if weights is None else levels * weights
            overlap = _dot(weighted, columns)
            steps = overlap * inverse(_dot(weighted, levels))
            best = np.where(steps * overlap > best_gain, steps, best)
            best_gain = np.maximum(steps * overlap, best_gain)
        return np.asarray(best)

    def _fit_step_and_base(
        self, columns: Array, weights: Array | None, low: Array, high: Array
    ) -> tuple[Array, Array]:
        """Return each group's step and base for levels that start at 0.

        Each try picks levels, and then fits a line through them by weighted least squares. Steps
        are never negative, and bases never positive.
        """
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
            steps = np.where(steps > 0, steps, trial)  # zero if all weights fell on one level
            bases = np.minimum(mean - steps * middle, 0)
            error = _dot(shares, np.square(levels * steps + bases - columns))
            best_steps = np.where(error < least, steps, best_steps)
            best_bases = np.where(error < least, bases, best_bases)
            least = np.minimum(error, least)
        return best_steps, best_bases


@dataclass(frozen=True)
class Codebook(Levels):
    """Sixteen unevenly spaced levels, which are closer together near zero, where most weights are.

    A code has four bits, and picks one of the `entries`. Those are signed integers of `bits` bits.
    """

    name: str
    entries: tuple[int, ...]

    @property
    def count(self) -> int:
        return len(self.entries)

    def of(self, codes: Array) -> Array:
        return np.array(self.entries, np.float32).take(codes)

    def codes(self, levels: Array) -> Array:
        return self._tables[0].take(self._half_units(levels))

    def snap(self, values: Array) -> Array:
        return self._tables[1].take(self._half_units(values))

    def _half_units(self, values: Array) -> Array:
        """Return each value's index into `_tables`. It overwrites `values`."""
        values -= np.float32(self.lowest)
        values += values
        return values.clip(0, (2 << self.bits) - 1, out=values).astype(np.intp)

    @cached_property
    def _tables(self) -> tuple[Array, Array]:
        """The nearest code and the nearest level for each interval of half a unit.

        The entries are integers, so the nearest one changes only at a multiple of one half.
        """
        middles = np.arange(2 << self.bits) / 2 + 0.25 + self.lowest
        codes = np.abs(middles[:, None] - self.entries).argmin(axis=1).astype(np.uint8)
        return codes, self.of(codes)


# The non-linear codebook, which gives about a fifth less squared error than int4. Its levels have
# only six bits, so that AVX2 can add up two quads of products in 16 bits before it widens them.
NL = Codebook(6, -32, "nl", (-32, -25, -20, -16, -12, -9, -6, -3, 0, 3, 6, 9, 13, 17, 22, 28))

# The codebook of GGUF's IQ4_NL and IQ4_XS.
IQ = Codebook(
    8, -128, "iq", (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
)

# MXFP4's four-bit floats, doubled. Six bits let it share the kernels of the non-linear codebook.
FP4 = Codebook(6, -32, "fp", (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12))


def _mirrored(bits: int, name: str, *sizes: int) -> Codebook:
    """Return the codebook of some sizes with both signs. If they are few, the last is repeated."""
    eight = (*sizes, *sizes[-1:] * (8 - len(sizes)))
    return Codebook(bits, -(1 << bits - 1), name, (*(-size for size in eight[::-1]), *eight))


# The levels that the lattices of GGUF's IQ1 and IQ3_S, of its IQ2 and of its IQ3_XXS are made of.
ODD = _mirrored(6, "odd", 1, 3, 5, 7, 9, 11, 13, 15)
IQ2 = _mirrored(8, "iqtwo", 8, 25, 43)
IQ3 = _mirrored(8, "iqthree", 4, 12, 20, 28, 36, 44, 52, 62)

# Every device is offered the first table. The others only hold the values of a source.
CODEBOOKS = {codebook.name: codebook for codebook in (NL, IQ)}
SOURCE_CODEBOOKS = {codebook.name: codebook for codebook in (FP4, ODD, IQ2, IQ3)}


def inverse(numbers: Array) -> Array:
    """Return 1 ÷ each number, or 0 where that might not be finite."""
    usable = np.abs(numbers) > 1e-30
    return np.asarray(np.divide(1, numbers, out=np.zeros_like(numbers), where=usable))


def _dot(a: Array, b: Array) -> Array:
    return np.asarray(np.einsum("k...,k...->...", a, b))
