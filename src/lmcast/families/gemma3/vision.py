"""The image tower of Gemma 3: SigLIP on one square tile, average pooling, a norm and a matrix."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import AliasChoices, Field

from lmcast.families import gguf
from lmcast.families.gemma3.text import NORM_OFFSET, TEXT
from lmcast.families.gguf.tower import (
    FILTERS,
    SIGLIP_KEYS,
    SIGLIP_NAMES,
    TowerKeys,
    TowerMapping,
    TowerSettings,
    note_fixed_settings,
)
from lmcast.families.model import ImageTower, TiledPrompt, VisionModel
from lmcast.images.gemma3 import Gemma3Tiler
from lmcast.images.tiler import Side
from lmcast.ir.ops import Matmul, Mean, Select
from lmcast.ir.tensor import Tensor
from lmcast.nn.config import Size
from lmcast.nn.siglip import siglip_on_tile
from lmcast.nn.tower import Tower
from lmcast.nn.vision_config import (
    Encoder,
    TokenText,
    VisionConfig,
    image_token_field,
    with_fixed_settings,
)


class Gemma3Encoder(Encoder):
    """The `vision_config` of a Gemma 3."""

    image_size: Side = 224


class Gemma3VisionConfig(VisionConfig):
    """The outer config of a Gemma 3."""

    image_token_id: int = image_token_field(262_144)
    boi_token_id: int = Field(
        255_999, ge=0, validation_alias=AliasChoices("boi_token_id", "boi_token_index")
    )
    eoi_token_id: int = Field(
        256_000, ge=0, validation_alias=AliasChoices("eoi_token_id", "eoi_token_index")
    )
    mm_tokens_per_image: Size = 256
    vision_config: Gemma3Encoder

    def tiler(self, processor: Mapping[str, Any], token_text: TokenText) -> Gemma3Tiler:
        side, patch = self.vision_config.image_size, self.vision_config.patch_size
        pooling, rest = divmod(side // patch, tokens := math.isqrt(self.mm_tokens_per_image))
        if rest or not pooling or tokens**2 != self.mm_tokens_per_image:
            raise ValueError(
                "mm_tokens_per_image in config.json is not the square of a number that divides "
                f"the {side // patch} patches along a tile"
            )
        settings = with_fixed_settings(
            processor,
            size={"height": side, "width": side},
            image_seq_length=self.mm_tokens_per_image,
        )
        marks = {"opening": token_text(self.boi_token_id), "closing": token_text(self.eoi_token_id)}
        sizes = {"patch_size": patch, "tile_size": side, "pooling_size": pooling}
        return Gemma3Tiler.model_validate(settings | marks | sizes)

    def tower(self, net: Tower, tiler: Gemma3Tiler, width: int) -> Tensor:
        config, name = self.vision_config, "multi_modal_projector"
        x = siglip_on_tile(net, config, "vision_tower", patches=tiler.capacity[0])
        net.weights.ignore("vision_tower.head.")
        x = Mean()(Select()(x, net.wanted(tiler.pooling_size**2)))
        x = net.rms_norm(f"{name}.mm_soft_emb_norm", x, config.layer_norm_eps, offset=1)
        key = f"{name}.mm_input_projection_weight"
        return Matmul()(x, net.weights.moved(key, (x.width, width), lambda weights: weights.T))


def _reference_inputs(tiler: Gemma3Tiler, prompt: TiledPrompt) -> dict[str, Any]:
    pixels = np.stack(prompt.all_tiles).transpose(0, 3, 1, 2)
    return {"pixel_values": pixels, "token_type_ids": prompt.token_types}


def _read_keys(keys: TowerKeys, fields: gguf.Values) -> gguf.Values:
    patches = fields["encoder.image_size"] // max(1, fields["encoder.patch_size"])
    pooling = max(1, keys.integer("projector.scale_factor", 4))
    return {
        "encoder.vision_use_head": False,
        "model.mm_tokens_per_image": (patches // pooling) ** 2,
        # Many files end their vocabulary just before the placeholder. It is never looked up, so a
        # token that Gemma reserves serves as well.
        "model.image_token_index": keys.token_id("<image_soft_token>", "[multimodal]", "<mask>"),
        "model.boi_token_index": keys.token_id("<start_of_image>"),
        "model.eoi_token_index": keys.token_id("<end_of_image>"),
    }


def _write_keys(
    settings: TowerSettings[Gemma3Encoder, Gemma3Tiler], export: gguf.Export
) -> gguf.Values:
    note_fixed_settings(settings.processor, export, resample=FILTERS["bilinear"])
    return {"projector.scale_factor": settings.processor.pooling_size}


_PROJECTOR_NAMES = gguf.names(
    "mm_input_projection_weight=input_projection.weight mm_soft_emb_norm=soft_emb_norm"
)

GGUF = TowerMapping(
    projector="gemma3",
    model_types={"gemma3": "gemma3"},
    keys=(
        *SIGLIP_KEYS,
        gguf.Key("image_size", "encoder.image_size"),
        gguf.Rule(_read_keys, _write_keys),
    ),
    names=SIGLIP_NAMES.within("vision_tower.", "v.")
    + _PROJECTOR_NAMES.within("multi_modal_projector.", "mm."),
    transforms=(NORM_OFFSET,),  # which only the projector's norm has a name for
)

VISION = VisionModel(
    ("gemma3",),
    TEXT,
    ImageTower(Gemma3VisionConfig, Gemma3Tiler, _reference_inputs, GGUF),
    image_modules=("vision_tower", "multi_modal_projector"),
    tokenizers={"gemma3": TEXT.tokenizer},
    tied=True,
)
