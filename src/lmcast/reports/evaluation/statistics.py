"""Means and their standard errors in constant memory, and tests of paired differences."""

import math
from dataclasses import dataclass
from statistics import NormalDist

# A difference is within the noise unless chance would give it less often than this.
_SIGNIFICANCE = 0.05
_Z = NormalDist().inv_cdf(1 - _SIGNIFICANCE / 2)

# Fewer blocks tell too little about their spread for any difference to count.
_LEAST_BLOCKS = 4


@dataclass(frozen=True)
class Difference:
    """How far a model's score is from the first model's, on the same tokens or rows."""

    value: float
    standard_error: float | None
    within_noise: bool


class Mean:
    """A running mean. Neighbouring values may be correlated, so its error comes from blocks."""

    def __init__(self, block_size: int = 1) -> None:
        self._block_size, self.count = block_size, 0
        self._total = self._open = 0.0  # of all the values, and of those in the last block
        self._squares = 0.0  # of the sums of the whole blocks

    def add(self, value: float) -> None:
        self.count, self._total, self._open = (
            self.count + 1,
            self._total + value,
            self._open + value,
        )
        if self.count % self._block_size == 0:
            self._squares, self._open = self._squares + self._open**2, 0.0

    @property
    def value(self) -> float:
        return self._total / self.count

    @property
    def standard_error(self) -> float | None:
        """The standard error of the mean, or None if there are not two whole blocks."""
        if (blocks := self.count // self._block_size) < 2:
            return None
        deviations = max(0.0, self._squares - (self._total - self._open) ** 2 / blocks)
        return math.sqrt(deviations / (blocks - 1) / self._block_size / self.count)

    @property
    def is_within_noise(self) -> bool:
        """Whether a mean of differences cannot be told from zero, by Student's t-test."""
        if (blocks := self.count // self._block_size) < _LEAST_BLOCKS:
            return True
        # The first terms of the t distribution's quantile, as a series in 1 ÷ degrees of freedom.
        terms = (_Z**3 + _Z) / 4, (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96
        quantile = _Z + sum(term / (blocks - 1) ** n for n, term in enumerate(terms, 1))
        return abs(self.value) <= quantile * (self.standard_error or 0)


class Disagreements:
    """Compares which rows two models get right."""

    def __init__(self) -> None:
        self._differences, self._gained, self._lost = Mean(), 0, 0

    def add(self, is_right: bool, first_is_right: bool) -> None:
        self._differences.add(is_right - first_is_right)
        self._gained += is_right > first_is_right
        self._lost += is_right < first_is_right

    @property
    def difference(self) -> Difference:
        """The difference in accuracy. McNemar's test, corrected for continuity, tells the noise."""
        is_noise = abs(self._gained - self._lost) - 1 <= _Z * math.sqrt(self._gained + self._lost)
        return Difference(self._differences.value, self._differences.standard_error, is_noise)
