"""Granite 4, whose layers are mostly Mamba-2, with or without experts."""

from lmcast.families.granite_moe_hybrid.text import TEXT

__all__ = ["TEXT"]
