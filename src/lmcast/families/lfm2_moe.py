"""LFM2-MoE, which is an LFM2 with mixtures of experts after its first few layers."""

from dataclasses import replace
from typing import ClassVar

from pydantic import Field, PositiveFloat

from lmcast.families import gguf
from lmcast.families.lfm2 import text as lfm2
from lmcast.families.model import TextModel
from lmcast.ir.tensor import Tensor
from lmcast.nn.config import Count, Size, Sizes
from lmcast.nn.experts import experts_block
from lmcast.nn.network import Network
from lmcast.nn.routing import Routing

_MODULE = "feed_forward"


class Lfm2MoeConfig(lfm2.Lfm2Config):
    """The config of an LFM2-MoE."""

    num_dense_layers: int = Field(default=2, ge=0)
    num_experts: Count = 32
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Size = 1792
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 1.0

    default_sizes: ClassVar[Sizes] = Sizes(65_536, 2048, 7168, 32, 32)

    @property
    def mlp_width(self) -> int:
        return self.intermediate_size

    @property
    def routing(self) -> Routing:
        return Routing.of(
            self,
            "num_experts",
            "num_experts_per_tok",
            scores="sigmoid",
            epsilon=1e-6,
            normalises=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
        )


def build(net: Network, config: Lfm2MoeConfig) -> Tensor:
    width, bias = config.moe_intermediate_size, "expert_bias" if config.use_expert_bias else None
    experts = experts_block(net, config.routing, width, "silu", _MODULE, correction=bias)
    dense = lfm2.dense_mlp(net, config)

    def mlp(index: int, layer: str, x: Tensor) -> Tensor:
        return (dense if index < config.num_dense_layers else experts)(index, layer, x)

    return lfm2.build_with(net, config, mlp)


def _read_gating(keys: gguf.TextKeys, fields: gguf.Values) -> gguf.Values:
    if keys.integer("expert_gating_func") != gguf.SIGMOID_GATING:
        keys.fail("the experts' scores are not sigmoids, as those of an LFM2-MoE are")
    return {}


GGUF = replace(
    lfm2.GGUF,
    architecture="lfm2moe",
    model_type="lfm2_moe",
    keys=(
        *lfm2.GGUF.keys,
        gguf.Experts("num_experts", width="moe_intermediate_size"),
        gguf.Key("leading_dense_block_count", "num_dense_layers", default=0),
        gguf.Rule(_read_gating, lambda config, export: {"expert_gating_func": gguf.SIGMOID_GATING}),
        gguf.Fixed("use_expert_bias", True),
        gguf.Fixed("norm_topk_prob", True),
        gguf.Fixed("routed_scaling_factor", 1.0),
    ),
    names=lfm2.GGUF.names
    + gguf.expert_names(f"{_MODULE}.experts", f"{_MODULE}.gate")
    + gguf.layer_names(f"{_MODULE}.expert_bias=exp_probs_b.bias"),
)

TEXT = TextModel(("lfm2_moe",), Lfm2MoeConfig, build, GGUF)
