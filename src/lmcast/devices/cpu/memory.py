"""Buffers that take up memory only once touched, on huge pages where the system has them."""

import contextlib
import mmap

import numpy as np

from lmcast.errors import BundleError
from lmcast.formats import Array

HUGE_PAGE = 2 << 20

# Without this flag Linux refuses a KV pool that is larger than memory, however little is used.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if hasattr(mmap, "MADV_HUGEPAGE") else 0)


def allocate(size: int, purpose: str) -> Array:
    """`size` zero bytes. Decode streams through them, and small pages cost it about a tenth."""
    try:
        memory = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    except (OSError, OverflowError) as cause:
        raise BundleError(
            f"not enough memory for {size:,} bytes of {purpose}; "
            "compile with a smaller --context, --batch or --quant"
        ) from cause
    if size >= HUGE_PAGE:
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(memory, np.uint8)
    start = -array.ctypes.data % HUGE_PAGE
    return array[start : start + size]
