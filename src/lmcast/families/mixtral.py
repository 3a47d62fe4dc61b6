"""Mixtral, which is a Mistral whose MLPs are mixtures of experts."""

from typing import ClassVar

from pydantic import Field

from lmcast.families import llama
from lmcast.families.layouts import TensorLayout
from lmcast.families.model import TextModel
from lmcast.ir.tensor import Tensor
from lmcast.nn.config import Activation, Config, Count, Size, Sizes
from lmcast.nn.decoder import attention_block, decoder
from lmcast.nn.experts import experts_block
from lmcast.nn.network import Network
from lmcast.nn.routing import Routing
from lmcast.sources.tokenizer.classes import AutoTokenizerRule


class MixtralConfig(Config):
    """The config of a Mixtral."""

    num_key_value_heads: Count | None = 8
    max_position_embeddings: Size = 131_072
    rms_norm_eps: float = Field(default=1e-5, ge=0)
    hidden_act: Activation = "silu"
    sliding_window: Size | None = None
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    default_theta: ClassVar[float] = 1e6
    default_sizes: ClassVar[Sizes] = Sizes(32_000, 4096, 14_336, 32, 32)

    @property
    def routing(self) -> Routing:
        return Routing.of(self, "num_local_experts", "num_experts_per_tok")

    def window(self, layer: int) -> int | None:
        return self.sliding_window


def build(net: Network, config: MixtralConfig) -> Tensor:
    width, activation = config.intermediate_size, config.hidden_act
    experts = experts_block(net, config.routing, width, activation, "block_sparse_moe")
    return decoder(net, config, attention_block(net, config), experts)


# GGUF stores it as a Llama. `transformers` 5 calls the experts' module `mlp`.
TEXT = TextModel(
    ("mixtral",),
    MixtralConfig,
    build,
    llama.GGUF,
    tokenizer=AutoTokenizerRule(is_forced=True),
    layout=TensorLayout([(r"\.mlp\.", ".block_sparse_moe.")]),
)
