"""An image tower's config and tensors, from an `mmproj` file or from Ollama's mllama."""

import re
from collections.abc import Callable, Mapping
from typing import TypeAlias

from lmcast.errors import SourceError
from lmcast.formats import Stored
from lmcast.sources.gguf.config import Fields
from lmcast.sources.gguf.file import File
from lmcast.sources.gguf.tensors import tower_from_gguf
from lmcast.text.tokenizer import Tokenizer

# The architecture of each one's text model.
PROJECTORS = {"gemma4v": "gemma4", "idefics3": "llama", "lfm2": "lfm2", "mllama": "mllama"}

# By their numbers in Pillow.
FILTERS = {"lanczos": 1, "bilinear": 2, "bicubic": 3}

# The outer config, the `vision_config` and the image processor's settings.
Parts: TypeAlias = tuple[Fields, Fields, Fields]
Ids: TypeAlias = Callable[[str], int]


def projector_of(file: File) -> str:
    if file.architecture != "clip":
        return file.architecture
    return file.get("clip.vision.projector_type", str, file.get("clip.projector_type", str, ""))


def read_tower(
    file: File, model: File, text: Fields, tokenizer: Tokenizer | None
) -> tuple[Fields, Fields, dict[str, Stored]]:
    """The whole model's config, its processor's, and the tower's tensors."""
    projector, prefix = projector_of(file), f"{file.architecture}.vision"
    if PROJECTORS.get(projector) != model.architecture:
        raise SourceError(
            f"{file.paths[0]} holds a {projector!r} tower, which lmcast cannot use with this "
            f"{model.architecture} model; it reads these towers: {', '.join(PROJECTORS)}"
        )

    def token_id(token: str) -> int:
        if not tokenizer or (id := tokenizer.token_id(token)) is None:
            raise SourceError(f"{file.paths[0]} needs the token {token}, which the model lacks")
        return id

    encoder = {
        "hidden_size": file.get(f"{prefix}.embedding_length", int),
        "intermediate_size": file.get(f"{prefix}.feed_forward_length", int),
        "num_hidden_layers": file.get(f"{prefix}.block_count", int),
        "patch_size": file.get(f"{prefix}.patch_size", int),
    }
    outer, more, processor = _TOWERS[projector](file, token_id)
    config = outer | {
        "text_config": text,
        "vision_config": encoder | more,
        "tie_word_embeddings": text["tie_word_embeddings"],
    }
    tensors = _in_use(file.tensors, encoder["num_hidden_layers"], encoder["hidden_size"])
    return config, processor, tower_from_gguf(tensors, projector)


def _in_use(tensors: Mapping[str, Stored], layers: int, width: int) -> dict[str, Stored]:
    """Older files have the names of the MLP's two matrices the wrong way round."""
    shape = getattr(tensors.get("v.blk.0.ffn_down.weight"), "shape", (width,))
    swaps = {".ffn_up.": ".ffn_down.", ".ffn_down.": ".ffn_up."} if shape[0] != width else {}
    found = {}
    for name, tensor in tensors.items():
        layer = re.match(r"v\.blk\.(\d+)\.", name)
        is_spare = name == "v.position_embd.gate" or (layer and int(layer[1]) >= layers)
        if re.match(r"v\.|mm\.(?!a\.)", name) and not is_spare:
            found[re.sub(r"\.ffn_\w+\.", lambda part: swaps.get(part[0], part[0]), name)] = tensor
    return found


def _count(file: File, key: str, *default: int) -> int:
    return file.get(f"{file.architecture}.vision.{key}", int, *default)


def _eps(file: File) -> float:
    return file.get(f"{file.architecture}.vision.attention.layer_norm_epsilon", float)


def _siglip(file: File) -> tuple[Fields, Fields]:
    if not file.get("clip.use_gelu", bool, False):
        file.fail("the tower's activation is not GELU, which alone is supported")
    encoder = {
        "num_attention_heads": _count(file, "attention.head_count"),
        "layer_norm_eps": _eps(file),
    }
    colours = {
        f"image_{key}": file.each(f"clip.vision.image_{key}", float) for key in ("mean", "std")
    }
    return encoder, colours


def _token_limits(file: File, merged: int, **keys: str) -> Fields:
    """Limits in pixels, if the file has them, as the processor's limits in tokens."""
    area = max(1, _count(file, "patch_size") * merged) ** 2
    limits = {name: _count(file, f"image_{end}_pixels", 0) // area for name, end in keys.items()}
    return {name: limit for name, limit in limits.items() if limit}


def _idefics3(file: File, token_id: Ids) -> Parts:
    (encoder, colours), side = _siglip(file), _count(file, "image_size")
    outer = {"model_type": "idefics3", "image_token_id": token_id("<image>")}
    return (
        outer | {"scale_factor": _count(file, "projector.scale_factor")},
        encoder | {"image_size": side},
        colours | {"size": {"longest_edge": _count(file, "preproc_image_size", 4 * side)}},
    )


def _lfm2(file: File, token_id: Ids) -> Parts:
    (encoder, processor), merged = _siglip(file), _count(file, "projector.scale_factor", 2)
    outer = {
        "model_type": "lfm2_vl",
        "image_token_id": token_id("<image>"),
        "downsample_factor": merged,
        "projector_hidden_size": file.shape("mm.1.weight")[0],
        "projector_bias": "mm.1.bias" in file.tensors,
        "projector_use_layernorm": "mm.input_norm.weight" in file.tensors,
    }
    filter = file.get("clip.vision.image_resize_algo", str, "bilinear")
    processor |= _token_limits(file, merged, min_image_tokens="min", max_image_tokens="max") | {
        "resample": FILTERS.get(filter, filter),
        "min_tiles": _count(file, "preproc_min_tiles", 2),
        "max_tiles": _count(file, "preproc_max_tiles", 10),
        "do_image_splitting": _count(file, "preproc_max_tiles", 10) > 1,
        "tile_size": _count(file, "preproc_tile_size", 512),
        "max_pixels_tolerance": file.get("clip.vision.preproc_max_pixels_tolerance", float, 2),
    }
    return outer, encoder | {"num_patches": file.shape("v.position_embd.weight")[0]}, processor


def _gemma4(file: File, token_id: Ids) -> Parts:
    (head,), merged = (
        file.shape("v.blk.0.attn_q_norm.weight", 1),
        _count(file, "projector.scale_factor", 3),
    )
    marks = {"image_token_id": "<|image|>", "boi_token_id": "<|image>", "eoi_token_id": "<image|>"}
    encoder = {
        "num_attention_heads": _count(file, "attention.head_count"),
        "num_key_value_heads": file.shape("v.blk.0.attn_k.weight")[0] // head,
        "head_dim": head,
        "rms_norm_eps": _eps(file),
        "pooling_kernel_size": merged,
        "position_embedding_size": file.shape("v.position_embd.weight", 3)[1],
        "use_clipped_linears": "v.blk.0.attn_q.input_max" in file.tensors,
        "standardize": "v.std_bias" in file.tensors,
    }
    outer = {"model_type": "gemma4"} | {name: token_id(token) for name, token in marks.items()}
    return (
        outer,
        encoder,
        {"max_soft_tokens": 280} | _token_limits(file, merged, max_soft_tokens="max"),
    )


def _mllama(file: File, token_id: Ids) -> Parts:
    kept = file.each("mllama.vision.intermediate_layers_indices", int)
    encoder = {
        "num_global_layers": _count(file, "global.block_count"),
        "attention_heads": _count(file, "attention.head_count"),
        "norm_eps": _eps(file),
        "image_size": _count(file, "image_size"),
        "max_num_tiles": _count(file, "max_num_tiles"),
        "intermediate_layers_indices": kept,
        "vision_output_dim": _count(file, "embedding_length") * (1 + len(kept)),
    }
    # CLIP's. The file does not hold them.
    colours = {
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    }
    return {"model_type": "mllama", "image_token_index": token_id("<|image|>")}, encoder, colours


_TOWERS = {"gemma4v": _gemma4, "idefics3": _idefics3, "lfm2": _lfm2, "mllama": _mllama}
