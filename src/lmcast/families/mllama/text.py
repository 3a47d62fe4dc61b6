"""The text model of Llama 3.2 Vision: a Llama in which some layers attend to the images instead."""

from typing import ClassVar, Literal

from pydantic import Field

from lmcast.families import gguf
from lmcast.families.model import TextModel
from lmcast.ir.tensor import Tensor
from lmcast.nn.config import Activation, Config, Count, Size, Sizes
from lmcast.nn.decoder import attention_block, decoder, mlp_block
from lmcast.nn.network import Network
from lmcast.nn.state import Limits

# The embedding table has rows for <|image|> and a few other tokens that have no logits.
_EXTRA_TOKENS = 8


class MllamaTextConfig(Config):
    """The `text_config` of a Llama 3.2 Vision."""

    num_key_value_heads: Count | None = 8
    max_position_embeddings: Size = 131_072
    rms_norm_eps: float = Field(default=1e-5, ge=0)
    hidden_act: Activation = "silu"
    tie_word_embeddings: Literal[False] = False
    cross_attention_layers: tuple[int, ...] = (3, 8, 13, 18, 23, 28, 33, 38)

    default_theta: ClassVar[float] = 500_000.0
    default_sizes: ClassVar[Sizes] = Sizes(128_256, 4096, 14_336, 40, 32)

    @property
    def embedding_rows(self) -> int:
        return self.vocab_size + _EXTRA_TOKENS

    def is_skipped(self, layer: int, limits: Limits) -> bool:
        return layer in self.cross_attention_layers and not limits.image_positions


def build(net: Network, config: MllamaTextConfig) -> Tensor:
    self_attention = attention_block(net, config)
    gated_mlp = mlp_block(net, config, config.hidden_act)

    def cross_attention(index: int, name: str, x: Tensor) -> Tensor:
        heads, kv_heads, size = config.heads(index)

        def project(rows: Tensor) -> tuple[Tensor, Tensor]:
            k, v = (net.heads(f"{name}.{part}_proj", rows, kv_heads, size) for part in "kv")
            return net.rms_norm(f"{name}.k_norm", k, config.rms_norm_eps), v

        q = net.rms_norm(
            f"{name}.q_norm", net.heads(f"{name}.q_proj", x, heads, size), config.rms_norm_eps
        )
        h = net.attend(q, net.image_cache(f"layer.{index}", project, x.width))
        return net.tanh_gate(f"{name}_attn_gate", net.linear(f"{name}.o_proj", h, x.width))

    def attention(index: int, layer: str, x: Tensor) -> Tensor:
        if index in config.cross_attention_layers:
            return cross_attention(index, f"{layer}.cross_attn", x)
        return self_attention(index, layer, x)

    def mlp(index: int, layer: str, x: Tensor) -> Tensor:
        h = gated_mlp(index, layer, x)
        if index in config.cross_attention_layers:
            return net.after_an_image(net.tanh_gate(f"{layer}.cross_attn_mlp_gate", h))
        return h

    return decoder(net, config, attention, mlp)


def _read_cross_layers(keys: gguf.TextKeys, fields: gguf.Values) -> gguf.Values:
    return {"cross_attention_layers": keys.integers("attention.cross_attention_layers")}


# Only Ollama writes this architecture, and llama.cpp cannot run it.
GGUF = gguf.GgufMapping(
    "mllama",
    "mllama_text_model",
    keys=(gguf.Rule(read=_read_cross_layers),),
    names=gguf.layer_names(
        *(f"cross_attn.{part}_proj=cross_attn_{part}_proj" for part in "qkvo"),
        *(f"cross_attn.{part}_norm=cross_attn_{part}_norm" for part in "qk"),
        *(f"cross_attn_{part}_gate=cross_attn_{part}_gate" for part in ("attn", "mlp")),
    ),
    transforms=(gguf.INTERLEAVED_ROPE,),
    can_export=False,
)

TEXT = TextModel(("mllama_text_model",), MllamaTextConfig, build, GGUF)
