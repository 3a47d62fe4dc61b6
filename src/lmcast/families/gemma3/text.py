"""Gemma 3, which has a norm on each side of every block, and sliding layers with their own RoPE.

The next generation builds on the public names of this module.
"""

import math
import re
import warnings
from functools import partial
from typing import Any

from pydantic import PositiveFloat

from lmcast.bundle.pooling import Encoder
from lmcast.families import gguf
from lmcast.families.gguf.rules import PATTERN_KEY
from lmcast.families.model import TextModel
from lmcast.formats import Stored
from lmcast.ir.tensor import Tensor
from lmcast.nn.config import (
    FULL,
    SLIDING,
    Activation,
    AttentionType,
    Config,
    Count,
    Size,
    Width,
    sliding_window_of,
)
from lmcast.nn.decoder import attention_block, mlp_block, sandwich_layer, stack
from lmcast.nn.network import Network
from lmcast.nn.rope import RopeConfig, gather_rope_fields
from lmcast.sources.gguf import OLLAMA_TOWER_PREFIXES
from lmcast.sources.gguf.file import File
from lmcast.sources.gguf.vocabulary import Style, TokenizerQuirks
from lmcast.sources.tokenizer.classes import AutoTokenizerRule


class GemmaConfig(Config):
    """The fields that all Gemmas have. Published configs omit whatever equals these defaults."""

    hidden_size: Width = 2304
    intermediate_size: Size = 9216
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Size = 131_072
    tie_word_embeddings: bool = True
    hidden_activation: Activation = "gelu_pytorch_tanh"
    attention_bias: bool = False
    final_logit_softcapping: PositiveFloat | None = None
    sliding_window: Size | None = 4096
    sliding_window_pattern: Size = 6
    layer_types: list[AttentionType] | None = None
    sliding_rope_parameters: RopeConfig  # `rope_parameters` is for the global layers

    def layer_type(self, layer: int) -> AttentionType:
        if self.layer_types is not None:
            return self.layer_types[layer]
        return SLIDING if (layer + 1) % self.sliding_window_pattern else FULL

    def window(self, layer: int) -> int | None:
        return sliding_window_of(self.layer_type(layer), self.sliding_window)

    def rope(self, layer: int) -> RopeConfig:
        return self.sliding_rope_parameters if self.window(layer) else self.rope_parameters

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Gather the settings of the two RoPEs, from either the newer layout or the older one."""
        by_type, older = (fields.get(name, {}) for name in ("rope_parameters", "rope_scaling"))
        parts = [by_type, older, *(by_type.values() if isinstance(by_type, dict) else ())]
        if not all(isinstance(part, dict | None) for part in parts):
            raise ValueError("rope_parameters must hold an object of settings for each layer type")
        longest = fields.get("max_position_embeddings", cls.default("max_position_embeddings"))

        def gather(settings: dict[str, Any], theta: float) -> dict[str, Any]:
            outer = {"max_position_embeddings": longest, "rope_theta": theta}
            return gather_rope_fields({**outer, "rope_parameters": settings}, theta)

        full = (by_type.get(FULL) or {}) | older
        local = by_type.get(SLIDING) or {}
        return fields | {
            "rope_parameters": gather(full, fields.get("rope_theta", 1e6)),
            "sliding_rope_parameters": gather(local, fields.get("rope_local_base_freq", 1e4)),
        }


class Gemma3Config(GemmaConfig):
    """The config of a Gemma 3 text model."""

    vocab_size: Size = 262_208
    num_hidden_layers: Count = 26
    query_pre_attn_scalar: PositiveFloat = 256
    attn_logit_softcapping: float | None = None
    use_bidirectional_attention: bool = False  # as in EmbeddingGemma

    @property
    def encoder(self) -> Encoder | None:
        radius = self.sliding_window and self.sliding_window // 2
        return Encoder(radius=radius) if self.use_bidirectional_attention else None

    def window(self, layer: int) -> int | None:
        """Return a layer's window. An encoder's counts the row, and the positions on one side."""
        window = super().window(layer)
        return window // 2 + 1 if window and self.encoder else window

    @property
    def has_bidirectional_images(self) -> bool:
        return True


def build(net: Network, config: Gemma3Config) -> Tensor:
    if config.attn_logit_softcapping:
        warnings.warn("attn_logit_softcapping is ignored, as in transformers", stacklevel=1)

    bias, norm = config.attention_bias, partial(net.rms_norm, eps=config.rms_norm_eps, offset=1)
    attention = attention_block(net, config, bias, bias, norm, config.query_pre_attn_scalar**-0.5)
    layer = sandwich_layer(norm, attention, mlp_block(net, config, config.hidden_activation))
    scale, cap = config.hidden_size**0.5, config.final_logit_softcapping
    return stack(net, config, layer, partial(norm, "model.norm"), scale, cap)


def _read_sliding_layers(keys: gguf.TextKeys, fields: gguf.Values) -> gguf.Values:
    head_size = keys.integer("attention.key_length_swa", keys.head_size)
    if keys.integer("rope.dimension_count_swa", head_size) != head_size:
        keys.fail("the sliding layers rotate a part of each head, which is not supported")
    local = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 10_000)}
    return {
        "rope_parameters": {FULL: fields["rope_parameters"], SLIDING: local},
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
    }


def _write_sliding_layers(config: GemmaConfig, export: gguf.Export) -> gguf.Values:
    if (local := config.sliding_rope_parameters).rope_type != "default":
        export.refuse("has only the default RoPE on its sliding layers")
    return {
        "rope.freq_base_swa": float(local.rope_theta),
        "final_logit_softcapping": float(config.final_logit_softcapping or 0),
    }


# The parts of the GGUF mapping that all Gemmas have.
GEMMA_KEYS = (
    gguf.SlidingWindow(period=6, is_applied=True),
    gguf.Rule(_read_sliding_layers, _write_sliding_layers),
)
GEMMA_ACTIVATION = gguf.FixedActivation("hidden_activation", "gelu_pytorch_tanh")
GEMMA_NAMES = gguf.layer_names(
    "post_attention_layernorm=post_attention_norm pre_feedforward_layernorm=ffn_norm",
    "post_feedforward_layernorm=post_ffw_norm",
)


def correct_tokenizer_style(file: File) -> File:
    """Relabel as byte fallback a Gemma vocabulary that the file wrongly calls byte-level.

    Converters make that mistake when a checkpoint has no SentencePiece file.
    """
    is_byte_level = file.get("tokenizer.ggml.model", str, "") == Style.BYTE_LEVEL
    if is_byte_level and "<0x0A>" in file.get_list("tokenizer.ggml.tokens", str):
        return file.amended({}, {"tokenizer.ggml.model": Style.BYTE_FALLBACK.value})
    return file


def _assumed_query_scalar(layers: int, width: int, heads: int, head_size: int) -> int:
    """Return the `query_pre_attn_scalar` that llama.cpp assumes, since no key holds it.

    Only the 27B model, which it knows by its depth, does not use the size of a head.
    """
    return width // heads if layers == 62 else head_size


def _read_query_scalar(keys: gguf.TextKeys, fields: gguf.Values) -> gguf.Values:
    scalar = _assumed_query_scalar(keys.layers, keys.width, keys.heads, keys.head_size)
    return {"query_pre_attn_scalar": scalar}


def _fold_query_scalar(norm: Stored, config: Gemma3Config) -> Stored:
    """Scale the weights of the queries' norm to make up for the scalar that llama.cpp assumes."""
    heads, _, head_size = config.heads(0)
    assumed = _assumed_query_scalar(config.num_hidden_layers, config.hidden_size, heads, head_size)
    gain = math.sqrt(assumed / config.query_pre_attn_scalar)
    return norm.changed(lambda weights: weights * gain)


def _refuse_yarn_gain(config: Gemma3Config, export: gguf.Export) -> gguf.Values:
    if not math.isclose(export.keys.get("rope.scaling.attn_factor", 1), 1):
        export.refuse("would apply YaRN's attention_factor to the sliding layers too")
    return {}


def _write_period(config: Gemma3Config, export: gguf.Export) -> gguf.Values:
    """Write a regular pattern of sliding layers as its period.

    Older builds of llama.cpp read only a period, and take 6 in place of a list.
    """
    slides = export.keys.get(PATTERN_KEY, [])
    period = [*slides, False].index(False) + 1
    is_periodic = slides == [(layer + 1) % period > 0 for layer in range(len(slides))]
    return {PATTERN_KEY: period} if slides and is_periodic else {}


NORM_OFFSET = gguf.norm_offset(r"norm\.weight$")

# The depths of the 270M and 1B models, and of the 4B, 12B and 27B ones, whose RoPE is scaled by 8.
_SMALL_DEPTHS, _LARGE_DEPTHS = (18, 26), (34, 48, 62)

# Ollama's converter writes these keys, and llama.cpp's writes none of them.
_OLLAMA_KEYS = (
    *("gemma3.rope.global.freq_base", "gemma3.rope.local.freq_base", "gemma3.mm.tokens_per_image"),
    *("tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token"),
)

# Ollama keeps the chat template outside the file.
_CHAT_TEMPLATE = r"""{{ bos_token }}
{%- macro text(content) %}
    {%- if content is string %}{{ content }}{% else %}
        {%- for part in content %}{{ part.text if part.type == 'text' else '<start_of_image>' }}
        {%- endfor %}
    {%- endif %}
{%- endmacro %}
{%- set system = text(messages[0].content) ~ '\n\n' if messages[0].role == 'system' else '' %}
{%- for message in (messages[1:] if system else messages) %}
    {%- if message.role != loop.cycle('user', 'assistant') %}
        {{- raise_exception('the user and the assistant must take turns') }}
    {%- endif %}
    {{- '<start_of_turn>' ~ loop.cycle('user', 'model') ~ '\n' ~ (system if loop.first else '') }}
    {{- text(message.content) | trim ~ '<end_of_turn>\n' }}
{%- endfor %}
{{- '<start_of_turn>model\n' if add_generation_prompt else '' }}"""


_ENCODER = "gemma-embedding"  # EmbeddingGemma's architecture


def _read_encoder(keys: gguf.TextKeys, fields: gguf.Values) -> gguf.Values:
    if keys.file.architecture != _ENCODER:
        return {}
    if "dense_2.weight" not in keys.file.tensors:
        warnings.warn(
            "this EmbeddingGemma has no dense layers, so its vectors may not be the model's; "
            "llama.cpp's converter writes them with --sentence-transformers-dense-modules",
            stacklevel=1,
        )
    return {"use_bidirectional_attention": not keys.integer("attention.causal", False)}


def _correct(file: File) -> File:
    """Repair Ollama's files, which rename some keys, omit others, and once made up a soft cap."""
    if file.architecture == _ENCODER:
        return correct_tokenizer_style(file)
    defaults: gguf.Values = {
        "gemma3.rope.freq_base": file.get("gemma3.rope.global.freq_base", float, 1e6),
        "gemma3.rope.freq_base_swa": file.get("gemma3.rope.local.freq_base", float, 1e4),
        "gemma3.rope.scaling.yarn_beta_fast": file.get("gemma3.rope.scaling.beta_fast", float, 32),
        "gemma3.rope.scaling.yarn_beta_slow": file.get("gemma3.rope.scaling.beta_slow", float, 1),
        "gemma3.attention.layer_norm_rms_epsilon": 1e-6,
        "tokenizer.ggml.add_space_prefix": False,
    }
    if norm := file.tensors.get("blk.0.attn_q_norm.weight"):
        defaults["gemma3.attention.key_length"] = norm.shape[0]
    changes: gguf.Values = {}
    if file.metadata.get("tokenizer.chat_template") == "gemma3":  # a name in place of a template
        changes["tokenizer.chat_template"] = _CHAT_TEMPLATE
    if _is_from_ollama(file):
        layers, context = (file.get(f"gemma3.{k}", int) for k in ("block_count", "context_length"))
        slides = file.get("gemma3.attention.sliding_window", int, 0) < context
        if slides and layers in _SMALL_DEPTHS + _LARGE_DEPTHS:
            changes["gemma3.final_logit_softcapping"] = 0.0
        is_unscaled = file.get("gemma3.rope.scaling.factor", float, 1) in (0, 1)
        if slides and layers in _LARGE_DEPTHS and is_unscaled:
            changes["gemma3.rope.scaling.factor"] = 8.0
        elif context >= 131_072:
            defaults["gemma3.rope.scaling.factor"] = 8.0
        defaults["tokenizer.chat_template"] = _CHAT_TEMPLATE
    return correct_tokenizer_style(file.amended(defaults, changes))


def _is_from_ollama(file: File) -> bool:
    required = ("gemma3.rope.freq_base", "gemma3.attention.layer_norm_rms_epsilon")
    return (
        any(key in file.metadata for key in _OLLAMA_KEYS)
        or any(key not in file.metadata for key in required)
        or any(name.startswith(OLLAMA_TOWER_PREFIXES) for name in file.tensors)
    )


GGUF = gguf.GgufMapping(
    "gemma3",
    "gemma3_text",
    keys=(
        gguf.Rule(write=_refuse_yarn_gain),
        *GEMMA_KEYS,
        gguf.Rule(write=_write_period),
        gguf.Rule(read=_read_query_scalar),
        gguf.Rule(read=_read_encoder),
    ),
    other_architectures=(_ENCODER,),
    names=GEMMA_NAMES,
    transforms=(NORM_OFFSET, gguf.Transform(r"attn_q_norm\.weight$", write=_fold_query_scalar)),
    activation=GEMMA_ACTIVATION,
    correct=_correct,
    tokenizer=TokenizerQuirks(unmarked_added_tokens=re.compile(r"<[^<>\s]+>|\[multimodal\]")),
)

_TOKENIZER = AutoTokenizerRule("GemmaTokenizer")

TEXT = TextModel(("gemma3_text",), Gemma3Config, build, GGUF, tokenizer=_TOKENIZER)
