"""Number formats. Each has a `name`, and a `round` that gives the values as they are stored."""

from typing import TypeAlias

from lmcast.formats.activations import Q8, BlockedInt8
from lmcast.formats.grouped import Grouped
from lmcast.formats.plain import BF16, F16, F32, FLOATS, I32, Array, Plain

WeightFormat: TypeAlias = Plain | Grouped
Format: TypeAlias = WeightFormat | BlockedInt8

__all__ = [
    "BF16",
    "F16",
    "F32",
    "FLOATS",
    "I32",
    "Q8",
    "Array",
    "BlockedInt8",
    "Format",
    "Grouped",
    "Plain",
    "WeightFormat",
]
