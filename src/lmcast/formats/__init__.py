"""Number formats. Each has a `name`, and a `round` that gives the values as they are stored."""

from typing import TypeAlias

from lmcast.formats.activations import Q8, BlockedInt8
from lmcast.formats.grouped import Grouped
from lmcast.formats.paged import Paged
from lmcast.formats.plain import BF16, F16, F32, FLOATS, I8, I32, Array, Plain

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
    "Format",
    "Grouped",
    "Paged",
    "Plain",
    "WeightFormat",
]
