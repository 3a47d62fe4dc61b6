"""The image tower of Gemma 4: Gemma's layers with a RoPE for each axis, then average pooling."""

import math
from collections.abc import Mapping
from operator import itemgetter
from typing import Any, Literal

import numpy as np
from pydantic import Field

from lmcast.errors import UsageError
from lmcast.families import gguf
from lmcast.families.gemma4.text import TEXT
from lmcast.families.gguf.tensor_names import GATED_MLP, QK_NORMS, QKV
from lmcast.families.gguf.tower import (
    FILTERS,
    TowerKeys,
    TowerMapping,
    TowerSettings,
    note_fixed_settings,
    require_gelu,
)
from lmcast.families.gguf.transforms import PATCHES_AS_CONVOLUTION
from lmcast.families.model import ImageTower, TiledPrompt, VisionModel
from lmcast.formats import Array, Stored
from lmcast.images.gemma4 import Gemma4Tiler
from lmcast.images.tiler import Side, stack_padded
from lmcast.ir import ops
from lmcast.ir.tensor import Tensor
from lmcast.nn.config import ACTIVATIONS, Activation, Count, Fields, Size
from lmcast.nn.decoder import sandwich_layer
from lmcast.nn.layers import vector
from lmcast.nn.rope import unscaled_frequencies
from lmcast.nn.tower import Tower
from lmcast.nn.vision_config import (
    Encoder,
    TokenText,
    VisionConfig,
    image_token_field,
    with_fixed_settings,
)


class AxialRope(Fields):
    """The settings of the RoPE that rotates half of a head by a patch's x, and half by its y."""

    rope_type: Literal["default", "axial"] = "axial"
    rope_theta: float = Field(default=100, gt=1)


class Gemma4Encoder(Encoder):
    """The `vision_config` of a Gemma 4."""

    num_hidden_layers: Count = 16
    num_key_value_heads: Count = 12
    head_dim: Count = Field(default=64, multiple_of=4)
    hidden_activation: Activation = "gelu_pytorch_tanh"
    rms_norm_eps: float = Field(default=1e-6, ge=0)
    rope_parameters: AxialRope = AxialRope()
    pooling_kernel_size: Side = 3
    position_embedding_size: Size = 10_240
    use_clipped_linears: bool = False
    standardize: bool = False

    @property
    def heads(self) -> tuple[int, int, int]:
        return self.num_attention_heads, self.num_key_value_heads, self.head_dim


class Gemma4VisionConfig(VisionConfig):
    """The outer config of a Gemma 4."""

    image_token_id: int = image_token_field(258_880)
    boi_token_id: int = 255_999
    eoi_token_id: int = 258_882
    vision_config: Gemma4Encoder

    def tiler(self, processor: Mapping[str, Any], token_text: TokenText) -> Gemma4Tiler:
        names = {"patch_size", "pooling_kernel_size", "position_embedding_size"}
        settings = with_fixed_settings(processor, **self.vision_config.model_dump(include=names))
        marks = {"opening": token_text(self.boi_token_id), "closing": token_text(self.eoi_token_id)}
        return Gemma4Tiler.model_validate(settings | marks)

    def tower(self, net: Tower, tiler: Gemma4Tiler, width: int) -> Tensor:
        config, name = self.vision_config, "vision_tower"
        x = _encoder(net, config, name)
        x = ops.Mean()(ops.Select()(x, net.wanted(config.pooling_kernel_size**2)))
        x = ops.Scale(x.width**0.5)(x)
        if config.standardize:
            x = ops.Add()(
                x, net.weights.changed(f"{name}.std_bias", x.width, np.negative, np.negative)
            )
            x = ops.Mul()(x, net.weights.take(f"{name}.std_scale", x.width))
        x = net.unweighted_rms_norm("embed_vision.norm", x, config.rms_norm_eps)
        return net.linear("embed_vision.embedding_projection", x, width)


def _encoder(net: Tower, config: Gemma4Encoder, name: str) -> Tensor:
    (heads, kv_heads, size), eps = config.heads, config.rms_norm_eps
    axes = net.column("x"), net.column("y")
    frequencies = vector(
        f"{name}.frequencies", unscaled_frequencies(config.rope_parameters.rope_theta, size // 2)
    )
    angles = [ops.Angles()(axis, frequencies) for axis in axes]

    def norm(name: str, x: Tensor) -> Tensor:
        return net.rms_norm(name, x, eps)

    def clamp(name: str, x: Tensor) -> Tensor:
        if not config.use_clipped_linears:
            return x
        ends = (f"{name}_{end}" for end in ("min", "max"))
        return ops.Clamp()(x, *(net.weights.spread(end, x.width, (), _finite) for end in ends))

    def linear(name: str, x: Tensor, width: int) -> Tensor:
        return clamp(
            f"{name}.output", net.linear(f"{name}.linear", clamp(f"{name}.input", x), width)
        )

    def rotate(x: Tensor) -> Tensor:
        return ops.Rope(start=size // 2)(ops.Rope()(x, angles[0]), angles[1])

    def attention(index: int, layer: str, x: Tensor) -> Tensor:
        name, counts = f"{layer}.self_attn", {"q": heads, "k": kv_heads, "v": kv_heads}
        q, k, v = (
            linear(f"{name}.{p}_proj", x, n * size).reshape(n, size) for p, n in counts.items()
        )
        q, k = rotate(norm(f"{name}.q_norm", q)), rotate(norm(f"{name}.k_norm", k))
        v = net.unweighted_rms_norm(f"{name}.v_norm", v, eps)
        return linear(f"{name}.o_proj", net.attend(name, q, k, v, scale=1.0), x.width)

    def mlp(index: int, layer: str, x: Tensor) -> Tensor:
        name = f"{layer}.mlp"
        gate, up = (linear(f"{name}.{p}_proj", x, config.intermediate_size) for p in ("gate", "up"))
        h = ops.Mul()(ACTIVATIONS[config.hidden_activation](gate), up)
        return linear(f"{name}.down_proj", h, x.width)

    pixels, key = net.rows("pixels", 3 * config.patch_size**2), f"{name}.patch_embedder"
    x = net.linear(f"{key}.input_proj", pixels, config.hidden_size)
    key, shape = f"{key}.position_embedding_table", (config.position_embedding_size, x.width)
    tables = net.weights.moved_parts(key, (2, *shape), {"[0]": itemgetter(0), "[1]": itemgetter(1)})
    x = ops.Add()(x, ops.Add()(*map(ops.Embed(), tables, axes)))
    for index in range(config.num_hidden_layers):
        x = sandwich_layer(norm, attention, mlp)(index, f"{name}.encoder.layers.{index}", x)
    return x


def _finite(bound: Array) -> Array:
    """Make a bound finite. The side on which a layer does not clip is stored as infinity."""
    return np.nan_to_num(bound, nan=np.nan)


def _reference_inputs(tiler: Gemma4Tiler, prompt: TiledPrompt) -> dict[str, Any]:
    tiles = prompt.all_tiles
    positions = [np.argwhere(np.ones(tiler.patch_grid(tile)))[:, ::-1] for tile in tiles]
    return {
        "pixel_values": stack_padded([(tiler.patches(tile) + 1) / 2 for tile in tiles]),
        "image_position_ids": stack_padded(positions, fill=-1),
        "mm_token_type_ids": prompt.token_types,
    }


# The widths of the E2B and E4B models, by which alone llama.cpp knows that images are causal.
_CAUSAL_WIDTHS = (1536, 2560)


def _read_keys(keys: TowerKeys, fields: gguf.Values) -> gguf.Values:
    file, (head_size,) = keys.file, keys.file.shape("v.blk.0.attn_q_norm.weight", 1)
    most_tokens = keys.token_limit("image_max_pixels", fields["encoder.pooling_kernel_size"])
    return {
        "encoder.num_key_value_heads": file.shape("v.blk.0.attn_k.weight")[0] // head_size,
        "encoder.head_dim": head_size,
        "encoder.position_embedding_size": file.shape("v.position_embd.weight", 3)[1],
        "encoder.use_clipped_linears": "v.blk.0.attn_q.input_max" in file.tensors,
        "encoder.standardize": "v.std_bias" in file.tensors,
        "model.image_token_id": keys.token_id("<|image|>"),
        "model.boi_token_id": keys.token_id("<|image>"),
        "model.eoi_token_id": keys.token_id("<image|>"),
        "processor.max_soft_tokens": most_tokens or 280,
    }


def _write_keys(
    settings: TowerSettings[Gemma4Encoder, Gemma4Tiler], export: gguf.Export
) -> gguf.Values:
    encoder, tiler, text = settings.encoder, settings.processor, settings.text
    if encoder.rope_parameters.rope_theta != 100:
        raise UsageError("llama.cpp's tower has a rope_theta of 100; export with --images 0")
    require_gelu(encoder.hidden_activation)
    if text.has_bidirectional_images == (text.hidden_size in _CAUSAL_WIDTHS):
        way = "causally" if text.has_bidirectional_images else "bidirectionally"
        export.differences.append(f"has an image's tokens attend {way}, in a model of this width")
    note_fixed_settings(tiler, export, resample=FILTERS["bicubic"], do_normalize=False)
    token_side = tiler.patch_size * tiler.pooling_kernel_size
    return {
        "image_size": 224,  # required, and not used
        "image_max_pixels": tiler.max_soft_tokens * token_side**2,
        "attention.head_count_kv": encoder.num_key_value_heads,
        "attention.head_dim": encoder.head_dim,
    }


def _reshape_bound(bound: Stored, *shape: int) -> Stored:
    return Stored.of(bound.read().reshape(shape)) if math.prod(bound.shape) == 1 else bound


# A clipping bound is a scalar in `transformers`, and a vector of one value in GGUF.
_CLIP_BOUNDS = gguf.Transform(
    r"\.(in|out)put_(min|max)$",
    read=lambda bound, fields: _reshape_bound(bound),
    write=lambda bound, config: _reshape_bound(bound, 1),
)

# Each of these modules holds its clipping bounds, and a module `linear` that holds its weight.
_CLIPPED = gguf.names(QKV, "self_attn.o_proj=attn_out", GATED_MLP)
_LAYER_NAMES = _CLIPPED + gguf.names(
    *(f"{name}.linear.weight={gguf_name}.weight" for name, gguf_name in _CLIPPED.pairs),
    "input_layernorm=ln1 post_attention_layernorm=attn_post_norm",
    "pre_feedforward_layernorm=ln2 post_feedforward_layernorm=ffn_post_norm",
    QK_NORMS,
)
_TOWER_NAMES = _LAYER_NAMES.within("encoder.layers.#.", "blk.#.") + gguf.names(
    "patch_embedder.input_proj=patch_embd std_bias=std_bias std_scale=std_scale",
    "patch_embedder.position_embedding_table=position_embd.weight",
)

GGUF = TowerMapping(
    projector="gemma4v",
    model_types={"gemma4": "gemma4"},
    keys=(
        gguf.Key("projector.scale_factor", "encoder.pooling_kernel_size", default=3),
        gguf.Key("attention.head_count", "encoder.num_attention_heads"),
        gguf.Key("attention.layer_norm_epsilon", "encoder.rms_norm_eps", float),
        gguf.Rule(_read_keys, _write_keys),
    ),
    names=_TOWER_NAMES.within("vision_tower.", "v.")
    + gguf.names("embed_vision.embedding_projection=mm.input_projection"),
    transforms=(PATCHES_AS_CONVOLUTION, _CLIP_BOUNDS),
)

VISION = VisionModel(
    ("gemma4",),
    TEXT,
    ImageTower(Gemma4VisionConfig, Gemma4Tiler, _reference_inputs, GGUF),
    image_modules=("vision_tower", "embed_vision"),
    unused_modules=("audio_tower", "embed_audio"),
    tied=True,
)
