"""A tiny checkpoint for each vision family, and what `transformers` makes of images for it."""

import ast
import base64
import io
import json
import math
from copy import deepcopy
from functools import lru_cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.mllama import processing_mllama
from transformers.models.mllama.image_processing_pil_mllama import MllamaImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.checkpoints import AWKWARD, byte_tokenizer, editing_json, write_checkpoint
from tests.families import family_config

IMAGE = 258
_SPECIAL = [
    "<image>",
    "<|image_start|>",
    "<|image_end|>",
    "<fake_token_around_image>",
    "<global-img>",
]
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:"
    "{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}"
    "{% endif %}\n{% endfor %}a:"
)
_ENCODER = {"hidden_size": 36, "intermediate_size": 53, "num_hidden_layers": 2, "patch_size": 4}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
_LLAMA = {**AWKWARD, "pad_token_id": None}
_GEMMA_ENCODER = _ENCODER | {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "pooling_kernel_size": 2,
    "position_embedding_size": 150,
}
_GEMMA = {"image_token_id": IMAGE, "boi_token_id": IMAGE + 1, "eoi_token_id": IMAGE + 2}
_GEMMA_PROCESSOR = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}
_QWEN_ENCODER = {
    "hidden_size": 36,
    "intermediate_size": 53,
    "depth": 3,
    "num_heads": 3,
    "patch_size": 4,
    "num_position_embeddings": 49,
    "out_hidden_size": AWKWARD["hidden_size"],
}
_QWEN = {
    "image_token_id": IMAGE,
    "vision_start_token_id": IMAGE + 1,
    "vision_end_token_id": IMAGE + 2,
    "video_token_id": IMAGE + 3,
}
_QWEN_TEXT = {k: v for k, v in AWKWARD.items() if k != "rope_theta"} | {
    "num_hidden_layers": 3,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 50.0,
        "mrope_section": [5, 3, 2],
        "mrope_interleaved": True,
    },
}
_QWEN_PROCESSOR = {
    "patch_size": 4,
    "size": {"shortest_edge": 256, "longest_edge": 3000},
    **_COLOURS,
}

# Each case's model type, config and image processor's config.
VISION = {
    "idefics3": (
        "idefics3",
        {
            "image_token_id": IMAGE,
            "scale_factor": 3,
            "text_config": {**_LLAMA, "model_type": "llama"},
            "vision_config": _ENCODER | {"num_attention_heads": 3, "image_size": 24},
        },
        {"size": {"longest_edge": 72}, "max_image_size": {"longest_edge": 24}, **_COLOURS},
    ),
    "lfm2-vl": (
        "lfm2_vl",
        {
            "image_token_id": IMAGE,
            "projector_hidden_size": 45,
            "text_config": family_config("lfm2").to_dict(),
            "vision_config": _ENCODER | {"num_attention_heads": 3, "num_patches": 36},
        },
        {
            "encoder_patch_size": 4,
            "tile_size": 24,
            "max_tiles": 6,
            "min_image_tokens": 4,
            "max_image_tokens": 20,
            **_COLOURS,
        },
    ),
    "gemma3-vision": (
        "gemma3",
        {
            "image_token_index": IMAGE,
            "boi_token_index": IMAGE + 1,
            "eoi_token_index": IMAGE + 2,
            "mm_tokens_per_image": 49,  # more than the sliding window
            "text_config": family_config("gemma3", final_logit_softcapping=None).to_dict(),
            "vision_config": _ENCODER | {"num_attention_heads": 3, "image_size": 56},
        },
        {"size": {"height": 56, "width": 56}, "image_seq_length": 49, **_COLOURS},
    ),
    "gemma4-both-ways": (
        "gemma4",
        {
            **_GEMMA,
            "text_config": family_config(
                "gemma4-31b", use_bidirectional_attention="vision", pad_token_id=3
            ).to_dict(),
            "vision_config": _GEMMA_ENCODER | {"standardize": True},
        },
        _GEMMA_PROCESSOR,
    ),
    "gemma4-causal": (
        "gemma4",
        {
            **_GEMMA,
            "text_config": family_config("gemma4-small", pad_token_id=3).to_dict(),
            "vision_config": _GEMMA_ENCODER | {"use_clipped_linears": True},
        },
        _GEMMA_PROCESSOR,
    ),
    "mllama": (
        "mllama",
        {
            "image_token_index": IMAGE,
            "text_config": {k: v for k, v in _LLAMA.items() if k != "head_dim"}
            | {"num_hidden_layers": 4, "cross_attention_layers": [1, 3]},
            "vision_config": _ENCODER
            | {
                "num_hidden_layers": 3,
                "num_global_layers": 2,
                "attention_heads": 3,
                "image_size": 36,
                "intermediate_layers_indices": [2, 0],
                "vision_output_dim": 108,
            },
        },
        {"size": {"height": 36, "width": 36}, **_COLOURS},
    ),
    "qwen3-vl": (
        "qwen3_vl",
        {
            **_QWEN,
            "text_config": _QWEN_TEXT,
            "vision_config": _QWEN_ENCODER | {"deepstack_visual_indexes": [0, 1]},
        },
        _QWEN_PROCESSOR,
    ),
}

# Cases whose text models have ops that only the CPU runs.
CPU_VISION = {
    "qwen3-vl-moe": (
        "qwen3_vl_moe",
        {
            **_QWEN,
            "text_config": _QWEN_TEXT
            | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 43}
            | {"num_hidden_layers": 2},
            "vision_config": _QWEN_ENCODER | {"deepstack_visual_indexes": [2, 0]},
        },
        _QWEN_PROCESSOR,
    ),
    "qwen3.5-vision": (
        "qwen3_5",
        {
            **_QWEN,
            "text_config": family_config("qwen3.5").to_dict(),
            "vision_config": _QWEN_ENCODER,
        },
        _QWEN_PROCESSOR,
    ),
    "qwen3.5-moe-vision": (
        "qwen3_5_moe",
        {
            **_QWEN,
            "text_config": family_config("qwen3.5-moe").to_dict(),
            "vision_config": _QWEN_ENCODER,
        },
        _QWEN_PROCESSOR,
    ),
}
ALL_VISION = VISION | CPU_VISION


def write_vision(folder, case, special=_SPECIAL, **text):
    model_type, config, processor = ALL_VISION[case]
    config = config | {"text_config": config["text_config"] | text}
    if "layer_types" in text:
        config["text_config"].pop("per_layer_config", None)
    write_checkpoint(
        folder, transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(config)))
    )
    _tokenizer(special).save(str(folder / "tokenizer.json"))
    with editing_json(folder / "tokenizer_config.json") as settings:
        settings["chat_template"] = _TEMPLATE.replace("<image>", _marker(model_type, special))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def _marker(model_type, special):
    """What the family's chat template writes for an image."""
    if model_type.startswith("qwen"):
        return special[1] + special[0] + special[2]
    return special[1] if model_type == "gemma3" else "<image>"


def random_image(width, height):
    """Smooth blobs under some noise, so that resizing matters."""
    random = np.random.default_rng([width, height])
    blobs = Image.fromarray(random.integers(200, size=(5, 5, 3), dtype=np.uint8)).resize(
        (width, height)
    )
    return Image.fromarray(
        np.asarray(blobs) // 4 * 3 + random.integers(60, size=(height, width, 3), dtype=np.uint8)
    )


def data_url(image):
    image.save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def asking(*content, role="user"):
    parts = (
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x}
        for x in content
    )
    return [{"role": role, "content": list(parts)}]


def processed(case, *content, **changes):
    """The ids and the other inputs for `asking(*content)`, by way of `transformers`.

    `changes` are to the image processor's settings.
    """
    model_type, _, settings = ALL_VISION[case]
    images = [x for x in content if not isinstance(x, str)]
    texts, inputs = _PROCESSORS[model_type](settings | changes, images)
    texts = iter(texts)
    body = "".join(x if isinstance(x, str) else next(texts) for x in content)
    ids = _tokenizer().encode(f"<s>u:{body}a:").ids
    if model_type.startswith(("gemma4", "qwen")):
        inputs["mm_token_type_ids"] = (np.array([ids]) == IMAGE).astype(int)
    if model_type == "gemma3":
        inputs["token_type_ids"] = (np.array([ids]) == IMAGE).astype(int)
    if model_type == "mllama":
        processing = processing_mllama
        seen = [processing.get_cross_attention_token_mask(ids, IMAGE)]
        dense = processing.convert_sparse_cross_attention_mask_to_dense
        inputs["cross_attention_mask"] = dense(seen, inputs.pop("num_tiles"), 4, len(ids))
    return ids, {name: torch.tensor(np.array(values)) for name, values in inputs.items()}


def with_answer(ids, inputs, tokens):
    """Return the results of `processed` with some tokens of text after the prompt."""
    types = {name: values for name, values in inputs.items() if name.endswith("token_type_ids")}
    longer = {n: torch.nn.functional.pad(values, (0, len(tokens))) for n, values in types.items()}
    return ids + tokens, inputs | longer


def _tokenizer(special=_SPECIAL):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(special)
    return tokenizer


def _idefics3(settings, images):
    inputs = dict(Idefics3ImageProcessorPil(**settings)([images], return_row_col_info=True))
    names = {"fake_image_token": _SPECIAL[3], "global_image_tag": _SPECIAL[4]}
    processor = SimpleNamespace(image_token="<image>", image_seq_len=4, **names)
    expand = transformers.Idefics3Processor.replace_image_token
    texts = [expand(processor, inputs, index) for index in range(len(images))]
    return texts, {"pixel_values": inputs["pixel_values"]}


def _gemma3(settings, images):
    pixels = Gemma3ImageProcessorPil(**settings)(images)["pixel_values"]
    text = f"\n\n<|image_start|>{'<image>' * settings['image_seq_length']}<|image_end|>\n\n"
    return [text] * len(images), {"pixel_values": pixels}


def _gemma4(settings, images):
    inputs = dict(Gemma4ImageProcessorPil(**settings)(images))
    counts = inputs.pop("num_soft_tokens_per_image")
    return [f"<|image_start|>{'<image>' * count}<|image_end|>" for count in counts], inputs


def _mllama(settings, images):
    return ["<image>"] * len(images), dict(MllamaImageProcessorPil(**settings)([images]))


def _qwen(settings, images):
    inputs = dict(Qwen2VLImageProcessorPil(**deepcopy(settings))(images))
    counts = np.prod(inputs["image_grid_thw"], axis=1) // 4
    return [f"<|image_start|>{'<image>' * count}<|image_end|>" for count in counts], inputs


def lfm2_processor(settings):
    """Its only image processor needs torchvision, but the methods that choose sizes do not."""
    module = ast.parse(
        Path(transformers.__file__)
        .with_name("models")
        .joinpath("lfm2_vl/image_processing_lfm2_vl.py")
        .read_text()
    )
    wanted = {"round_by_factor", "find_closest_aspect_ratio", "_target_ratios", "_get_grid_layout"}
    wanted |= {"smart_resize", "_is_image_too_large", "_get_split_layout"}
    functions = [n for n in ast.walk(module) if isinstance(n, ast.FunctionDef) and n.name in wanted]
    scope = {"math": math, "lru_cache": lru_cache}
    exec(compile(ast.Module(functions, []), "lfm2_vl", "exec"), scope)
    chooser = type("Chooser", (), {name: scope[name] for name in wanted})()
    names = "max_tiles", "min_image_tokens", "max_image_tokens", "encoder_patch_size", "tile_size"
    fixed = {"downsample_factor": 2, "min_tiles": 2, "max_pixels_tolerance": 2.0}
    return partial(chooser._get_split_layout, **{name: settings[name] for name in names}, **fixed)


def _lfm2(settings, images):
    side, patch, texts, tiles = settings["tile_size"], settings["encoder_patch_size"], [], []
    names = {f"image_{n}_token": f"<|image_{n}|>" for n in ("start", "end")}
    processor = SimpleNamespace(
        image_token="<image>", image_thumbnail_token="<|img_thumbnail|>", **names
    )
    for image in images:
        splits, rows, columns, height, width = lfm2_processor(settings)(image.height, image.width)
        grid = np.asarray(image.resize((columns * side, rows * side), Image.BILINEAR))
        tiles += [
            tile for strip in np.vsplit(grid, rows) for tile in np.hsplit(strip, columns)
        ] * splits
        tiles.append(np.asarray(image.resize((width, height), Image.BILINEAR)))
        counts = (side // patch // 2) ** 2, width * height // (2 * patch) ** 2
        texts.append(
            transformers.Lfm2VlProcessor._build_image_tokens(
                processor, rows, columns, *counts, True, True
            )
        )
    pixels = np.zeros((len(tiles), 80, 3 * patch**2), np.float32)
    shapes = np.array([tile.shape[:2] for tile in tiles]) // patch
    for padded, tile, (rows, columns) in zip(pixels, tiles, shapes, strict=True):
        values = (tile / 255 - settings["image_mean"]) / settings["image_std"]
        for index, (y, x) in enumerate(np.ndindex(rows, columns)):
            padded[index] = values[y * patch :, x * patch :][:patch, :patch].ravel()
    mask = np.arange(80) < shapes.prod(axis=1, keepdims=True)
    return texts, {"pixel_values": pixels, "spatial_shapes": shapes, "pixel_attention_mask": mask}


_PROCESSORS = {"idefics3": _idefics3, "lfm2_vl": _lfm2, "gemma4": _gemma4, "mllama": _mllama}
_PROCESSORS |= {"gemma3": _gemma3} | dict.fromkeys(
    ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _qwen
)
