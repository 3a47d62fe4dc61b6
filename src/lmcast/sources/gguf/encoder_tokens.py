"""The parts of tokenizer.json for the vocabularies of encoders: WordPiece and Unigram."""

import base64
from collections.abc import Sequence

from lmcast.sources.gguf.file import File
from lmcast.sources.gguf.splitters import Json

_SPACE = "▁"


def wordpiece_token(token: str, is_control: bool) -> str:
    """Return a token as WordPiece spells it. GGUF marks a word's start, and not its later parts."""
    if is_control or (token.startswith("[") and token.endswith("]")):
        return token
    return token.removeprefix(_SPACE) if token.startswith(_SPACE) else f"##{token}"


def wordpiece(file: File, ids: dict[str, int], unknown: str) -> Json:
    """Return BERT's tokenizer, which by default lowers the case and strips accents."""
    lowers = file.get("tokenizer.ggml.normalizer.lowercase", bool, True)
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "lowercase": lowers,
            "strip_accents": file.get("tokenizer.ggml.normalizer.strip_accents", bool, lowers),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "vocab": ids,
            "unk_token": unknown,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }


def unigram(file: File, scored: Sequence[tuple[str, float]], unknown: int) -> Json:
    """Return SentencePiece's Unigram tokenizer, as XLM-RoBERTa has it."""
    table = bytes(n & 255 for n in file.get_list("tokenizer.ggml.precompiled_charsmap", int, []))
    normalizer = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()}
    scheme = "always" if file.get("tokenizer.ggml.add_space_prefix", bool, True) else "never"
    spaces = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": True}
    return {
        "normalizer": normalizer if table else None,
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "WhitespaceSplit"}, spaces],
        },
        "decoder": spaces,
        "model": {"type": "Unigram", "vocab": scored, "unk_id": unknown, "byte_fallback": False},
    }


def around_pairs(first: tuple[str, int], separator: tuple[str, int], is_bert: bool) -> Json:
    """Return the post-processor of a BERT, or that of a RoBERTa, which doubles the separator."""
    if is_bert:
        return {"type": "BertProcessing", "cls": first, "sep": separator}
    spaces = {"trim_offsets": False, "add_prefix_space": False}
    return {"type": "RobertaProcessing", "cls": first, "sep": separator} | spaces
