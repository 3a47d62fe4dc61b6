"""A text model's config, from a GGUF's metadata and from which tensors it has."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from lmcast.sources.gguf.file import File
from lmcast.sources.rope import by_factors, rotated_share

Fields: TypeAlias = dict[str, Any]

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")

SLIDING, FULL = "sliding_attention", "full_attention"

# A factor that makes a pair stand still.
STILL = 1e30

_MOST_LAYERS = 1024


class _Keys:
    """The metadata under the architecture's name."""

    def __init__(self, file: File) -> None:
        self.file, self._prefix = file, f"{file.architecture}."
        self.layers = self.count("block_count")
        if not 0 < self.layers <= _MOST_LAYERS:
            file.fail(f"block_count is {self.layers}, and not from 1 to {_MOST_LAYERS}")
        self.width, self.context = self.count("embedding_length"), self.count("context_length")
        self.heads = max(1, *self.by_layer("attention.head_count"))
        self.head = max(1, self.count("attention.key_length", self.width // self.heads))

    def count(self, key: str, *default: int) -> int:
        return self.file.get(self._prefix + key, int, *default)

    def number(self, key: str, *default: float) -> float:
        """As it was written before it became a float32."""
        return float(f"{self.file.get(self._prefix + key, float, *default):.7g}")

    def text(self, key: str, default: str) -> str:
        return self.file.get(self._prefix + key, str, default)

    def has(self, key: str, kind: type = object) -> bool:
        return self._prefix + key in self.file.metadata and isinstance(
            self.file.metadata[self._prefix + key], kind
        )

    def listed(self, key: str) -> list[int]:
        return self.file.each(self._prefix + key, int)

    def by_layer(self, key: str, *default: int) -> list[int]:
        values = (
            self.listed(key) if self.has(key, list) else [self.count(key, *default)] * self.layers
        )
        if len(values) != self.layers:
            self.file.fail(f"{key} lists {len(values)} layers of {self.layers}")
        return values

    def any_tensor(self, ending: str) -> bool:
        return any(name.startswith("blk.") and name.endswith(ending) for name in self.file.tensors)

    def factors(self, name: str) -> list[float]:
        return (
            list(self.file.tensors[name].read().ravel().tolist())
            if name in self.file.tensors
            else []
        )


def text_config(file: File) -> Fields:
    if file.architecture not in _FAMILIES:
        file.fail(
            f"the architecture {file.architecture!r} is not supported; "
            f"lmcast reads: {', '.join(_FAMILIES)}"
        )
    keys = _Keys(file)
    _refuse_other_arithmetic(keys)
    is_tied = "output.weight" not in file.tensors
    shared = {
        "model_type": file.architecture,
        "vocab_size": file.shape("token_embd.weight" if is_tied else "output.weight")[0],
        "tie_word_embeddings": is_tied,
        "hidden_size": keys.width,
        "intermediate_size": keys.by_layer("feed_forward_length")[0],
        "num_hidden_layers": keys.layers,
        "num_attention_heads": keys.heads,
        "num_key_value_heads": max(keys.by_layer("attention.head_count_kv", keys.heads)),
        "head_dim": keys.head,
        "max_position_embeddings": keys.context,
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "attention_bias": keys.any_tensor("attn_output.bias") or keys.any_tensor("attn_q.bias"),
        "num_local_experts": keys.count("expert_count", 0),
        "rope_parameters": _rope(keys),
        "pad_token_id": None,
    }
    return shared | _FAMILIES[file.architecture](keys, shared)


def _refuse_other_arithmetic(keys: _Keys) -> None:
    if not keys.count("attention.causal", True):
        keys.file.fail(
            "attention is not causal, and lmcast compiles only models that generate text"
        )
    if "prism.hadamard.version" in keys.file.metadata:
        keys.file.fail("the weights are under a Hadamard transform, which is not supported")
    neutral = {
        "attention.scale": keys.head**-0.5,
        "attention.clamp_kqv": 0,
        "attention.max_alibi_bias": 0,
        "embedding_scale": 1,
        "logit_scale": 1,
        "nextn_predict_layers": 0,
        "residual_scale": 1,
    }
    for key, value in neutral.items():
        if (found := keys.number(key, 0)) and not math.isclose(found, value, rel_tol=1e-5):
            keys.file.fail(f"{key} is {found:g}, which {keys.file.architecture} does not have")


def _rope(keys: _Keys) -> Fields:
    """The defaults are llama.cpp's."""
    if not keys.has("rope.freq_base"):
        keys.file.fail(
            "rope.freq_base is missing, and models of this kind differ in it; "
            "convert the model again with a current llama.cpp, or give its checkpoint"
        )
    rope: Fields = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base")}
    rope |= rotated_share(keys.count("rope.dimension_count", keys.head), keys.head)
    kind = keys.text("rope.scaling.type", "linear")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1)) or 1
    factor = 1 if kind == "none" else factor
    original = keys.count("rope.scaling.original_context_length", keys.context)
    scale = keys.number("rope.scaling.attn_factor", 1)
    both, short, long = map(keys.factors, ROPE_TENSORS)
    if both or short or long:
        if kind == "yarn" and factor != 1:
            keys.file.fail("YaRN on top of a factor for each frequency is not supported")
        lists = ([factor * each for each in own or both] for own in (short, long))
        return rope | by_factors(next(lists), next(lists), scale, original)
    if kind == "yarn":
        # yarn_attn_factor is not read. It is a copy of a field that transformers ignores too.
        return rope | {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": original,
            "attention_factor": (1 + 0.1 * math.log(max(factor, 1))) * scale,
            "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32),
            "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1),
            "truncate": bool(keys.count("rope.scaling.yarn_truncate", True)),
        }
    if kind not in ("linear", "none") or scale != 1:
        keys.file.fail(f"the RoPE scaling {kind!r}, with a gain of {scale}, is not supported")
    return rope | ({"rope_type": "linear", "factor": factor} if factor != 1 else {})


def _windows(keys: _Keys, period: int = 0) -> Fields:
    """Every `period`-th layer sees all positions, unless the file lists those that slide."""
    window, pattern = keys.count("attention.sliding_window", 0), "attention.sliding_window_pattern"
    if keys.has(pattern, list):
        slides = keys.by_layer(pattern)
    else:
        period = keys.count(pattern, period)
        slides = [not period or (layer + 1) % period for layer in range(keys.layers)]
    types = [SLIDING if window and each else FULL for each in slides]
    return {"sliding_window": window or None, "layer_types": types}


def _llama(keys: _Keys, shared: Fields) -> Fields:
    if (windows := _windows(keys))["sliding_window"]:
        return windows | {"model_type": "ministral"}
    return {"mlp_bias": keys.any_tensor("ffn_down.bias")}


def _qwen(keys: _Keys, shared: Fields) -> Fields:
    return (windows := _windows(keys)) | {"use_sliding_window": bool(windows["sliding_window"])}


def _phi3(keys: _Keys, shared: Fields) -> Fields:
    original = keys.count("rope.scaling.original_context_length", keys.context)
    window = _windows(keys)["sliding_window"]
    return {"sliding_window": window, "original_max_position_embeddings": original}


def _gemma(keys: _Keys, full_rope: Fields) -> Fields:
    head = keys.count("attention.key_length_swa", keys.head)
    if keys.count("rope.dimension_count_swa", head) != head:
        keys.file.fail("the sliding layers rotate a part of each head, which is not supported")
    local = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 10_000)}
    return _windows(keys, period=6) | {
        "model_type": f"{keys.file.architecture}_text",
        "rope_parameters": {FULL: full_rope, SLIDING: local},
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
    }


def gemma3_query_scalar(layers: int, width: int, heads: int, head: int) -> int:
    """No key holds it. As llama.cpp does, take the 27B model's rule for a model as deep as that."""
    return width // heads if layers == 62 else head


def _gemma3(keys: _Keys, shared: Fields) -> Fields:
    scalar = gemma3_query_scalar(keys.layers, keys.width, keys.heads, keys.head)
    return _gemma(keys, shared["rope_parameters"]) | {"query_pre_attn_scalar": scalar}


def _gemma4(keys: _Keys, shared: Fields) -> Fields:
    factors = keys.factors(ROPE_TENSORS[0])
    moving = factors.count(1)
    is_plain = shared["rope_parameters"].get("short_factor") == factors
    is_plain &= shared["rope_parameters"].get("attention_factor") == 1
    is_whole = 2 * len(factors) == keys.head == keys.count("rope.dimension_count", keys.head)
    if not (moving and is_plain and is_whole) or any(each < STILL / 2 for each in factors[moving:]):
        keys.file.fail("the global layers' RoPE is not of the proportional kind")
    rope = {"rope_type": "proportional", "rope_theta": shared["rope_parameters"]["rope_theta"]}
    fields = _gemma(keys, rope | rotated_share(2 * moving, keys.head))
    if fields["layer_types"][-1] != FULL:
        keys.file.fail("the last layer slides, which Gemma 4's never does")
    kv_heads = dict(
        zip(
            fields["layer_types"], keys.by_layer("attention.head_count_kv", keys.heads), strict=True
        )
    )
    first_full = fields["layer_types"].index(FULL)
    own_width = keys.count("embedding_length_per_layer_input", 0)
    return fields | {
        "head_dim": keys.count("attention.key_length_swa"),
        "global_head_dim": keys.head,
        "num_key_value_heads": kv_heads.get(SLIDING, shared["num_key_value_heads"]),
        "num_global_key_value_heads": kv_heads.get(FULL),
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in keys.file.tensors,
        "num_kv_shared_layers": keys.count("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": len(set(keys.by_layer("feed_forward_length"))) > 1,
        "hidden_size_per_layer_input": own_width,
        "vocab_size_per_layer_input": shared["vocab_size"],
        "pad_token_id": keys.file.get("tokenizer.ggml.padding_token_id", int, 0),
        # No key says so, but in the published models it goes with having no per-layer embeddings.
        "use_bidirectional_attention": None if own_width else "vision",
    }


def _lfm2(keys: _Keys, shared: Fields) -> Fields:
    if keys.count("attention.sliding_window", 0):
        keys.file.fail("a sliding window in LFM2 is not supported")
    return {
        "layer_types": [FULL if n else "conv" for n in keys.by_layer("attention.head_count_kv")],
        "conv_L_cache": keys.count("shortconv.l_cache"),
        "conv_bias": keys.any_tensor("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
        "norm_eps": shared["rms_norm_eps"],
    }


def _mllama(keys: _Keys, shared: Fields) -> Fields:
    layers = keys.listed("attention.cross_attention_layers")
    return {"model_type": "mllama_text_model", "cross_attention_layers": layers}


_FAMILIES: Mapping[str, Callable[[_Keys, Fields], Fields]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "lfm2": _lfm2,
    "llama": _llama,
    "mllama": _mllama,
    "phi3": _phi3,
    "qwen2": _qwen,
    "qwen3": _qwen,
}
