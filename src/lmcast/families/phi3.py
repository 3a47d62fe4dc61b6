"""Phi-3, 3.5 and 4, which have fused projections, LongRoPE, and heads that may rotate in part."""

from typing import Any, ClassVar

from pydantic import Field

from lmcast.families import gguf
from lmcast.families.model import TextModel
from lmcast.ir.ops import Mul
from lmcast.ir.tensor import Tensor
from lmcast.nn.config import ACTIVATIONS, Activation, Config, Size, Sizes
from lmcast.nn.decoder import decoder, self_attention
from lmcast.nn.network import Network
from lmcast.sources.gguf.file import File
from lmcast.sources.gguf.vocabulary import TokenizerQuirks
from lmcast.sources.onnx.mapping import GenAiMapping
from lmcast.sources.tokenizer.classes import AutoTokenizerRule


class Phi3Config(Config):
    """The config of a Phi-3. If it has a sliding window, every layer slides."""

    max_position_embeddings: Size = 4096
    rms_norm_eps: float = Field(default=1e-5, ge=0)
    hidden_act: Activation = "silu"
    sliding_window: Size | None = None

    partial_rope: ClassVar[bool] = True
    default_sizes: ClassVar[Sizes] = Sizes(32_064, 3072, 8192, 32, 32)

    def window(self, layer: int) -> int | None:
        return self.sliding_window

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        fields = super().normalise({"original_max_position_embeddings": 4096, **fields})
        if fields["rope_parameters"]["rope_type"] in ("su", "yarn"):  # LongRoPE's earlier names
            fields["rope_parameters"]["rope_type"] = "longrope"
        return fields


def build(net: Network, config: Phi3Config) -> Tensor:
    def attention(index: int, layer: str, x: Tensor) -> Tensor:
        name, (heads, kv_heads, size) = f"{layer}.self_attn", config.heads(index)
        parts = net.fused_linear(f"{name}.qkv_proj", x, heads * size, *[kv_heads * size] * 2)
        q, k, v = (part.reshape(part.width // size, size) for part in parts)
        return net.linear(f"{name}.o_proj", self_attention(net, config, index, q, k, v), x.width)

    def mlp(index: int, layer: str, x: Tensor) -> Tensor:
        width, activation = config.intermediate_size, ACTIVATIONS[config.hidden_act]
        gate, up = net.fused_linear(f"{layer}.mlp.gate_up_proj", x, width, width)
        return net.linear(f"{layer}.mlp.down_proj", Mul()(activation(gate), up), x.width)

    return decoder(net, config, attention, mlp)


_WINDOW = gguf.SlidingWindow()


def _read_lengths(keys: gguf.TextKeys, fields: gguf.Values) -> gguf.Values:
    original = keys.integer("rope.scaling.original_context_length", keys.context)
    window = _WINDOW.read(keys, fields)["sliding_window"]
    return {"sliding_window": window, "original_max_position_embeddings": original}


def _correct(file: File) -> File:
    """Supply what early files leave out: the RoPE base, and the window of the two 4K models."""
    defaults: gguf.Values = {"phi3.rope.freq_base": 1e4}
    layers, context = (file.get(f"phi3.{key}", int) for key in ("block_count", "context_length"))
    if layers in (32, 40) and context == 4096:
        defaults["phi3.attention.sliding_window"] = 2047
    return file.amended(defaults, {})


GGUF = gguf.GgufMapping(
    "phi3",
    keys=(gguf.HEADS_FILL_WIDTH, gguf.Rule(_read_lengths, _WINDOW.write)),
    names=gguf.layer_names("self_attn.qkv_proj=attn_qkv mlp.gate_up_proj=ffn_up"),
    rope=gguf.Rope(has_longrope=True, names_longrope=False),
    correct=_correct,
    # Phi-4 has the same architecture and another tokenizer, which lacks this token.
    tokenizer=TokenizerQuirks(strips_spaces_if_it_has="<|placeholder1|>"),
)

TEXT = TextModel(
    ("phi3",),
    Phi3Config,
    build,
    GGUF,
    GenAiMapping(is_fused=True),
    AutoTokenizerRule(is_forced=True),
)
