"""Models with random weights that need only a config, and so neither PyTorch nor a download."""

import json
import math
import tempfile
import warnings
import zlib
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import lmcast
from benchmarks.shapes import only_fit_for_timing
from lmcast.compiler.inputs import Inputs
from lmcast.compiler.lowering import lower
from lmcast.compiler.options import read_options
from lmcast.compiler.pipeline import compile_bundle
from lmcast.families.opening import open_outline
from lmcast.formats import Stored
from lmcast.ir.entry_points import Entry
from lmcast.nn.weights import Weights
from lmcast.runtime.calibration_text import sample
from tests.graphs import interpreted_logits

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}

_SMALL = LLAMA_8B | {
    "vocab_size": 515,
    "hidden_size": 200,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 72}

# Between them, these have experts, sinks, a window, latent attention and a scan.
SMALL = {
    "Llama": _SMALL,
    "gpt-oss": _SMALL
    | {"model_type": "gpt_oss", "num_local_experts": 6, "num_experts_per_tok": 2}
    | {"sliding_window": 37, "layer_types": ["sliding_attention", "full_attention"]},
    "GLM": _SMALL
    | _EXPERTS
    | {"model_type": "glm4_moe_lite", "n_routed_experts": 8, "num_key_value_heads": 6}
    | {"q_lora_rank": 48, "kv_lora_rank": 96, "qk_nope_head_dim": 24, "v_head_dim": 40}
    | {"qk_rope_head_dim": 64},
    "Qwen3.5": _SMALL
    | {"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
}


def compile_random(
    config: dict[str, Any], folder: Path, is_for_timing: bool, **options: Any
) -> Path:
    """Compile a config with random weights, into a bundle within a folder."""
    (path := folder / "config.json").write_text(json.dumps(config))
    inputs, bundle = Inputs(open_outline(path), {}), folder / "bundle"
    quickly = only_fit_for_timing() if is_for_timing else nullcontext()
    with _random_weights(), quickly, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* takes only token ids")
        compile_bundle(inputs, bundle, read_options(options), False, sample)
    return bundle


def parity_error(config: dict[str, Any], device: str) -> float:
    """Return how far a device's logits are from the interpreter's, as a share of their range.

    The prompt takes a long chunk, a short one and a single row, which have different kernels.
    """
    ids = np.random.default_rng(0).integers(config["vocab_size"], size=149).tolist()
    options = {"quant": "f32", "context": 160, "batch": 1}
    with tempfile.TemporaryDirectory() as name, _random_weights():
        bundle = compile_random(config, Path(name), False, device=device, chunk=144, **options)
        checkpoint = open_outline(Path(name, "config.json"))
        graph = lower(checkpoint, read_options(options | {"chunk": 160})).graphs[Entry.STEP]
        expected = interpreted_logits(graph, ids)
        with lmcast.load(bundle, cache_tokens=0) as model:
            errors = [np.abs(model.logits(ids[:n]) - expected[:n]).max() for n in (149, 145)]
    return float(np.max(errors) / np.ptp(expected))


def _random_weights() -> AbstractContextManager[object]:
    """Within the block, a config's tensors are random, and the same for the same name."""
    find = Weights._find

    def random(weights: Weights, name: str, shape: tuple[int, ...]) -> Stored:
        find(weights, name, shape)  # it counts the parameters
        gain, width = np.float32(shape[-1] ** -0.5), math.prod(shape[1:])
        rows = sliding_window_view(_pool()[zlib.crc32(name.encode()) % 4096 :], width)[: shape[0]]
        shift = np.float32(name.endswith("norm.weight"))
        return Stored(shape, lambda picked: rows[picked].reshape(-1, *shape[1:]) * gain + shift)

    return mock.patch.object(Weights, "_find", random)


@cache
def _pool() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(1 << 20, np.float32)
