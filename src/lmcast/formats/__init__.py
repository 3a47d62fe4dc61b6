"""Number formats. Each has a `name`, and a `round` that gives the values as they are stored."""

from typing import TypeAlias

from lmcast.formats.activations import Q8, BlockedInt8
from lmcast.formats.grouped import Coded, Grouped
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
    "weight_format",
]


def weight_format(name: str, group: int = 32) -> WeightFormat | None:
    return FLOATS.get(name) or Grouped.named(name, group)
