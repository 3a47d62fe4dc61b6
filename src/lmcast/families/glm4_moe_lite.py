"""GLM-4.7-Flash: latent attention, and routed experts beside a shared one."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from lmcast.errors import SourceError
from lmcast.families import gguf
from lmcast.families.layouts import TensorLayout, stack_of
from lmcast.families.model import TextModel
from lmcast.formats import Array, Stored
from lmcast.ir.ops import Add
from lmcast.ir.tensor import Tensor
from lmcast.nn.config import (
    ACTIVATIONS,
    WIDEST_HEAD,
    WIDEST_ROW,
    Activation,
    Config,
    Count,
    Size,
    Sizes,
)
from lmcast.nn.decoder import decoder, mlp_block
from lmcast.nn.experts import experts_block
from lmcast.nn.latent import LatentInputs, head_columns, latent_attention
from lmcast.nn.network import Network
from lmcast.nn.rope import yarn_gain
from lmcast.nn.routing import Routing
from lmcast.sources.tokenizer.classes import AutoTokenizerRule

# `transformers` gives the norms inside attention this epsilon, whatever the config says.
_INNER_EPS = 1e-6


class GlmConfig(Config):
    """The config of a GLM-4.7-Flash."""

    max_position_embeddings: Size = 202_752
    rms_norm_eps: float = Field(default=1e-5, ge=0)
    hidden_act: Activation = "silu"
    attention_bias: bool = False
    q_lora_rank: Size | None = 768
    kv_lora_rank: Count = 512
    qk_nope_head_dim: Count = 192
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 256
    rope_interleave: bool = True
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    moe_intermediate_size: Size = 1536
    n_routed_experts: Count = 64
    n_shared_experts: Count = 1
    num_experts_per_tok: Count = 4
    scoring_func: Literal["sigmoid"] = "sigmoid"
    n_group: Count = 1
    topk_group: Count = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 1.8
    num_nextn_predict_layers: int = Field(default=0, ge=0)  # draft heads; the first is used

    default_sizes: ClassVar[Sizes] = Sizes(154_880, 2048, 10_240, 47, 20)

    @property
    def routing(self) -> Routing:
        return Routing.grouped(self)

    @property
    def attention_scale(self) -> float:
        """The factor of attention's scores. A scaled RoPE may sharpen them."""
        rope = self.rope_parameters
        weight = rope.mscale_all_dim * (rope.rope_type != "default")
        gain = yarn_gain(rope.factor, weight)
        return gain**2 / math.sqrt(self.qk_nope_head_dim + self.qk_rope_head_dim)

    def has_experts(self, layer: int) -> bool:
        types = self.mlp_layer_types
        return types[layer] == "sparse" if types and layer < len(types) else layer > 0

    @property
    def has_draft_head(self) -> bool:
        return self.num_nextn_predict_layers > 0

    def heads(self, layer: int) -> tuple[int, int, int]:
        """Return the heads that RoPE rotates: a part of each query, and one key for all."""
        return self.num_attention_heads, 1, self.qk_rope_head_dim

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.mlp_layer_types and len(self.mlp_layer_types) != self.num_hidden_layers:
            raise ValueError("mlp_layer_types must list each of the num_hidden_layers")
        size = max(self.kv_lora_rank, self.qk_nope_head_dim) + self.qk_rope_head_dim
        if size > WIDEST_HEAD or self.num_attention_heads * max(size, self.v_head_dim) > WIDEST_ROW:
            raise ValueError(
                f"with kv_lora_rank, a head has {size} values; lmcast needs at most {WIDEST_HEAD}, "
                f"and at most {WIDEST_ROW} in all"
            )
        return self


def build(net: Network, config: GlmConfig) -> Tensor:
    heads, bias, activation = config.num_attention_heads, config.attention_bias, config.hidden_act
    plain, turned, rank = config.qk_nope_head_dim, config.qk_rope_head_dim, config.kv_lora_rank

    # RoPE here pairs value i with value i + half, so neighbouring pairs are pulled apart first.
    pairs = np.arange(turned).reshape(-1, 2).T.ravel() if config.rope_interleave else range(turned)

    def rotated(name: str, x: Tensor, count: int, start: int) -> Tensor:
        parts = head_columns(net, name, x, count, np.add(start, pairs))
        return net.rotate(parts.reshape(count, turned), config.rope_parameters)

    def queries(name: str, x: Tensor) -> Tensor:
        if config.q_lora_rank is None:
            return net.linear(f"{name}.q_proj", x, heads * (plain + turned))
        h = net.linear(f"{name}.q_a_proj", x, config.q_lora_rank, bias)
        h = net.rms_norm(f"{name}.q_a_layernorm", h, _INNER_EPS)
        return net.linear(f"{name}.q_b_proj", h, heads * (plain + turned))

    def attention(index: int, layer: str, x: Tensor) -> Tensor:
        name = f"{layer}.self_attn"
        q = queries(name, x)
        latent, key = net.fused_linear(f"{name}.kv_a_proj_with_mqa", x, rank, turned, bias=bias)
        inputs = LatentInputs(
            queries=q,
            plain_size=plain,
            rotated_queries=rotated("queries", q, heads, plain),
            latent=net.rms_norm(f"{name}.kv_a_layernorm", latent, _INNER_EPS),
            rotated_key=rotated("key", key, 1, 0),
        )
        h = latent_attention(net, index, name, inputs, config.v_head_dim, config.attention_scale)
        return net.linear(f"{name}.o_proj", h, x.width, bias)

    width, correction = config.moe_intermediate_size, "gate.e_score_correction_bias"
    routed = experts_block(net, config.routing, width, activation, correction=correction)

    def mlp(index: int, layer: str, x: Tensor) -> Tensor:
        if not config.has_experts(index):
            return mlp_block(net, config, activation)(index, layer, x)
        name, shared_width = f"{layer}.mlp.shared_experts", width * config.n_shared_experts
        shared = net.gated_mlp(name, x, shared_width, ACTIVATIONS[activation])
        return Add()(routed(index, layer, x), shared)

    return decoder(net, config, attention, mlp, may_draft=True)


# The modules of a draft layer that are not those of any layer. llama.cpp has its own name for one.
_DRAFT_MODULES = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "shared_head.norm": "norm",
    "shared_head_norm": "norm",
}


def _draft_name(config: GlmConfig, name: str) -> str:
    """Rename a tensor of the draft layers, which the checkpoint numbers after the others."""
    found = re.fullmatch(r"(?:model\.layers|blk)\.(\d+)\.(?:nextn\.)?(.+)\.(\w+)", name)
    index = int(found[1]) - config.num_hidden_layers if found else -1
    if not (found and 0 <= index < config.num_nextn_predict_layers):
        return name
    own = None if index else _DRAFT_MODULES.get(found[2])
    return f"mtp.{own or f'layers.{index}.{found[2]}'}.{found[3]}"


_JOINT = "kv_b_proj.weight"


@dataclass(frozen=True)
class _Layout(TensorLayout):
    """Cuts `kv_b_proj` into a key and a value matrix for each head."""

    def arranged(self, tensors: Mapping[str, Stored], config: Any) -> dict[str, Stored]:
        found = dict[str, Stored]()
        for name, tensor in tensors.items():
            found |= _by_head(name, tensor, config) if name.endswith(_JOINT) else {name: tensor}
        return super().arranged(found, config)

    def views(self, arrays: Mapping[str, Array], config: Any) -> dict[str, Array]:
        found = dict(arrays)
        for name in (name for name in arrays if name.endswith(_JOINT)):
            heads = found.pop(name).reshape(config.num_attention_heads, -1, config.kv_lora_rank)
            keys, values = np.split(heads, [config.qk_nope_head_dim], axis=1)
            found |= _named(name, keys.mT, values)
        return super().views(found, config)


def _named(joint: str, keys: Any, values: Any) -> dict[str, Any]:
    module = joint.removesuffix(_JOINT)
    return {f"{module}k_b_proj.weight": keys, f"{module}v_b_proj.weight": values}


def _by_head(name: str, joint: Stored, config: GlmConfig) -> dict[str, Stored]:
    """Return the stacks of the heads' matrices. The keys' are transposed, to apply to queries."""
    plain, size = config.qk_nope_head_dim, config.qk_nope_head_dim + config.v_head_dim
    if joint.shape != (shape := (config.num_attention_heads * size, config.kv_lora_rank)):
        raise SourceError(
            f"{name} has the shape {list(joint.shape)}, but the config calls for {list(shape)}"
        )
    starts = range(0, shape[0], size)
    keys = [joint.sliced(range(start, start + plain)).transposed() for start in starts]
    values = [joint.sliced(range(start + plain, start + size)) for start in starts]
    return _named(name, stack_of(keys), stack_of(values))


def _read_attention(keys: gguf.TextKeys, fields: gguf.Values) -> gguf.Values:
    if (rope := fields["rope_parameters"])["rope_type"] != "default":
        keys.fail("latent attention with a scaled RoPE is not supported")
    turned = keys.integer("rope.dimension_count")
    return {
        "rope_parameters": {"rope_type": "default", "rope_theta": rope["rope_theta"]},
        "num_key_value_heads": keys.heads,
        "head_dim": turned,
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": keys.integer("attention.key_length_mla") - turned,
        "q_lora_rank": keys.integer("attention.q_lora_rank", 0) or None,
    }


def _write_attention(config: GlmConfig, export: gguf.Export) -> gguf.Values:
    if config.rope_parameters.rope_type != "default":
        export.refuse("scales RoPE in another way")
    return {
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
        "attention.q_lora_rank": config.q_lora_rank or 0,
    }


def _read_layers(keys: gguf.TextKeys, fields: gguf.Values) -> gguf.Values:
    # Older files have no key for the scores, and llama.cpp knows this model by its vocabulary.
    usual = gguf.SIGMOID_GATING if fields["vocab_size"] == 154_880 else 0
    if keys.integer("expert_gating_func", usual) != gguf.SIGMOID_GATING:
        keys.fail("the experts' scores are not sigmoids, and only those of GLM-4.7-Flash are read")
    drafts, dense = (keys.integer(key, 0) for key in ("nextn_predict_layers", _DENSE_KEY))
    layers = range(keys.layers - drafts)
    return {
        "num_hidden_layers": len(layers),
        "num_nextn_predict_layers": drafts,
        "mlp_layer_types": ["dense" if layer < dense else "sparse" for layer in layers],
        "norm_topk_prob": bool(keys.integer("expert_weights_norm", False)),
    }


def _write_layers(config: GlmConfig, export: gguf.Export) -> gguf.Values:
    sparse = [config.has_experts(layer) for layer in range(config.num_hidden_layers)]
    if sparse != sorted(sparse):
        export.refuse("has dense layers only before those with experts")
    return {
        _DENSE_KEY: sparse.count(False),
        "expert_gating_func": gguf.SIGMOID_GATING,
        "expert_weights_norm": config.norm_topk_prob,
    }


_DENSE_KEY = "leading_dense_block_count"

GGUF = gguf.GgufMapping(
    "deepseek2",
    "glm4_moe_lite",
    keys=(
        gguf.Rule(_read_attention, _write_attention),
        gguf.Key("attention.kv_lora_rank", "kv_lora_rank"),
        gguf.Key("attention.value_length_mla", "v_head_dim"),
        gguf.Fixed("rope_interleave", True),
        gguf.Rule(_read_layers, _write_layers),
        gguf.Experts("n_routed_experts", width="moe_intermediate_size"),
        gguf.Key("expert_shared_count", "n_shared_experts"),
        gguf.Key("expert_group_count", "n_group", default=1),
        gguf.Key("expert_group_used_count", "topk_group", default=1),
        gguf.Key("expert_weights_scale", "routed_scaling_factor", float, default=1.0),
    ),
    names=gguf.layer_names(
        *(f"self_attn.{part}_proj=attn_{part}" for part in ("q_a", "q_b", "k_b", "v_b", "kv_b")),
        *(f"self_attn.{part}_layernorm=attn_{part}_norm" for part in ("q_a", "kv_a")),
        *(f"mlp.shared_experts.{part}_proj=ffn_{part}_shexp" for part in ("gate", "up", "down")),
        "self_attn.kv_a_proj_with_mqa=attn_kv_a_mqa",
        "mlp.gate.e_score_correction_bias=exp_probs_b.bias",
    )
    + gguf.expert_names("mlp.experts", "mlp.gate"),
)

TEXT = TextModel(
    ("glm4_moe_lite",),
    GlmConfig,
    build,
    GGUF,
    tokenizer=AutoTokenizerRule(is_forced=True),
    layout=_Layout(),
    draft_name=_draft_name,
)
