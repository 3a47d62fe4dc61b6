"""Llama 2 and 3, and the models that share their layers, such as SmolLM2 and TinyLlama."""

from typing import Literal

from lmcast.ir.tensor import Tensor
from lmcast.models.config import ACTIVATIONS, Activation, Config, Size
from lmcast.models.decoder import decoder, self_attention
from lmcast.models.network import Network


class LlamaConfig(Config):
    hidden_act: Activation = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_interleaved: Literal[False] = False
    sliding_window: Size | None = None

    def window(self, layer: int) -> int | None:
        if self.sliding_window:
            raise ValueError("sliding_window is set, but a Llama has none; is this a Mistral?")
        return None


def llama(net: Network, config: LlamaConfig) -> Tensor:
    def attention(index: int, layer: str, x: Tensor) -> Tensor:
        name, bias = f"{layer}.self_attn", config.attention_bias
        q, k, v = net.qkv(name, x, config.heads(index), bias)
        return net.linear(
            f"{name}.o_proj", self_attention(net, config, index, q, k, v), x.width, bias
        )

    def mlp(index: int, layer: str, x: Tensor) -> Tensor:
        width, activation = config.intermediate_size, ACTIVATIONS[config.hidden_act]
        return net.gated_mlp(f"{layer}.mlp", x, width, activation, config.mlp_bias)

    return decoder(net, config, attention, mlp)
