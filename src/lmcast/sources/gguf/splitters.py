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
_GPT2 = _SUFFIXES + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_word(digits: str, letters: str = r"\p{L}") -> tuple[str]:
    words = f"(?i:{_SUFFIXES})|{_LEAD}[{letters}]+"
    return (rf"{words}|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(digits: str, suffix: str) -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


# A key lists the names that stand for the same pre-tokenizer.
_SPLITTERS = {
    "gpt-2 phi-2 granite-docling": Splitter((_GPT2,)),
    "mpt olmo": Splitter((_GPT2,), composes=True),
    "smollm starcoder refact": Splitter((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 lfm2 falcon3": Splitter(_by_word(r"\p{N}{1,3}"), whole_words=True),
    "glm4": Splitter(_by_word(r"\p{N}{1,3}"), whole_words=True, adds_bos=False),
    "dbrx smaug-bpe": Splitter(_by_word(r"\p{N}{1,3}")),
    "qwen2 deepseek-r1-qwen": Splitter(_by_word(r"\p{N}"), composes=True),
    "qwen35": Splitter(_by_word(r"\p{N}", r"\p{L}\p{M}"), composes=True),
    "tekken pixtral": Splitter(_by_case(r"\p{N}", ""), whole_words=True),
    "gpt-4o": Splitter(_by_case(r"\p{N}{1,3}", f"(?i:{_SUFFIXES})?")),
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
            f"the pre-tokenizer {name!r} is not supported; lmcast has: {', '.join(SPLITTERS)}"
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
