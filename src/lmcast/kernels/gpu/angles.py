"""Sines and cosines for RoPE, whose angles reach millions.

A GPU's own are accurate only within one turn, and its compiler may undo a range reduction that is
written in floats. So the angle is reduced in integers, to a 32-bit fraction of a turn.
"""

import math

from lmcast.kernels.arithmetic import magnitude, minimum
from lmcast.kernels.gpu.group import WorkGroup
from lmcast.kernels.language.expression import F32, I32, U32, Expr, where

# The high and the low word of 2⁶⁶ ÷ 2π.
_HIGH, _LOW = 0xA2F9836E, 0x4E441529

_QUARTER = 1 << 30  # of a turn

# Taylor's series for sin x, from x¹³ down, which is within 1e-9 up to a quarter of a turn.
_SINE = [(-1) ** (power // 2) / math.factorial(power) for power in range(13, 0, -2)]


def cos_or_sin(g: WorkGroup, angle: Expr, is_cos: Expr) -> Expr:
    """Return the cosine or the sine of an angle whose magnitude is below 2²⁶, within 3e-7."""
    angle = g.let("angle", angle)
    turn = _fraction_of_turn(g, g.let("size", magnitude(angle)))
    turn = where(angle < 0.0, 0 - turn, turn) + where(is_cos, U32(_QUARTER), 0)
    # The sine is the same on both sides of a quarter turn.
    turn = g.let("turn", turn)
    folded = where((turn + _QUARTER) >> 31 > 0, 2 * _QUARTER - turn, turn)
    x = g.let("radians_left", folded.bits_as(I32).to(F32) * (math.tau / 2**32))
    series = F32(_SINE[0])
    for coefficient in _SINE[1:]:
        series = series * (x * x) + coefficient
    return series * x


def _fraction_of_turn(g: WorkGroup, angle: Expr) -> Expr:
    """Return 2³² × angle ÷ 2π, modulo 2³², for an angle that is not negative.

    An angle from 1 up is a 24-bit integer × 2^(2 − shift). That integer times the high word of the
    shifted constant wraps around exactly, and the low word adds little enough for a float to do.
    """
    bits = g.let("bits", angle.bits_as(U32))
    mantissa = g.let("mantissa", bits & 0x7FFFFF | 0x800000)
    shift = g.let("shift", minimum(152 - (bits >> 23), 31))
    high, low = U32(_HIGH) >> shift, U32(_HIGH << 1 & 0xFFFFFFFF) << 31 - shift | U32(_LOW) >> shift
    carried = (mantissa.to(F32) * low.to(F32) * 2.0**-32).to(U32)
    small = (minimum(angle, 1.0) * (2**32 / math.tau)).to(U32)
    return g.let("fraction", where(angle < 1.0, small, mantissa * high + carried))
