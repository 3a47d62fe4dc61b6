"""How llama.cpp's mmproj file stores the image tower of Qwen3-VL."""

import re

import numpy as np

from lmcast.families import gguf
from lmcast.families.gguf.tower import TowerKeys, TowerMapping, read_gelu_and_colours
from lmcast.formats import Stored

# The patches' convolution is stored as one tensor for each of its two frames.
_FRAMES = "v.patch_embd.weight", "v.patch_embd.weight.1"

# A deep-stack merger has the number of the layer that it reads, and not its place in their list.
_DEEPSTACK = re.compile(r"v\.deepstack\.(\d+)\.(.+)")


def _read_keys(keys: TowerKeys, fields: gguf.Values) -> gguf.Values:
    """Return the fields that have no key of their own, or an optional one.

    The norms' epsilon is not read, since the converter writes that of the text model for it.
    """
    file = keys.file
    if len({file.shape(name, 4) for name in _FRAMES}) > 1:
        keys.fail(f"{' and '.join(_FRAMES)} differ in shape")
    taps = {int(found[1]) for name in file.tensors if (found := _DEEPSTACK.fullmatch(name))}
    limits = {end: keys.integer(f"image_{end}_pixels", 0) for end in ("min", "max")}
    return {
        "model.image_token_id": keys.token_id("<|image_pad|>"),
        "model.video_token_id": keys.token_id("<|video_pad|>"),
        "encoder.temporal_patch_size": len(_FRAMES),
        "encoder.num_position_embeddings": file.shape("v.position_embd.weight")[0],
        "encoder.out_hidden_size": file.shape("mm.2.weight")[0],
        "encoder.deepstack_visual_indexes": sorted(taps),
        **{f"processor.{end}_pixels": limit for end, limit in limits.items() if limit},
    }


def _regroup(tensors: dict[str, Stored], fields: gguf.Values) -> dict[str, Stored]:
    """Join the frames of the patches' convolution, and number the deep-stack mergers in order."""
    found = {}
    for name, tensor in tensors.items():
        if merger := _DEEPSTACK.fullmatch(name):
            index = fields["encoder.deepstack_visual_indexes"].index(int(merger[1]))
            name = f"visual.deepstack_merger_list.{index}.{merger[2].replace('fc', 'linear_fc')}"
        found[name] = tensor
    frames = [found.pop(name) for name in _FRAMES]
    shape = *frames[0].shape[:2], len(frames), *frames[0].shape[2:]
    joined = Stored(shape, lambda rows: np.stack([frame.read(rows) for frame in frames], axis=2))
    return found | {_FRAMES[0]: joined}


_LAYER_NAMES = gguf.names(
    "norm1=ln1 attn.qkv=attn_qkv attn.proj=attn_out",
    "norm2=ln2 mlp.linear_fc1=ffn_up mlp.linear_fc2=ffn_down",
)
_NAMES = _LAYER_NAMES.within("blocks.#.", "v.blk.#.") + gguf.names(
    "patch_embed.proj=v.patch_embd pos_embed=v.position_embd",
    "merger.norm=v.post_ln merger.linear_fc1=mm.0 merger.linear_fc2=mm.2",
)

GGUF = TowerMapping(
    projector="qwen3vl_merger",
    model_types={"qwen3vl": "qwen3_vl", "qwen3vlmoe": "qwen3_vl_moe"},
    keys=(
        gguf.Key("attention.head_count", "encoder.num_attention_heads"),
        gguf.Key("spatial_merge_size", "encoder.spatial_merge_size", default=2),
        gguf.Rule(read=read_gelu_and_colours),
        gguf.Rule(read=_read_keys),
    ),
    names=_NAMES.within("visual.", ""),
    regroup=_regroup,
)
