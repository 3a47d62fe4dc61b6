"""Measurements of a bundle: its speed, and its distance from its source."""
