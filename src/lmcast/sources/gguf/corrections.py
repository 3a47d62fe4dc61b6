"""Metadata that published files are known to lack, or to have wrong, put right."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from lmcast.sources.gguf.file import File

Keys: TypeAlias = dict[str, Any]

# The tensors of the towers that Ollama keeps in one file with the text model.
TOWER_PREFIXES = ("v.", "a.", "mm.", "model.vision_tower.")

# The depths of Gemma 3 270M and 1B, and of the 4B, 12B and 27B models, whose RoPE is stretched.
_GEMMA3_SMALL, _GEMMA3_LARGE = (18, 26), (34, 48, 62)

# llama.cpp's converter writes none of these.
_OLLAMAS_GEMMA3_KEYS = (
    *("gemma3.rope.global.freq_base", "gemma3.rope.local.freq_base", "gemma3.mm.tokens_per_image"),
    *("tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token"),
)


def corrected(file: File) -> File:
    """The same file, with the metadata of the model that it was made from."""
    if file.architecture not in _CORRECTIONS:
        return file
    defaults, changes = _CORRECTIONS[file.architecture](file)
    return replace(file, metadata={**defaults, **file.metadata, **changes})


def _llama(file: File) -> tuple[Keys, Keys]:
    """Files from before Llama 3 state no RoPE base if it is 10000. Llama 3's never is."""
    is_llama3 = "<|begin_of_text|>" in file.each("tokenizer.ggml.tokens", str, [])
    defaults: Keys = {} if is_llama3 else {"llama.rope.freq_base": 1e4}
    # Ollama divides the width among the heads, even if they have a size of their own.
    head = file.get("llama.attention.head_dim", int, 0)
    return defaults, {"llama.rope.dimension_count": head} if head else {}


def _phi3(file: File) -> tuple[Keys, Keys]:
    """Early files of the two 4K models leave out the sliding window."""
    defaults: Keys = {"phi3.rope.freq_base": 1e4}
    layers, context = (file.get(f"phi3.{key}", int) for key in ("block_count", "context_length"))
    if layers in (32, 40) and context == 4096:
        defaults["phi3.attention.sliding_window"] = 2047
    return defaults, {}


def _gemma3(file: File) -> tuple[Keys, Keys]:
    """Ollama has other keys for the RoPEs, leaves some out, and once made up a soft cap."""
    defaults: Keys = {
        "gemma3.rope.freq_base": file.get("gemma3.rope.global.freq_base", float, 1e6),
        "gemma3.rope.freq_base_swa": file.get("gemma3.rope.local.freq_base", float, 1e4),
        "gemma3.rope.scaling.yarn_beta_fast": file.get("gemma3.rope.scaling.beta_fast", float, 32),
        "gemma3.rope.scaling.yarn_beta_slow": file.get("gemma3.rope.scaling.beta_slow", float, 1),
        "gemma3.attention.layer_norm_rms_epsilon": 1e-6,
        "tokenizer.ggml.add_space_prefix": False,
    }
    if norm := file.tensors.get("blk.0.attn_q_norm.weight"):
        defaults["gemma3.attention.key_length"] = norm.shape[0]
    changes: Keys = {}
    if _is_ollamas_gemma3(file):
        layers, context = (file.get(f"gemma3.{k}", int) for k in ("block_count", "context_length"))
        slides = file.get("gemma3.attention.sliding_window", int, 0) < context
        if slides and layers in _GEMMA3_SMALL + _GEMMA3_LARGE:
            changes["gemma3.final_logit_softcapping"] = 0.0
        if slides and layers in _GEMMA3_LARGE and _is_unstretched(file):
            changes["gemma3.rope.scaling.factor"] = 8.0
        elif context >= 131_072:
            defaults["gemma3.rope.scaling.factor"] = 8.0
        defaults["tokenizer.chat_template"] = "gemma3"
    return defaults, changes


def _is_ollamas_gemma3(file: File) -> bool:
    required = ("gemma3.rope.freq_base", "gemma3.attention.layer_norm_rms_epsilon")
    return (
        any(key in file.metadata for key in _OLLAMAS_GEMMA3_KEYS)
        or any(key not in file.metadata for key in required)
        or any(name.startswith(TOWER_PREFIXES) for name in file.tensors)
    )


def _is_unstretched(file: File) -> bool:
    return file.get("gemma3.rope.scaling.factor", float, 1) in (0, 1)


def _gemma4(file: File) -> tuple[Keys, Keys]:
    """Ollama calls the tokenizer SentencePiece, with the ids for scores, but means the merges."""
    has_merges = bool(file.each("tokenizer.ggml.merges", str, []))
    is_misnamed = has_merges and file.get("tokenizer.ggml.model", str, "") == "llama"
    defaults: Keys = {"gemma4.rope.freq_base": 1e6, "tokenizer.ggml.add_space_prefix": False}
    return defaults, {"tokenizer.ggml.model": "gemma4"} if is_misnamed else {}


def _lfm2(file: File) -> tuple[Keys, Keys]:
    """Ollama's files may give the MLP's width from before LFM2 adjusts it, and no splitter."""
    changes: Keys = {}
    if "blk.0.ffn_gate.weight" in file.tensors:
        changes["lfm2.feed_forward_length"] = file.shape("blk.0.ffn_gate.weight")[0]
    is_ollamas = "output_norm.weight" in file.tensors
    if is_ollamas or file.get("tokenizer.ggml.pre", str, "") in ("", "default"):
        changes["tokenizer.ggml.pre"] = "lfm2"
    return {}, changes


# Each gives the values of keys that may be missing, and values that replace the file's.
_CORRECTIONS: Mapping[str, Callable[[File], tuple[Keys, Keys]]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "lfm2": _lfm2,
    "llama": _llama,
    "phi3": _phi3,
}
