"""Writes a tokenizer as GGUF metadata, with the token types that llama.cpp's converter gives."""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers

from lmcast.errors import UsageError
from lmcast.sources import Checkpoint
from lmcast.sources.gguf.chat import end_texts
from lmcast.sources.gguf.splitters import SPLITTERS, Json
from lmcast.sources.gguf.vocabulary import (
    KEEP_SPACE_AFTER,
    PRINTED_SPECIAL_TOKENS,
    ROLES,
    SPACE,
    Kind,
    Style,
)
from lmcast.text.tokenizer import Tokenizer

# Each of the known pre-tokenizers splits this text in a different way.
PROBE = "He'll SAY it'S camelCase: 12345 apples,  (x/y)/\n\n\t né नमस्ते 日本語 6.7!\r\n  end  "

# The score of a token that no merge makes, which is below that of every merge.
_NO_SCORE = -1e9

# Added tokens that llama.cpp treats as control tokens, even if the tokenizer does not.
_LOOKS_SPECIAL = re.compile(
    r"<pad>|<mask>|<2mass>|\[@BOS@\]|<unused.*>|<\|.*\|>|<\uff5c.*\uff5c>", re.DOTALL
)


def vocabulary_metadata(
    checkpoint: Checkpoint, size: int, byte_fallback_style: Style, padding: int | None
) -> dict[str, object]:
    """Return the GGUF keys of the tokenizer and of the name of a model with `size` tokens.

    `padding` replaces the id of the tokenizer's own padding token, if it is given.
    """
    # A name with "phi3" in it makes llama.cpp strip the whitespace after added tokens. So the name
    # has it only if the tokenizer does that too.
    name = re.sub("(?i)(phi)-?3", r"\1 3", Path(checkpoint.name).name.removesuffix(".gguf"))
    if not (tokenizer := checkpoint.tokenizer):
        return {"general.name": name, "tokenizer.ggml.model": "none"}
    definition = json.loads(tokenizer.definition)
    model, added = definition["model"], definition["added_tokens"]
    if model["type"] != "BPE":
        raise UsageError(f"the tokenizer is of type {model['type']}; lmcast exports only BPE")
    merges = [m.split(" ", 1) if isinstance(m, str) else m for m in model["merges"]]
    style = byte_fallback_style if model.get("byte_fallback") else Style.BYTE_LEVEL
    tokens, kinds = _tokens(model, added, style, size)

    keys: dict[str, object] = {"model": style.value, "tokens": tokens}
    keys["token_type"] = list(map(int, kinds))
    if style == Style.BYTE_LEVEL:
        keys["pre"] = _splitter(definition)
        keys["normalizer.nfc"] = bool(_steps(definition.get("normalizer"), "NFC"))
    else:
        ranks = {"".join(merge): -float(rank) for rank, merge in reversed(list(enumerate(merges)))}
        keys["scores"] = [ranks.get(token, _NO_SCORE) for token in tokens]
        keys |= _spacing(tokenizer, definition)
        if any(token["rstrip"] for token in added) and {"</s>", *KEEP_SPACE_AFTER} <= set(tokens):
            name += " (phi3)"
    if merges and style != Style.SENTENCEPIECE:
        keys["merges"] = [" ".join(merge) for merge in merges]
    keys |= _roles(tokenizer, checkpoint.end_tokens, padding, len(tokens))
    if checkpoint.suppressed_tokens:
        keys["suppress_tokens"] = list(checkpoint.suppressed_tokens)

    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    if tokenizer.template:
        metadata["tokenizer.chat_template"] = tokenizer.template.source
    return metadata | {"general.name": name}


def _tokens(
    model: Json, added: list[Json], style: Style, count: int
) -> tuple[list[str], list[Kind]]:
    """Return the text and the type of each of `count` tokens. Ids that have none get padding."""
    found = {id: (token, Kind.NORMAL) for token, id in model["vocab"].items()}
    for token, id in model["vocab"].items():
        if style != Style.BYTE_LEVEL and re.fullmatch("<0x[0-9A-F]{2}>", token):
            found[id] = token, Kind.BYTE
        elif style == Style.SENTENCEPIECE and token == model.get("unk_token"):
            found[id] = token, Kind.UNKNOWN
    for token in added:
        found[token["id"]] = _added(token, style, is_merged=token["id"] in found)
    rows = [found.get(id, (f"[PAD{id}]", Kind.UNUSED)) for id in range(count)]
    return [token for token, _ in rows], [kind for _, kind in rows]


def _added(token: Json, style: Style, is_merged: bool) -> tuple[str, Kind]:
    """Return an added token's text and type. `is_merged` says that the BPE model has it too."""
    text = token["content"]
    if style == Style.BYTE_FALLBACK and text in PRINTED_SPECIAL_TOKENS:
        return text, Kind.USER_DEFINED
    if token["special"] or (style != Style.BYTE_FALLBACK and _LOOKS_SPECIAL.fullmatch(text)):
        return text, Kind.CONTROL
    if style == Style.BYTE_FALLBACK and is_merged and not text.strip(f"{SPACE}\n\t"):
        return text, Kind.NORMAL  # the merges name it
    # llama.cpp finds and prints a user-defined token just as it is written.
    return text if style == Style.BYTE_LEVEL else text.replace(SPACE, " "), Kind.USER_DEFINED


def _spacing(tokenizer: Tokenizer, definition: Json) -> dict[str, object]:
    """Return the keys that say where a SentencePiece tokenizer adds a leading space."""
    first = tokenizer.token(tokenizer.encode("a", add_special=False)[0]) or ""
    keys: dict[str, object] = {"add_space_prefix": first.startswith(SPACE)}
    for step in _steps(definition.get("pre_tokenizer"), "Metaspace"):
        if keys["add_space_prefix"] and not _steps(definition.get("normalizer"), "Prepend"):
            keys["metaspace.prepend_scheme"] = step.get("prepend_scheme", "always")
    return keys


def _steps(part: Json | None, type: str) -> list[Json]:
    """Return the steps of one type in a normalizer or a pre-tokenizer."""
    if not part:
        return []
    inner = part.get("normalizers") or part.get("pretokenizers") or []
    return [part] if part["type"] == type else [s for step in inner for s in _steps(step, type)]


def _roles(
    tokenizer: Tokenizer, ends: tuple[int, ...], padding: int | None, count: int
) -> dict[str, object]:
    """Return the keys that name the special tokens, and say which go around a raw prompt."""
    ids = {w: tokenizer.token_id(tokenizer.special_tokens.get(r, "")) for r, w in ROLES.items()}
    bare, whole = tokenizer.encode("a", add_special=False), tokenizer.encode("a")
    adds_bos, adds_eos = whole[: len(bare)] != bare, whole[-len(bare) :] != bare
    chosen = {"bos": whole[0] if adds_bos else None, "eos": whole[-1] if adds_eos else None}
    ids |= {word: id for word, id in (chosen | {"padding": padding}).items() if id is not None}

    # llama.cpp has three keys for end tokens. Those that it knows by their text can do without.
    others = [id for id in reversed(ends) if id != ids["eos"]]
    others.sort(key=lambda id: bool(end_texts({tokenizer.token(id) or ""})))
    free = [word for word in ("eos", "eot", "eom") if ids.get(word) is None]
    ids |= dict(zip(free, others, strict=False))
    keys: dict[str, object] = {"add_bos_token": adds_bos, "add_eos_token": adds_eos}
    return keys | {f"{w}_token_id": id for w, id in ids.items() if id is not None and id < count}


def _splitter(definition: Json) -> str:
    """Return the name of the known pre-tokenizer that splits text as the tokenizer does."""

    def pieces(splitter: Any) -> object:
        bare = {"pre_tokenizer": splitter, "model": {"type": "BPE", "vocab": {}, "merges": []}}
        cutter = tokenizers.Tokenizer.from_str(json.dumps(bare)).pre_tokenizer
        return cutter and [piece for piece, _ in cutter.pre_tokenize_str(PROBE)]

    expected = pieces(definition.get("pre_tokenizer"))
    whole = bool(definition["model"].get("ignore_merges"))
    alike = [name for name, known in SPLITTERS.items() if pieces(known.definition) == expected]
    if not alike:
        raise UsageError("the tokenizer splits text in a way for which lmcast knows no GGUF name")
    return min(alike, key=lambda name: SPLITTERS[name].whole_words != whole)
