"""Write SmolVLM's vision tower and connector as the f16 "mmproj" GGUF that llama.cpp loads."""

from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  Lets safetensors read bfloat16 into NumPy.
import numpy as np
from safetensors.numpy import load_file

from benchmarks.checkpoints import read_json
from benchmarks.gguf_writer import VISION_PREFIXES, finish


def write_mmproj(checkpoint: Path, path: Path) -> None:
    """Convert the checkpoint folder into the file `path`."""
    config = read_json(checkpoint / "config.json")
    tower = config["vision_config"]
    preprocessor = read_json(checkpoint / "preprocessor_config.json")
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_type(gguf.GGUFType.MMPROJ)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)

    # The longest edge decides the number of tiles, and so nearly all the work.
    writer.add_vision_preproc_image_size(preprocessor["size"]["longest_edge"])
    writer.add_vision_image_mean(preprocessor["image_mean"])
    writer.add_vision_image_std(preprocessor["image_std"])
    writer.add_vision_image_size(tower["image_size"])
    writer.add_vision_patch_size(tower["patch_size"])
    writer.add_vision_embedding_length(tower["hidden_size"])
    writer.add_vision_feed_forward_length(tower["intermediate_size"])
    writer.add_vision_block_count(tower["num_hidden_layers"])
    writer.add_vision_head_count(tower["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(tower["layer_norm_eps"])
    writer.add_vision_use_gelu(True)
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, tower["num_hidden_layers"])
    for name, tensor in load_file(checkpoint / "model.safetensors").items():
        if name.startswith(VISION_PREFIXES):
            module, _, kind = name.rpartition(".")
            # llama.cpp's own converter also keeps the patch and position embeddings in f32.
            half = tensor.ndim == 2 and ".embeddings." not in name
            values = tensor.astype(np.float16 if half else np.float32)
            writer.add_tensor(f"{names[module]}.{kind}", values)
    finish(writer)
