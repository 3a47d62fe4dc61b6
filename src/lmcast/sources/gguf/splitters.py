"""The pre-tokenizers of byte-level BPE, by the names that `tokenizer.ggml.pre` gives them."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from lmcast.sources.gguf.file import File

Json: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Splitter:
    """A pre-tokenizer, which splits text into words before merging. A file gives only its name."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is a token skips the merges, and BOS is the default
    composes: bool = False  # whether the text is first normalised to NFC
    adds_bos: bool = True  # False if BOS is not the default in spite of `whole_words`

    @property
    def definition(self) -> Json:
        """The `pre_tokenizer` of a tokenizer.json."""
        split = {"type": "Split", "behavior": "Isolated", "invert": False}
        splits = [split | {"pattern": {"Regex": pattern}} for pattern in self.patterns]
        return {"type": "Sequence", "pretokenizers": [*splits, BYTES]}


BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_SUFFIXES = "'s|'t|'re|'ve|'m|'ll|'d"
_SUFFIX = f"(?i:{_SUFFIXES})"
_GPT2 = _SUFFIXES + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _TRAILING = r"[^\r\n\p{L}\p{N}]?", r"\s+(?!\S)|\s+"
_SPACES = rf"\s*[\r\n]+|{_TRAILING}"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS, _WORD = r" ?[^\s\p{L}\p{N}]+", rf"{_SUFFIX}|{_LEAD}\p{{L}}+"

_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"  # threes that are counted from the right
_JAPANESE = r"[\u4e00-\u9fa5\u3040-\u30ff]+"
_CLAUSE = r" ?[^(\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"

# DeepSeek's first tokenizers list the letters with a case that Unicode then had.
_OLD_CASED = (
    r"[\u0295\p{Lu}\p{Ll}\p{Lt}&&[^\u0560-\u0588\u10c6-\u10ff\u1c80-\u1c8f\u2d00-\u2d2f"
    r"\ua790-\ua7ff\uab30-\uab6f\x{10570}-\x{105bf}\x{10d50}-\x{10d8f}\x{16e40}-\x{1dfff}]]"
)
_ASIAN = r"[\u0800-\u9fa5\uac00-\ud7ff]+"


def _by_word(digits: str, letters: str = r"\p{L}") -> str:
    words = f"{_SUFFIX}|{_LEAD}[{letters}]+"
    return rf"{words}|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(suffix: str, upper: str = _UPPER, lower: str = _LOWER) -> str:
    return f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"


def _by_case(digits: str, suffix: str = f"{_SUFFIX}?") -> str:
    return rf"{_cased_words(suffix)}|{digits}|{_SIGNS}[\r\n/]*|{_SPACES}"


def _by_sign(after_signs: str = rf"[\r\n]*|{_SPACES}") -> str:
    """Return DeepSeek-V3's pattern, in which one of ASCII's signs may begin a word."""
    words = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    return rf"{words}| ?[\p{{P}}\p{{S}}]+{after_signs}"


def _of(*patterns: str, **options: bool) -> Splitter:
    return Splitter(patterns, **options)


_NO_BOS = {"whole_words": True, "adds_bos": False}
_KIMI_WORDS = _cased_words(f"{_SUFFIX}?", *(rf"[{c}&&\P{{Han}}]" for c in (_UPPER, _LOWER)))
_JAIS_SPACES = "|".join(rf"\s{{{n}}}(?!\S)" for n in (512, 256, 128, 64, 32, 16, 8, 4, "1,2"))

# A key lists the names that stand for the same pre-tokenizer.
_SPLITTERS = {
    "gpt-2 phi-2 granite-docling gigachat a.x-4.0 mellum exaone4 jais trillion": _of(_GPT2),
    "mpt olmo": _of(_GPT2, composes=True),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": _of(_DIGIT, _GPT2),
    "falcon": _of(r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"),
    "llama-bpe llama3 llama-v3 lfm2 falcon3 falcon-h1 midm-2.0": _of(
        _by_word(_THREE_DIGITS), whole_words=True
    ),
    "glm4 glm5": _of(_by_word(_THREE_DIGITS), **_NO_BOS),
    "dbrx smaug-bpe chatglm-bpe": _of(_by_word(_THREE_DIGITS)),
    "qwen2 deepseek-r1-qwen": _of(_by_word(_DIGIT), composes=True),
    "kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2": _of(_by_word(_DIGIT)),
    "bailingmoe bailingmoe2 llada-moe": _of(_by_word(_DIGIT)),
    "qwen35": _of(_by_word(_DIGIT, r"\p{L}\p{M}"), composes=True),
    "laguna": _of(r"[^\n]+|\n+", _by_word(_DIGIT)),
    "minicpm5": _of(_THREE_DIGITS, _by_word(r"\p{N}+"), **_NO_BOS),
    "ufakzeka": _of(_by_word(_DIGIT).removeprefix(f"{_SUFFIX}|")),
    "seed-coder": _of(rf"{_WORD}|{_DIGIT}|{_SIGNS}|{_SPACES}"),
    "jais-2": _of(rf"{_WORD}|{_THREE_DIGITS}|{_SIGNS}[\r\n]*|\s*[\r\n]+|{_JAIS_SPACES}|\s"),
    "k2-horizon": _of(
        rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}\u200c\u200d]+|{_THREE_DIGITS}|{_SIGNS}[\r\n]*|{_SPACES}"
    ),
    "exaone-moe": _of(
        rf"{_SUFFIX}|{_LEAD}\p{{L}}(?:\p{{M}}| ?\p{{L}})*|{_DIGIT}|{_SIGNS}[\r\n/]?|{_SPACES}"
    ),
    "tekken pixtral": _of(_by_case(_DIGIT, ""), whole_words=True),
    "tekken-num3": _of(_by_case(_THOUSANDS, ""), whole_words=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": _of(_by_case(_THREE_DIGITS)),
    "inkling2": _of(_by_case(_THREE_DIGITS), **_NO_BOS),
    "tiny_aya cohere2moe": _of(_THOUSANDS, _by_case(_THREE_DIGITS)),
    "kimi-k2": _of(rf"\p{{Han}}+|{_KIMI_WORDS}|{_THREE_DIGITS}|{_SIGNS}[\r\n]*|{_SPACES}"),
    "flint": _of(
        _THREE_DIGITS,
        _JAPANESE,
        _cased_words(f"{_SUFFIX}?") + rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
    ),
    "youtu": _of(
        r"[\uac00-\ud7a3\u3131-\u318e]+|[\u3105-\u312f]+|[\uff01\u2026\u201c\u201d\u2018\u2019"
        rf"\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+|{_JAPANESE}",
        _by_case(_DIGIT),
        **_NO_BOS,
    ),
    "deepseek-llm": _of(
        r"[\r\n]",
        rf"\s?{_OLD_CASED}+",
        r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+\z",
        _ASIAN,
        r"\p{N}+",
    ),
    "deepseek-coder": _of(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, _DIGIT),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": _of(_THREE_DIGITS, _JAPANESE, _by_sign()),
    "spark2_5": _of(_THREE_DIGITS, _JAPANESE, _by_sign(rf"|[\r\n]|{_TRAILING}"), _DIGIT),
    "afmoe": _of(
        _THOUSANDS,
        r"[\u3400-\u4dbf\u4e00-\ufaff\u3040-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0eff"
        r"\u1780-\u17ff\u1000-\u109f\u1100-\u11ff]+",
        _by_sign(),
    ),
    "poro-chat bloom gpt3-finnish": _of(_CLAUSE),
    "viking": _of(_CLAUSE, _DIGIT),
    "superbpe": _of(_THOUSANDS),
}
SPLITTERS = {name: splitter for names, splitter in _SPLITTERS.items() for name in names.split()}

# For files that name no pre-tokenizer: that of each published vocabulary, with tokens that no other
# vocabulary has at these ids.
_LANDMARKS: list[tuple[str, dict[int, str]]] = [
    ("llama-bpe", {40_000: "/resources", 100_256: "ĠÙ"}),
    ("llama-bpe", {128_009: "<|eot_id|>"}),
    ("qwen2", {40_000: "Ġcurse", 100_000: "ä¹Łæĺ¯"}),
    ("qwen2", {151_643: "<|endoftext|>", 151_644: "<|im_start|>"}),
    ("gpt-2", {40_000: "Ġnewfound", 50_255: "Ġgazed"}),
    ("mpt", {20_000: "ĠPeace", 50_253: "ĠOutcomes"}),
    ("starcoder", {40_000: "ReadInt", 49_151: "sdb"}),
    ("refact", {40_000: "ĠINSTANCE", 49_151: "getOptions"}),
    ("smollm", {40_000: "Ġneoliberal", 49_151: "ectable"}),
]


def splitter_of(file: File, tokens: list[str]) -> Splitter:
    """Return the pre-tokenizer that the file names, or else that of its known vocabulary."""
    name = file.get("tokenizer.ggml.pre", str, "")
    if name in ("", "default"):
        name = _recognised(file, tokens)
    if name not in SPLITTERS:
        file.fail(
            f"the pre-tokenizer {name!r:.80} is not supported; give the model's checkpoint instead"
        )
    return SPLITTERS[name]


def _recognised(file: File, tokens: list[str]) -> str:
    for name, landmarks in _LANDMARKS:
        if all(tokens[id : id + 1] == [token] for id, token in landmarks.items()):
            return name
    if not file.get_list("tokenizer.ggml.merges", str, []):
        return "gpt-2"  # with no merges, the splits make no difference
    file.fail(
        "tokenizer.ggml.pre does not say how text is split, and the vocabulary is not one that "
        "lmcast knows; convert the model again with a current llama.cpp, or give its checkpoint"
    )
