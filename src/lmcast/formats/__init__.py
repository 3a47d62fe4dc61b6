"""Number formats: how weights, activations and cached state are stored.

Every format has a `name`, and a `round` method that returns values as they come back from storage.

- `Plain` stores each value on its own, as float32, float16 and so on.
- `Grouped` stores integer weights, of which each group shares a scale.
- `BlockedInt8` stores the int8 activations that a quantised matmul reads.
- `Paged` stores state that is kept in blocks, such as the KV cache.
"""

from itertools import product
from typing import TypeAlias

from lmcast.formats.activations import Q8, BlockedInt8
from lmcast.formats.grouped import MXFP4, Coded, Grouped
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
    "MXFP4",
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
    """Return the weight format with this name, or None. `group` applies if the name has none."""
    return FLOATS.get(name) or Grouped.named(name, group)


def every_weight_format() -> list[WeightFormat]:
    """Return every weight format that any device may be offered."""
    codes = [*(f"int{bits}" for bits in range(2, 9)), *(f"{name}4" for name in CODEBOOKS)]
    parts = codes, ("g16", "g32", "g64", "g128"), ("", "k"), ("", "m", "z"), ("", "-f32")
    spellings = *product(*parts), *product(codes, ("c", "cz"))
    return [*FLOATS.values(), *filter(None, (Grouped.named("".join(s)) for s in spellings))]
