"""Qwen3-VL, whose text model is a Qwen3 with M-RoPE, and whose tower takes images of any shape."""

from lmcast.families.qwen3_vl.text import TEXT
from lmcast.families.qwen3_vl.vision import VISION

__all__ = ["TEXT", "VISION"]
