"""Number formats. Each has a `name`, and a `round` that gives the values as they are stored."""

from itertools import product
from typing import TypeAlias

from lmcast.formats.activations import Q8, BlockedInt8
from lmcast.formats.grouped import Coded, Grouped
from lmcast.formats.levels import CODEBOOKS
from lmcast.formats.paged import Paged
from lmcast.formats.plain import BF16, F16, F32, FLOATS, I8, I32, Array, Plain
from lmcast.formats.stored import Stored

WeightFormat: TypeAlias = Plain | Grouped
Format: TypeAlias = WeightFormat | BlockedInt8 | Paged

__all__ = [
    "BF16",
    "F16",
    "F32",
    "FLOATS",
    "I8",
    "I32",
    "Q8",
    "Array",
    "BlockedInt8",
    "Coded",
    "Format",
    "Grouped",
    "Paged",
    "Plain",
    "Stored",
    "WeightFormat",
    "every_weight_format",
    "weight_format",
]


def weight_format(name: str, group: int = 32) -> WeightFormat | None:
    return FLOATS.get(name) or Grouped.named(name, group)


def every_weight_format() -> list[WeightFormat]:
    """All that have a name, and so that a source, an option or a recipe may give a matrix."""
    codes = [*(f"int{bits}" for bits in range(2, 9)), *(f"{name}4" for name in CODEBOOKS)]
    parts = codes, ("g16", "g32", "g64", "g128"), ("", "k"), ("", "m", "z"), ("", "-f32")
    named = (Grouped.named("".join(each)) for each in product(*parts))
    return [*FLOATS.values(), *filter(None, named)]
