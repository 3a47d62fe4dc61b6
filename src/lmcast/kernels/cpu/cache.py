"""The CPU's code to read and write paged state, such as the KV cache."""

from lmcast.formats.paged import GROUP
from lmcast.kernels import arithmetic
from lmcast.kernels.arithmetic import ROUNDER, checked_f16, from_f16, maximum, minimum
from lmcast.kernels.cpu.loops import largest_magnitude, pieces
from lmcast.kernels.language.expression import F32, I8, I32, I64, Expr, Operand, where
from lmcast.kernels.language.function import Function
from lmcast.kernels.layout import CacheLayout


class Cache(CacheLayout):
    """A state tensor's layout, with vector reads and writes that convert to and from float32."""

    def scales(self, f: Function, tile: Expr, lanes: int) -> Expr | None:
        """Widen an int8 tile's scales into an array for `read`. Other formats give None."""
        if not (count := self.format.scales_per_position(self.head_size) * self.block_size):
            return None
        scales = f.array("scales", F32, count)
        for i, n in pieces(f, count, lanes):
            f.store(scales + i, from_f16((self.scale_address(tile) + i).load(lanes, n)), n)
        return scales

    def read(
        self, tile: Expr, scales: Expr | None, offset: Expr, index: Operand, lanes: int, count: int
    ) -> Expr:
        """Load `count` adjacent values as float32, from value `index` at a block `offset`.

        They are successive values of one position or, in a transposed cache, the same value of
        successive positions.
        """
        stored = self.address(tile, offset, index).load(lanes, count)
        if scales is None:
            return arithmetic.widen(self.format.element, stored)
        scale = scales + I64(index) // GROUP * self.block_size + offset
        return stored.to(I32).to(F32) * (scale.load(lanes) if self.format.transposed else scale[0])

    def write(self, f: Function, tile: Expr, offset: Expr, source: Expr, lanes: int) -> None:
        """Store one head of one position, from the float32 values at `source`."""

        def put(index: Operand, stored: Expr, count: int) -> None:
            stored, target = f.let("stored", stored), self.address(tile, offset, index)
            if self.format.transposed:
                for lane in range(count):
                    f.set(target[lane * self.block_size], stored.lane(lane))
            else:
                f.store(target, stored, count)

        if self.element != I8:
            for i, count in pieces(f, self.head_size, lanes):
                value = (source + i).load(lanes, count)
                put(i, arithmetic.narrowed(self.format.element, value), count)
            return
        for i, width in pieces(f, self.head_size, GROUP):
            counts = {start: min(lanes, width - start) for start in range(0, width, lanes)}
            values = [f.let("value", (source + i + at).load(lanes, n)) for at, n in counts.items()]
            half = f.let("half", checked_f16(largest_magnitude(f, values) * (1 / 127)))
            f.set(self.scale_address(tile)[i // GROUP * self.block_size + offset], half)
            scale = f.let("scale", from_f16(half))
            inverse = f.let("inverse", where(scale > 0.0, 1.0 / scale, 0.0))
            for value, (at, count) in zip(values, counts.items(), strict=True):
                shifted = minimum(127.0, maximum(-127.0, value * inverse)) + ROUNDER
                put(i + at, shifted.bits_as(I32).to(I8), count)  # the low byte is the code
