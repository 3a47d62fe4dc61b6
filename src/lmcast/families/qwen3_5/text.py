"""The text model of Qwen3.5: Gated DeltaNets, with gated attention in every fourth layer."""

from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import model_validator

from lmcast.families.layouts import TensorLayout
from lmcast.families.model import TextModel
from lmcast.families.qwen3_5.files import GGUF
from lmcast.ir.experts import Sigmoid
from lmcast.ir.ops import Add, Mul, Reorder
from lmcast.ir.tensor import Tensor
from lmcast.nn.config import FULL, Config, Count, Size, Sizes
from lmcast.nn.decoder import Block, mlp_block, self_attention, stack
from lmcast.nn.layers import vector
from lmcast.nn.network import Network
from lmcast.nn.recurrent import ScanSizes, gated_delta_net
from lmcast.sources.tokenizer.classes import AutoTokenizerRule


class Qwen35Config(Config):
    """The config of a Qwen3.5's text model."""

    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Size = 32_768
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: bool = False
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish"] = "silu"  # of the Gated DeltaNets
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Count = 4
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    mtp_num_hidden_layers: int = 0

    partial_rope: ClassVar[bool] = True
    default_sizes: ClassVar[Sizes] = Sizes(248_320, 4096, 12_288, 32, 16)

    @property
    def scan_sizes(self) -> ScanSizes:
        return ScanSizes(
            self.linear_num_value_heads,
            self.linear_value_head_dim,
            self.linear_num_key_heads,
            self.linear_key_head_dim,
            self.linear_conv_kernel_dim,
        )

    @property
    def has_draft_head(self) -> bool:
        return self.mtp_num_hidden_layers > 0

    def has_attention(self, layer: int) -> bool:
        """Return whether a layer has attention, as the draft head's does, or a Gated DeltaNet."""
        if layer == self.num_hidden_layers:
            return True
        if self.layer_types is not None:
            return self.layer_types[layer] == FULL
        return (layer + 1) % self.full_attention_interval == 0

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return super().normalise({"partial_rotary_factor": 0.25} | fields)

    @model_validator(mode="after")
    def _check_scan(self) -> Self:
        _ = self.scan_sizes  # which checks its own fields
        return self


def build(net: Network, config: Qwen35Config) -> Tensor:
    return build_with(net, config, mlp_block(net, config, config.hidden_act))


def build_with(net: Network, config: Qwen35Config, mlp: Block) -> Tensor:
    """Build a Qwen3.5 whose layers have this block after their attention or Gated DeltaNet."""

    def norm(name: str, x: Tensor) -> Tensor:
        return net.rms_norm(name, x, config.rms_norm_eps, offset=1)

    def attention(index: int, name: str, x: Tensor) -> Tensor:
        (count, kv_heads, size), bias = config.heads(index), config.attention_bias
        # Each head's query is followed by the gate of its result.
        both = net.linear(f"{name}.q_proj", x, 2 * count * size, bias)
        columns = np.arange(both.width).reshape(count, 2, size)
        q, gate = (
            Reorder()(both, net.addresses.once(vector(part, columns[:, half].ravel()).op))
            for half, part in enumerate(("query_columns", "gate_columns"))
        )
        k, v = (net.heads(f"{name}.{part}_proj", x, kv_heads, size, bias) for part in "kv")
        q, k = norm(f"{name}.q_norm", q.reshape(count, size)), norm(f"{name}.k_norm", k)
        h = Mul()(self_attention(net, config, index, q, k, v), Sigmoid()(gate))
        return net.linear(f"{name}.o_proj", h, x.width, bias)

    def layer(index: int, name: str, x: Tensor) -> Tensor:
        h = norm(f"{name}.input_layernorm", x)
        if config.has_attention(index):
            h = attention(index, f"{name}.self_attn", h)
        else:
            h = gated_delta_net(
                net, f"{name}.linear_attn", h, config.scan_sizes, config.rms_norm_eps
            )
        x = Add()(x, h)
        return Add()(x, mlp(index, name, norm(f"{name}.post_attention_layernorm", x)))

    return stack(net, config, layer, lambda x: norm("model.norm", x), draft_norm=norm)


# A text model that was saved on its own may still have the names that it had beside its tower.
_LAYOUT = TensorLayout([(r"^model\.language_model\.", "model."), (r"^model\.(?=mtp\.)", "")])

TEXT = TextModel(
    ("qwen3_5_text",),
    Qwen35Config,
    build,
    GGUF,
    tokenizer=AutoTokenizerRule("Qwen3_5Tokenizer"),
    layout=_LAYOUT,
)
