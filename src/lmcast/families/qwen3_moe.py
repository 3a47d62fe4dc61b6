"""Qwen3-MoE, which is a Qwen3 with a mixture of experts in place of all or some of its MLPs."""

from typing import Any, ClassVar

from lmcast.families import gguf, qwen2, qwen3
from lmcast.families.model import TextModel
from lmcast.ir.tensor import Tensor
from lmcast.nn.config import Count, Size, Sizes
from lmcast.nn.decoder import decoder, mlp_block
from lmcast.nn.experts import experts_block
from lmcast.nn.network import Network
from lmcast.nn.routing import Routing


class Qwen3MoeConfig(qwen3.Qwen3Config):
    """The config of a Qwen3-MoE."""

    num_key_value_heads: Count | None = 4
    head_dim: Count | None = None
    num_experts: Count = 128
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] = ()

    default_sizes: ClassVar[Sizes] = Sizes(151_936, 2048, 6144, 24, 32)

    @property
    def routing(self) -> Routing:
        return Routing.of(
            self, "num_experts", "num_experts_per_tok", normalises=self.norm_topk_prob
        )

    def has_experts(self, layer: int) -> bool:
        return layer not in self.mlp_only_layers and (layer + 1) % self.decoder_sparse_step == 0

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        newer = (
            {"num_experts": fields["num_local_experts"]} if "num_local_experts" in fields else {}
        )
        return super().normalise(fields | newer)


def build(net: Network, config: Qwen3MoeConfig) -> Tensor:
    experts = experts_block(net, config.routing, config.moe_intermediate_size, config.hidden_act)
    dense = mlp_block(net, config, config.hidden_act)

    def mlp(index: int, layer: str, x: Tensor) -> Tensor:
        return (experts if config.has_experts(index) else dense)(index, layer, x)

    return decoder(net, config, qwen3.attention(net, config), mlp)


GGUF = gguf.GgufMapping(
    "qwen3moe",
    "qwen3_moe",
    keys=(
        *qwen2.WINDOW_KEYS,
        gguf.Experts(width="moe_intermediate_size"),
        gguf.Fixed("norm_topk_prob", True),
        gguf.Fixed("decoder_sparse_step", 1),
        gguf.Fixed("mlp_only_layers", ()),
    ),
    names=gguf.expert_names("mlp.experts", "mlp.gate"),
)

TEXT = TextModel(("qwen3_moe",), Qwen3MoeConfig, build, GGUF, tokenizer=qwen3.TEXT.tokenizer)
