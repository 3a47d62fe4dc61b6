"""The benchmark's models, as Hugging Face checkpoint folders."""

import json
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from benchmarks.cache import cached
from lmcast.families.opening import open_source


@dataclass(frozen=True)
class Model:
    """A model from the hub, or one with seeded random weights if it has no `repository`."""

    name: str
    repository: str | None
    has_experts: bool = False
    is_recurrent: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether it is a Llama, which every peer runs."""
        return not (self.has_experts or self.is_recurrent)


SMOL_135M = Model("135M", "HuggingFaceTB/SmolLM2-135M-Instruct")
SMOL_360M = Model("360M", "HuggingFaceTB/SmolLM2-360M-Instruct")
SMOL_1_7B = Model("1.7B", "HuggingFaceTB/SmolLM2-1.7B-Instruct")
SMOL_VLM = Model("VLM-256M", "HuggingFaceTB/SmolVLM-256M-Instruct")
GRANITE_MOE = Model("Granite", "ibm-granite/granite-3.1-1b-a400m-instruct", has_experts=True)
RANDOM_1B = Model("1.1B", None)
RANDOM_MOE = Model("Qwen3-MoE", None, has_experts=True)
RANDOM_HYBRID = Model("Qwen3.5", None, is_recurrent=True)

# TinyLlama 1.1B's shape. Speed does not depend on the weights' values.
_RANDOM_CONFIG: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "torch_dtype": "bfloat16",
}

# Qwen3-30B-A3B's shape, with four of its 48 layers.
_RANDOM_MOE_CONFIG: dict[str, Any] = _RANDOM_CONFIG | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_hidden_layers": 4,
    "head_dim": 128,
    "vocab_size": 151_936,
    "max_position_embeddings": 40_960,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}

# Qwen3.5-9B's shape, with eight of its 32 layers. Six of them are recurrent.
_RANDOM_HYBRID_CONFIG: dict[str, Any] = _RANDOM_CONFIG | {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
    "head_dim": 256,
    "vocab_size": 248_320,
    "max_position_embeddings": 262_144,
    "rms_norm_eps": 1e-6,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "full_attention_interval": 4,
    "rope_parameters": {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
}


@cache
def checkpoint(model: Model) -> Path:
    """Return the model's folder, which is downloaded or generated on first use."""
    if model.repository is None:
        config = _RANDOM_MOE_CONFIG if model.has_experts else _RANDOM_HYBRID_CONFIG
        write = write_random if model.is_plain else partial(write_random_family, config)
        return cached(f"models/{model.name}/checkpoint", write)
    return open_source(model.repository).weight_files()[0].path.parent


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in one of a checkpoint's JSON files."""
    return dict(json.loads(path.read_text(encoding="utf-8")))


def layer_matrices(config: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """Return the shape of each projection in a layer, by its name in the checkpoint."""
    width, hidden = config["hidden_size"], config["intermediate_size"]
    kv_width = width // config["num_attention_heads"] * config["num_key_value_heads"]
    return {
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (kv_width, width),
        "self_attn.v_proj": (kv_width, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }


def write_random(folder: Path, **changes: int) -> None:
    """Write a Llama checkpoint with random weights. `changes` override its config."""
    config = _RANDOM_CONFIG | changes
    width, vocabulary = config["hidden_size"], config["vocab_size"]
    matrices = dict.fromkeys(["model.embed_tokens", "lm_head"], (vocabulary, width))
    norms = ["model.norm"]
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        matrices |= {f"{layer}.{name}": shape for name, shape in layer_matrices(config).items()}
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]

    random = np.random.default_rng(0)
    tensors = {f"{name}.weight": np.ones(width, ml_dtypes.bfloat16) for name in norms}
    for name, shape in matrices.items():
        values = 0.02 * random.standard_normal(shape, np.float32)
        tensors[f"{name}.weight"] = values.astype(ml_dtypes.bfloat16)

    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    _cut_tokenizer(checkpoint(SMOL_360M), folder, vocabulary)


def write_random_family(config: dict[str, Any], folder: Path) -> None:
    """Write a checkpoint of any family with random weights, in the layout of transformers' modules.

    Its embeddings are far larger than what the layers add to them. So a row's experts depend on its
    token, and random prompts spread evenly over the experts.
    """
    import torch  # It takes seconds to import.
    import transformers

    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    with torch.device("meta"):
        settings = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(settings)
    random, tensors = np.random.default_rng(0), {}
    pool = (0.02 * random.standard_normal(1 << 24 | 1, np.float32)).astype(ml_dtypes.bfloat16)
    for name, parameter in model.state_dict().items():
        values = np.roll(pool, random.integers(len(pool)))
        values *= 512 if "embed" in name else 1
        values = np.ones(1, pool.dtype) if name.endswith("norm.weight") else values
        tensors[name] = np.resize(values, parameter.shape)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    _cut_tokenizer(checkpoint(SMOL_360M), folder, config["vocab_size"])


def _cut_tokenizer(source: Path, folder: Path, size: int) -> None:
    """Copy a BPE tokenizer, keeping its first `size` ids and the merges among them."""
    tokenizer = read_json(source / "tokenizer.json")
    bpe = tokenizer["model"]
    kept = {token: index for token, index in bpe["vocab"].items() if index < size}
    bpe["vocab"] = kept
    bpe["merges"] = [
        merge
        for merge in bpe["merges"]
        if all(token in kept for token in [*merge.split(" "), merge.replace(" ", "")])
    ]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = read_json(source / "tokenizer_config.json") | {"vocab_size": size}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
