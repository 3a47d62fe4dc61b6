"""Rebuilds, from a GGUF file's vocabulary, the tokenizer.json that it came from."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from functools import cached_property
from itertools import pairwise

from lmcast.sources.gguf import encoder_tokens
from lmcast.sources.gguf.chat import end_texts, template_source
from lmcast.sources.gguf.file import File
from lmcast.sources.gguf.splitters import BYTES, Json, splitter_of
from lmcast.sources.tokenizer.sentencepiece import merges_by_score
from lmcast.text.template import ChatTemplate
from lmcast.text.tokenizer import Tokenizer

SPACE = "▁"

# For each special token's role in `transformers`, the word for it in GGUF's keys.
ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}

# Special tokens of the byte-fallback style that a file calls user-defined, so that llama.cpp prints
# them.
PRINTED_SPECIAL_TOKENS = frozenset(
    {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"}
    | {"<|tool_response>", "<tool_response|>", '<|"|>'}
)

# llama.cpp's convention for a model with "phi3" in its `general.name`: all added tokens but these
# swallow the whitespace after them. No key records which tokens do so.
KEEP_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")


class Style(StrEnum):
    """The kinds of tokenizer, as `tokenizer.ggml.model` names them."""

    BYTE_LEVEL = "gpt2"  # BPE over bytes, with a list of merges
    SENTENCEPIECE = "llama"  # BPE over characters with byte fallback, which merges by score
    BYTE_FALLBACK = "gemma4"  # the same with a list of merges, and always a BOS
    WORDPIECE = "bert"
    UNIGRAM = "t5"


@dataclass(frozen=True)
class TokenizerQuirks:
    """What a family knows about its tokenizer that GGUF files do not state."""

    # Matches the added tokens in a SentencePiece vocabulary that marks none as user-defined. Ollama
    # calls them normal, and leaves their score at 0.
    unmarked_added_tokens: re.Pattern[str] | None = None
    # If a SentencePiece vocabulary has this token, added tokens swallow the whitespace after them.
    strips_spaces_if_it_has: str | None = None
    # The style in which a tokenizer with byte fallback is exported.
    byte_fallback_style: Style = Style.SENTENCEPIECE
    frames_pairs: bool = False  # whether it is an encoder's, with a separator after each text


_NO_QUIRKS = TokenizerQuirks()


class Kind(IntEnum):
    """The types of token in `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class _Vocabulary:
    """A file's tokens and their types, without the padding at the end."""

    file: File
    quirks: TokenizerQuirks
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
        """The special token that has each role. SentencePiece has defaults for three of them."""
        defaults = (
            {"unk_token": 0, "bos_token": 1, "eos_token": 2}
            if self.style == Style.SENTENCEPIECE
            else {}
        )
        if "<|begin_of_text|>" in self.ids:
            defaults["bos_token"] = self.ids["<|begin_of_text|>"]
        ids = {r: self.file.get(f"tokenizer.ggml.{w}_token_id", int, -1) for r, w in ROLES.items()}
        known = range(len(self.tokens))
        found = (pair for table in (defaults, ids) for pair in table.items() if pair[1] in known)
        return {role: self.tokens[id] for role, id in found}

    @cached_property
    def scores(self) -> list[float]:
        """Each token's SentencePiece score, which a file may store as an integer."""
        scores = self.file.get("tokenizer.ggml.scores", list, [0.0] * len(self.tokens))
        if len(scores) < len(self.tokens) or not all(isinstance(s, int | float) for s in scores):
            self.file.fail(f"there is not a score for each of the {len(self.tokens)} tokens")
        return scores

    @cached_property
    def merges(self) -> list[tuple[str, str]]:
        merges = self.file.get_list("tokenizer.ggml.merges", str, [])
        if lone := next((merge for merge in merges if " " not in merge[1:]), None):
            self.file.fail(f"tokenizer.ggml.merges has {lone!r:.80}, which is not two tokens")
        return [(merge[: (cut := merge.find(" ", 1))], merge[cut + 1 :]) for merge in merges]

    def require_merges(self) -> None:
        words = (t for t, kind in zip(self.tokens, self.kinds, strict=True) if kind == Kind.NORMAL)
        if not self.merges and any(len(word) > 1 for word in words):
            self.file.fail("tokenizer.ggml.merges is missing; convert the model again")


def read_vocabulary(file: File, quirks: TokenizerQuirks = _NO_QUIRKS) -> Tokenizer | None:
    """Return the file's tokenizer with its chat template, or None if it has no vocabulary."""
    if file.get("tokenizer.ggml.model", str, "none") in ("none", "no_vocab"):
        return None
    vocabulary = _vocabulary(file, quirks)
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


def _vocabulary(file: File, quirks: TokenizerQuirks) -> _Vocabulary:
    tokens = file.get_list("tokenizer.ggml.tokens", str)
    kinds = file.get_list("tokenizer.ggml.token_type", int, [Kind.NORMAL.value] * len(tokens))
    if len(kinds) < len(tokens):
        file.fail(f"there are {len(tokens)} tokens, and {len(kinds)} token types")
    table = file.tensors.get("token_embd.weight")
    count = min(len(tokens), table.shape[0]) if table else len(tokens)  # Ollama may list more
    while count > 1 and kinds[count - 1] == Kind.UNUSED:  # padding, which gives no text
        count -= 1

    style, splitter = (file.get(f"tokenizer.ggml.{key}", str, "") for key in ("model", "pre"))
    if style == Style.BYTE_LEVEL and splitter == Style.BYTE_FALLBACK:  # named in the wrong key
        style = Style.BYTE_FALLBACK
    if style == Style.WORDPIECE:
        pairs = zip(tokens, kinds, strict=False)
        tokens = [encoder_tokens.wordpiece_token(t, kind == Kind.CONTROL) for t, kind in pairs]
    return _Vocabulary(file, quirks, style, tokens[:count], kinds[:count])


def _definition(vocabulary: _Vocabulary) -> Json:
    is_bpe = vocabulary.style not in (Style.WORDPIECE, Style.UNIGRAM)
    definition = _bpe(vocabulary) if is_bpe else _word_pieces(vocabulary)
    if vocabulary.quirks.frames_pairs:
        first = _named(vocabulary, ("cls", "bos"), ("[CLS]", "<s>"))
        separator = _named(vocabulary, ("seperator", "eos"), ("[SEP]", "</s>"))  # GGUF's spelling
        is_bert = vocabulary.style == Style.WORDPIECE
        definition["post_processor"] = encoder_tokens.around_pairs(first, separator, is_bert)
    return definition | {"version": "1.0", "added_tokens": _added_tokens(vocabulary)}


def _named(vocabulary: _Vocabulary, words: Sequence[str], usual: Sequence[str]) -> tuple[str, int]:
    """Return the text and the id of the token that one of some keys names, or else a usual one."""
    ids = [vocabulary.file.get(f"tokenizer.ggml.{word}_token_id", int, -1) for word in words]
    for id in (*ids, *(vocabulary.ids.get(text, -1) for text in usual)):
        if 0 <= id < len(vocabulary.tokens):
            return vocabulary.tokens[id], id
    vocabulary.file.fail(f"tokenizer.ggml.{words[0]}_token_id is missing")


def _word_pieces(vocabulary: _Vocabulary) -> Json:
    """Return the steps of a WordPiece or a Unigram tokenizer."""
    text, id = _named(vocabulary, ["unknown"], ("[UNK]", "<unk>"))
    if vocabulary.style == Style.WORDPIECE:
        return encoder_tokens.wordpiece(vocabulary.file, vocabulary.ids, text)
    scored = list(zip(vocabulary.tokens, vocabulary.scores, strict=False))
    return encoder_tokens.unigram(vocabulary.file, scored, id)


def _bpe(vocabulary: _Vocabulary) -> Json:
    """Return the steps of a BPE tokenizer."""
    if vocabulary.style == Style.BYTE_LEVEL:
        normalizers, parts, model, adds_bos = _byte_level(vocabulary)
    elif vocabulary.style in (Style.SENTENCEPIECE, Style.BYTE_FALLBACK):
        normalizers, parts, model, adds_bos = _sentencepiece(vocabulary)
    else:
        vocabulary.file.fail(
            f"the tokenizer {vocabulary.style!r} is not supported; lmcast reads {', '.join(Style)}"
        )
    if vocabulary.flag("normalizer.lowercase", False):
        normalizers.insert(0, {"type": "Lowercase"})
    if vocabulary.flag("normalizer.strip_accents", False):
        normalizers[:0] = [{"type": "NFD"}, {"type": "StripAccents"}]
    return parts | {
        "normalizer": {"type": "Sequence", "normalizers": normalizers} if normalizers else None,
        "post_processor": _post_processor(vocabulary, adds_bos),
        "model": model | {"type": "BPE", "vocab": vocabulary.ids},
    }


def _added_tokens(vocabulary: _Vocabulary) -> list[Json]:
    """Return the added tokens, which are matched in a text before the rest of it is tokenized."""
    file, ids, kinds = vocabulary.file, vocabulary.ids, vocabulary.kinds
    quirks, is_sentencepiece = vocabulary.quirks, vocabulary.style == Style.SENTENCEPIECE
    special = {*end_texts(set(ids)), *vocabulary.special.values()}
    special |= {token for token, id in ids.items() if kinds[id] in (Kind.CONTROL, Kind.UNKNOWN)}
    added = {token for token, id in ids.items() if kinds[id] == Kind.USER_DEFINED}
    if vocabulary.style == Style.BYTE_FALLBACK:
        special |= PRINTED_SPECIAL_TOKENS & added
    elif is_sentencepiece and (pattern := quirks.unmarked_added_tokens) and not added:
        unscored = (
            t for t, id in ids.items() if kinds[id] == Kind.NORMAL and not vocabulary.scores[id]
        )
        added = set(filter(pattern.fullmatch, unscored))

    is_named_so = re.search("phi-?3", file.get("general.name", str, "").lower())
    strips = is_sentencepiece and bool(is_named_so or quirks.strips_spaces_if_it_has in ids)
    return [
        {
            "id": ids[token],
            "content": token,
            "special": token in special,
            "rstrip": strips and token not in KEEP_SPACE_AFTER,
        }
        | dict.fromkeys(("single_word", "lstrip", "normalized"), False)
        for token in sorted((special | added) - {""}, key=ids.__getitem__)
    ]


def _byte_level(vocabulary: _Vocabulary) -> tuple[list[Json], Json, Json, bool]:
    """Return the normalizers, the steps around the model, the model, and whether to add BOS."""
    vocabulary.require_merges()
    splitter = splitter_of(vocabulary.file, vocabulary.tokens)
    if vocabulary.file.get("tokenizer.ggml.metaspace.prepend_scheme", str, "never") != "never":
        vocabulary.file.fail("a byte-level tokenizer with a prepend_scheme is not supported")
    return (
        [{"type": "NFC"}] if vocabulary.flag("normalizer.nfc", splitter.composes) else [],
        {"pre_tokenizer": splitter.definition, "decoder": BYTES},
        {"merges": vocabulary.merges, "ignore_merges": splitter.whole_words},
        splitter.whole_words and splitter.adds_bos,
    )


def _sentencepiece(vocabulary: _Vocabulary) -> tuple[list[Json], Json, Json, bool]:
    """Return the same four things as `_byte_level`, for the two styles with byte fallback."""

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
    """Return where text gets a leading space: "never", "first" or "always", as in `Metaspace`.

    A fourth result, "legacy", adds one even before another space. It is llama.cpp's default.
    """
    default = "legacy" if vocabulary.style == Style.SENTENCEPIECE else "never"
    if vocabulary.style == Style.SENTENCEPIECE:
        if not vocabulary.flag("add_space_prefix", True):
            return "never"
        if vocabulary.tokens[3:5] == ["[INST]", "[/INST]"]:  # Mistral's, from version 0.3
            default = "first"
    scheme = vocabulary.file.get("tokenizer.ggml.metaspace.prepend_scheme", str, default)
    if scheme not in ("never", "first", "always", default):
        vocabulary.file.fail(f"the prepend_scheme {scheme!r} is not supported")
    return scheme


def _sentencepiece_merges(vocabulary: _Vocabulary) -> list[tuple[str, str]]:
    """Return the merges, from the scores if the file has no list of them that can be used."""
    ids, kinds = vocabulary.ids, vocabulary.kinds
    if vocabulary.style == Style.BYTE_FALLBACK:
        vocabulary.require_merges()
    if vocabulary.style == Style.BYTE_FALLBACK or (
        vocabulary.merges and not _has_scores(vocabulary)
    ):
        # A user-defined run of spaces is written with real spaces, so its merges are dropped.
        return [(a, b) for a, b in vocabulary.merges if a in ids and b in ids and a + b in ids]
    scores = vocabulary.scores if _has_scores(vocabulary) else _scores_by_id(vocabulary.tokens)
    merged = (Kind.NORMAL, Kind.USER_DEFINED)
    return merges_by_score({t: scores[id] for t, id in ids.items() if kinds[id] in merged}, ids)


def _has_scores(vocabulary: _Vocabulary) -> bool:
    """Return whether the scores are real ones.

    Without a SentencePiece file, llama.cpp writes one score for all tokens, and Ollama their ids.
    """
    scores = vocabulary.scores
    return len(set(scores)) > 1 and scores != list(range(len(scores)))


def _scores_by_id(tokens: list[str]) -> list[float]:
    """Return scores that follow the order of the ids, as real ones do.

    The exception is runs of spaces, which Llama 2 and Mistral list first and merge last.
    """
    spaces_last = ("<0xFF>", 2 * SPACE) in pairwise(tokens)
    return [
        -len(tokens) if spaces_last and not token.strip(SPACE) else -id
        for id, token in enumerate(tokens)
    ]


def _post_processor(vocabulary: _Vocabulary, adds_bos: bool) -> Json | None:
    """Return the step that puts BOS before a raw prompt and EOS after it, if the file asks."""
    special = vocabulary.special
    for word in ("bos", "eos"):
        if vocabulary.flag(f"add_{word}_token", False) and f"{word}_token" not in special:
            vocabulary.file.fail(
                f"add_{word}_token is set, and no token is named as {word.upper()}"
            )
    # Models with the byte-fallback style need BOS, though their early files say that they do not.
    adds_bos = vocabulary.style == Style.BYTE_FALLBACK or vocabulary.flag("add_bos_token", adds_bos)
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
