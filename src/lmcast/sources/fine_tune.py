"""Reads what a trainer leaves around an adapter: the name of its base model, and its tokenizer."""

from dataclasses import replace
from pathlib import Path

from lmcast.errors import SourceError
from lmcast.sources import lora
from lmcast.sources.checkpoint import MODULES_FILE, Checkpoint
from lmcast.sources.folder import Folder
from lmcast.sources.hub_names import hub_name
from lmcast.sources.huggingface import GENERATION_FILE, holds_weights
from lmcast.sources.pooling import with_pooling
from lmcast.sources.tokenizer import SETTINGS_FILE, end_tokens, read_tokenizer
from lmcast.sources.tokenizer.classes import AutoTokenizerRules
from lmcast.sources.tokenizer.template import read_template
from lmcast.text.template import ChatTemplate
from lmcast.text.tokenizer import Tokenizer


def is_fine_tune(folder: Folder) -> bool:
    """Return whether a folder has an adapter and no model. A trainer may have left a config."""
    return folder.has(lora.CONFIG_FILE) and not holds_weights(folder)


def base_name(folder: Folder, config: lora.AdapterConfig) -> str:
    """Return the source that an adapter's config names as its base, or raise SourceError.

    A path is as the trainer was given it. So it is looked for from the current folder, and then
    from the adapter's own and the one above that.
    """
    if not (name := config.base_model_name_or_path):
        raise SourceError(f"the adapter {folder.name} names no base model; give one with --base")
    starts = [Path(), *(() if folder.revision else (folder.path, folder.path.resolve().parent))]
    for path in (start / name for start in starts):
        if path.exists():
            return str(path.absolute())
    return f"{name}@{config.revision}" if config.revision and hub_name(name) else name


def with_own_files(
    merged: Checkpoint, folder: Folder, adapter: lora.Adapter, rules: AutoTokenizerRules
) -> Checkpoint:
    """Return a merged model under its adapter's name, and with that folder's tokenizer, if any.

    Training may have added tokens, and may have changed the chat template and the end token.
    """
    inherited = merged.tokenizer.definition if merged.tokenizer else None
    tokenizer = read_tokenizer(folder, merged.config, rules, inherited) or merged.tokenizer
    source = read_template(folder, folder.json(SETTINGS_FILE), "vision_config" in merged.config)
    if not source and merged.tokenizer and merged.tokenizer.template:
        source = merged.tokenizer.template.source
    if tokenizer and source and source != (tokenizer.template and tokenizer.template.source):
        special = tokenizer.special_tokens
        tokenizer = Tokenizer(tokenizer.definition, special, ChatTemplate(source, special))
    generation = folder.json(GENERATION_FILE)
    ends = end_tokens({folder.path / GENERATION_FILE: generation}, tokenizer)
    weights = adapter.files[1]
    tuned = replace(
        merged,
        name=folder.name,
        revision=folder.revision,
        tokenizer=tokenizer,
        end_tokens=tuple(sorted({*merged.end_tokens, *ends})),
        generation=generation or merged.generation,
        weight_files=lambda: adapter.files,
        weight_tags=lambda: [(weights.path.name, weights.digest)],
        other_files=[file for file in folder.used.values() if file != weights],
        original_name="",
    )
    return with_pooling(tuned, folder) if folder.has(MODULES_FILE) else tuned
