"""The configs that a bundle carries, for rebuilding it and for `transformers` to read.

None is named `config.json`, since a folder with that file is taken for a source and is never run.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmcast.bundle.read import Bundle, DamagedBundle
from lmcast.errors import BundleError
from lmcast.files import parse_json
from lmcast.text.tokenizer import Tokenizer

MODEL_CONFIG = "model_config.json"
PROCESSOR_CONFIG = "preprocessor_config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"

# For each sampling option: its key in a generation config, and its least and greatest value.
_SAMPLING = {
    "temperature": ("temperature", 0, 100),
    "top_k": ("top_k", 0, 2**31 - 1),
    "top_p": ("top_p", 0, 1),
    "min_p": ("min_p", 0, 1),
    "repeat_penalty": ("repetition_penalty", 0.001, 1000),
    "repeat_last_n": ("repeat_last_n", -1, 2**31 - 1),
}

# Trainers leave the paths of their machines in configs, under keys such as `_name_or_path`.
_PATH_KEY = re.compile(r"(^|_)(path|dir|directory|folder|file)s?$")
_PATH_VALUE = re.compile(r"(~\w*|\.\.?|[A-Za-z]:|file:/*|\\)?[/\\][^/\\]")


def write_config(folder: Path, name: str, fields: Mapping[str, Any]) -> None:
    """Write a source's config into a bundle's folder, without any field that holds a path."""
    _write(folder / name, _without_paths(fields))


def write_tokenizer_config(folder: Path, tokenizer: Tokenizer) -> None:
    """Write the settings with which `transformers` takes the bundle's `tokenizer.json` as it is.

    The source's own settings would name a class that rebuilds the tokenizer, and lmcast has already
    applied whatever that class changes.
    """
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    _write(folder / TOKENIZER_CONFIG, settings | dict(tokenizer.special_tokens))


def read_config_file(bundle: Bundle, name: str) -> dict[str, Any]:
    """Return one of a bundle's configs, or an empty one if the bundle has none of that name."""
    if name not in bundle.manifest.files:
        return {}
    text = bundle.read(name).decode(errors="replace")
    try:
        return parse_json(text, name, BundleError)
    except BundleError as cause:
        raise DamagedBundle(bundle.folder, str(cause)) from cause


def own_sampling(bundle: Bundle) -> dict[str, float]:
    """Return the sampling options that the model's makers advise, under lmcast's names."""
    return advised_sampling(read_config_file(bundle, GENERATION_CONFIG))


def advised_sampling(config: Mapping[str, Any]) -> dict[str, float]:
    """Return the sampling options in a generation config. A value that is not valid is left out."""
    found = dict[str, float]()
    for name, (key, least, most) in _SAMPLING.items():
        if type(config.get(key)) in (int, float) and least <= config[key] <= most:
            found[name] = int(config[key]) if name in ("top_k", "repeat_last_n") else config[key]
    if found.get("repeat_penalty", 1) != 1:
        found.setdefault("repeat_last_n", -1)  # `transformers` penalises the whole sequence
    return found | ({"temperature": 0} if config.get("do_sample") is False else {})


def _write(path: Path, fields: object) -> None:
    path.write_text(json.dumps(fields, indent=1) + "\n", encoding="utf-8")


def _without_paths(value: object) -> object:
    if isinstance(value, Mapping):
        return {
            key: _without_paths(item)
            for key, item in sorted(value.items(), key=lambda pair: str(pair[0]))
            if not (_PATH_KEY.search(str(key)) or _is_path(key) or _is_path(item))
        }
    if isinstance(value, list | tuple):
        return [_without_paths(item) for item in value if not _is_path(item)]
    return value


def _is_path(value: object) -> bool:
    return isinstance(value, str) and bool(_PATH_VALUE.match(value))
