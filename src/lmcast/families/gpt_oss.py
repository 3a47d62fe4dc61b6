"""gpt-oss: a mixture of experts with biases, a clamped SwiGLU, and sinks in its attention."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, ClassVar

import numpy as np
from pydantic import Field, PositiveFloat

from lmcast.families import gguf
from lmcast.families.layouts import TensorLayout, as_slice, stack_of
from lmcast.families.model import TextModel
from lmcast.formats import Array, Stored
from lmcast.ir.ops import Add, Clamp, Mul, Scale, Silu
from lmcast.ir.tensor import Tensor
from lmcast.nn.config import (
    FULL,
    SLIDING,
    AttentionType,
    Config,
    Count,
    Size,
    Sizes,
    sliding_window_of,
)
from lmcast.nn.decoder import decoder
from lmcast.nn.experts import route, run_experts
from lmcast.nn.layers import vector
from lmcast.nn.network import Network
from lmcast.nn.routing import Routing
from lmcast.sources.gguf.file import File

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOssConfig(Config):
    """The config of a gpt-oss."""

    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    max_position_embeddings: Size = 131_072
    rms_norm_eps: float = Field(default=1e-5, ge=0)
    attention_bias: bool = True
    sliding_window: Size | None = 128
    layer_types: list[AttentionType] | None = None
    num_local_experts: Count = 128
    num_experts_per_tok: Count = 4
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0

    default_theta: ClassVar[float] = 150_000.0
    default_sizes: ClassVar[Sizes] = Sizes(201_088, 2880, 2880, 36, 64)

    @property
    def routing(self) -> Routing:
        return Routing.of(self, "num_local_experts", "num_experts_per_tok")

    def window(self, layer: int) -> int | None:
        usual: AttentionType = FULL if layer % 2 else SLIDING
        kind = self.layer_types[layer] if self.layer_types else usual
        return sliding_window_of(kind, self.sliding_window)

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        has_rope = fields.get("rope_scaling") or fields.get("rope_parameters")
        return super().normalise(
            fields if has_rope else fields | {"rope_parameters": _DEFAULT_ROPE}
        )


def build(net: Network, config: GptOssConfig) -> Tensor:
    alpha, limit, bias = config.swiglu_alpha, config.swiglu_limit, config.attention_bias

    def attention(index: int, layer: str, x: Tensor) -> Tensor:
        name, rope = f"{layer}.self_attn", config.rope_parameters
        q, k, v = net.qkv(name, x, config.heads(index), bias)
        cache = net.cache(f"layer.{index}", net.rotate(k, rope), v, config.window(index))
        h = net.attend(
            net.rotate(q, rope), cache, sinks=net.weights.take(f"{name}.sinks", q.dim(1))
        )
        return net.linear(f"{name}.o_proj", h, x.width, bias)

    def clamped_swiglu(gate: Tensor, up: Tensor) -> Tensor:
        """Return gate × sigmoid(alpha × gate) × (up + 1). The gate is clamped only from above."""
        bounds = {"lowest": -1e30, "low": -limit, "high": limit, "ones": 1}
        lowest, low, high, ones = (
            net.addresses.once(vector(f"swiglu.{name}", np.full(gate.width, value)).op)
            for name, value in bounds.items()
        )
        gate = Scale(1 / alpha)(Silu()(Scale(alpha)(Clamp()(gate, lowest, high))))
        return Mul()(gate, Add()(Clamp()(up, low, high), ones))

    def experts(index: int, layer: str, x: Tensor) -> Tensor:
        choice = route(net, f"{layer}.mlp.router", x, config.routing, bias=True)
        name, width = f"{layer}.mlp.experts", config.intermediate_size
        return run_experts(net, name, x, choice, width, clamped_swiglu, bias=True)

    return decoder(net, config, attention, experts)


_FLOAT_STACK = re.compile(r".+\.experts\.(gate_up|down)_proj")
_BIAS = re.compile(r"(.+\.experts)\.(gate_up|down)_proj_bias")


@dataclass(frozen=True)
class _Layout(TensorLayout):
    """Its experts' gate and up rows alternate. As floats, their matrices are stored transposed."""

    def halves(self, rows: int) -> dict[str, range]:
        return {"gate_proj": range(0, rows, 2), "up_proj": range(1, rows, 2)}

    def arranged(self, tensors: Mapping[str, Stored], config: Any) -> dict[str, Stored]:
        found = {}
        for name, tensor in tensors.items():
            if _FLOAT_STACK.fullmatch(name) and len(tensor.shape) == 3 and all(tensor.shape):
                found[name] = stack_of([matrix.transposed() for matrix in tensor.matrices()])
            elif _BIAS.fullmatch(name) and len(tensor.shape) == 2:
                for part, columns in self._biases(name, tensor.shape[1]).items():
                    pick = itemgetter((..., as_slice(columns)))
                    found[part] = tensor.changed(pick, tensor.shape[0], len(columns))
            else:
                found[name] = tensor
        return super().arranged(found, config)

    def views(self, arrays: Mapping[str, Array], config: Any) -> dict[str, Array]:
        found: dict[str, Array] = {}
        for name, array in arrays.items():
            if _BIAS.fullmatch(name):
                parts = self._biases(name, array.shape[1]).items()
                found |= {part: array[:, as_slice(columns)] for part, columns in parts}
            else:
                found[name] = array.mT if _FLOAT_STACK.fullmatch(name) else array
        return super().views(found, config)

    def _biases(self, name: str, width: int) -> dict[str, range]:
        """Return the biases that a tensor holds, each with its columns."""
        module, _, last = name.rpartition(".")
        parts = self.halves(width) if last.startswith("gate_up") else {"down_proj": range(width)}
        return {f"{module}.{part}.bias": columns for part, columns in parts.items()}


_OLLAMA_NAMES = {
    r"^gptoss\.": "gpt-oss.",
    r"\.attn_out\.": ".attn_output.",
    r"\.attn_sinks$": ".attn_sinks.weight",
    r"\.ffn_norm\.": ".post_attention_norm.",
}


def _correct(file: File) -> File:
    """Mend Ollama's names, and give older files the YaRN for which GGUF then had no key."""
    if file.architecture == "gptoss":
        names = {"general.architecture": "gpt-oss", "tokenizer.ggml.pre": "gpt-4o"}
        file = file.renamed(_OLLAMA_NAMES).amended({"gpt-oss.rope.scaling.type": "yarn"}, names)
        width = file.shape("blk.0.ffn_down_exps.weight", rank=3)[2]
        file = file.amended({"gpt-oss.expert_feed_forward_length": width}, {})
    return file.amended({"gpt-oss.rope.scaling.yarn_truncate": False}, {})


def _write_rope(config: GptOssConfig, export: gguf.Export) -> gguf.Values:
    rope = config.rope_parameters
    truncated = config.model_copy(update={"rope_parameters": rope.model_copy(update=_TRUNCATED)})
    if rope.rope_type == "yarn" and not rope.truncate:
        export.differences.append("rounds the ends of YaRN's ramp to whole pairs")
    return gguf.Rope().write(truncated, export) | {"rope.scaling.yarn_truncate": rope.truncate}


_TRUNCATED = {"truncate": True}

GGUF = gguf.GgufMapping(
    "gpt-oss",
    "gpt_oss",
    keys=(
        gguf.SlidingWindow(period=2, is_applied=True),
        gguf.Experts(width="intermediate_size"),
        *(
            gguf.Fixed(name, GptOssConfig.default(name))
            for name in ("swiglu_alpha", "swiglu_limit")
        ),
        gguf.Fixed("attention_bias", True),
        gguf.Fixed("tie_word_embeddings", False),
    ),
    names=gguf.expert_names("mlp.experts", "mlp.router")
    + gguf.layer_names(
        "post_attention_layernorm=post_attention_norm self_attn.sinks=attn_sinks.weight"
    ),
    rope=gguf.Rule(gguf.Rope().read, _write_rope),
    activation=gguf.Rule(),
    has_biases=True,
    correct=_correct,
    other_architectures=("gptoss",),
)

TEXT = TextModel(("gpt_oss",), GptOssConfig, build, GGUF, layout=_Layout())
