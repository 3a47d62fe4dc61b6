"""The text model of LFM2, in which most layers replace attention with a short gated convolution."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field, PositiveFloat

from lmcast.families import gguf
from lmcast.families.model import TextModel
from lmcast.formats import Stored
from lmcast.ir.ops import Mul, Silu
from lmcast.ir.tensor import Tensor
from lmcast.nn.config import FULL, Config, Count, Size, Sizes
from lmcast.nn.decoder import Block, decoder, self_attention
from lmcast.nn.network import Network
from lmcast.sources.gguf.chat import CHATML
from lmcast.sources.gguf.file import File
from lmcast.sources.onnx.mapping import GenAiMapping, Mixer, product


class Lfm2Config(Config):
    """The config of an LFM2."""

    num_key_value_heads: Count | None = 8
    max_position_embeddings: Size = 128_000
    tie_word_embeddings: bool = True
    conv_bias: bool = False
    conv_L_cache: int = Field(default=3, gt=0, le=32)  # the convolution's taps
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: PositiveFloat | None = 1
    block_multiple_of: Size = 256
    layer_types: list[Literal["conv", "full_attention"]] | None = None
    full_attn_idxs: list[int] | None = None

    default_theta: ClassVar[float] = 1e6
    default_sizes: ClassVar[Sizes] = Sizes(65_536, 2560, 12_288, 32, 32)

    @property
    def mlp_width(self) -> int:
        """The MLP's width, which may be `intermediate_size` scaled and rounded up."""
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        width = 2 * self.intermediate_size // 3
        if self.block_ffn_dim_multiplier is None:
            return width
        width = int(self.block_ffn_dim_multiplier * width)
        return width + -width % self.block_multiple_of

    def has_attention(self, layer: int) -> bool:
        """Return whether a layer has attention. The others have the convolution."""
        if self.layer_types is not None:
            return self.layer_types[layer] == FULL
        return self.full_attn_idxs is None or layer in self.full_attn_idxs

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        older = {"block_ff_dim": "intermediate_size", "tie_embedding": "tie_word_embeddings"}
        renamed = {new: fields[old] for old, new in older.items() if old in fields}
        return super().normalise(fields | renamed | {"rms_norm_eps": fields.get("norm_eps", 1e-5)})


def build(net: Network, config: Lfm2Config) -> Tensor:
    return build_with(net, config, dense_mlp(net, config))


def dense_mlp(net: Network, config: Lfm2Config) -> Block:
    def mlp(index: int, layer: str, x: Tensor) -> Tensor:
        name = f"{layer}.feed_forward"
        return net.gated_mlp(name, x, config.mlp_width, Silu(), parts=("w1", "w3", "w2"))

    return mlp


def build_with(net: Network, config: Lfm2Config, mlp: Block) -> Tensor:
    """Build an LFM2 whose layers have this block after their attention or convolution."""

    def attention(index: int, name: str, x: Tensor) -> Tensor:
        q, k, v = net.qkv(name, x, config.heads(index))
        q = net.rms_norm(f"{name}.q_layernorm", q, config.rms_norm_eps)
        k = net.rms_norm(f"{name}.k_layernorm", k, config.rms_norm_eps)
        return net.linear(f"{name}.out_proj", self_attention(net, config, index, q, k, v), x.width)

    def convolution(name: str, x: Tensor) -> Tensor:
        width, bias = x.width, config.conv_bias
        before, after, h = net.fused_linear(f"{name}.in_proj", x, width, width, width, bias=bias)
        h = net.convolve(f"{name}.conv", Mul()(before, h), config.conv_L_cache, bias)
        return net.linear(f"{name}.out_proj", Mul()(after, h), width, bias)

    def mixer(index: int, layer: str, x: Tensor) -> Tensor:
        if config.has_attention(index):
            return attention(index, f"{layer}.self_attn", x)
        return convolution(f"{layer}.conv", x)

    return decoder(net, config, mixer, mlp, ("operator_norm", "ffn_norm", "embedding_norm"))


def _read_layers(keys: gguf.TextKeys, fields: gguf.Values) -> gguf.Values:
    """Read the layers' types. GGUF marks a convolution layer by giving it no KV heads."""
    return {
        "layer_types": [FULL if n else "conv" for n in keys.by_layer("attention.head_count_kv")],
        "block_auto_adjust_ff_dim": False,
        "norm_eps": fields["rms_norm_eps"],
    }


def _write_layers(config: Lfm2Config, export: gguf.Export) -> gguf.Values:
    layers = range(config.num_hidden_layers)
    return {
        "attention.head_count_kv": [config.heads(i)[1] * config.has_attention(i) for i in layers],
        "feed_forward_length": config.mlp_width,
    }


def _reshape_taps(taps: Stored, *middle: int) -> Stored:
    shape = *middle, math.prod(taps.shape[1:])
    return taps.changed(lambda rows: rows.reshape(-1, *shape), taps.shape[0], *shape)


# The convolution's weights are [width, 1, taps] in `transformers`, and [width, taps] in GGUF.
_TAPS = gguf.Transform(
    r"shortconv\.conv\.weight$",
    read=lambda taps, fields: _reshape_taps(taps, 1),
    write=lambda taps, config: _reshape_taps(taps),
)

# llama.cpp gives the last norm the first of its two names, and Ollama the second.
_NAMES = gguf.names(
    "model.embedding_norm=token_embd_norm model.embedding_norm=output_norm"
) + gguf.layer_names(
    "operator_norm=attn_norm ffn_norm=ffn_norm self_attn.out_proj=attn_output",
    "self_attn.q_layernorm=attn_q_norm self_attn.k_layernorm=attn_k_norm",
    "feed_forward.w1=ffn_gate feed_forward.w3=ffn_up feed_forward.w2=ffn_down",
    *(f"conv.{part}=shortconv.{part}" for part in ("conv", "in_proj", "out_proj")),
)


def _correct(file: File) -> File:
    """Repair Ollama's files, which may have the unadjusted MLP width, and lack some keys."""
    changes: gguf.Values = {}
    if "blk.0.ffn_gate.weight" in file.tensors:
        changes["lfm2.feed_forward_length"] = file.shape("blk.0.ffn_gate.weight")[0]
    is_from_ollama = "output_norm.weight" in file.tensors
    if is_from_ollama or file.get("tokenizer.ggml.pre", str, "") in ("", "default"):
        changes["tokenizer.ggml.pre"] = "lfm2"
    template = {"tokenizer.chat_template": "{{ bos_token }}" + CHATML} if is_from_ollama else {}
    return file.amended(template, changes)


GGUF = gguf.GgufMapping(
    "lfm2",
    keys=(
        gguf.HEADS_FILL_WIDTH,
        gguf.Rule(_read_layers, _write_layers),
        gguf.Key("shortconv.l_cache", "conv_L_cache"),
        gguf.TensorFlag("conv_bias", "shortconv.conv.bias"),
    ),
    names=_NAMES,
    transforms=(_TAPS,),
    correct=_correct,
)


def _convolution_inputs(layer: str, x: str) -> dict[str, str]:
    """Return what the two projections of a convolution layer take in an ONNX graph."""
    projected = f"{layer}.conv.in_proj"
    before, after, h = (f"{projected}[{part}]" for part in range(3))
    convolved = f"{layer}.conv.conv({product(before, h)})"
    return {projected: x, f"{layer}.conv.out_proj": product(after, convolved)}


_CONVOLUTION = Mixer("conv.conv.weight", "conv.out_proj", 2, _convolution_inputs)


def _genai_fields(tensors: Mapping[str, Stored], fields: dict[str, Any]) -> dict[str, Any]:
    layers = range(fields["num_hidden_layers"])
    taps = {t.shape[-1] for name, t in tensors.items() if name.endswith(_CONVOLUTION.weight)}
    return {
        "layer_types": ["conv" if _CONVOLUTION.is_in(i, tensors) else FULL for i in layers],
        "conv_L_cache": max(taps, default=3),
        "conv_bias": any(name.endswith("conv.conv.bias") for name in tensors),
        "block_auto_adjust_ff_dim": False,
        "norm_eps": fields["rms_norm_eps"],
    }


GENAI = GenAiMapping(
    renames={
        r"\.(operator|ffn)_layernorm": r".\1_norm",
        r"\.([qk])_norm": r".\1_layernorm",
        r"^model\.norm": "model.embedding_norm",
        r"\.o_proj": ".out_proj",
        r"mlp\.gate_proj": "feed_forward.w1",
        r"mlp\.up_proj": "feed_forward.w3",
        r"mlp\.down_proj": "feed_forward.w2",
    },
    norms=("operator_layernorm", "ffn_layernorm"),
    mixer=_CONVOLUTION,
    fields=_genai_fields,
)

TEXT = TextModel(("lfm2",), Lfm2Config, build, GGUF, GENAI)
