"""Compiles a tokenizer and a chat template into the tables with which C reads and writes text."""


class NotExact(Exception):
    """Says why no table gives exactly what Python does. The C call then fails with this reason."""
