"""Gemma 3: a norm on each side of every block, and sliding layers with a RoPE of their own."""

import warnings
from collections.abc import Callable
from typing import Any, Literal

from pydantic import PositiveFloat

from lmcast.ir.ops import Add
from lmcast.ir.tensor import Tensor
from lmcast.models.config import (
    ACTIVATIONS,
    Activation,
    AttentionType,
    Config,
    Count,
    Size,
    Width,
    sliding,
)
from lmcast.models.decoder import embeddings, self_attention
from lmcast.models.network import Network
from lmcast.models.rope import RopeConfig, gather_rope_fields


class GemmaConfig(Config):
    """What Gemma 3 and 4 share. Published configs leave out whatever equals these defaults."""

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
    sliding_rope_parameters: RopeConfig

    def layer_type(self, layer: int) -> AttentionType:
        if self.layer_types is not None:
            return self.layer_types[layer]
        return (
            "sliding_attention" if (layer + 1) % self.sliding_window_pattern else "full_attention"
        )

    def window(self, layer: int) -> int | None:
        return sliding(self.layer_type(layer), self.sliding_window)

    def rope(self, layer: int) -> RopeConfig:
        return self.sliding_rope_parameters if self.window(layer) else self.rope_parameters

    @classmethod
    def respell(cls, fields: dict[str, Any]) -> dict[str, Any]:
        by_type, older = (fields.get(name, {}) for name in ("rope_parameters", "rope_scaling"))
        parts = [by_type, older, *(by_type.values() if isinstance(by_type, dict) else ())]
        if not all(isinstance(part, dict | None) for part in parts):
            raise ValueError("rope_parameters must hold an object of settings for each layer type")
        longest = fields.get("max_position_embeddings", cls.default("max_position_embeddings"))

        def gather(settings: dict[str, Any], theta: float) -> dict[str, Any]:
            outer = {"max_position_embeddings": longest, "rope_theta": theta}
            return gather_rope_fields({**outer, "rope_parameters": settings}, theta)

        full = (by_type.get("full_attention") or {}) | older
        local = by_type.get("sliding_attention") or {}
        return fields | {
            "rope_parameters": gather(full, fields.get("rope_theta", 1e6)),
            "sliding_rope_parameters": gather(local, fields.get("rope_local_base_freq", 1e4)),
        }


class Gemma3Config(GemmaConfig):
    vocab_size: Size = 262_208
    num_hidden_layers: Count = 26
    query_pre_attn_scalar: PositiveFloat = 256
    attn_logit_softcapping: float | None = None
    use_bidirectional_attention: Literal[False] = False


def sandwich(
    layer: str,
    x: Tensor,
    norm: Callable[[str, Tensor], Tensor],
    attention: Callable[[str, Tensor], Tensor],
    mlp: Callable[[str, Tensor], Tensor],
) -> Tensor:
    """A layer's two blocks, each between two norms."""
    h = attention(f"{layer}.self_attn", norm(f"{layer}.input_layernorm", x))
    x = Add()(x, norm(f"{layer}.post_attention_layernorm", h))
    h = mlp(f"{layer}.mlp", norm(f"{layer}.pre_feedforward_layernorm", x))
    return Add()(x, norm(f"{layer}.post_feedforward_layernorm", h))


def gemma3(net: Network, config: Gemma3Config) -> Tensor:
    if config.attn_logit_softcapping:
        warnings.warn("attn_logit_softcapping is ignored, as in transformers", stacklevel=1)

    def norm(name: str, x: Tensor) -> Tensor:
        return net.rms_norm(name, x, config.rms_norm_eps, offset=1)

    def attention(name: str, x: Tensor) -> Tensor:
        q, k, v = net.qkv(name, x, config.heads(index), config.attention_bias)
        q, k = norm(f"{name}.q_norm", q), norm(f"{name}.k_norm", k)
        h = self_attention(net, config, index, q, k, v, config.query_pre_attn_scalar**-0.5)
        return net.linear(f"{name}.o_proj", h, x.width, config.attention_bias)

    def mlp(name: str, x: Tensor) -> Tensor:
        return net.gated_mlp(
            name, x, config.intermediate_size, ACTIVATIONS[config.hidden_activation]
        )

    table, head = embeddings(net, config)
    x = net.first_rows(table, config.hidden_size**0.5)
    for index in range(config.num_hidden_layers):
        x = net.mark(f"layer.{index}", sandwich(f"model.layers.{index}", x, norm, attention, mlp))
    return net.logits(norm("model.norm", x), head, config.final_logit_softcapping)
