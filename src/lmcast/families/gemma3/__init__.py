"""Gemma 3, and the image tower that its larger models have."""

from lmcast.families.gemma3.text import TEXT
from lmcast.families.gemma3.vision import VISION

__all__ = ["TEXT", "VISION"]
