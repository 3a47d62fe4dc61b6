"""A config from `genai_config.json` and the graph, whose ops must be those of its family."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from lmcast.errors import SourceError, explain
from lmcast.formats import Array, Stored
from lmcast.sources.onnx.graph import Graph, Node
from lmcast.sources.onnx.tensors import NORMS
from lmcast.sources.rope import by_factors, rotated_share

Count = Annotated[int, Field(gt=0, lt=2**31)]
Value = TypeVar("Value")

_ATTENTION = "GroupQueryAttention"

# Those that compute, and then those that only move values, or work on shapes and masks.
_OPS = {
    *("MatMulNBits", "MatMul", "Add", "Mul", "Sigmoid", "RotaryEmbedding", "CausalConvWithState"),
    *(_ATTENTION, *NORMS, "Gather", "GatherBlockQuantized"),
    *("Constant", "Cast", "Reshape", "Transpose", "Split", "Unsqueeze", "Concat", "Identity"),
    *("Shape", "ReduceSum", "ReduceMax", "Sub", "Greater", "If"),
}


class Decoder(BaseModel):
    filename: str
    head_size: Count
    hidden_size: Count
    num_attention_heads: Count
    num_key_value_heads: Count
    num_hidden_layers: int = Field(gt=0, le=1024)


class Settings(BaseModel):
    type: Literal["lfm2", "llama", "mistral", "phi3", "qwen2", "qwen3"]
    context_length: Count
    vocab_size: Count
    decoder: Decoder


def read_settings(fields: Mapping[str, Any], path: Path) -> Settings:
    if not isinstance(fields.get("model"), dict):
        raise SourceError(f"in {path}, model is missing")
    try:
        return Settings.model_validate(fields["model"])
    except ValidationError as cause:
        raise SourceError(f"in {path}, the model's {explain(cause)}") from cause


def text_config(graph: Graph, settings: Settings, tensors: Mapping[str, Stored]) -> dict[str, Any]:
    decoder, layers = settings.decoder, range(settings.decoder.num_hidden_layers)
    mixes = [f"model.layers.{index}.conv.conv.weight" in tensors for index in layers]
    _check_ops(graph, len(layers), sum(mixes))
    attentions = graph.of(_ATTENTION)
    for node in attentions:
        _check_attention(graph, node, decoder)
    windows = [max(0, node.attributes.get("local_window_size", -1)) for node in attentions]
    window = _one(graph, [w for w in windows if w] or [None], "sliding windows")
    eps = _one(graph, (node.attributes.get("epsilon") for node in graph.of(*NORMS)), "epsilons")
    rope = _rope(graph, _one(graph, (_tables(graph, n) for n in attentions), "RoPEs"), settings)
    down = next((t for name, t in tensors.items() if ".down_proj." in name or ".w2." in name), None)
    config = decoder.model_dump(exclude={"filename", "head_size"}) | {
        "model_type": settings.type,
        "vocab_size": settings.vocab_size,
        "head_dim": decoder.head_size,
        "intermediate_size": down and down.shape[-1],
        "max_position_embeddings": settings.context_length,
        "original_max_position_embeddings": rope.get("original_max_position_embeddings"),
        "tie_word_embeddings": "model.embed_tokens.weight" not in tensors,
        "attention_bias": "model.layers.0.self_attn.o_proj.bias" in tensors,
        "mlp_bias": "model.layers.0.mlp.down_proj.bias" in tensors,
        "rope_parameters": rope,
        "sliding_window": window,
        "use_sliding_window": bool(window),
        "pad_token_id": None,
        **dict.fromkeys(("rms_norm_eps", "norm_eps"), eps),
    }
    if settings.type == "lfm2":
        taps = {t.shape[-1] for name, t in tensors.items() if name.endswith("conv.conv.weight")}
        return config | {
            "layer_types": ["conv" if mix else "full_attention" for mix in mixes],
            "conv_L_cache": max(taps, default=3),
            "conv_bias": any(name.endswith("conv.conv.bias") for name in tensors),
            "block_auto_adjust_ff_dim": False,
        }
    if window and not all(windows):
        config["layer_types"] = ["sliding_attention" if w else "full_attention" for w in windows]
    return config | {"max_window_layers": 0}


def _check_ops(graph: Graph, layers: int, convolutions: int) -> None:
    counts = Counter(node.op for node in graph.nodes)
    if unknown := sorted(counts.keys() - _OPS):
        graph.refuse(f"it has the op {unknown[0]}")
    expected = {
        _ATTENTION: layers - convolutions,
        "Sigmoid": layers,
        "Mul": 2 * (layers + convolutions),
        "SkipSimplifiedLayerNormalization": 2 * layers,
    }
    for op, count in expected.items():
        if counts[op] != count:
            graph.refuse(f"it has {counts[op]} {op} ops, where {layers} layers have {count}")
    for node in graph.of("Add"):
        if not any(map(graph.is_constant, node.inputs)):
            graph.refuse(f"{node.name} adds something that is not a bias")


def _check_attention(graph: Graph, node: Node, decoder: Decoder) -> None:
    expected = {
        "num_heads": decoder.num_attention_heads,
        "kv_num_heads": decoder.num_key_value_heads,
        "scale": decoder.head_size**-0.5,
        **dict.fromkeys(("softcap", "rotary_interleaved", "smooth_softmax"), 0),
    }
    for name, value in expected.items():
        found = node.attributes.get(name) or value
        if not isinstance(found, int | float) or not math.isclose(found, value, rel_tol=1e-5):
            graph.refuse(f"{node.name} has {name} = {found}, and not {value:g}")
    if any(node.inputs[10:]):
        graph.refuse(f"{node.name} has a bias or a sink")


def _one(graph: Graph, values: Iterable[Value], what: str) -> Value:
    if len(distinct := set(values)) != 1:
        graph.refuse(f"its layers have {len(distinct)} different {what}")
    return distinct.pop()


def _tables(graph: Graph, attention: Node) -> tuple[str, str]:
    """The names of the cosines and the sines that rotate its queries."""
    if attention.attributes.get("do_rotary"):
        return attention.input(7), attention.input(8)
    node = graph.producers.get(attention.input(0))
    if not node or node.op != "RotaryEmbedding" or node.attributes.get("interleaved"):
        graph.refuse(f"{attention.name} has no RoPE, or an interleaved one")
    return node.input(2), node.input(3)


def _rope(graph: Graph, tables: tuple[str, str], settings: Settings) -> dict[str, Any]:
    """LongRoPE is a branch on the sequence's length, with tables on each side."""
    switch, sides = settings.context_length, [tables, tables]
    if (branch := graph.producers.get(tables[0])) and branch.op == "If":
        test = graph.producers.get(branch.input(0))
        if not test or test.op != "Greater" or tuple(branch.outputs) != tables:
            graph.refuse(f"{branch.name} does not choose a RoPE by the sequence's length")
        switch = int(graph.constant(test.input(1)).max())
        bodies = (branch.attributes[f"{side}_branch"] for side in ("else", "then"))
        sides = [(body.output[0].name, body.output[1].name) for body in bodies]
    (short, scale), (long, long_scale) = (_frequencies(graph, *side) for side in sides)
    if len(short) != len(long) or not math.isclose(scale, long_scale, rel_tol=2e-3):
        graph.refuse("its two RoPEs differ in size or in gain")
    exponents = -np.arange(len(short)) / len(short)
    theta = float(f"{short[-1] ** (1 / exponents[-1]):.5g}")
    theta = theta if theta > 1 else 10_000.0
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": theta}
    plain = theta**exponents
    rope |= rotated_share(2 * len(short), settings.decoder.head_size)
    if scale == 1 and all(np.allclose(plain, each, rtol=1e-5, atol=1e-8) for each in (short, long)):
        return rope
    return rope | by_factors((plain / short).tolist(), (plain / long).tolist(), scale, switch)


def _frequencies(graph: Graph, cosines: str, sines: str) -> tuple[Array, float]:
    """Each doubling of the position halves the error that the tables' rounding leaves."""
    cos, sin = graph.constant(cosines), graph.constant(sines)
    if cos.shape != sin.shape or cos.ndim != 2 or min(cos.shape) < 2:
        graph.refuse(f"{cosines} and {sines} are not tables by position")
    found = np.zeros(cos.shape[1])
    for position in (1 << power for power in range((len(cos) - 1).bit_length())):
        turned = cos[position].astype(np.float64) + 1j * sin[position].astype(np.float64)
        found += np.angle(turned * np.exp(-1j * position * found)) / position
    if not (found > 0).all():
        graph.refuse(f"{cosines} and {sines} do not turn with the position")
    return found, float(cos[0, 0])
