"""The image tower of Llama 3.2 Vision: a local and a gated global encoder, over all tiles."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from lmcast.families import gguf
from lmcast.families.gguf.tensor_names import PLAIN_MLP, PRE_NORMS, QKV
from lmcast.families.gguf.tower import (
    TowerKeys,
    TowerMapping,
)
from lmcast.families.mllama.text import TEXT
from lmcast.families.model import ImageTower, TiledPrompt, VisionModel
from lmcast.formats import Array, Stored
from lmcast.images.mllama import MllamaTiler
from lmcast.images.tiler import Side, stack_padded
from lmcast.ir.ops import Add, Choose, Embed, Matmul, Select
from lmcast.ir.tensor import Tensor
from lmcast.nn.config import ACTIVATIONS, Activation, Count, Size, Width
from lmcast.nn.layers import vector
from lmcast.nn.tower import Tower
from lmcast.nn.vision_config import (
    Encoder,
    TokenText,
    VisionConfig,
    image_token_field,
    with_fixed_settings,
)

_NAME = "vision_model"
_OUTER_EPS = 1e-5  # of the norms around the local encoder, whatever the config says


class MllamaEncoder(Encoder):
    """The `vision_config` of a Llama 3.2 Vision."""

    hidden_size: Width = 1280
    intermediate_size: Size = 5120
    num_hidden_layers: Count = 32
    num_global_layers: Count = 8
    num_attention_heads: Count = Field(default=16, validation_alias="attention_heads")
    hidden_act: Activation = "gelu"
    layer_norm_eps: float = Field(default=1e-5, ge=0, validation_alias="norm_eps")
    image_size: Side = 448
    patch_size: Side = 14
    max_num_tiles: Count = 4
    intermediate_layers_indices: tuple[int, ...] = (3, 7, 15, 23, 30)


class MllamaConfig(VisionConfig):
    """The outer config of a Llama 3.2 Vision."""

    image_token_id: int = image_token_field(128_256)
    vision_config: MllamaEncoder

    uses_cross_attention: ClassVar[bool] = True

    def tiler(self, processor: Mapping[str, Any], token_text: TokenText) -> MllamaTiler:
        config, side = self.vision_config, self.vision_config.image_size
        if not all(0 <= i < config.num_hidden_layers for i in config.intermediate_layers_indices):
            raise ValueError(
                "intermediate_layers_indices in config.json names a layer that is not there"
            )
        settings = with_fixed_settings(
            processor, size={"height": side, "width": side}, max_image_tiles=config.max_num_tiles
        )
        return MllamaTiler.model_validate(
            settings | {"patch_size": config.patch_size, "tile_size": side}
        )

    def tower(self, net: Tower, tiler: MllamaTiler, width: int) -> Tensor:
        config, wanted = self.vision_config, net.wanted()
        x = net.convolve_patches(f"{_NAME}.patch_embedding", config.patch_size, config.hidden_size)
        x = Add()(x, Embed()(_positions(net, tiler, x.width), net.column("places")))
        x = net.layer_norm(f"{_NAME}.layernorm_pre", x, _OUTER_EPS)
        x = Choose()(net.column("is_token"), vector(f"{_NAME}.padding", np.zeros(x.width)), x)
        local = []
        for index in range(config.num_hidden_layers):
            local.append(x := _layer(net, config, f"{_NAME}.transformer.layers.{index}", x, False))

        x = net.layer_norm(f"{_NAME}.layernorm_post", x, _OUTER_EPS)
        name = f"{_NAME}.post_tile_positional_embedding"
        tiles = (len(tiler.grids) + 1) * config.max_num_tiles
        table = net.weights.derive(name, (tiles, x.width), _tile_table(net, tiler, name, x.width))
        x = Add()(x, Embed()(table, net.column("tiles")))
        for index in range(config.num_global_layers):
            x = _layer(net, config, f"{_NAME}.global_transformer.layers.{index}", x, True)

        # The projector's input is the result, followed by the results of some local layers with
        # their columns interleaved. Here each gets a matmul of its own, so none is kept to the end.
        name, kept, size = "multi_modal_projector", config.intermediate_layers_indices, x.width
        stored = net.weights.whole(f"{name}.weight", width, size * (1 + len(kept)))

        def project(x: Tensor, start: int, stop: int, step: int) -> Tensor:
            key = f"{name}.weight[:,{start}:{stop}:{step}]"
            matrix = net.weights.derive(key, (width, size), lambda: stored()[:, start:stop:step])
            return Matmul()(Select()(x, wanted), matrix)

        y = net.weights.take(f"{name}.bias", width)
        for offset, index in enumerate(kept):
            y = Add()(project(local[index], size + offset, size * (1 + len(kept)), len(kept)), y)
        return Add()(project(x, 0, size, 1), y)


def _layer(net: Tower, config: MllamaEncoder, name: str, x: Tensor, is_gated: bool) -> Tensor:
    h = net.layer_norm(f"{name}.input_layernorm", x, config.layer_norm_eps)
    q, k, v = net.qkv(f"{name}.self_attn", h, config.heads)
    h = net.linear(f"{name}.self_attn.o_proj", net.attend(name, q, k, v), x.width)
    x = Add()(x, net.tanh_gate(f"{name}.gate_attn", h) if is_gated else h)
    h = net.layer_norm(f"{name}.post_attention_layernorm", x, config.layer_norm_eps)
    h = net.mlp(f"{name}.mlp", h, config.intermediate_size, ACTIVATIONS[config.hidden_act])
    return Add()(x, net.tanh_gate(f"{name}.gate_ffn", h) if is_gated else h)


def _tile_table(net: Tower, tiler: MllamaTiler, name: str, width: int) -> Callable[[], Array]:
    """Return a function that computes the gated embedding of each tile of each grid."""
    grids, tiles = len(tiler.grids) + 1, tiler.max_image_tiles
    table = net.weights.whole(f"{name}.embedding.weight", grids, tiles * width)
    gate = net.weights.whole(f"{name}.gate", 1)
    return lambda: (table() * np.tanh(gate())).reshape(grids * tiles, 1, width)


def _positions(net: Tower, tiler: MllamaTiler, width: int) -> Tensor:
    """Return the table of all that is added before the first norm, by grid, tile and token."""
    name, tokens = f"{_NAME}.gated_positional_embedding", tiler.tile_tokens
    grids, tiles = len(tiler.grids) + 1, tiler.max_image_tiles
    gate = net.weights.whole(f"{name}.gate", 1)
    shared = net.weights.whole(f"{name}.embedding", tokens, width)
    by_tile_and_token = net.weights.whole(
        f"{name}.tile_embedding.weight", grids, tiles * tokens * width
    )
    class_token = net.weights.whole(f"{_NAME}.class_embedding", width)
    by_tile = _tile_table(net, tiler, f"{_NAME}.pre_tile_positional_embedding", width)

    def compute() -> Array:
        table: Array = by_tile_and_token().reshape(-1, tokens, width) * np.tanh(gate())
        table += (1 - np.tanh(gate())) * shared()
        table[:, 0] += class_token()
        table[:, 1:] += by_tile()
        return table

    return net.weights.derive(name, (grids * tiles * tokens, width), compute)


def _reference_inputs(tiler: MllamaTiler, prompt: TiledPrompt) -> dict[str, Any]:
    from transformers.models.mllama import processing_mllama as processing

    most, grids = tiler.max_image_tiles, [layout.grid for layout in prompt.layouts]
    counts = [math.prod(grid) for grid in grids]
    ranges = processing.get_cross_attention_token_mask(prompt.ids, prompt.placeholder)
    pixels = stack_padded([np.stack(tiles) for tiles in prompt.tiles], length=most)
    return {
        "pixel_values": pixels.transpose(0, 1, 4, 2, 3)[None],
        "aspect_ratio_ids": np.array([[1 + tiler.grids.index(grid) for grid in grids]]),
        "aspect_ratio_mask": stack_padded([np.ones(n, int) for n in counts], length=most)[None],
        "cross_attention_mask": processing.convert_sparse_cross_attention_mask_to_dense(
            [ranges], [counts], most, len(prompt.ids)
        ),
    }


def _read_keys(keys: TowerKeys, fields: gguf.Values) -> gguf.Values:
    kept = keys.integers("intermediate_layers_indices")
    return {
        "model.image_token_index": keys.token_id("<|image|>"),
        "encoder.intermediate_layers_indices": kept,
        "encoder.vision_output_dim": fields["encoder.hidden_size"] * (1 + len(kept)),
        # The file holds no mean or deviation. These are CLIP's.
        "processor.image_mean": [0.48145466, 0.4578275, 0.40821073],
        "processor.image_std": [0.26862954, 0.26130258, 0.27577711],
    }


def _undo_tanh(gate: Stored, fields: gguf.Values) -> Stored:
    """Return a gate as it was before its tanh, after which Ollama stores it."""
    return gate.changed(lambda values: np.arctanh(values.clip(2**-24 - 1, 1 - 2**-24)))


# Where a module has two GGUF names, the second is that of Ollama's older, separate tower files.
_LAYER_NAMES = gguf.names(
    "self_attn.o_proj=attn_output self_attn.o_proj=attn_out gate_attn=attn_gate gate_ffn=ffn_gate",
    PRE_NORMS,
    "input_layernorm=ln1 post_attention_layernorm=ln2",
    QKV,
    PLAIN_MLP,
)
_TOWER_NAMES = (
    _LAYER_NAMES.within("transformer.layers.#.", "blk.#.")
    + _LAYER_NAMES.within("global_transformer.layers.#.", "global.blk.#.")
    + gguf.names(
        "patch_embedding=patch_embd class_embedding=class_embd",
        "layernorm_pre=pre_ln layernorm_post=post_ln",
        "gated_positional_embedding.embedding=position_embd.weight",
        "gated_positional_embedding.tile_embedding.weight=tile_position_embd.weight",
        "gated_positional_embedding.gate=tile_position_embd.gate",
        "pre_tile_positional_embedding.embedding.weight=pre_tile_position_embd.weight",
        "pre_tile_positional_embedding.gate=pre_tile_position_embd.gate",
        "post_tile_positional_embedding.embedding.weight=post_tile_position_embd.weight",
        "post_tile_positional_embedding.gate=post_tile_position_embd.gate",
    )
)

# This mapping is only ever read, since the text model cannot be exported.
GGUF = TowerMapping(
    projector="mllama",
    model_types={"mllama": "mllama"},
    keys=(
        gguf.Key("global.block_count", "encoder.num_global_layers"),
        gguf.Key("attention.head_count", "encoder.attention_heads"),
        gguf.Key("attention.layer_norm_epsilon", "encoder.norm_eps", float),
        gguf.Key("image_size", "encoder.image_size"),
        gguf.Key("max_num_tiles", "encoder.max_num_tiles"),
        gguf.Rule(read=_read_keys),
    ),
    names=_TOWER_NAMES.within(f"{_NAME}.", "v.") + gguf.names("multi_modal_projector=mm.0"),
    transforms=(gguf.Transform("gate$", read=_undo_tanh),),
    unused=("v.position_embd.gate",),  # 1 minus `v.tile_position_embd.gate`
    in_model_file=True,
)

VISION = VisionModel(
    ("mllama",),
    TEXT,
    ImageTower(MllamaConfig, MllamaTiler, _reference_inputs, GGUF),
    image_modules=(_NAME, "multi_modal_projector"),
)
