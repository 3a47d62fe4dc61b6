"""RoPE settings for sources that store its frequencies, and not how they came about."""

from collections.abc import Sequence
from typing import Any


def by_factors(
    short: Sequence[float], long: Sequence[float], scale: float, switch: int
) -> dict[str, Any]:
    """LongRoPE divides each frequency by a number of its own, so it can state any of them."""
    return {
        "rope_type": "longrope",
        "short_factor": list(short),
        "long_factor": list(long),
        "attention_factor": scale,
        "original_max_position_embeddings": switch,
    }


def rotated_share(rotated: int, head_size: int) -> dict[str, float]:
    """The half keeps `int(head_size × share)` from falling short."""
    return {} if rotated == head_size else {"partial_rotary_factor": (rotated + 0.5) / head_size}
