"""Gathers a tokenizer from the several files over which a Hugging Face checkpoint spreads it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from lmcast.errors import SourceError
from lmcast.files import read_json, read_text
from lmcast.sources.folder import Folder
from lmcast.text.template import ChatTemplate
from lmcast.text.tokenizer import Tokenizer

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(source: Folder, model: Mapping[str, Any]) -> Tokenizer | None:
    """None if there is no `tokenizer.json`. Such a model takes token ids alone."""
    source.files(list(filter(source.has, TOKENIZER_FILES)))
    folder = source.path
    path = folder / "tokenizer.json"
    if not path.exists():
        return None
    config = _optional(folder / "tokenizer_config.json")
    named = _optional(folder / "special_tokens_map.json") | {k: v for k, v in config.items() if v}
    texts = {role: _content(token) for role, token in named.items() if role.endswith("_token")}
    special_tokens = {role: text for role, text in texts.items() if isinstance(text, str)}

    definition = read_text(path, SourceError)
    try:
        inner = tokenizers.Tokenizer.from_str(definition)
    except Exception as cause:  # the library raises nothing narrower
        raise SourceError(f"{path} is not a valid tokenizer: {cause}") from cause
    _add_listed_tokens(inner, config, special_tokens, folder)
    text = _template_source(folder, config)
    template = ChatTemplate(text, special_tokens) if text else None
    return Tokenizer(inner.to_str(), special_tokens, template)


def end_tokens(configs: Mapping[Path, Any], tokenizer: Tokenizer | None) -> tuple[int, ...]:
    """All that the configs and the tokenizer name."""
    ids = []
    for path, outer in configs.items():
        parts = (part for part in (outer, outer.get("text_config")) if isinstance(part, dict))
        found = (part.get("eos_token_id") for part in parts)
        ids += [id for x in found for id in (x if isinstance(x, list) else [x]) if id is not None]
        if not all(isinstance(id, int) for id in ids):
            raise SourceError(f"in {path}, eos_token_id must be a token id or a list of them")
    if tokenizer:
        texts = (tokenizer.special_tokens.get(role) for role in ("eos_token", "eot_token"))
        ids += [id for text in texts if text and (id := tokenizer.token_id(text)) is not None]
    return tuple(sorted(set(ids)))


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path, SourceError) if path.exists() else {}


def _content(token: object) -> object:
    return token.get("content") if isinstance(token, dict) else token


def _add_listed_tokens(
    inner: tokenizers.Tokenizer,
    config: dict[str, Any],
    special_tokens: dict[str, str],
    folder: Path,
) -> None:
    """Fine-tunes often list their new tokens in `tokenizer_config.json` alone."""
    known = {token.content for token in inner.get_added_tokens_decoder().values()}
    try:
        listed = sorted((config.get("added_tokens_decoder") or {}).items(), key=lambda e: int(e[0]))
        for _, entry in listed:
            if entry["content"] not in known:
                flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
                inner.add_tokens([tokenizers.AddedToken(entry["content"], **flags)])
                known.add(entry["content"])
    except (ValueError, LookupError, TypeError, AttributeError) as cause:
        path = folder / "tokenizer_config.json"
        raise SourceError(f"in {path}, added_tokens_decoder is not valid: {cause!r}") from cause
    in_vocabulary = (
        text for text in special_tokens.values() if inner.token_to_id(text) is not None
    )
    inner.add_special_tokens([text for text in in_vocabulary if text not in known])


def _template_source(folder: Path, config: dict[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja", SourceError)
    match config.get("chat_template") or _optional(folder / "chat_template.json").get(
        "chat_template"
    ):
        case str(source):
            return source
        case [*named]:
            for entry in named:
                match entry:
                    case {"name": "default", "template": str(source)}:
                        return source
    return None
