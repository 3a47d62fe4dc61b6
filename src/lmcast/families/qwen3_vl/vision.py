"""The image tower of Qwen3-VL, which Qwen3.5 has too.

It is an encoder with learnt positions, which are stretched over the image, and with a RoPE for each
axis. A *merger* joins each square of patches into one row, and passes that through an MLP. One
merger gives the embeddings. Others, after some of the encoder's layers, give the *deep-stack*
features, which the text model adds to the results of its first layers.
"""

import math
from collections.abc import Mapping
from functools import reduce
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import AliasChoices, Field, NonNegativeInt, model_validator

from lmcast.errors import SourceError
from lmcast.families import qwen3
from lmcast.families.model import ImageTower, TiledPrompt, VisionModel
from lmcast.families.qwen3_vl.mmproj import GGUF
from lmcast.families.qwen3_vl.text import MROPE_SECTION, TEXT
from lmcast.images.qwen3_vl import CORNERS, Qwen3VlTiler
from lmcast.images.tiler import Side, squares
from lmcast.ir import ops
from lmcast.ir.entry_points import InputName
from lmcast.ir.tensor import Op, Tensor
from lmcast.nn.config import ACTIVATIONS, WIDEST_ROW, Count, Fields, Size, Width
from lmcast.nn.layers import angles_by_axis, side_by_side, vector
from lmcast.nn.network import ImageRows
from lmcast.nn.rope import MropeSection, unscaled_frequencies
from lmcast.nn.tower import Tower
from lmcast.nn.vision_config import (
    Encoder,
    TokenText,
    VisionConfig,
    image_token_field,
    with_fixed_settings,
)

_LAYER_NORM_EPS = 1e-6  # no config states it

# The published processors' limits in tokens, for a source that states none, as most mmproj files.
_PUBLISHED_LIMITS = {"shortest_edge": 64, "longest_edge": 16_384}


class AxialRope(Fields):
    """The settings of the RoPE that rotates half of a head's pairs by y, and the others by x."""

    rope_type: Literal["default", "axial"] = "axial"
    rope_theta: float = Field(default=10_000, gt=1)


class Qwen3VlEncoder(Encoder):
    """The `vision_config` of a Qwen3-VL."""

    hidden_size: Width = 1152
    intermediate_size: Size = 4304
    num_hidden_layers: Count = Field(
        27, validation_alias=AliasChoices("num_hidden_layers", "depth")
    )
    num_attention_heads: Count = Field(
        16, validation_alias=AliasChoices("num_attention_heads", "num_heads")
    )
    in_channels: Literal[3] = 3
    spatial_merge_size: Side = 2
    temporal_patch_size: Side = 2
    out_hidden_size: Width = 3584
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: tuple[NonNegativeInt, ...] = (8, 16, 24)
    rope_parameters: AxialRope = AxialRope()

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.hidden_size % (4 * self.num_attention_heads):
            raise ValueError("the size of the tower's heads must be a multiple of 4")
        taps = self.deepstack_visual_indexes
        if len(set(taps)) < len(taps) or max(taps, default=0) >= self.num_hidden_layers:
            raise ValueError(
                f"deepstack_visual_indexes must be different layers below {self.num_hidden_layers}"
            )
        merged = self.hidden_size * self.spatial_merge_size**2
        if max(merged, (1 + len(taps)) * self.out_hidden_size) > WIDEST_ROW:
            raise ValueError(f"the tower has a row of more than {WIDEST_ROW} values")
        return self


class Qwen3VlConfig(VisionConfig):
    """The outer config of a Qwen3-VL."""

    image_token_id: int = image_token_field(151_655)
    vision_config: Qwen3VlEncoder

    default_mrope_section: ClassVar[MropeSection] = MROPE_SECTION

    @property
    def image_rows(self) -> ImageRows:
        deepstack_layers = len(self.vision_config.deepstack_visual_indexes)
        return ImageRows(self.default_mrope_section, deepstack_layers)

    def tiler(self, processor: Mapping[str, Any], token_text: TokenText) -> Qwen3VlTiler:
        config = self.vision_config
        settings = with_fixed_settings(
            {name: value for name, value in processor.items() if value is not None},
            patch_size=config.patch_size,
            merge_size=config.spatial_merge_size,
            temporal_patch_size=config.temporal_patch_size,
            position_grid=math.isqrt(config.num_position_embeddings),
        )
        area = (config.patch_size * config.spatial_merge_size) ** 2
        published = {edge: tokens * area for edge, tokens in _PUBLISHED_LIMITS.items()}
        if not isinstance(size := settings.get("size", published), dict):
            raise ValueError("size must hold shortest_edge and longest_edge")
        # Despite their names, these are areas. The older names for them take precedence.
        limits = {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")}
        return Qwen3VlTiler.model_validate(limits | settings)

    def tower(self, net: Tower, tiler: Qwen3VlTiler, width: int) -> Tensor:
        config = self.vision_config
        if config.out_hidden_size != width:
            raise SourceError(
                f"the tower's out_hidden_size is {config.out_hidden_size}, "
                f"but the text model's hidden_size is {width}"
            )
        wanted, angles = net.wanted(config.spatial_merge_size**2), _angles(net, config)

        def joined(x: Tensor) -> Tensor:
            return ops.Select()(x, wanted).reshape(wanted.width * x.width)

        x, features = ops.Add()(_patches(net, config), _positions(net, config)), []
        for index in range(config.num_hidden_layers):
            x = _layer(net, config, f"visual.blocks.{index}", x, angles)
            if index in (taps := config.deepstack_visual_indexes):
                name = f"visual.deepstack_merger_list.{taps.index(index)}"
                h = net.layer_norm(f"{name}.norm", joined(x), _LAYER_NORM_EPS)
                features.append(_mlp(net, name, h, h.width, ops.Gelu(), width))
        x = joined(net.layer_norm("visual.merger.norm", x, _LAYER_NORM_EPS))
        x = _mlp(net, "visual.merger", x, x.width, ops.Gelu(), width)
        return side_by_side("visual.results", [x, *features])


def _patches(net: Tower, config: Qwen3VlEncoder) -> Tensor:
    """Embed the patches. All frames of a still image are equal, so their kernels are added up."""
    name, width, side = "visual.patch_embed.proj", config.hidden_size, config.patch_size
    stored = net.weights.whole(f"{name}.weight", width, 3, config.temporal_patch_size, side, side)
    matrix = net.weights.derive(f"{name}.weight", (width, 3 * side**2), lambda: stored().sum(2))
    x = ops.Matmul()(net.rows(InputName.PIXELS, matrix.width), matrix)
    return ops.Add()(x, net.weights.take(f"{name}.bias", width))


def _positions(net: Tower, config: Qwen3VlEncoder) -> Tensor:
    """Interpolate each patch's position embedding between the four entries that the tiler names."""
    name, width = "visual.pos_embed", config.hidden_size
    table = net.weights.take(f"{name}.weight", config.num_position_embeddings, width)
    blend, terms = net.rows("blend", len(CORNERS)), []
    for index, corner in enumerate(CORNERS):
        weight = ops.Reorder()(blend, vector(f"{name}.{corner}", np.full(width, index)))
        terms.append(ops.Mul()(ops.Embed()(table, net.column(corner)), weight))
    return reduce(ops.Add(), terms)


def _angles(net: Tower, config: Qwen3VlEncoder) -> Tensor:
    name, (*_, size) = "visual.rope", config.heads
    half = unscaled_frequencies(config.rope_parameters.rope_theta, size // 2)
    frequencies = vector(f"{name}.frequencies", np.tile(half, 2))
    angles = [ops.Angles()(net.column(axis), frequencies) for axis in ("y", "x")]
    return angles_by_axis(name, angles, np.arange(2).repeat(len(half)))


def _layer(net: Tower, config: Qwen3VlEncoder, name: str, x: Tensor, angles: Tensor) -> Tensor:
    count, _, size = config.heads
    h = net.layer_norm(f"{name}.norm1", x, _LAYER_NORM_EPS)
    projected = net.fused_linear(f"{name}.attn.qkv", h, *[x.width] * 3, bias=True)
    q, k, v = (part.reshape(count, size) for part in projected)
    h = net.attend(name, ops.Rope()(q, angles), ops.Rope()(k, angles), v)
    x = ops.Add()(x, net.linear(f"{name}.attn.proj", h, x.width, bias=True))
    h = net.layer_norm(f"{name}.norm2", x, _LAYER_NORM_EPS)
    activation = ACTIVATIONS[config.hidden_act]
    return ops.Add()(x, _mlp(net, f"{name}.mlp", h, config.intermediate_size, activation, x.width))


def _mlp(net: Tower, name: str, x: Tensor, inner: int, activation: Op, width: int) -> Tensor:
    h = activation(net.linear(f"{name}.linear_fc1", x, inner, bias=True))
    return net.linear(f"{name}.linear_fc2", h, width, bias=True)


def _reference_inputs(tiler: Qwen3VlTiler, prompt: TiledPrompt) -> dict[str, Any]:
    grids, patches = [tiler.patch_grid(tile) for tile in prompt.all_tiles], []
    for tile, (rows, columns) in zip(prompt.all_tiles, grids, strict=True):
        order = squares(columns, rows, tiler.merge_size).ravel()
        frame = tiler.patches(tile, order=(2, 0, 1))[order].reshape(len(order), 3, 1, -1)
        patches.append(frame.repeat(tiler.temporal_patch_size, axis=2).reshape(len(order), -1))
    return {
        "pixel_values": np.concatenate(patches),
        "image_grid_thw": np.array([(1, *grid) for grid in grids]),
        "mm_token_type_ids": prompt.token_types,
    }


TOWER = ImageTower(Qwen3VlConfig, Qwen3VlTiler, _reference_inputs, GGUF)

VISION = VisionModel(
    ("qwen3_vl",),
    TEXT,
    TOWER,
    image_modules=("visual",),
    tokenizers={"qwen3_vl": qwen3.TEXT.tokenizer},
)
