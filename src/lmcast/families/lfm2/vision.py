"""The image tower of LFM2-VL.

It runs SigLIP 2 on a grid of patches of any shape, joins each square of patches into one row, and
passes that row through an MLP.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lmcast.families import gguf
from lmcast.families.gguf.tower import (
    FILTERS,
    SIGLIP_KEYS,
    SIGLIP_NAMES,
    TowerKeys,
    TowerMapping,
    TowerSettings,
    note_fixed_settings,
)
from lmcast.families.gguf.transforms import PATCHES_AS_CONVOLUTION
from lmcast.families.lfm2.text import TEXT
from lmcast.families.model import ImageTower, TiledPrompt, VisionModel
from lmcast.images.lfm2 import Lfm2Tiler
from lmcast.images.tiler import Side, stack_padded
from lmcast.ir.ops import Add, Matmul, Select
from lmcast.ir.tensor import Tensor
from lmcast.nn.config import ACTIVATIONS, Activation, Size
from lmcast.nn.siglip import siglip
from lmcast.nn.tower import Tower
from lmcast.nn.vision_config import (
    Encoder,
    TokenText,
    VisionConfig,
    image_token_field,
    with_fixed_settings,
)

_LAYER_NORM_EPS = 1e-5  # PyTorch's default


class Siglip2Encoder(Encoder):
    """The `vision_config` of an LFM2-VL."""

    num_patches: Side = 256


class Lfm2VlConfig(VisionConfig):
    """The outer config of an LFM2-VL."""

    image_token_id: int = image_token_field(396)
    downsample_factor: Side = 2
    projector_hidden_size: Size = 2560
    projector_hidden_act: Activation = "gelu"
    projector_bias: bool = True
    projector_use_layernorm: bool = True
    vision_config: Siglip2Encoder

    def tiler(self, processor: Mapping[str, Any], token_text: TokenText) -> Lfm2Tiler:
        patch, grid = self.vision_config.patch_size, math.isqrt(self.vision_config.num_patches)
        settings = with_fixed_settings(
            processor, encoder_patch_size=patch, downsample_factor=self.downsample_factor
        )
        tiler = Lfm2Tiler.model_validate(settings | {"patch_size": patch, "position_grid": grid})
        if grid**2 != self.vision_config.num_patches:
            raise ValueError("num_patches in config.json is not a square")
        if tiler.do_image_splitting and (
            tiler.tile_size % tiler.token_side or tiler.min_tiles > tiler.max_tiles
        ):
            raise ValueError(
                f"tile_size must be a multiple of {tiler.token_side}, "
                "and min_tiles at most max_tiles"
            )
        return tiler

    def tower(self, net: Tower, tiler: Lfm2Tiler, width: int) -> Tensor:
        config, name = self.vision_config, "vision_tower.embeddings"
        pixels = net.rows("pixels", 3 * config.patch_size**2)
        x = net.linear(f"{name}.patch_embedding", pixels, config.hidden_size, bias=True)
        # The tiler gives the weights that resize the table to the image's grid.
        key, shape = f"{name}.position_embedding.weight", (config.num_patches, x.width)
        table = net.weights.moved(key, shape, lambda weights: weights.T)
        x = Add()(x, Matmul()(net.rows("blend", config.num_patches), table))
        x = Select()(siglip(net, config, "vision_tower", x), net.wanted(self.downsample_factor**2))
        net.weights.ignore("vision_tower.head.")

        x, name, bias = x.reshape(x.width), "multi_modal_projector", self.projector_bias
        if self.projector_use_layernorm:
            x = net.layer_norm(f"{name}.layer_norm", x, _LAYER_NORM_EPS)
        x = net.linear(f"{name}.linear_1", x, self.projector_hidden_size, bias)
        return net.linear(
            f"{name}.linear_2", ACTIVATIONS[self.projector_hidden_act](x), width, bias
        )


def _reference_inputs(tiler: Lfm2Tiler, prompt: TiledPrompt) -> dict[str, Any]:
    grids = np.array([tiler.patch_grid(tile) for tile in prompt.all_tiles])
    return {
        "pixel_values": stack_padded([tiler.patches(tile) for tile in prompt.all_tiles]),
        "pixel_attention_mask": stack_padded([np.ones(n, int) for n in grids.prod(axis=1)]),
        "spatial_shapes": grids,
    }


def _read_keys(keys: TowerKeys, fields: gguf.Values) -> gguf.Values:
    file, merged = keys.file, fields["model.downsample_factor"]
    limits = {end: keys.token_limit(f"image_{end}_pixels", merged) for end in ("min", "max")}
    filter = keys.text("image_resize_algo", "bilinear")
    most_tiles = keys.integer("preproc_max_tiles", 10)
    return {
        "model.image_token_id": keys.token_id("<image>"),
        "model.projector_hidden_size": file.shape("mm.1.weight")[0],
        "model.projector_bias": "mm.1.bias" in file.tensors,
        "model.projector_use_layernorm": "mm.input_norm.weight" in file.tensors,
        "encoder.num_patches": file.shape("v.position_embd.weight")[0],
        "processor.resample": FILTERS.get(filter, filter),
        "processor.min_tiles": keys.integer("preproc_min_tiles", 2),
        "processor.max_tiles": most_tiles,
        "processor.do_image_splitting": most_tiles > 1,
        **{f"processor.{end}_image_tokens": limit for end, limit in limits.items() if limit},
    }


def _write_keys(
    settings: TowerSettings[Siglip2Encoder, Lfm2Tiler], export: gguf.Export
) -> gguf.Values:
    tiler = settings.processor
    keys: gguf.Values = {
        "image_size": tiler.position_grid * tiler.patch_size,
        "image_min_pixels": tiler.min_image_tokens * tiler.token_side**2,
        "image_max_pixels": tiler.max_image_tokens * tiler.token_side**2,
        "preproc_min_tiles": tiler.min_tiles if tiler.do_image_splitting else 1,
        "preproc_max_tiles": tiler.max_tiles if tiler.do_image_splitting else 1,
    }
    fixed: dict[str, float] = {"use_thumbnail": True, "use_image_special_tokens": True}
    if filter := {id: name for name, id in FILTERS.items()}.get(tiler.resample):
        keys["image_resize_algo"] = filter
    else:
        fixed["resample"] = FILTERS["bilinear"]
    note_fixed_settings(tiler, export, **fixed)
    return keys


_PROJECTOR_NAMES = gguf.names("layer_norm=input_norm linear_1=1 linear_2=2")

GGUF = TowerMapping(
    projector="lfm2",
    model_types={"lfm2": "lfm2_vl"},
    keys=(
        *SIGLIP_KEYS,
        gguf.Key("projector.scale_factor", "model.downsample_factor", default=2),
        gguf.Key("preproc_tile_size", "processor.tile_size", default=512),
        gguf.Key("preproc_max_pixels_tolerance", "processor.max_pixels_tolerance", float, 2),
        gguf.Rule(_read_keys, _write_keys),
    ),
    names=SIGLIP_NAMES.within("vision_tower.", "v.")
    + _PROJECTOR_NAMES.within("multi_modal_projector.", "mm."),
    transforms=(PATCHES_AS_CONVOLUTION,),
)

VISION = VisionModel(
    ("lfm2_vl", "lfm2-vl"),
    TEXT,
    ImageTower(Lfm2VlConfig, Lfm2Tiler, _reference_inputs, GGUF),
    image_modules=("vision_tower", "multi_modal_projector"),
    tied=True,
)
