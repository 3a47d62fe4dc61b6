"""Builds a checkpoint's tokenizer from its files, in the same way as `transformers` 5."""

import warnings
from collections.abc import Mapping
from enum import Enum, auto
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.models import Unigram

from lmcast.errors import SourceError
from lmcast.sources.folder import Folder
from lmcast.sources.tokenizer.classes import (
    AutoTokenizerRules,
    TokenizerClass,
    class_of,
    fix_mistral_regex,
    precompiled_normalizer,
)
from lmcast.sources.tokenizer.sentencepiece import MODEL_FILE, read_sentencepiece
from lmcast.sources.tokenizer.template import read_template
from lmcast.sources.tokenizer.tokens import add_tokens, read_token_lists
from lmcast.text.template import ChatTemplate
from lmcast.text.tokenizer import Tokenizer

SETTINGS_FILE = "tokenizer_config.json"

# Why a file of a tokenizer may not be enough.
_INSUFFICIENT = {
    "vocab.json": "needs merges.txt and a known tokenizer_class",
    "merges.txt": "needs vocab.json",
    "vocab.txt": "needs a known tokenizer_class",
    MODEL_FILE: "is damaged, or is not a BPE model of SentencePiece",
    "tekken.json": "is not supported",
}


class _Form(Enum):
    """How much of a tokenizer its files state."""

    DEFINITION = auto()  # all of it, as tokenizer.json does
    SENTENCEPIECE = auto()  # all but the tokens that it adds to a text
    TOKENS = auto()  # only the vocabulary, so that its class must say how text is split


def read_tokenizer(
    folder: Folder,
    config: Mapping[str, Any],
    rules: AutoTokenizerRules,
    inherited: str | None = None,
) -> Tokenizer | None:
    """Return a checkpoint's tokenizer, or None if it has none and so takes only token ids.

    If the folder has a tokenizer's settings but not its vocabulary, the `inherited` definition
    takes the place of `tokenizer.json`.
    """
    settings = folder.json(SETTINGS_FILE)
    if settings.get("split_special_tokens"):
        raise SourceError(
            f"{folder.path / SETTINGS_FILE} sets split_special_tokens, under which no chat "
            "template can write a special token; remove it"
        )
    if not (found := _find_vocabulary(folder, settings, inherited)):
        _warn_of_unread_files(folder, inherited)
        return None
    saved, form = found
    kind = class_of(folder.name, config, settings, saved, rules)
    if form is _Form.TOKENS and not kind.rebuild:
        _warn_of_unread_files(folder, inherited)
        return None
    lists = read_token_lists(folder, kind.default_tokens | settings, saved)
    if form is _Form.SENTENCEPIECE and not kind.rebuild:
        lists = lists.unnormalised()  # the normaliser would put a space before each
    inner = _built(kind, saved, settings | lists.texts)
    add_tokens(inner, lists, kind.resets_special_tokens)
    fix_mistral_regex(inner, config, settings)
    # With tokenizer.json, only its own post-processor adds tokens.
    if form is not _Form.DEFINITION and not inner.post_processor:
        inner.post_processor = _post_processor(inner, settings, lists.texts)
    source = read_template(folder, settings, has_processor="vision_config" in config)
    return Tokenizer(
        inner.to_str(), lists.texts, ChatTemplate(source, lists.texts) if source else None
    )


def _find_vocabulary(
    folder: Folder, settings: Mapping[str, Any], inherited: str | None
) -> tuple[tokenizers.Tokenizer, _Form] | None:
    """Return the tokenizer in the first of a folder's files that has a vocabulary, and its form."""
    if folder.has(name := _definition_name(settings)):
        return _read_definition(folder, name), _Form.DEFINITION
    if folder.has("vocab.json") and folder.has("merges.txt"):
        return _read_merges(folder), _Form.TOKENS
    if folder.has("vocab.txt"):
        return _read_word_pieces(folder), _Form.TOKENS
    if inherited and not settings:
        return None
    legacy = settings.get("legacy") is not False
    if folder.has(MODEL_FILE) and (pieces := read_sentencepiece(folder, legacy)):
        return pieces, _Form.SENTENCEPIECE
    return (tokenizers.Tokenizer.from_str(inherited), _Form.DEFINITION) if inherited else None


def _warn_of_unread_files(folder: Folder, inherited: str | None) -> None:
    """Say why a folder with some of a tokenizer's files gives none, unless it inherits one."""
    if not inherited and (name := next(filter(folder.has, _INSUFFICIENT), None)):
        message = f"in {folder.name}, {name} is left unread, because it {_INSUFFICIENT[name]}"
        warnings.warn(message, stacklevel=1)


def end_tokens(configs: Mapping[Path, Any], tokenizer: Tokenizer | None) -> tuple[int, ...]:
    """Return the id of every end-of-sequence token that the configs or the tokenizer name."""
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


def _definition_name(settings: Mapping[str, Any]) -> str:
    """Return the name of the file that defines the tokenizer, usually `tokenizer.json`.

    A checkpoint may keep one for each version of `transformers`, as in tokenizer.4.0.json.
    """
    listed = settings.get("fast_tokenizer_files")
    names = map(str, listed) if isinstance(listed, list) else ()
    known = (n for n in names if "tokenizer.0" <= n < "tokenizer.6" and Path(n).name == n)
    return max(known, default="tokenizer.json")


def _read_definition(folder: Folder, name: str) -> tokenizers.Tokenizer:
    definition = folder.text(name)
    try:
        return tokenizers.Tokenizer.from_str(definition)
    except Exception as cause:  # the library raises nothing narrower
        raise SourceError(f"{folder.path / name} is not a valid tokenizer: {cause}") from cause


def _read_merges(folder: Folder) -> tokenizers.Tokenizer:
    """Read `vocab.json` and `merges.txt`, the older form of a byte-level tokenizer."""
    vocabulary, lines = folder.json("vocab.json"), folder.text("merges.txt").split("\n")
    merges = [
        line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")
    ]
    try:
        saved = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    except Exception as cause:  # the library raises nothing narrower
        raise SourceError(
            f"in {folder.path}, vocab.json and merges.txt are not a valid tokenizer: {cause}"
        ) from cause
    saved.decoder = tokenizers.decoders.ByteLevel()
    return saved


def _read_word_pieces(folder: Folder) -> tokenizers.Tokenizer:
    """Read `vocab.txt`, the older form of BERT's tokenizer, which has a token on each line."""
    tokens = folder.text("vocab.txt").removesuffix("\n").split("\n")
    ids = {token.removesuffix("\r"): id for id, token in enumerate(tokens)}
    return tokenizers.Tokenizer(tokenizers.models.WordPiece(ids))


def _built(
    kind: TokenizerClass, saved: tokenizers.Tokenizer, settings: Mapping[str, Any]
) -> tokenizers.Tokenizer:
    """Return the tokenizer as its class builds it.

    A class that rebuilds it keeps only the file's vocabulary, merges and post-processor.
    """
    if not kind.rebuild:
        return saved
    if isinstance(saved.model, tokenizers.models.BPE):
        saved.model.dropout, saved.model.ignore_merges = None, False
    inner = tokenizers.Tokenizer(saved.model)
    inner.post_processor = saved.post_processor
    inner.normalizer = precompiled_normalizer(saved) if kind.model is Unigram else None
    kind.rebuild(inner, settings)
    return inner


def _post_processor(
    inner: tokenizers.Tokenizer, settings: Mapping[str, Any], texts: Mapping[str, str]
) -> tokenizers.processors.PostProcessor:
    """Return a post-processor that adds BOS and EOS if the settings ask for them."""
    before, after = (
        [texts[role]] if settings.get(f"add_{role}") and role in texts else []
        for role in ("bos_token", "eos_token")
    )
    ids = [(text, inner.token_to_id(text)) for text in before + after]
    return tokenizers.processors.TemplateProcessing([*before, "$A", *after], special_tokens=ids)
