"""Kernel expressions that unpack a block of integer weights, for every back end."""

from collections.abc import Callable
from dataclasses import dataclass

from lmcast.formats import Grouped, panels
from lmcast.formats.grouped import Field
from lmcast.kernels.arithmetic import each_byte
from lmcast.kernels.language.expression import F32, I32, U32, Expr, Operand, where
from lmcast.kernels.language.function import Function, primitive


@primitive
def look_up(f: Function, codes: Expr, a: Expr, b: Expr, c: Expr, d: Expr) -> Expr:
    """Replace each byte of `codes`, from 0 to 15, with that byte of a 16-byte table.

    The table is the four words `a` to `d`, which are the same in every lane.
    """
    found = codes.type(0)
    for shift in range(0, 32, 8):
        code = f.let("code", codes >> shift & 15)
        word = where(code < 8, where(code < 4, a, b), where(code < 12, c, d))
        found = found | (word >> (code & 3) * 8 & 0xFF) << shift
    return found


@dataclass(frozen=True)
class WeightBlock:
    """A block of 32 integer weights for each of some outputs, with one output in each lane.

    A weight's value is `step` × its byte + `floor`. Those two belong to a *part* of the block,
    which is the whole block unless the format's groups are of 16.
    """

    format: Grouped
    word: Callable[[Operand], Expr]  # loads a u32 for each lane, from a byte offset in the codes
    number: Callable[[Field, Operand], Expr]  # loads a field for one part, as float32

    def bytes(self, quad: int | Expr, up: int = 0) -> Expr:
        """Return a quad of weights in each u32 lane. A byte is a level minus the lowest level.

        Each byte is shifted `up` by so many bits, which costs a codebook nothing.
        """
        codes = None
        for low, width in self.format.planes:
            line, shift = quad * width // 8 + low, quad * width % 8
            shift = shift.to(U32) if isinstance(shift, Expr) else shift
            word = self.word(line * panels.LINE) >> shift
            bits = (word & each_byte((1 << width) - 1)) << low
            codes = bits if codes is None else codes | bits
        assert codes is not None
        if not (book := self.format.codebook):
            return codes << up
        table = bytes((entry - book.lowest) << up for entry in book.entries)
        return look_up(codes, *(int.from_bytes(table[i : i + 4], "little") for i in (0, 4, 8, 12)))

    def step(self, part: Operand) -> Expr:
        """Return the difference between the values of two adjacent bytes, as float32."""
        return self._product(part, "scale", "factor")

    def floor(self, part: Operand) -> Expr:
        """Return the value of a weight whose byte is 0, as float32."""
        if self.format.offset == "m":
            return self._product(part, "minimum", "minimum_factor")
        if self.format.offset == "z":
            return self.step(part) * self._product(part, "zero") * -1.0
        return self.step(part) * float(self.format.levels.lowest)

    def _product(self, part: Operand, *names: str) -> Expr:
        """Return the product of those of the named fields that the format has."""
        fields = (field for field in self.format.fields if field.name in names)
        first, *others = (self.number(field, part) for field in fields)
        return first * others[0] if others else first


def byte_of(word: Expr, index: int) -> Expr:
    """Return one unsigned byte of each u32 lane, as float32."""
    return (word >> 8 * index & 0xFF).to(I32).to(F32)
