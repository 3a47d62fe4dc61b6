"""Checkpoints: a config, tensors that are read on demand, and a tokenizer."""

from lmcast.sources.checkpoint import Checkpoint, StoredTensor
from lmcast.sources.huggingface import open_huggingface as open_source

__all__ = ["Checkpoint", "StoredTensor", "open_source"]
