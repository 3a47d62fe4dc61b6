"""A GGUF's vocabulary, as the `tokenizer.json` that it came from."""

import json
import re
import warnings
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeAlias

from lmcast.sources.gguf.file import File
from lmcast.text.template import ChatTemplate
from lmcast.text.tokenizer import Tokenizer

Json: TypeAlias = dict[str, Any]

SPACE = "▁"

# Each special token's role, and the word for it in a key.
ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}

# A file names one or two end tokens, and often not the one that ends a turn.
_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<eos>", "<end_of_utterance>"),
)


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class Splitter:
    """How a byte-level tokenizer cuts text before it merges. A file gives only its name."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a piece that is a token is taken without merging; BOS is added
    composes: bool = False  # to NFC

    @property
    def definition(self) -> Json:
        split = {"type": "Split", "behavior": "Isolated", "invert": False}
        splits = [split | {"pattern": {"Regex": pattern}} for pattern in self.patterns]
        return {"type": "Sequence", "pretokenizers": [*splits, _BYTES]}


_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_SUFFIXES = "'s|'t|'re|'ve|'m|'ll|'d"
_GPT2 = _SUFFIXES + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_word(digits: str) -> tuple[str]:
    return (rf"(?i:{_SUFFIXES})|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(digits: str, suffix: str) -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_SPLITTERS = {
    "gpt-2 phi-2 mpt olmo granite-docling": Splitter((_GPT2,)),
    "smollm starcoder refact": Splitter((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 lfm2 falcon3": Splitter(_by_word(r"\p{N}{1,3}"), whole_words=True),
    "dbrx smaug-bpe": Splitter(_by_word(r"\p{N}{1,3}")),
    "qwen2 deepseek-r1-qwen": Splitter(_by_word(r"\p{N}"), composes=True),
    "tekken pixtral": Splitter(_by_case(r"\p{N}", ""), whole_words=True),
    "gpt-4o": Splitter(_by_case(r"\p{N}{1,3}", f"(?i:{_SUFFIXES})?")),
}
SPLITTERS = {name: splitter for names, splitter in _SPLITTERS.items() for name in names.split()}


def read_vocabulary(file: File) -> Tokenizer | None:
    style = file.get("tokenizer.ggml.model", str, "none")
    if style in ("none", "no_vocab"):
        return None
    tokens = file.each("tokenizer.ggml.tokens", str)
    ids = {role: file.get(f"tokenizer.ggml.{w}_token_id", int, -1) for role, w in ROLES.items()}
    if style == "llama":  # SentencePiece's own defaults
        ids |= {
            role: id
            for id, role in enumerate(("unk_token", "bos_token", "eos_token"))
            if ids[role] < 0
        }
    special = {role: tokens[id] for role, id in ids.items() if 0 <= id < len(tokens)}
    source = file.get("tokenizer.chat_template", str, "")
    definition = file.get("tokenizer.huggingface.json", str, "") or json.dumps(
        _definition(file, style, tokens, special)
    )
    try:
        return Tokenizer(definition, special, ChatTemplate(source, special) if source else None)
    except Exception as cause:  # the library raises nothing narrower
        file.fail(f"the tokenizer is not valid: {cause}")


def end_tokens(file: File, tokenizer: Tokenizer | None) -> tuple[int, ...]:
    ids = [file.get(f"tokenizer.ggml.{word}_token_id", int, -1) for word in ("eos", "eot", "eom")]
    ids += file.each("tokenizer.ggml.eos_token_ids", int, [])
    if tokenizer:
        found = map(tokenizer.token_id, (*_ENDS, tokenizer.special_tokens.get("eos_token", "")))
        ids += [id for id in found if id is not None]
    return tuple(sorted({id for id in ids if 0 <= id < 2**31}))


def _definition(file: File, style: str, tokens: list[str], special: dict[str, str]) -> Json:
    kinds = file.each("tokenizer.ggml.token_type", int, [Kind.NORMAL.value] * len(tokens))
    if len(kinds) != len(tokens):
        file.fail(f"there are {len(tokens)} tokens, and {len(kinds)} token types")
    while len(kinds) > 1 and kinds[-1] == Kind.UNUSED:  # padding, which gives no text
        tokens, kinds = tokens[:-1], kinds[:-1]
    vocabulary = {token: id for id, token in reversed(list(enumerate(tokens)))}
    if style == "gpt2":
        parts, model, adds_bos = _byte_level(file)
    elif style in ("llama", "gemma4"):
        parts, model, adds_bos = _sentencepiece(file, style, vocabulary, kinds)
        model["unk_token"] = special.get("unk_token")
    else:
        file.fail(f"the tokenizer {style!r} is not supported; lmcast reads gpt2, llama and gemma4")

    # Phi-3's own tokens swallow the space after them, which no key records.
    label = f"{file.architecture} {file.get('general.name', str, '')}".lower()
    strips = style == "llama" and bool(re.search("phi-?3", label))
    marks = {Kind.CONTROL, Kind.UNKNOWN, Kind.USER_DEFINED}
    named = {*_ENDS, *special.values()}
    added = [
        {
            "id": id,
            "content": token,
            "special": kinds[id] != Kind.USER_DEFINED or token in named,
            "rstrip": strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
        }
        | dict.fromkeys(("single_word", "lstrip", "normalized"), False)
        for id, token in enumerate(tokens)
        if token and vocabulary[token] == id and (kinds[id] in marks or token in named)
    ]
    if file.get("tokenizer.ggml.add_bos_token", bool, adds_bos) and "bos_token" in special:
        parts["post_processor"] = _opening(special["bos_token"], vocabulary)
    model |= {"type": "BPE", "vocab": vocabulary}
    return parts | {"version": "1.0", "added_tokens": added, "model": model}


def _byte_level(file: File) -> tuple[Json, Json, bool]:
    name = file.get("tokenizer.ggml.pre", str, "default")
    if name == "default":
        message = f"{file.paths[0].name} does not say how its text is split; taking GPT-2's way"
        warnings.warn(message, stacklevel=1)
    elif name not in SPLITTERS:
        file.fail(
            f"the pre-tokenizer {name!r} is not supported; lmcast has: {', '.join(SPLITTERS)}"
        )
    splitter = SPLITTERS.get(name, SPLITTERS["gpt-2"])
    parts = {
        "normalizer": {"type": "NFC"} if splitter.composes else None,
        "pre_tokenizer": splitter.definition,
        "decoder": _BYTES,
    }
    return (
        parts,
        {"merges": _merges(file), "ignore_merges": splitter.whole_words},
        splitter.whole_words,
    )


def _sentencepiece(
    file: File, style: str, vocabulary: dict[str, int], kinds: list[int]
) -> tuple[Json, Json, bool]:
    def replacing(old: str, new: str) -> Json:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    normalizers = [replacing(" ", SPACE)]
    decoders = [replacing(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if file.get("tokenizer.ggml.add_space_prefix", bool, style == "llama"):
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    parts = {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
    merges = _merges(file) if style == "gemma4" else _by_score(file, vocabulary, kinds)
    return parts, {"merges": merges, "byte_fallback": True, "fuse_unk": True}, True


def _merges(file: File) -> list[tuple[str, str]]:
    merges = file.each("tokenizer.ggml.merges", str, [])
    return [(merge[: (cut := merge.find(" ", 1))], merge[cut + 1 :]) for merge in merges]


def _by_score(file: File, vocabulary: dict[str, int], kinds: list[int]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever two neighbours make the token with the highest score."""
    scores = file.each("tokenizer.ggml.scores", float, [0.0] * len(kinds))
    if len(scores) < len(kinds):
        file.fail(f"there are {len(kinds)} tokens, and {len(scores)} scores")
    ranked = [
        (-scores[id], -len(token), -cut, token[:cut], token[cut:])
        for token, id in vocabulary.items()
        if kinds[id] in (Kind.NORMAL, Kind.USER_DEFINED)
        for cut in range(1, min(len(token), 256))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    return [(left, right) for *_, left, right in sorted(ranked)]


def _opening(bos: str, vocabulary: dict[str, int]) -> Json:
    first, a, b = (
        {kind: {"id": id, "type_id": 0}}
        for kind, id in (("SpecialToken", bos), ("Sequence", "A"), ("Sequence", "B"))
    )
    return {
        "type": "TemplateProcessing",
        "single": [first, a],
        "pair": [first, a, first, b],
        "special_tokens": {bos: {"id": bos, "ids": [vocabulary.get(bos, 0)], "tokens": [bos]}},
    }
