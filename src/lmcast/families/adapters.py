"""Gives an adapter's tensors the names that they have in the model to which it is applied."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from lmcast.families import multimodal, renamed
from lmcast.families.layouts import Item, halved
from lmcast.families.registry import VISION_MODELS
from lmcast.nn.config import Config
from lmcast.sources import Checkpoint
from lmcast.sources.lora import Adapter, Factors

_TOWERS = {name for model in VISION_MODELS.values() for name in model.towers}


def renamed_adapter(adapter: Adapter, checkpoint: Checkpoint, config: Config) -> Adapter:
    """Return an adapter under the names of a family's graphs.

    If it was trained on a multimodal model and the checkpoint has only the text model, its tensors
    for the towers are left out.
    """
    parts = adapter.modules, adapter.stacks, adapter.token_rows, adapter.saved
    names = {name: name for part in parts for name in part}
    if "vision_config" not in checkpoint.config and multimodal.is_nested(names):
        names = multimodal.text_items(names, _TOWERS)
    new_names = {old: new for new, old in renamed(checkpoint, config, names).items()}

    def under_new_names(items: Mapping[str, Item]) -> dict[str, Item]:
        return {new_names[name]: item for name, item in items.items() if name in new_names}

    return replace(
        adapter,
        modules=under_new_names(adapter.modules),
        stacks=under_new_names(adapter.stacks),
        token_rows=under_new_names(adapter.token_rows),
        saved=under_new_names(adapter.saved),
    )


def halved_factors(factors: Factors) -> list[Factors]:
    """Return the updates of the first half of a module's outputs, and of the second."""
    up, magnitudes, bias = (
        halved(part) if part else [None, None]
        for part in (factors.up, factors.magnitudes, factors.bias)
    )
    return [
        Factors(factors.down, half, factors.is_table, *vectors)
        for half, *vectors in zip(up, magnitudes, bias, strict=True)
        if half
    ]


def depth_of(modules: Iterable[str]) -> int:
    """Return how many text layers there are up to the last one that the modules name."""
    found = (re.match(r"model\.layers\.(\d+)\.", module) for module in modules)
    return max((int(match[1]) + 1 for match in found if match), default=0)
