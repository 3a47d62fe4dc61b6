"""The formats of state that is kept in blocks, such as the KV cache."""

from dataclasses import dataclass

import numpy as np

from lmcast.formats.plain import BF16, F16, F32, I8, Array, Plain, join_rows, split_rows

# The number of a position's values that share a scale in an int8 cache. Keys have a few very large
# channels, and one scale for a whole head would leave the other channels almost no bits.
GROUP = 32

ELEMENTS = {"f32": F32, "f16": F16, "bf16": BF16, "int8": I8}


@dataclass(frozen=True)
class Paged:
    """The format of a state tensor, whose shape is [blocks, heads, block size, head size].

    The values of one head in one block are stored together, as a *tile*. A tile is [block
    size][head size], or [head size][block size] if it is `transposed`. An int8 tile ends with its
    float16 scales, as [head size ÷ GROUP][block size].

    A value or a scale that is too large is stored as NaN, which reaches the logits of every row
    that attends to it, where the runtime reports it. Infinity would not do: a key's score could
    become minus infinity, and its position would be left out in silence.
    """

    element: Plain
    transposed: bool = False

    @property
    def name(self) -> str:
        return self.element.name + ("-transposed" if self.transposed else "")

    def scales_per_position(self, head_size: int) -> int:
        """Return how many scales one head has for each position. Only int8 has any."""
        return -(-head_size // GROUP) if self.element == I8 else 0

    def tile_bytes(self, block_size: int, head_size: int) -> int:
        scale_bytes = F16.row_bytes(self.scales_per_position(head_size))
        return block_size * (self.element.row_bytes(head_size) + scale_bytes)

    def round(self, values: Array) -> Array:
        return self._values(*self._codes(values))

    def encode(self, values: Array) -> Array:
        """Return the bytes of each tile of a [..., block size, head size] array."""
        codes, scales = self._codes(values)
        parts = (codes.swapaxes(-1, -2) if self.transposed else codes, scales.swapaxes(-1, -2))
        flat = (np.ascontiguousarray(part).reshape(*values.shape[:-2], -1) for part in parts)
        return np.concatenate([part.view(np.uint8) for part in flat if part.size], axis=-1)

    def decode(self, data: Array, block_size: int, head_size: int) -> Array:
        """Return the float32 values in some tiles' bytes, as [tiles, block size, head size]."""
        tiles = data.reshape(-1, self.tile_bytes(block_size, head_size))
        codes, scales = np.split(tiles, [block_size * self.element.row_bytes(head_size)], axis=1)
        codes = codes.copy().view(self.element.dtype)
        if self.transposed:
            codes = codes.reshape(-1, head_size, block_size).swapaxes(1, 2)
        shape = len(tiles), self.scales_per_position(head_size), block_size
        scales = scales.copy().view(F16.dtype).reshape(shape)
        return self._values(codes.reshape(-1, block_size, head_size), scales.swapaxes(1, 2))

    def _codes(self, values: Array) -> tuple[Array, Array]:
        """Return the values as they are stored, and their scales, which may be empty."""
        *outer, head_size = values.shape
        if self.element != I8:
            return _checked(self.element, values), np.empty((*outer, 0), F16.dtype)
        groups = split_rows(values.reshape(-1, head_size), GROUP)
        scales = _checked(F16, np.abs(groups).max(axis=2) * np.float32(1 / 127))
        steps = scales.astype(np.float32)[..., None]
        inverse = np.divide(1, steps, out=np.zeros_like(steps), where=steps > 0)
        codes = np.rint(np.clip(np.nan_to_num(groups * inverse), -127, 127)).astype(np.int8)
        return join_rows(codes, head_size).reshape(values.shape), scales.reshape(*outer, -1)

    def _values(self, codes: Array, scales: Array) -> Array:
        values = codes.astype(np.float32)
        if self.element == I8:
            values *= np.repeat(scales.astype(np.float32), GROUP, axis=-1)[..., : codes.shape[-1]]
        return values


def _checked(format: Plain, values: Array) -> Array:
    """Encode values, with NaN in place of those that overflow."""
    stored = format.encode(values)
    return np.where(np.isinf(stored), stored.dtype.type(np.nan), stored)
