"""Qwen2 and 2.5, with biases on Q, K and V; and Qwen3, with a norm on each head of Q and K."""

from lmcast.ir.tensor import Tensor
from lmcast.models.config import (
    ACTIVATIONS,
    Activation,
    AttentionType,
    Config,
    Count,
    Size,
    sliding,
)
from lmcast.models.decoder import Block, decoder, self_attention
from lmcast.models.network import Network


class Qwen2Config(Config):
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Size = 32_768
    hidden_act: Activation = "silu"
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28  # the first layer that slides
    layer_types: list[AttentionType] | None = None

    def window(self, layer: int) -> int | None:
        window = self.sliding_window if self.use_sliding_window else None
        if self.layer_types is None:
            return window if layer >= self.max_window_layers else None
        return sliding(self.layer_types[layer], window)


class Qwen3Config(Qwen2Config):
    head_dim: Count | None = 128
    attention_bias: bool = False


def qwen2(net: Network, config: Qwen2Config) -> Tensor:
    def attention(index: int, layer: str, x: Tensor) -> Tensor:
        name = f"{layer}.self_attn"
        q, k, v = net.qkv(name, x, config.heads(index), bias=True)
        return net.linear(f"{name}.o_proj", self_attention(net, config, index, q, k, v), x.width)

    return decoder(net, config, attention, _mlp(net, config))


def qwen3(net: Network, config: Qwen3Config) -> Tensor:
    def attention(index: int, layer: str, x: Tensor) -> Tensor:
        name, bias = f"{layer}.self_attn", config.attention_bias
        q, k, v = net.qkv(name, x, config.heads(index), bias)
        q = net.rms_norm(f"{name}.q_norm", q, config.rms_norm_eps)
        k = net.rms_norm(f"{name}.k_norm", k, config.rms_norm_eps)
        return net.linear(
            f"{name}.o_proj", self_attention(net, config, index, q, k, v), x.width, bias
        )

    return decoder(net, config, attention, _mlp(net, config))


def _mlp(net: Network, config: Qwen2Config) -> Block:
    width, activation = config.intermediate_size, ACTIVATIONS[config.hidden_act]
    return lambda index, layer, x: net.gated_mlp(f"{layer}.mlp", x, width, activation)
