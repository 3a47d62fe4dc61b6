"""Sizes as people write and read them."""

import re
from decimal import Decimal

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?)b?|b?)\s*", re.IGNORECASE)


def read_size(size: object) -> int:
    """Plain bytes, or a number with a unit such as MB (10⁶) or GiB (2³⁰). Raises ValueError."""
    if not (found := _SIZE.fullmatch(str(size))):
        raise ValueError("expected a size such as 500MB or 16GiB")
    power = "kmgt".index(found[2].lower()) + 1 if found[2] else 0
    return int(Decimal(found[1]) * (1024 if found[3] else 1000) ** power)


def in_units(size: float) -> str:
    """To three figures, in powers of 1000."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
