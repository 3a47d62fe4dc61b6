"""The model of Nemotron-H. A layer is one block, attention has no RoPE, and MLPs have no gate."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from lmcast.families.layouts import TensorLayout
from lmcast.families.model import TextModel
from lmcast.families.nemotron_h.files import GGUF
from lmcast.ir.activations import SquaredRelu
from lmcast.ir.ops import Add
from lmcast.ir.tensor import Tensor
from lmcast.nn.config import (
    ACTIVATIONS,
    FULL,
    LINEAR,
    Activation,
    Config,
    Count,
    Size,
    Sizes,
    Width,
    without_rope,
)
from lmcast.nn.decoder import Block, self_attention, stack
from lmcast.nn.experts import route, run_experts
from lmcast.nn.network import Network
from lmcast.nn.recurrent import NO_LIMITS, ScanSizes, StepLimits, mamba2, newer_layer_types
from lmcast.nn.routing import Routing

# The letters of `hybrid_override_pattern`, in the order of the default layers.
_LETTERS = {"M": LINEAR, "E": "moe", "*": FULL, "-": "mlp"}

# Older names of fields. Each overrides the newer one, as in `transformers`.
_ALIASES = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
    "num_local_experts": "n_routed_experts",
}


class NemotronHConfig(Config):
    """The config of a Nemotron-H."""

    layer_types: list[Literal["linear_attention", "full_attention", "mlp", "moe"]]
    intermediate_size: Size = 21_504
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 128
    max_position_embeddings: Size = 4096
    sliding_window: None = None
    layer_norm_epsilon: float = Field(default=1e-5, ge=0)
    mlp_hidden_act: Literal["relu2"] | Activation = "relu2"
    mlp_bias: bool = False
    mamba_num_heads: Count = 128
    mamba_head_dim: Count = 64
    n_groups: Count = 8
    ssm_state_size: Count = 128
    conv_kernel: Count = 4
    mamba_hidden_act: Literal["silu", "swish"] = "silu"
    use_bias: bool = False  # of Mamba-2's projections
    use_conv_bias: bool = True
    time_step_limit: StepLimits = NO_LIMITS
    n_routed_experts: int = Field(default=8, ge=0, le=1024)
    num_experts_per_tok: int = Field(default=2, ge=0)
    moe_intermediate_size: Size = 7688
    moe_shared_expert_intermediate_size: Size = 7688
    moe_latent_size: Width | None = None  # if set, the routed experts work at this width
    n_group: Count = 1
    topk_group: Count = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 1.0

    default_sizes: ClassVar[Sizes] = Sizes(131_072, 4096, 21_504, 4, 32)

    @property
    def routing(self) -> Routing | None:
        """How experts are chosen. A saved config describes some even if no layer has them."""
        is_described = self.n_routed_experts and "n_routed_experts" in self.model_fields_set
        return Routing.grouped(self) if is_described or "moe" in self.layer_types else None

    @property
    def scan_sizes(self) -> ScanSizes:
        heads = self.mamba_num_heads, self.mamba_head_dim
        return ScanSizes(*heads, self.n_groups, self.ssm_state_size, self.conv_kernel)

    def has_rope(self, layer: int) -> bool:
        return False

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """List the layers' types, which also decide their number, as in `transformers`."""
        fields = fields | {new: fields[old] for old, new in _ALIASES.items() if old in fields}
        types = newer_layer_types(fields.get("layer_types") or fields.get("layers_block_type"))
        if types is None:
            pattern = str(fields.get("hybrid_override_pattern", "".join(_LETTERS)))
            if unknown := set(pattern) - set(_LETTERS):
                raise ValueError(f"hybrid_override_pattern has the unknown letter {min(unknown)!r}")
            types = [_LETTERS[letter] for letter in pattern]
        derived = {
            "layer_types": types,
            "num_hidden_layers": len(types) if isinstance(types, list) else 1,
            "rms_norm_eps": fields.get("layer_norm_epsilon", cls.default("layer_norm_epsilon")),
        }
        return super().normalise(without_rope(fields) | derived)

    @model_validator(mode="after")
    def _check_scan(self) -> Self:
        _ = self.scan_sizes  # which checks its own fields
        return self


def build(net: Network, config: NemotronHConfig) -> Tensor:
    eps, bias, named = config.layer_norm_epsilon, config.mlp_bias, config.mlp_hidden_act
    activation = SquaredRelu() if named == "relu2" else ACTIVATIONS[named]

    def mamba(index: int, name: str, x: Tensor) -> Tensor:
        biases = config.use_bias, config.use_conv_bias
        return mamba2(net, name, x, config.scan_sizes, eps, *biases, config.time_step_limit)

    def attention(index: int, name: str, x: Tensor) -> Tensor:
        q, k, v = net.qkv(name, x, config.heads(index))
        return net.linear(f"{name}.o_proj", self_attention(net, config, index, q, k, v), x.width)

    def mlp(index: int, name: str, x: Tensor, width: int = config.intermediate_size) -> Tensor:
        h = activation(net.linear(f"{name}.up_proj", x, width, bias))
        return net.linear(f"{name}.down_proj", h, x.width, bias)

    def experts(index: int, name: str, x: Tensor) -> Tensor:
        assert config.routing
        router, width, latent = f"{name}.gate", config.moe_intermediate_size, config.moe_latent_size
        correction = f"{router}.e_score_correction_bias"
        choice = route(net, router, x, config.routing, correction=correction)
        h = net.linear(f"{name}.fc1_latent_proj", x, latent, bias) if latent else x
        h = run_experts(net, f"{name}.experts", h, choice, width, activation, inputs=["up_proj"])
        h = net.linear(f"{name}.fc2_latent_proj", h, x.width, bias) if latent else h
        shared = mlp(index, f"{name}.shared_experts", x, config.moe_shared_expert_intermediate_size)
        return Add()(h, shared)

    mixers: dict[str, Block] = {LINEAR: mamba, FULL: attention, "mlp": mlp, "moe": experts}

    def layer(index: int, name: str, x: Tensor) -> Tensor:
        h = net.rms_norm(f"{name}.norm", x, eps)
        return Add()(x, mixers[config.layer_types[index]](index, f"{name}.mixer", h))

    return stack(net, config, layer, lambda x: net.rms_norm("model.norm_f", x, eps))


# The published checkpoints call the model `backbone`.
_LAYOUT = TensorLayout(
    [(r"^backbone\.", "model."), (r"^model\.embeddings?\b", "model.embed_tokens")]
)

TEXT = TextModel(("nemotron_h",), NemotronHConfig, build, GGUF, layout=_LAYOUT)
