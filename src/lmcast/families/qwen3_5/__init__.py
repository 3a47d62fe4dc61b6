"""Qwen3.5 and Qwen3.6, whose layers are mostly Gated DeltaNets, and their image tower."""

from lmcast.families.qwen3_5.text import TEXT
from lmcast.families.qwen3_5.vision import VISION

__all__ = ["TEXT", "VISION"]
