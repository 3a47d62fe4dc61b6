"""A GGUF's vocabulary, as the `tokenizer.json` that it came from."""

import json
import re
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import pairwise

from lmcast.sources.gguf.chat import end_texts, template_source
from lmcast.sources.gguf.file import File
from lmcast.sources.gguf.splitters import BYTES, Json, splitter_of
from lmcast.text.template import ChatTemplate
from lmcast.text.tokenizer import Tokenizer

SPACE = "▁"

# Each special token's role, and the word for it in a key.
ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}

# Special tokens of Gemma 4 that a GGUF calls user-defined, so that llama.cpp prints them.
GEMMA4_SHOWN = frozenset(
    {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"}
    | {"<|tool_response>", "<tool_response|>", '<|"|>'}
)

# All of Phi-3's own tokens but these swallow the space after them, which no key records.
PHI3_KEEPS_SPACE = ("<unk>", "<s>", "<|endoftext|>")

# Gemma 3 finds these before it merges. Ollama calls them normal, and leaves their score at 0.
_GEMMA3_WHOLE = re.compile(r"<[^<>\s]+>|\[multimodal\]")


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class _Vocabulary:
    file: File
    style: str
    tokens: list[str]
    kinds: list[int]

    def flag(self, key: str, default: bool) -> bool:
        return self.file.get(f"tokenizer.ggml.{key}", bool, default)

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: id for id, token in reversed(list(enumerate(self.tokens)))}

    @cached_property
    def special(self) -> dict[str, str]:
        """The text of each role. SentencePiece has defaults for three of them."""
        defaults = {"unk_token": 0, "bos_token": 1, "eos_token": 2} if self.style == "llama" else {}
        if "<|begin_of_text|>" in self.ids:
            defaults["bos_token"] = self.ids["<|begin_of_text|>"]
        ids = {r: self.file.get(f"tokenizer.ggml.{w}_token_id", int, -1) for r, w in ROLES.items()}
        known = range(len(self.tokens))
        found = (pair for each in (defaults, ids) for pair in each.items() if pair[1] in known)
        return {role: self.tokens[id] for role, id in found}

    @cached_property
    def scores(self) -> list[float]:
        """They may be stored as integers."""
        scores = self.file.get("tokenizer.ggml.scores", list, [0.0] * len(self.tokens))
        if len(scores) < len(self.tokens) or not all(isinstance(s, int | float) for s in scores):
            self.file.fail(f"there is not a score for each of the {len(self.tokens)} tokens")
        return scores

    @cached_property
    def merges(self) -> list[tuple[str, str]]:
        merges = self.file.each("tokenizer.ggml.merges", str, [])
        return [(merge[: (cut := merge.find(" ", 1))], merge[cut + 1 :]) for merge in merges]

    def require_merges(self) -> None:
        words = (t for t, kind in zip(self.tokens, self.kinds, strict=True) if kind == Kind.NORMAL)
        if not self.merges and any(len(word) > 1 for word in words):
            self.file.fail("tokenizer.ggml.merges is missing; convert the model again")


def read_vocabulary(file: File) -> Tokenizer | None:
    if file.get("tokenizer.ggml.model", str, "none") in ("none", "no_vocab"):
        return None
    vocabulary = _vocabulary(file)
    definition = file.get("tokenizer.huggingface.json", str, "") or json.dumps(
        _definition(vocabulary)
    )
    special = vocabulary.special
    try:
        tokenizer = Tokenizer(definition, special, None)
    except Exception as cause:  # the library raises nothing narrower
        file.fail(f"the tokenizer is not valid: {cause}")
    bos = special.get("bos_token")
    adds_bos = bos and tokenizer.encode("")[:1] == [tokenizer.token_id(bos)]
    if source := template_source(file, bos if adds_bos else None):
        tokenizer.template = ChatTemplate(source, special)
    return tokenizer


def _vocabulary(file: File) -> _Vocabulary:
    tokens = file.each("tokenizer.ggml.tokens", str)
    kinds = file.each("tokenizer.ggml.token_type", int, [Kind.NORMAL.value] * len(tokens))
    if len(kinds) < len(tokens):
        file.fail(f"there are {len(tokens)} tokens, and {len(kinds)} token types")
    table = file.tensors.get("token_embd.weight")
    count = min(len(tokens), table.shape[0]) if table else len(tokens)  # Ollama may list more
    while count > 1 and kinds[count - 1] == Kind.UNUSED:  # padding, which gives no text
        count -= 1

    # Gemma's vocabulary is called "gpt2" if the checkpoint had no SentencePiece file.
    style, splitter = (file.get(f"tokenizer.ggml.{key}", str, "") for key in ("model", "pre"))
    is_gemmas = file.architecture.startswith("gemma") and "<0x0A>" in tokens
    if style == "gpt2" and (splitter == "gemma4" or is_gemmas):
        style = "gemma4"
    return _Vocabulary(file, style, tokens[:count], kinds[:count])


def _definition(vocabulary: _Vocabulary) -> Json:
    if vocabulary.style == "gpt2":
        normalizers, parts, model, adds_bos = _byte_level(vocabulary)
    elif vocabulary.style in ("llama", "gemma4"):
        normalizers, parts, model, adds_bos = _sentencepiece(vocabulary)
    else:
        vocabulary.file.fail(
            f"the tokenizer {vocabulary.style!r} is not supported; "
            "lmcast reads gpt2, llama and gemma4"
        )
    if vocabulary.flag("normalizer.lowercase", False):
        normalizers.insert(0, {"type": "Lowercase"})
    if vocabulary.flag("normalizer.strip_accents", False):
        normalizers[:0] = [{"type": "NFD"}, {"type": "StripAccents"}]
    return parts | {
        "version": "1.0",
        "added_tokens": _added_tokens(vocabulary),
        "normalizer": {"type": "Sequence", "normalizers": normalizers} if normalizers else None,
        "post_processor": _enclosure(vocabulary, adds_bos),
        "model": model | {"type": "BPE", "vocab": vocabulary.ids},
    }


def _added_tokens(vocabulary: _Vocabulary) -> list[Json]:
    """The tokens that are found in a text before the rest of it is cut."""
    file, ids, kinds = vocabulary.file, vocabulary.ids, vocabulary.kinds
    special = {*end_texts(set(ids)), *vocabulary.special.values()}
    special |= {token for token, id in ids.items() if kinds[id] in (Kind.CONTROL, Kind.UNKNOWN)}
    added = {token for token, id in ids.items() if kinds[id] == Kind.USER_DEFINED}
    if vocabulary.style == "gemma4":
        special |= GEMMA4_SHOWN & added
    elif vocabulary.style == "llama" and file.architecture == "gemma3" and not added:
        unscored = (
            t for t, id in ids.items() if kinds[id] == Kind.NORMAL and not vocabulary.scores[id]
        )
        added = set(filter(_GEMMA3_WHOLE.fullmatch, unscored))

    is_phi3 = re.search("phi-?3", file.get("general.name", str, "").lower()) or (
        file.architecture == "phi3" and "<|placeholder1|>" in ids
    )
    strips = vocabulary.style == "llama" and bool(is_phi3)
    return [
        {
            "id": ids[token],
            "content": token,
            "special": token in special,
            "rstrip": strips and token not in PHI3_KEEPS_SPACE,
        }
        | dict.fromkeys(("single_word", "lstrip", "normalized"), False)
        for token in sorted((special | added) - {""}, key=ids.__getitem__)
    ]


def _byte_level(vocabulary: _Vocabulary) -> tuple[list[Json], Json, Json, bool]:
    """The normalizers, the parts around the model, the model, and whether BOS is the default."""
    vocabulary.require_merges()
    splitter = splitter_of(vocabulary.file, vocabulary.tokens)
    if vocabulary.file.get("tokenizer.ggml.metaspace.prepend_scheme", str, "never") != "never":
        vocabulary.file.fail("a byte-level tokenizer with a prepend_scheme is not supported")
    return (
        [{"type": "NFC"}] if vocabulary.flag("normalizer.nfc", splitter.composes) else [],
        {"pre_tokenizer": splitter.definition, "decoder": BYTES},
        {"merges": vocabulary.merges, "ignore_merges": splitter.whole_words},
        splitter.whole_words,
    )


def _sentencepiece(vocabulary: _Vocabulary) -> tuple[list[Json], Json, Json, bool]:
    def replacing(old: str, new: str) -> Json:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    normalizers, parts = [replacing(" ", SPACE)], Json()
    decoders = [replacing(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    scheme = _prepend_scheme(vocabulary)
    if scheme == "legacy":
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
    elif scheme != "never":
        metaspace = {"type": "Metaspace", "replacement": SPACE, "split": False}
        normalizers, parts["pre_tokenizer"] = [], metaspace | {"prepend_scheme": scheme}
    if scheme != "never":
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    if vocabulary.flag("normalizer.nfc", False):
        normalizers.insert(0, {"type": "NFC"})
    model = {
        "merges": _sentencepiece_merges(vocabulary),
        "byte_fallback": True,
        "fuse_unk": True,
        "unk_token": vocabulary.special.get("unk_token"),
    }
    return normalizers, parts | {"decoder": {"type": "Sequence", "decoders": decoders}}, model, True


def _prepend_scheme(vocabulary: _Vocabulary) -> str:
    """Where text gets a space before it: "never", "first" or "always", as in `Metaspace`.

    "legacy" is "always", even before another space. It is what llama.cpp does by default.
    """
    default = "legacy" if vocabulary.style == "llama" else "never"
    if vocabulary.style == "llama":
        if not vocabulary.flag("add_space_prefix", True):
            return "never"
        if vocabulary.tokens[3:5] == ["[INST]", "[/INST]"]:  # Mistral's, from version 0.3
            default = "first"
    scheme = vocabulary.file.get("tokenizer.ggml.metaspace.prepend_scheme", str, default)
    if scheme not in ("never", "first", "always", default):
        vocabulary.file.fail(f"the prepend_scheme {scheme!r} is not supported")
    return scheme


def _sentencepiece_merges(vocabulary: _Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins whichever two neighbours make the token with the highest score."""
    ids, kinds = vocabulary.ids, vocabulary.kinds
    if vocabulary.style == "gemma4":
        vocabulary.require_merges()
    if vocabulary.style == "gemma4" or (vocabulary.merges and not _has_scores(vocabulary)):
        # A user-defined run of spaces is spelt with spaces, and no longer as its merges have it.
        return [(a, b) for a, b in vocabulary.merges if a in ids and b in ids and a + b in ids]
    scores = vocabulary.scores if _has_scores(vocabulary) else _scores_by_id(vocabulary.tokens)
    ranked = [
        (-scores[id], -len(token), -cut, token[:cut], token[cut:])
        for token, id in ids.items()
        if kinds[id] in (Kind.NORMAL, Kind.USER_DEFINED)
        for cut in range(1, min(len(token), 256))
        if token[:cut] in ids and token[cut:] in ids
    ]
    return [(left, right) for *_, left, right in sorted(ranked)]


def _has_scores(vocabulary: _Vocabulary) -> bool:
    """With no SentencePiece file, llama.cpp writes one score for all, and Ollama the ids."""
    scores = vocabulary.scores
    return len(set(scores)) > 1 and scores != list(range(len(scores)))


def _scores_by_id(tokens: list[str]) -> list[float]:
    """Ids follow the scores, but Llama 2 and Mistral list spaces first and join them last."""
    spaces_last = ("<0xFF>", 2 * SPACE) in pairwise(tokens)
    return [
        -len(tokens) if spaces_last and not token.strip(SPACE) else -id
        for id, token in enumerate(tokens)
    ]


def _enclosure(vocabulary: _Vocabulary, adds_bos: bool) -> Json | None:
    """The post-processor that puts BOS before a raw prompt, and EOS after it, if the file asks."""
    special = vocabulary.special
    for word in ("bos", "eos"):
        if vocabulary.flag(f"add_{word}_token", False) and f"{word}_token" not in special:
            vocabulary.file.fail(
                f"add_{word}_token is set, and no token is named as {word.upper()}"
            )
    # Gemma needs BOS, and early files of Gemma 4 say that it does not.
    adds_bos = vocabulary.style == "gemma4" or vocabulary.flag("add_bos_token", adds_bos)
    before = [special["bos_token"]] if adds_bos and "bos_token" in special else []
    after = [special["eos_token"]] if vocabulary.flag("add_eos_token", False) else []
    if not before + after:
        return None

    def around(sequence: str) -> list[Json]:
        first, last = ([("SpecialToken", token) for token in end] for end in (before, after))
        items = [*first, ("Sequence", sequence), *last]
        return [{kind: {"id": id, "type_id": 0}} for kind, id in items]

    return {
        "type": "TemplateProcessing",
        "single": around("A"),
        "pair": around("A") + around("B"),
        "special_tokens": {
            token: {"id": token, "ids": [vocabulary.ids[token]], "tokens": [token]}
            for token in before + after
        },
    }
