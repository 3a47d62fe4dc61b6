"""Checkpoints: a config, tensors that are read on demand, and a tokenizer."""

from lmcast.sources.checkpoint import Checkpoint, StoredTensor
from lmcast.sources.huggingface import open_huggingface as open_source
from lmcast.sources.huggingface import open_outline

__all__ = ["Checkpoint", "StoredTensor", "open_outline", "open_source"]
