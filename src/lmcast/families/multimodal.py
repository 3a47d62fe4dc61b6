"""Finds the text model in a multimodal checkpoint, which holds towers as well."""

import re
from collections.abc import Collection, Iterable, Mapping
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


def is_nested(names: Iterable[str]) -> bool:
    """Return whether some names are those of a text model within a multimodal one."""
    return any(re.match(pattern, name) for name in names for pattern, _ in _TEXT_RENAMES)


def text_items(items: Mapping[str, Item], towers: Collection[str]) -> dict[str, Item]:
    """Return only the text model's items, named as if it stood alone."""
    inside, found = tuple(f"{tower}." for tower in towers), unnested(items, towers)
    return {name: item for name, item in found.items() if not f"{name}.".startswith(inside)}


def unnested(items: Mapping[str, Item], towers: Iterable[str]) -> dict[str, Item]:
    """Rename the text model's items as if it stood alone, and move each tower to the top level."""
    any_tower = "|".join(map(re.escape, towers))
    renames = (*_TEXT_RENAMES, (rf"^model\.(?=(?:{any_tower})(?:\.|$))", ""), _TOWER_RENAME)

    def rename(name: str) -> str:
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        return name

    return {rename(name): item for name, item in items.items()}
