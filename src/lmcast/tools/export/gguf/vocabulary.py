"""A tokenizer as GGUF metadata."""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers

from lmcast.errors import UsageError
from lmcast.models.config import Config
from lmcast.sources import Checkpoint
from lmcast.sources.gguf.vocabulary import ROLES, SPACE, SPLITTERS, Kind
from lmcast.text.tokenizer import Tokenizer

# The known splitters all cut this in different ways.
_PROBE = "He'll SAY it'S camelCase: 12345 apples,  (x/y)/\n\n\t né 日本語 6.7!\r\n  end  "

# Below that of every merge.
_NO_SCORE = -1e9


def vocabulary_metadata(
    checkpoint: Checkpoint, config: Config, architecture: str
) -> dict[str, object]:
    # If the name has "phi3" in it, llama.cpp looks for Phi-3's tokens, and strips the space after.
    name = re.sub("(?i)(phi)-?3", r"\1 3", Path(checkpoint.name).name.removesuffix(".gguf"))
    if not (tokenizer := checkpoint.tokenizer):
        return {"general.name": name, "tokenizer.ggml.model": "none"}
    definition = json.loads(tokenizer.definition)
    model, added = definition["model"], definition["added_tokens"]
    if model["type"] != "BPE":
        raise UsageError(f"the tokenizer is of type {model['type']}; lmcast exports only BPE")
    merges = [m.split(" ", 1) if isinstance(m, str) else m for m in model["merges"]]
    tokens, kinds = _tokens(model, added, config.vocab_size)

    keys: dict[str, object] = {"tokens": tokens, "token_type": list(map(int, kinds))}
    if not model.get("byte_fallback"):
        keys |= {"model": "gpt2", "pre": _splitter(tokenizer, definition)}
    else:
        ranks = {"".join(merge): -float(rank) for rank, merge in reversed(list(enumerate(merges)))}
        first = tokenizer.token(tokenizer.encode("a", add_special=False)[0]) or ""
        keys |= {
            "model": "gemma4" if architecture == "gemma4" else "llama",
            "scores": [ranks.get(token, _NO_SCORE) for token in tokens],
            "add_space_prefix": first.startswith(SPACE),
        }
        if architecture == "phi3" and any(token["rstrip"] for token in added):
            name += " (phi3)"
    if merges and keys["model"] != "llama":
        keys["merges"] = [" ".join(merge) for merge in merges]

    ids = {
        word: tokenizer.token_id(tokenizer.special_tokens.get(r, "")) for r, word in ROLES.items()
    }
    if opening := tokenizer.encode("")[:1]:
        ids["bos"] = opening[0]
    others = [id for id in reversed(checkpoint.end_tokens) if id != ids["eos"]]
    ids |= dict(
        zip((word for word in ("eos", "eot", "eom") if ids.get(word) is None), others, strict=False)
    )
    if architecture == "gemma4":
        ids["padding"] = config.filler_token
    keys |= {
        f"{word}_token_id": id for word, id in ids.items() if id is not None and id < len(tokens)
    }
    keys |= {"add_bos_token": bool(opening), "add_eos_token": False}

    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    if tokenizer.template:
        metadata["tokenizer.chat_template"] = tokenizer.template.source
    return metadata | {"general.name": name}


def _tokens(model: Any, added: list[Any], count: int) -> tuple[list[str], list[Kind]]:
    """One for each row of the embedding."""
    found = {
        id: (token, Kind.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", token) else Kind.NORMAL)
        for token, id in model["vocab"].items()
    }
    for token in added:
        kind = Kind.CONTROL if token["special"] else Kind.USER_DEFINED
        is_unknown = token["content"] == model.get("unk_token")
        found[token["id"]] = token["content"], Kind.UNKNOWN if is_unknown else kind
    rows = [found.get(id, (f"[PAD{id}]", Kind.UNUSED)) for id in range(count)]
    return [token for token, _ in rows], [kind for _, kind in rows]


def _splitter(tokenizer: Tokenizer, definition: dict[str, Any]) -> str:
    """The name of the one that cuts text as the tokenizer does."""

    def pieces(splitter: object) -> object:
        bare = {"pre_tokenizer": splitter, "model": {"type": "BPE", "vocab": {}, "merges": []}}
        cutter = tokenizers.Tokenizer.from_str(json.dumps(bare)).pre_tokenizer
        return cutter and [piece for piece, _ in cutter.pre_tokenize_str(_PROBE)]

    own, whole = pieces(definition["pre_tokenizer"]), bool(definition["model"].get("ignore_merges"))
    alike = [name for name, each in SPLITTERS.items() if pieces(each.definition) == own]
    if not alike:
        raise UsageError("the tokenizer splits text in a way for which lmcast knows no GGUF name")
    return min(alike, key=lambda name: SPLITTERS[name].whole_words != whole)
