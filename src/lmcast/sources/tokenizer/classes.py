"""The tokenizer classes of `transformers` 5 that do not take `tokenizer.json` as it is.

Each builds its own normaliser, pre-tokenizer and decoder around the file's vocabulary.
"""

import base64
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from lmcast.errors import SourceError

Settings = Mapping[str, Any]

_SPACE = "▁"
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_WORDS_WITH_MARKS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEKKEN_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class AutoTokenizerRule:
    """How `AutoTokenizer` chooses the class for one `model_type`."""

    # The class for a checkpoint that names none. The default takes `tokenizer.json` as it is.
    name: str = "TokenizersBackend"
    is_forced: bool = False  # whether it is used even if the checkpoint names another


AutoTokenizerRules = Mapping[str, AutoTokenizerRule]  # by model type


@dataclass(frozen=True)
class TokenizerClass:
    """What one tokenizer class of `transformers` changes in the saved tokenizer."""

    rebuild: Callable[[Tokenizer, Settings], None] | None = None  # None keeps the saved one
    is_byte_level: bool = False
    default_tokens: dict[str, Any] = field(default_factory=dict)
    resets_special_tokens: bool = False  # so that none of them strips the spaces around it
    model: type = models.BPE  # the kind of vocabulary that it takes


def _llama(inner: Tokenizer, settings: Settings) -> None:
    """Set up LlamaTokenizer. With `legacy`, it also puts a space after each special token."""
    has_prefix = settings.get("add_prefix_space") is not False
    scheme = "never" if not has_prefix else "always" if settings.get("legacy") else "first"
    inner.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
    _as_sentencepiece(inner, None, has_prefix)


def _code_llama(inner: Tokenizer, settings: Settings) -> None:
    _llama(inner, {**settings, "legacy": False})


def _gemma(inner: Tokenizer, settings: Settings) -> None:
    inner.normalizer = normalizers.Replace(" ", _SPACE)
    _as_sentencepiece(inner, settings.get("unk_token"), has_prefix=False)


def _as_sentencepiece(inner: Tokenizer, unknown: str | None, has_prefix: bool) -> None:
    """Give a tokenizer SentencePiece's byte fallback, and its decoding of spaces."""
    inner.model.unk_token, inner.model.fuse_unk, inner.model.byte_fallback = unknown, True, True
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * has_prefix)


def _gpt2(inner: Tokenizer, settings: Settings) -> None:
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(bool(settings.get("add_prefix_space")))
    inner.decoder = decoders.ByteLevel()


def _gpt_neox(inner: Tokenizer, settings: Settings) -> None:
    _gpt2(inner, settings)
    inner.normalizer = normalizers.NFC()
    inner.post_processor = processors.ByteLevel()  # it drops the BOS that the file may add


def _cohere(inner: Tokenizer, settings: Settings) -> None:
    _gpt2(inner, settings)
    inner.normalizer = normalizers.NFC()
    digits = pre_tokenizers.Digits(individual_digits=True)
    inner.pre_tokenizer = pre_tokenizers.Sequence([digits, inner.pre_tokenizer])


def _qwen(pattern: str, inner: Tokenizer, settings: Settings) -> None:
    words = pre_tokenizers.Split(Regex(pattern), "isolated")
    symbols = pre_tokenizers.ByteLevel(bool(settings.get("add_prefix_space")), use_regex=False)
    inner.normalizer = normalizers.NFC()
    inner.pre_tokenizer = pre_tokenizers.Sequence([words, symbols])
    inner.decoder = decoders.ByteLevel()


def _bert(inner: Tokenizer, settings: Settings) -> None:
    inner.model.unk_token = _token(inner, settings, "unk")[0]
    inner.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=bool(settings.get("tokenize_chinese_chars", True)),
        strip_accents=None if (strips := settings.get("strip_accents")) is None else bool(strips),
        lowercase=bool(settings.get("do_lower_case", True)),
    )
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    last, first = (_token(inner, settings, role) for role in ("sep", "cls"))
    inner.post_processor = processors.BertProcessing(last, first)


def _roberta(inner: Tokenizer, settings: Settings) -> None:
    _gpt2(inner, settings)
    last, first = (_token(inner, settings, role) for role in ("sep", "cls"))
    inner.post_processor = processors.RobertaProcessing(last, first)


def _xlm_roberta(inner: Tokenizer, settings: Settings) -> None:
    scheme = "never" if settings.get("add_prefix_space") is False else "always"
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(_SPACE, scheme)]
    inner.pre_tokenizer = pre_tokenizers.Sequence(steps)
    inner.decoder = decoders.Metaspace(_SPACE, scheme)
    last, first = (_token(inner, settings, role) for role in ("eos", "bos"))
    inner.post_processor = processors.RobertaProcessing(last, first)


def _token(inner: Tokenizer, settings: Settings, role: str) -> tuple[str, int]:
    """Return the text and the id of the token that has a role, which the vocabulary must have."""
    text = settings.get(f"{role}_token")
    if not isinstance(text, str) or (id := inner.token_to_id(text)) is None:
        raise SourceError(f"the tokenizer's vocabulary lacks its {role}_token, {text!r:.80}")
    return text, id


def precompiled_normalizer(saved: Tokenizer) -> normalizers.Normalizer | None:
    """Return the step of a tokenizer's normaliser that is SentencePiece's table, if it has one."""
    whole = json.loads(saved.normalizer.__getstate__()) if saved.normalizer else {}
    tables = (step.get("precompiled_charsmap") for step in whole.get("normalizers", [whole]))
    return next((normalizers.Precompiled(base64.b64decode(t)) for t in tables if t), None)


def fix_mistral_regex(inner: Tokenizer, config: Settings, settings: Settings) -> None:
    """Correct the word-splitting pattern of Mistral's large vocabulary, if the settings ask.

    That vocabulary was first published with a wrong pattern.
    """
    if (
        settings.get("fix_mistral_regex")
        and config.get("model_type") in ("mistral", "ministral")
        and str(config.get("transformers_version") or "4") < "5"
        and inner.get_vocab_size() > 100_000
        and isinstance(inner.pre_tokenizer, pre_tokenizers.Sequence)
    ):
        inner.pre_tokenizer[0] = pre_tokenizers.Split(Regex(_TEKKEN_WORDS), "isolated")


def _roles(**texts: str) -> dict[str, str]:
    return {f"{role}_token": text for role, text in texts.items()}


_END = "<|endoftext|>"
_LLAMA_TOKENS = _roles(unk="<unk>", bos="<s>", eos="</s>")
_GEMMA_TOKENS = _roles(unk="<unk>", bos="<bos>", eos="<eos>", pad="<pad>", mask="<mask>")
_GPT2_TOKENS = _roles(unk=_END, bos=_END, eos=_END)
_QWEN_TOKENS = _roles(unk=_END, eos=_END, pad=_END)
_COHERE_TOKENS = _roles(
    unk="<UNK>",
    bos="<BOS_TOKEN>",
    eos="<|END_OF_TURN_TOKEN|>",
    pad="<PAD>",
    cls="<CLS>",
    sep="<SEP>",
    mask="<MASK_TOKEN>",
)
_BERT_TOKENS = _roles(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_ROBERTA_TOKENS = _LLAMA_TOKENS | _roles(sep="</s>", pad="<pad>", cls="<s>", mask="<mask>")
_AS_SAVED = TokenizerClass()
_CLASSES = {
    "LlamaTokenizer": TokenizerClass(_llama, False, _LLAMA_TOKENS),
    "CodeLlamaTokenizer": TokenizerClass(_code_llama, False, _LLAMA_TOKENS),
    "GemmaTokenizer": TokenizerClass(_gemma, False, _GEMMA_TOKENS),
    "GPT2Tokenizer": TokenizerClass(_gpt2, True, _GPT2_TOKENS),
    "Qwen2Tokenizer": TokenizerClass(partial(_qwen, _QWEN_WORDS), True, _QWEN_TOKENS, True),
    "Qwen3_5Tokenizer": TokenizerClass(partial(_qwen, _QWEN_WORDS_WITH_MARKS), True, _QWEN_TOKENS),
    "GPTNeoXTokenizer": TokenizerClass(_gpt_neox, True, _GPT2_TOKENS | _roles(pad="<|padding|>")),
    "CohereTokenizer": TokenizerClass(_cohere, True, _COHERE_TOKENS),
    "BertTokenizer": TokenizerClass(_bert, False, _BERT_TOKENS, model=models.WordPiece),
    "RobertaTokenizer": TokenizerClass(_roberta, True, _ROBERTA_TOKENS),
    "XLMRobertaTokenizer": TokenizerClass(
        _xlm_roberta, False, _ROBERTA_TOKENS, model=models.Unigram
    ),
}

# These repositories name LlamaTokenizer, but use a different kind of tokenizer.
_MISNAMED = ("deepseek-ai/deepseek-r1-distill-llama-", "deepseek-ai/deepseek-coder-")


def class_of(
    name: str, config: Settings, settings: Settings, saved: Tokenizer, rules: AutoTokenizerRules
) -> TokenizerClass:
    """Return the class that `AutoTokenizer` would choose for a checkpoint.

    A byte-level class would garble a SentencePiece vocabulary, and the other way round. In that
    case the tokenizer is used as it was saved.
    """
    rule = rules.get(str(config.get("model_type")), AutoTokenizerRule())
    named = settings.get("tokenizer_class") or config.get("tokenizer_class")
    chosen = str(named or rule.name).removesuffix("Fast")
    if "AutoTokenizer" not in str(settings.get("auto_map")):
        if name.lower().startswith(_MISNAMED):
            return _AS_SAVED
        chosen = rule.name if rule.is_forced else chosen
    kind = _CLASSES.get(chosen, _AS_SAVED)
    is_byte_level = "ByteLevel" in repr((saved.pre_tokenizer, saved.decoder))
    suits = isinstance(saved.model, kind.model) and kind.is_byte_level == is_byte_level
    return kind if suits else _AS_SAVED
