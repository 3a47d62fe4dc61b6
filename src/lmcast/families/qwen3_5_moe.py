"""Qwen3.5 with experts, whose MLPs are routed experts beside a shared one that has a gate."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np

from lmcast.families import gguf
from lmcast.families.model import TextModel
from lmcast.families.qwen3_5 import text as qwen3_5
from lmcast.families.qwen3_5.files import GGUF as _DENSE
from lmcast.families.qwen3_5.vision import VISION as _DENSE_VISION
from lmcast.ir.experts import Sigmoid
from lmcast.ir.ops import Add, Matmul, Mul, Reorder, Silu
from lmcast.ir.tensor import Tensor
from lmcast.nn.config import Count, Size, Sizes
from lmcast.nn.experts import experts_block
from lmcast.nn.layers import vector
from lmcast.nn.network import Network
from lmcast.nn.routing import Routing
from lmcast.sources.tokenizer.classes import AutoTokenizerRule


class Qwen35MoeConfig(qwen3_5.Qwen35Config):
    """The config of the text model of a Qwen3.5 with experts."""

    num_key_value_heads: Count | None = 2
    num_experts: Count = 256
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    norm_topk_prob: Literal[True] = True

    default_sizes: ClassVar[Sizes] = Sizes(248_320, 2048, 512, 40, 16)

    @property
    def routing(self) -> Routing:
        return Routing.of(self, "num_experts", "num_experts_per_tok")

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Give `intermediate_size`, which no layer uses, the width of the shared expert."""
        shared = "shared_expert_intermediate_size"
        width = fields.get(shared, cls.default(shared))
        return super().normalise(fields | {"intermediate_size": width})


def build(net: Network, config: Qwen35MoeConfig) -> Tensor:
    routed = experts_block(net, config.routing, config.moe_intermediate_size, config.hidden_act)

    def mlp(index: int, layer: str, x: Tensor) -> Tensor:
        name = f"{layer}.mlp.shared_expert"
        shared = net.gated_mlp(name, x, config.shared_expert_intermediate_size, Silu())
        # The gate is one number for each row, so every column picks column 0 of it.
        gate = Sigmoid()(Matmul()(x, net.weights.router(f"{name}_gate.weight", 1, x.width)))
        gate = Reorder()(gate, net.addresses.once(vector("first_column", np.zeros(x.width)).op))
        return Add()(routed(index, layer, x), Mul()(shared, gate))

    return qwen3_5.build_with(net, config, mlp)


GGUF = replace(
    _DENSE,
    architecture="qwen35moe",
    model_type="qwen3_5_moe_text",
    keys=(
        *_DENSE.keys,
        gguf.Experts("num_experts", width="moe_intermediate_size"),
        gguf.Key(gguf.SHARED_WIDTH_KEY, "shared_expert_intermediate_size"),
    ),
    names=_DENSE.names
    + gguf.expert_names("mlp.experts", "mlp.gate")
    + gguf.shared_expert_names("mlp.shared_expert")
    + gguf.layer_names("mlp.shared_expert_gate=ffn_gate_inp_shexp"),
    transforms=(
        *_DENSE.transforms,
        # llama.cpp's quantiser writes a matrix of one row as a vector.
        gguf.Transform(r"\.ffn_gate_inp_shexp\.", read=lambda gate, fields: gate.reshaped(1, -1)),
    ),
)

TEXT = TextModel(
    ("qwen3_5_moe_text",),
    Qwen35MoeConfig,
    build,
    GGUF,
    tokenizer=AutoTokenizerRule("Qwen3_5Tokenizer", is_forced=True),
    layout=qwen3_5.TEXT.layout,
)

VISION = replace(
    _DENSE_VISION,
    model_types=("qwen3_5_moe",),
    text_model=TEXT,
    tokenizers={"qwen3_5_moe": TEXT.tokenizer},
)
