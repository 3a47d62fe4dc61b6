"""SmolVLM and Idefics3, which put an image tower before a Llama.

The tower runs SigLIP on each square tile. It then joins each square of patches into one row, which
is a pixel shuffle, and projects that row to the text model's width.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lmcast.families import gguf, llama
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
from lmcast.images.idefics3 import Idefics3Tiler
from lmcast.images.tiler import Side
from lmcast.ir.ops import Select
from lmcast.ir.tensor import Tensor
from lmcast.nn.config import Count, Width
from lmcast.nn.siglip import siglip_on_tile
from lmcast.nn.tower import Tower
from lmcast.nn.vision_config import (
    Encoder,
    TokenText,
    VisionConfig,
    image_token_field,
    with_fixed_settings,
)
from lmcast.sources.tokenizer.classes import AutoTokenizerRule


class Idefics3Encoder(Encoder):
    """The `vision_config` of an Idefics3."""

    hidden_size: Width = 1152
    num_attention_heads: Count = 16
    image_size: Side = 224
    patch_size: Side = 32


class Idefics3Config(VisionConfig):
    """The outer config of an Idefics3."""

    image_token_id: int = image_token_field(128_257)
    scale_factor: Side = 2  # the side of a square of patches that becomes one token
    vision_config: Idefics3Encoder

    def tiler(self, processor: Mapping[str, Any], token_text: TokenText) -> Idefics3Tiler:
        side, patch = self.vision_config.image_size, self.vision_config.patch_size
        if side // patch % self.scale_factor or side < patch:
            raise ValueError("scale_factor does not divide the patches along a tile")
        fixed = {"patch_size": patch, "scale_factor": self.scale_factor}
        settings = with_fixed_settings(processor, max_image_size={"longest_edge": side}, **fixed)
        return Idefics3Tiler.model_validate({"size": {"longest_edge": 4 * side}, **settings})

    def tower(self, net: Tower, tiler: Idefics3Tiler, width: int) -> Tensor:
        x = siglip_on_tile(net, self.vision_config, "vision_model", patches=tiler.capacity[0])
        x = Select()(x, net.wanted(self.scale_factor**2))
        return net.linear("connector.modality_projection.proj", x.reshape(x.width), width)


def _reference_inputs(tiler: Idefics3Tiler, prompt: TiledPrompt) -> dict[str, Any]:
    return {"pixel_values": np.stack(prompt.all_tiles).transpose(0, 3, 1, 2)[None]}


def _read_keys(keys: TowerKeys, fields: gguf.Values) -> gguf.Values:
    longest = keys.integer("preproc_image_size", 4 * fields["encoder.image_size"])
    return {
        "model.image_token_id": keys.token_id("<image>"),
        "processor.size": {"longest_edge": longest},
    }


def _write_keys(
    settings: TowerSettings[Idefics3Encoder, Idefics3Tiler], export: gguf.Export
) -> gguf.Values:
    tiler, lanczos = settings.processor, FILTERS["lanczos"]
    note_fixed_settings(tiler, export, resample=lanczos, do_resize=True, do_image_splitting=True)
    return {"preproc_image_size": tiler.size.longest_edge}


GGUF = TowerMapping(
    projector="idefics3",
    model_types={"llama": "idefics3"},
    keys=(
        *SIGLIP_KEYS,
        gguf.Key("image_size", "encoder.image_size"),
        gguf.Key("projector.scale_factor", "model.scale_factor"),
        gguf.Rule(_read_keys, _write_keys),
    ),
    names=SIGLIP_NAMES.within("vision_model.", "v.")
    + gguf.names("connector.modality_projection.proj=mm.model.fc"),
)

VISION = VisionModel(
    ("idefics3", "smolvlm"),
    llama.TEXT,
    ImageTower(Idefics3Config, Idefics3Tiler, _reference_inputs, GGUF),
    image_modules=("vision_model", "connector"),
    tokenizers={"smolvlm": AutoTokenizerRule(is_forced=True)},
)
