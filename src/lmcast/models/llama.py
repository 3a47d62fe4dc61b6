"""Llama 2 and 3, and the models that share their layers, such as SmolLM2 and TinyLlama."""

from typing import Literal

from lmcast.ir.ops import Add, Rope, Silu
from lmcast.ir.tensor import Tensor
from lmcast.models.config import Config
from lmcast.models.layers import Network


class LlamaConfig(Config):
    attention_bias: bool = False
    mlp_bias: bool = False
    # Other values of these would change the maths, so they are refused.
    hidden_act: Literal["silu", "swish"] = "silu"
    rope_interleaved: Literal[False] = False
    sliding_window: None = None


def llama(net: Network, config: LlamaConfig) -> Tensor:
    eps, shape = config.rms_norm_eps, (config.vocab_size, config.hidden_size)
    table, head = net.weights.take_pair(
        "model.embed_tokens.weight", "lm_head.weight", *shape, tied=config.tie_word_embeddings
    )
    angles = net.angles("rope", config.rope_parameters, config.head_size)
    x = net.embed(table)
    for index in range(config.num_hidden_layers):
        layer = f"model.layers.{index}"
        h = net.rms_norm(f"{layer}.input_layernorm", x, eps)
        x = Add()(x, _attention(net, config, f"{layer}.self_attn", h, angles))
        h = net.rms_norm(f"{layer}.post_attention_layernorm", x, eps)
        h = net.gated_mlp(f"{layer}.mlp", h, config.intermediate_size, Silu(), config.mlp_bias)
        x = Add()(x, h)
    return net.logits(net.rms_norm("model.norm", x, eps), head)


def _attention(net: Network, config: LlamaConfig, name: str, x: Tensor, angles: Tensor) -> Tensor:
    size, bias = config.head_size, config.attention_bias
    q = net.heads(f"{name}.q_proj", x, config.num_attention_heads, size, bias)
    k = net.heads(f"{name}.k_proj", x, config.kv_heads, size, bias)
    v = net.heads(f"{name}.v_proj", x, config.kv_heads, size, bias)
    mixed = net.attend(name, Rope()(q, angles), Rope()(k, angles), v)
    return net.linear(f"{name}.o_proj", mixed, x.width, bias)
