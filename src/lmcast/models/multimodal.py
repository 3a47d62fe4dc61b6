"""The text model inside a checkpoint that has towers for images or sound too."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from lmcast.errors import SourceError
from lmcast.sources import StoredTensor

# Each such model type, and that of its text model.
TEXT_MODELS = {"gemma3": "gemma3_text", "gemma4": "gemma4_text"}

_TOWERS = re.compile(r"(model\.)?(\w+_tower|multi_modal_projector|embed_vision|embed_audio)\.")
_PREFIXES = {
    "model.language_model.": "model.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
}


def text_config(fields: Mapping[str, Any]) -> dict[str, Any]:
    inner = fields.get("text_config")
    if not isinstance(inner, dict):
        raise SourceError("in config.json, text_config is missing")
    warnings.warn(f"only the text model of {fields['model_type']} is used", stacklevel=1)
    outer = {"model_type": TEXT_MODELS[fields["model_type"]]}
    return inner | outer | {"tie_word_embeddings": fields.get("tie_word_embeddings")}


def text_tensors(stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Under the names that they have in a checkpoint of the text model alone."""

    def rename(name: str) -> str:
        found = (new + name[len(old) :] for old, new in _PREFIXES.items() if name.startswith(old))
        return next(found, name)

    return {rename(name): tensor for name, tensor in stored.items() if not _TOWERS.match(name)}
