"""Qwen3-VL from a GGUF and its mmproj, with the keys and names of llama.cpp's converter."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file

from lmcast import SourceError, UsageError
from lmcast.export.gguf import export_gguf
from lmcast.families import read_config, read_vision
from lmcast.families.opening import open_source
from tests.checkpoints import random_ids, reference_logits, relative_error
from tests.converted import write_gguf
from tests.graphs import constants_of, interpreted_logits, lowered
from tests.vision import IMAGE, write_vision

TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
NAMES = {
    r"^patch_embed\.proj": "v.patch_embd",
    r"^pos_embed": "v.position_embd",
    r"^merger\.norm": "v.post_ln",
    r"^merger\.linear_fc1": "mm.0",
    r"^merger\.linear_fc2": "mm.2",
    r"^blocks": "v.blk",
    r"\.norm(\d)": r".ln\1",
    r"attn\.qkv": "attn_qkv",
    r"attn\.proj": "attn_out",
    r"mlp\.linear_fc1": "ffn_up",
    r"mlp\.linear_fc2": "ffn_down",
    r"linear_fc": "fc",
}


def write_mmproj(source, path, changes=()):
    """Write a checkpoint's tower as the converter does. This shares no code with lmcast."""
    config = json.loads((source / "config.json").read_text())["vision_config"]
    taps, tensors = config["deepstack_visual_indexes"], {}
    for name, values in load_file(source / "model.safetensors").items():
        if (name := name.partition("model.visual.")[2]).startswith("deepstack"):
            _, index, rest = name.split(".", 2)
            name = f"v.deepstack.{taps[int(index)]}.{rest}"
        for pattern, replacement in NAMES.items():
            name = re.sub(pattern, replacement, name)
        tensors |= {name: values} if name else {}
    first, second = np.moveaxis(tensors["v.patch_embd.weight"], 2, 0).copy()
    tensors |= {"v.patch_embd.weight": first, "v.patch_embd.weight.1": second}
    keys = {
        "projection_dim": config["out_hidden_size"],
        "patch_size": config["patch_size"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "block_count": config["depth"],
        "attention.head_count": config["num_heads"],
        "spatial_merge_size": 2,
        "image_mean": [0.25, 0.5, 0.75],
        "image_std": [0.5, 0.5, 0.25],
    }
    metadata = {f"clip.vision.{key}": value for key, value in (keys | dict(changes)).items()}
    metadata |= {"clip.projector_type": "qwen3vl_merger", "clip.use_gelu": True}
    return write_gguf(path, "clip", metadata, tensors)


def write_text(folder, case):
    """Return a checkpoint, and a GGUF of its text model."""
    source = write_vision(folder / "source", case, TOKENS)
    path = export_gguf(str(source), folder / "tiny.gguf", "F32", {"images": 0}, False, True)[0]
    return source, path


@pytest.mark.parametrize("case", ["qwen3-vl", "qwen3-vl-moe"])
def test_the_files_hold_the_model_of_their_source(tmp_path, case):
    (source, path), ids = write_text(tmp_path, case), random_ids(40)
    found = interpreted_logits(lowered(path), ids)
    assert relative_error(found, reference_logits(source, ids)) < 1e-4

    write_mmproj(source, tmp_path / "mmproj-tiny.gguf")
    found, expected = constants_of(path), constants_of(source)
    tower = {name for name in expected if "deepstack_merger" in name}
    if case == "qwen3-vl-moe":  # it lists its layers backwards, which the file does not record
        expected |= {
            n: expected[re.sub(r"(?<=list\.)\d", lambda i: str(1 - int(i[0])), n)] for n in tower
        }
    assert tower and found.keys() == expected.keys()
    assert all(np.array_equal(found[name], expected[name]) for name in expected)
    vision = read_vision(open_source(path))
    assert (vision.config.image_token_id, vision.tiler.image_mean) == (IMAGE, (0.25, 0.5, 0.75))
    assert (vision.tiler.min_pixels, vision.tiler.capacity[1]) == (64 * 64, 2048)
    assert read_config(open_source(path)).rope_parameters.mrope_section == (5, 3, 2)


def test_an_mmproj_may_limit_the_pixels(tmp_path):
    source, path = write_text(tmp_path, "qwen3-vl")
    limits = {"image_min_pixels": 128, "image_max_pixels": 640}
    tiler = read_vision(open_source(path, write_mmproj(source, tmp_path / "a", limits))).tiler
    assert (tiler.min_pixels, tiler.capacity[1]) == (128, 10)


def test_a_tower_for_another_text_model_and_an_export_of_the_tower_are_refused(tmp_path, tiny):
    source, _ = write_text(tmp_path, "qwen3-vl")
    llama = export_gguf(str(tiny), tmp_path / "llama.gguf", "F32", {}, False, True)[0]
    with pytest.raises(SourceError, match="cannot use with this llama model"):
        open_source(llama, write_mmproj(source, tmp_path / "a"))
    with pytest.raises(UsageError, match="export with --images 0"):
        export_gguf(str(source), tmp_path / "whole.gguf", "F32", {}, False)
