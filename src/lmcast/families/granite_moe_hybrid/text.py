"""Granite 4: Mamba-2 or attention in each layer, and then a shared MLP, perhaps beside experts."""

from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from lmcast.families import granite, granite_moe
from lmcast.families.granite_moe_hybrid.files import GGUF
from lmcast.families.model import TextModel
from lmcast.ir.ops import Add, Silu
from lmcast.ir.tensor import Tensor
from lmcast.nn.config import ACTIVATIONS, FULL, Count, Size, without_rope
from lmcast.nn.experts import experts_block
from lmcast.nn.network import Network
from lmcast.nn.recurrent import NO_LIMITS, ScanSizes, StepLimits, mamba2, newer_layer_types
from lmcast.nn.routing import Routing


class GraniteHybridConfig(granite.GraniteConfig):
    """The config of a Granite 4."""

    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    position_embedding_type: Literal["rope", "nope"] = "nope"
    normalization_function: Literal["rmsnorm"] = "rmsnorm"
    num_local_experts: int = Field(default=8, ge=0, le=1024)
    num_experts_per_tok: int = Field(default=2, ge=0)
    shared_intermediate_size: Size = 1024
    mamba_expand: Count = 2
    mamba_n_heads: Count = 128
    mamba_d_head: Size | Literal["auto"] = "auto"
    mamba_n_groups: Count = 1
    mamba_d_state: Count = 256
    mamba_d_conv: Count = 4
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: StepLimits = NO_LIMITS

    @property
    def routing(self) -> Routing | None:
        if not self.num_local_experts:
            return None
        return Routing.of(self, "num_local_experts", "num_experts_per_tok")

    @property
    def scan_sizes(self) -> ScanSizes:
        size, rest = divmod(self.mamba_expand * self.hidden_size, self.mamba_n_heads)
        if rest or self.mamba_d_head not in ("auto", size):
            raise ValueError("mamba_n_heads × mamba_d_head must be mamba_expand × hidden_size")
        return ScanSizes(
            self.mamba_n_heads, size, self.mamba_n_groups, self.mamba_d_state, self.mamba_d_conv
        )

    @property
    def has_mamba(self) -> bool:
        return not all(map(self.has_attention, range(self.num_hidden_layers)))

    def has_attention(self, layer: int) -> bool:
        """Return whether a layer has attention. The others have Mamba-2."""
        return self.layer_types is not None and self.layer_types[layer] == FULL

    def has_rope(self, layer: int) -> bool:
        return self.position_embedding_type == "rope"

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        types = newer_layer_types(fields.get("layers_block_type") or fields.get("layer_types"))
        has_rope = fields.get("position_embedding_type") == "rope"
        fields = fields if has_rope else without_rope(fields)
        return super().normalise(fields | {"layer_types": types})

    @model_validator(mode="after")
    def _check_mamba(self) -> Self:
        if self.has_mamba:
            _ = self.scan_sizes  # which checks its own fields
            if ACTIVATIONS[self.hidden_act] != Silu():
                raise ValueError(f"hidden_act is {self.hidden_act}, but Mamba-2 has only silu")
        return self


def build(net: Network, config: GraniteHybridConfig) -> Tensor:
    attention, activation = granite.attention(net, config), config.hidden_act

    def mixer(index: int, layer: str, x: Tensor) -> Tensor:
        if config.has_attention(index):
            return attention(index, layer, x)
        sizes, eps, limits = config.scan_sizes, config.rms_norm_eps, config.time_step_limit
        biases = config.mamba_proj_bias, config.mamba_conv_bias
        return mamba2(net, f"{layer}.mamba", x, sizes, eps, *biases, limits)

    def mlp(index: int, layer: str, x: Tensor) -> Tensor:
        width = config.shared_intermediate_size
        shared = net.gated_mlp(f"{layer}.shared_mlp", x, width, ACTIVATIONS[activation])
        if not (routing := config.routing):
            return shared
        width, module = config.intermediate_size, granite_moe.MODULE
        routed = experts_block(net, routing, width, activation, module, "router")
        return Add()(routed(index, layer, x), shared)

    return granite.build_with(net, config, mlp, mixer)


_LAYOUT = replace(
    granite_moe.TEXT.layout,
    renames=[*granite_moe.TEXT.layout.renames, (r"(?<=shared_mlp\.)output_linear\b", "down_proj")],
    gate_and_up="shared_mlp.input_linear",
)

TEXT = TextModel(
    ("granitemoehybrid",),
    GraniteHybridConfig,
    build,
    GGUF,
    tokenizer=granite.TEXT.tokenizer,
    layout=_LAYOUT,
)
