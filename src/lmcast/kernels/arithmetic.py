"""The arithmetic that kernels share. It works on scalars and on vectors, for every back end."""

import math
from collections.abc import Callable

from lmcast import formats
from lmcast.formats.plain import F16_LIMIT
from lmcast.kernels.language.expression import F32, I8, I32, U8, U16, U32, Expr, Type, where
from lmcast.kernels.language.function import Function, primitive

LOG2_E = math.log2(math.e)

# A float32 this large has no fraction, so adding it to a small number rounds that to the nearest
# integer, ties to even. The integer is then in the low bits of the sum, in two's complement.
ROUNDER = 1.5 * 2**23

# A minimax polynomial for 2^r on [−½, ½], from r⁵ down, within 1e-7. It is exactly 1 at 0.
_EXP2 = (0.00132647274, 0.00967151297, 0.0555073375, 0.240222421, 0.693146978, 1.0)

# The series for the normal distribution's tail in `gelu`, from t⁵ down to t, within 1e-7.
_NORMAL_TAIL = (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530)


@primitive
def fma(f: Function, a: Expr, b: Expr, c: Expr) -> Expr:
    """Return a × b + c. It rounds once only where the instruction set has an FMA.

    The C compiler is never allowed to fuse a product and a sum by itself.
    """
    return a * b + c


@primitive
def maximum(f: Function, a: Expr, b: Expr) -> Expr:
    """Return the larger value, or `b` if either is NaN."""
    return where(a > b, a, b)


@primitive
def minimum(f: Function, a: Expr, b: Expr) -> Expr:
    """Return the smaller value, or `b` if either is NaN."""
    return where(a < b, a, b)


def magnitude(x: Expr) -> Expr:
    """Return the absolute value of a float, by clearing its sign bit."""
    return (x.bits_as(I32) & 0x7FFFFFFF).bits_as(F32)


@primitive
def exp2(f: Function, x: Expr) -> Expr:
    """Return 2^x, which is exactly zero below −127 and is always finite.

    It splits x into the nearest integer, which becomes the exponent's bits, and a rest, which goes
    through a polynomial.
    """
    x = f.let("clamped", minimum(127.0, maximum(-127.0, x)))
    biased = f.let("biased", x + (ROUNDER + 127))  # its low bits are the result's exponent
    rest = f.let("rest", x - (biased - (ROUNDER + 127)))
    power = x.type(_EXP2[0])
    for coefficient in _EXP2[1:]:
        power = f.let("power", fma(power, rest, coefficient))
    return power * (biased.bits_as(U32) << 23).bits_as(F32)


@primitive
def silu(f: Function, x: Expr) -> Expr:
    return x / (1.0 + exp2(x * -LOG2_E))


@primitive
def softplus(f: Function, x: Expr) -> Expr:
    """Return ln(1 + eˣ), as max(x, 0) + 2 artanh z, where z = t ÷ (2 + t) and t = e^−|x|.

    z is at most ⅓, so the series up to z¹³ is within 1e-8.
    """
    t = f.let("t", exp2(magnitude(x) * -LOG2_E))
    z = f.let("z", t / (2.0 + t))
    series = x.type(2 / 13)
    for power in range(11, 0, -2):
        series = f.let("series", fma(series, z * z, 2 / power))
    return fma(series, z, maximum(0.0, x))


@primitive
def gelu_tanh(f: Function, x: Expr) -> Expr:
    """Return GELU in its tanh form, using that (1 + tanh u) / 2 is the sigmoid of 2u."""
    inner = x * (1.0 + 0.044715 * (x * x))
    return x / (1.0 + exp2(inner * (-2 * math.sqrt(2 / math.pi) * LOG2_E)))


@primitive
def gelu(f: Function, x: Expr) -> Expr:
    """Return x × Φ(x), with the normal distribution's tail from Abramowitz and Stegun, 26.2.17."""
    t = f.let("t", 1.0 / fma(magnitude(x), 0.2316419, 1.0))
    series = x.type(_NORMAL_TAIL[0])
    for coefficient in (*_NORMAL_TAIL[1:], 0.0):
        series = f.let("series", fma(series, t, coefficient))
    tail = f.let("tail", series * exp2(x * x * (-LOG2_E / 2)) * (2 * math.pi) ** -0.5)
    return x * where(x > 0.0, 1.0 - tail, tail)


@primitive
def tanh(f: Function, x: Expr) -> Expr:
    """Return tanh x within 2e-7. Near zero that would be a large share, so a series takes over."""
    square = f.let("square", x * x)
    series = x * fma(square, fma(square, 2 / 15, -1 / 3), 1.0)
    return where(square < 0.01, series, 1.0 - 2.0 / (1.0 + exp2(x * (2 * LOG2_E))))


@primitive
def from_f16(f: Function, stored: Expr) -> Expr:
    """Return the float32 value of a float16 that is held as 16 bits."""
    bits = f.let("bits", stored.to(I32))
    body = f.let("body", (bits & 0x7FFF) << 13)
    # A subnormal float16 must not pass through a subnormal float32, which a GPU takes for zero.
    subnormal = (body.to(F32) * 2.0**-37).bits_as(I32)
    finite = where(body < 1 << 23, subnormal, body + (112 << 23))
    unsigned = where(body >= 0x7C00 << 13, body | 0x7F800000, finite)
    return (unsigned | (bits & 0x8000) << 16).bits_as(F32)


@primitive
def to_f16(f: Function, x: Expr) -> Expr:
    """Return the bits of the nearest float16, ties to even. `x` must be in its range, or NaN."""
    body = f.let("body", magnitude(x).bits_as(I32))
    normal = (body + (0xFFF - (112 << 23)) + (body >> 13 & 1)) >> 13
    # Floats near ½ lie 2⁻²⁴ apart, as subnormal float16s do, so the addition does the rounding.
    subnormal = (magnitude(x) + 0.5).bits_as(I32) - 0x3F000000
    finite = f.let("finite", where(body < 113 << 23, subnormal, normal))
    return (where(body > 0x7F800000, 0x7E00, finite) | (x.bits_as(I32) >> 16 & 0x8000)).to(U16)


@primitive
def from_bf16(f: Function, stored: Expr) -> Expr:
    return (stored.to(U32) << 16).bits_as(F32)


@primitive
def to_bf16(f: Function, x: Expr) -> Expr:
    """Return the bits of the nearest bfloat16, ties to even, or of NaN if `x` is past its range."""
    body = f.let("body", magnitude(x).bits_as(I32))
    rounded = (body + 0x7FFF + (body >> 16 & 1)) >> 16
    return (where(body < 0x7F7F8000, rounded, 0x7FC0) | (x.bits_as(I32) >> 16 & 0x8000)).to(U16)


@primitive
def from_e8m0(f: Function, stored: Expr) -> Expr:
    """Return the power of two that a byte stands for. The least, 2⁻¹²⁸, becomes zero."""
    return (stored.to(U32) << 23).bits_as(F32) * 0.5


@primitive
def sigmoid(f: Function, x: Expr) -> Expr:
    return 1.0 / (1.0 + exp2(x * -LOG2_E))


def stored_type(format: formats.Format) -> Type:
    """Return the kernel type that holds a value of a plain format. 16-bit floats are u16."""
    types = {"f32": F32, "i32": I32, "f16": U16, "bf16": U16, "int8": I8, "uint8": U8, "e8m0": U8}
    return types[format.name]


def widen(format: formats.Format, stored: Expr) -> Expr:
    """Convert values that were loaded in a plain format to float32."""
    if format.name in _WIDEN:
        return _WIDEN[format.name](stored)
    return stored if format == formats.F32 else stored.to(I32).to(F32)


def checked_f16(x: Expr) -> Expr:
    """Return the bits of the nearest float16, or of NaN if `x` is past its range."""
    nan = (x.bits_as(I32) | 0x7FC00000).bits_as(F32)
    return to_f16(where(magnitude(x) < F16_LIMIT, x, nan))


def narrowed(format: formats.Plain, x: Expr) -> Expr:
    """Return float32 values as a cache of this float format stores them."""
    return x if format == formats.F32 else _NARROW[format.name](x)


_NARROW = {"f16": checked_f16, "bf16": to_bf16}
_WIDEN = {"f16": from_f16, "bf16": from_bf16, "e8m0": from_e8m0}


def reduce_lanes(
    f: Function, name: str, vector: Expr, combine: Callable[[Expr, Expr], Expr]
) -> Expr:
    """Combine a vector's lanes into a scalar, as a tree whose order is fixed."""
    vector = f.let(name, vector)
    lanes = distance = vector.type.lanes
    while distance := distance // 2:
        f.set(vector, combine(vector, vector.shuffle([lane ^ distance for lane in range(lanes)])))
    return f.let(name, vector.lane(0))


def each_byte(mask: int) -> int:
    """Return a 32-bit word that has `mask` in each of its four bytes."""
    return mask * 0x01010101
