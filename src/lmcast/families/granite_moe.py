"""Granite MoE, which is a Granite whose MLPs are mixtures of experts."""

from dataclasses import replace

from lmcast.families import gguf, granite
from lmcast.families.layouts import TensorLayout
from lmcast.families.model import TextModel
from lmcast.ir.tensor import Tensor
from lmcast.nn.config import FULL, Count
from lmcast.nn.experts import experts_block
from lmcast.nn.network import Network
from lmcast.nn.routing import Routing

MODULE = "block_sparse_moe"


class GraniteMoeConfig(granite.GraniteConfig):
    """The config of a Granite MoE."""

    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    @property
    def routing(self) -> Routing:
        return Routing.of(self, "num_local_experts", "num_experts_per_tok")


def build(net: Network, config: GraniteMoeConfig) -> Tensor:
    width, activation = config.intermediate_size, config.hidden_act
    experts = experts_block(net, config.routing, width, activation, MODULE, "router")
    return granite.build_with(net, config, experts)


def _read_shared_mlp(keys: gguf.TextKeys, fields: gguf.Values) -> gguf.Values:
    """Tell a Granite 4 without Mamba-2, which has this architecture too, by its shared MLP."""
    if not (width := keys.integer(gguf.SHARED_WIDTH_KEY, 0)):
        return {}
    return {
        "model_type": "granitemoehybrid",
        "layer_types": [FULL] * keys.layers,
        "position_embedding_type": "rope",
        "shared_intermediate_size": width,
        "mamba_n_heads": 1,  # `transformers` checks that they divide the width, though none exist
    }


GGUF = replace(
    granite.GGUF,
    architecture="granitemoe",
    keys=(*granite.GGUF.keys, gguf.Experts(), gguf.Rule(_read_shared_mlp)),
    names=gguf.expert_names(f"{MODULE}.experts", f"{MODULE}.router")
    + gguf.shared_expert_names("shared_mlp"),
)

# The published checkpoints have the names from before `transformers` 5.
_LAYOUT = TensorLayout(
    [
        (r"(?<=_moe)\.input_linear\.weight$", ".experts.gate_up_proj"),
        (r"(?<=_moe)\.output_linear\.weight$", ".experts.down_proj"),
        (r"\.router\.layer\b", ".router"),
    ]
)

TEXT = TextModel(
    ("granitemoe",), GraniteMoeConfig, build, GGUF, tokenizer=granite.TEXT.tokenizer, layout=_LAYOUT
)
