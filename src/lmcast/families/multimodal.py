"""Finds the text model in a multimodal checkpoint, which holds towers as well."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from lmcast.errors import SourceError
from lmcast.families.model import VisionModel

Item = TypeVar("Item")

# Versions of `transformers` nest the same modules in different ways.
_TEXT_RENAMES = (
    (r"^(model\.language_model|model\.text_model|language_model\.model)\.", "model."),
    (r"^language_model\.(?=lm_head\b)", ""),
    (r"^(language|text)_model\.", "model."),  # if the model was saved without its head
)
_TOWER_RENAME = r"(?<=^vision_tower\.)vision_model\.", ""

# The field that ties the output head to the embedding table, under its older name and its own.
_TIE_FIELDS = ("tie_embedding", "tie_word_embeddings")


def text_config(model: VisionModel, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config that the text model would have if it stood alone."""
    inner = fields.get("text_config")
    if not isinstance(inner, dict):
        raise SourceError("in config.json, text_config is missing")
    tied = next((fields[name] for name in _TIE_FIELDS if fields.get(name) is not None), model.tied)
    model_type = inner.get("model_type") or model.text_model.model_types[0]
    return inner | {"model_type": model_type} | dict.fromkeys(_TIE_FIELDS, tied)


def placeholders(fields: Mapping[str, Any], vocabulary: int) -> list[int]:
    """Return the ids of the tokens that stand for images, video or audio in a prompt.

    They are listed whether or not lmcast compiles the tower that would embed them.
    """
    media, endings = ("image", "video", "audio"), ("id", "index")
    ids = (fields.get(f"{medium}_token_{ending}") for medium in media for ending in endings)
    return sorted({id for id in ids if isinstance(id, int) and 0 <= id < vocabulary})


def unnested(model: VisionModel, items: Mapping[str, Item]) -> dict[str, Item]:
    """Rename the text model's items as if it stood alone, and move each tower to the top level."""
    towers = "|".join(map(re.escape, model.image_modules + model.unused_modules))
    renames = (*_TEXT_RENAMES, (rf"^model\.(?=(?:{towers})\.)", ""), _TOWER_RENAME)

    def rename(name: str) -> str:
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        return name

    return {rename(name): item for name, item in items.items()}
