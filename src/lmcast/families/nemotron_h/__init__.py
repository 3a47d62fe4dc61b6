"""Nemotron-H and Nemotron 3, in which each layer is Mamba-2, attention, an MLP or experts."""

from lmcast.families.nemotron_h.text import TEXT

__all__ = ["TEXT"]
