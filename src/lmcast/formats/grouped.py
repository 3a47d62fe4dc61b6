"""Integer weights with one float16 scale for each group along a row."""

from dataclasses import dataclass

import numpy as np

from lmcast.formats.plain import F16, Array, join_rows, split_rows

# The search maps each group's largest weight to the code −(zero + stretch), and keeps the stretch
# with the least squared error. A positive stretch clips that weight to give the rest finer steps.
_STRETCHES = (0.0, 0.4, -0.4, 0.8, -0.8, 1.2)

# Finer formats gain too little from the search to pay for its time.
_SEARCHED_BITS = 5


@dataclass(frozen=True)
class Grouped:
    """weight = (code − zero) × scale, with unsigned codes.

    The scale is signed, so that a group's largest weight can take the one code that has no
    mirror image (−8 in int4).
    """

    bits: int
    group: int

    @property
    def name(self) -> str:
        return f"int{self.bits}g{self.group}"

    @property
    def zero(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def planes(self) -> tuple[tuple[int, int], ...]:
        """The (lowest bit, width) of the fields in which a code is stored. Widths divide a byte."""
        widths = [width for width in (8, 4, 2, 1) if self.bits & width]
        return tuple((sum(widths[:index]), width) for index, width in enumerate(widths))

    def encode(self, values: Array) -> tuple[Array, Array]:
        """[rows, width] as codes [rows, groups, group] and scales [rows, groups]."""
        groups = split_rows(values, self.group)
        # With one group in each column, every sum below is an addition of long vectors.
        columns = groups.reshape(-1, self.group).T.copy()
        scales = F16.encode(self._best_scales(columns))
        codes = self._nearest(columns, scales.astype(np.float32), out=columns)
        codes += np.float32(self.zero)
        return codes.astype(np.uint8).T.reshape(groups.shape), scales.reshape(groups.shape[:2])

    def decode(self, codes: Array, scales: Array, width: int) -> Array:
        signed = codes.astype(np.float32) - np.float32(self.zero)
        return join_rows(signed * scales.astype(np.float32)[..., None], width)

    def round(self, values: Array) -> Array:
        return self.decode(*self.encode(values), values.shape[1])

    def _nearest(self, columns: Array, scales: Array, out: Array | None = None) -> Array:
        usable = np.abs(scales) > 1e-30
        inverses = np.divide(1, scales, out=np.zeros_like(scales), where=usable)
        codes: Array = np.multiply(columns, inverses, out=out)
        np.rint(codes, out=codes)
        np.clip(codes, -self.zero, self.zero - 1, out=codes)
        return codes

    def _best_scales(self, columns: Array) -> Array:
        high, low = columns.max(axis=0), columns.min(axis=0)
        largest = np.where(high > -low, high, low)
        if self.bits > _SEARCHED_BITS:
            return np.asarray(largest / np.float32(-self.zero))
        best, best_gain = np.zeros_like(largest), np.zeros_like(largest)
        codes = None  # its memory is used again: fresh pages cost more than the arithmetic
        for stretch in _STRETCHES:
            codes = self._nearest(columns, largest / np.float32(-self.zero - stretch), codes)
            # For fixed codes the least-squares scale is Σ c·w / Σ c², and it takes
            # scale × Σ c·w off the squared error.
            overlap = np.einsum("kg,kg->g", codes, columns)
            scales = overlap / np.maximum(np.einsum("kg,kg->g", codes, codes), 1)
            with np.errstate(over="ignore"):
                gain = scales * overlap
            best = np.where(gain > best_gain, scales, best)
            best_gain = np.maximum(gain, best_gain)
        return np.asarray(best)
