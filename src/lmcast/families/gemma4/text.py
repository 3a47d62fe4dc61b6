"""The text model of Gemma 4.

Its global layers have heads of their own shape, and may use their keys as values. The small models
also give each layer an embedding of its own. Their last layers have no KV cache, and read that of
the last earlier layer of their type. In 26B-A4B, each MLP has a mixture of experts beside it.
"""

from functools import partial
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from lmcast.families import gguf
from lmcast.families.gemma3 import text as gemma3
from lmcast.families.gemma4 import ollama
from lmcast.families.gguf.rope import FACTORS, INFINITE_FACTOR, stored_factors
from lmcast.families.model import TextModel
from lmcast.ir.experts import Pick
from lmcast.ir.ops import Add, Mul, RmsNorm, Scale
from lmcast.ir.tensor import Columns, Tensor
from lmcast.nn.config import (
    ACTIVATIONS,
    FULL,
    SLIDING,
    WIDEST_ROW,
    AttentionType,
    Count,
    Fields,
    Size,
)
from lmcast.nn.decoder import sandwich_layer, stack
from lmcast.nn.experts import gated_by, route, run_experts
from lmcast.nn.network import Cache, Network
from lmcast.nn.routing import Routing
from lmcast.sources.gguf.vocabulary import Style, TokenizerQuirks
from lmcast.sources.rope import partial_rotation

_DEFAULT_ROPE = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}


class LayerHeads(Fields):
    """The shape of one layer's heads, where it differs from that of the others."""

    model_config = ConfigDict(extra="forbid")

    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4Config(gemma3.GemmaConfig):
    """The config of a Gemma 4 text model."""

    vocab_size: Size = 262_144
    num_hidden_layers: Count = 30
    sliding_window: Size | None = 512
    attention_k_eq_v: bool = False
    global_head_dim: Count | None = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[int, LayerHeads] | None = None  # the newer form of those two fields
    num_kv_shared_layers: int = Field(default=0, ge=0)
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: Size = 262_144
    hidden_size_per_layer_input: int | None = Field(default=256, ge=0)
    pad_token_id: int = Field(default=0, ge=0)
    use_bidirectional_attention: Literal["vision"] | None = None
    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Size | None = None

    @property
    def routing(self) -> Routing | None:
        if not self.enable_moe_block:
            return None
        if not self.moe_intermediate_size:
            raise ValueError("moe_intermediate_size is missing, which a mixture of experts needs")
        return Routing.of(self, "num_experts", "top_k_experts")

    @property
    def has_bidirectional_images(self) -> bool:
        return self.use_bidirectional_attention == "vision"

    @property
    def filler_token(self) -> int:
        return self.pad_token_id

    def layer_type(self, layer: int) -> AttentionType:
        return FULL if layer == self.num_hidden_layers - 1 else super().layer_type(layer)

    def heads(self, layer: int) -> tuple[int, int, int]:
        heads, kv_heads, size = super().heads(layer)
        if self.per_layer_config is not None:
            layer_heads = self.per_layer_config.get(layer, LayerHeads())
            return heads, layer_heads.num_key_value_heads or kv_heads, layer_heads.head_dim or size
        if self.window(layer):
            return heads, kv_heads, size
        global_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return heads, global_heads or kv_heads, self.global_head_dim or size

    def shares_cache(self, layer: int) -> bool:
        """Return whether a layer reads an earlier layer's KV cache, and has none of its own."""
        return layer >= self.num_hidden_layers - self.num_kv_shared_layers

    def mlp_width(self, layer: int) -> int:
        is_doubled = self.use_double_wide_mlp and self.shares_cache(layer)
        return self.intermediate_size * (2 if is_doubled else 1)

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return super().normalise({"rope_parameters": _DEFAULT_ROPE, **fields})

    @model_validator(mode="after")
    def _check_sharing(self) -> Self:
        layers = range(self.num_hidden_layers)
        cached = {self.layer_type(i): self.heads(i) for i in layers if not self.shares_cache(i)}
        if any(
            cached.get(self.layer_type(i)) != self.heads(i) for i in layers if self.shares_cache(i)
        ):
            raise ValueError(
                "num_kv_shared_layers leaves a layer with no earlier cache of its kind"
            )
        width = len(layers) * (self.hidden_size_per_layer_input or 0)
        if width > WIDEST_ROW:
            raise ValueError(f"the per-layer embeddings are wider than {WIDEST_ROW} values in all")
        if width and self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("vocab_size_per_layer_input is smaller than vocab_size")
        if self.pad_token_id >= self.vocab_size:
            raise ValueError("pad_token_id is not in the vocabulary")
        return self


def build(net: Network, config: Gemma4Config) -> Tensor:
    eps, bias = config.rms_norm_eps, config.attention_bias
    activation = ACTIVATIONS[config.hidden_activation]
    caches: dict[AttentionType, Cache] = {}

    def norm(name: str, x: Tensor) -> Tensor:
        return net.rms_norm(name, x, eps)

    def attention(index: int, layer: str, x: Tensor) -> Tensor:
        name = f"{layer}.self_attn"
        (heads, kv_heads, size), kind = config.heads(index), config.layer_type(index)
        rope, window = config.rope(index), config.window(index)
        q = net.rotate(
            norm(f"{name}.q_norm", net.heads(f"{name}.q_proj", x, heads, size, bias)), rope
        )
        if config.shares_cache(index):
            net.weights.ignore(f"{name}.k_", f"{name}.v_")
        else:
            k = v = net.heads(f"{name}.k_proj", x, kv_heads, size, bias)
            if window or not config.attention_k_eq_v:
                v = net.heads(f"{name}.v_proj", x, kv_heads, size, bias)
            k = net.rotate(norm(f"{name}.k_norm", k), rope)
            v = net.unweighted_rms_norm(f"{name}.v_norm", v, eps)
            caches[kind] = net.cache(f"layer.{index}", k, v, window, bidirectional=bool(window))
        return net.linear(f"{name}.o_proj", net.attend(q, caches[kind], scale=1.0), x.width, bias)

    def mlp(index: int, layer: str, x: Tensor) -> Tensor:
        h = net.gated_mlp(f"{layer}.mlp", x, config.mlp_width(index), activation)
        return norm(f"{layer}.post_feedforward_layernorm_1", h) if config.routing else h

    experts = partial(_experts, net, config) if config.routing else None
    blocks, embeddings = sandwich_layer(norm, attention, mlp, experts), list[Tensor]()

    def layer(index: int, name: str, x: Tensor) -> Tensor:
        embeddings.extend(_per_layer_embeddings(net, config, x) if index == 0 else ())
        x = blocks(index, name, x)
        if embeddings:
            gate = activation(
                net.linear(f"{name}.per_layer_input_gate", x, embeddings[index].width)
            )
            h = net.linear(f"{name}.per_layer_projection", Mul()(gate, embeddings[index]), x.width)
            x = Add()(x, norm(f"{name}.post_per_layer_input_norm", h))
        return Mul()(x, net.weights.spread(f"{name}.layer_scalar", x.width))

    scale, cap = config.hidden_size**0.5, config.final_logit_softcapping
    return stack(net, config, layer, lambda x: norm("model.norm", x), scale, cap)


def _experts(net: Network, config: Gemma4Config, index: int, layer: str, x: Tensor) -> Tensor:
    """Return the result of a layer's experts. They and their router each have their own norm."""
    routing, width, eps = config.routing, config.moe_intermediate_size, config.rms_norm_eps
    assert routing and width
    name, factor = f"{layer}.router.scale", x.width**-0.5
    scale = net.weights.changed(name, x.width, lambda w: w * factor, lambda w: w / factor)
    choice = route(net, f"{layer}.router.proj", RmsNorm(eps)(x, scale), routing)
    factors = net.weights.take(f"{layer}.router.per_expert_scale", routing.count)
    choice = choice._replace(weights=Mul()(choice.weights, Pick()(factors, choice.experts)))
    h = net.rms_norm(f"{layer}.pre_feedforward_layernorm_2", x, eps)
    gating = gated_by(ACTIVATIONS[config.hidden_activation])
    h = run_experts(net, f"{layer}.experts", h, choice, width, gating)
    return net.rms_norm(f"{layer}.post_feedforward_layernorm_2", h, eps)


def _per_layer_embeddings(net: Network, config: Gemma4Config, x: Tensor) -> list[Tensor]:
    """Return each layer's embedding: a blend of a table's row and a projection of the main one."""
    layers, size = config.num_hidden_layers, config.hidden_size_per_layer_input
    if not size:
        return []
    width, vocabulary = layers * size, config.vocab_size_per_layer_input
    table = net.weights.take("model.embed_tokens_per_layer.weight", vocabulary, width)
    h = Scale(x.width**-0.5)(net.linear("model.per_layer_model_projection", x, width))
    h = net.rms_norm(
        "model.per_layer_projection_norm", h.reshape(layers, size), config.rms_norm_eps
    )
    blend = Scale(0.5**0.5)(Add()(h.reshape(width), net.embed(table, size**0.5)))
    return [Columns(index * size, size)(blend) for index in range(layers)]


_ROPE = gguf.Rope(has_factors=True)


def _read_rope(keys: gguf.TextKeys, fields: gguf.Values) -> gguf.Values:
    """Recognise the proportional RoPE, which GGUF stores as factors of 1 and then infinite ones."""
    stored, factors = _ROPE.read(keys, fields)["rope_parameters"], stored_factors(keys, FACTORS)
    rotating = factors.count(1)
    is_unscaled = stored.get("short_factor") == factors and stored.get("attention_factor") == 1
    rotated = keys.integer("rope.dimension_count", keys.head_size)
    covers_head = 2 * len(factors) == keys.head_size == rotated
    rest_stand_still = all(factor >= INFINITE_FACTOR / 2 for factor in factors[rotating:])
    if not (rotating and is_unscaled and covers_head and rest_stand_still):
        keys.fail("the global layers' RoPE is not of the proportional kind")
    rope = {"rope_type": "proportional", "rope_theta": stored["rope_theta"]}
    return {"rope_parameters": rope | partial_rotation(2 * rotating, keys.head_size)}


def _write_rope(config: Gemma4Config, export: gguf.Export) -> gguf.Values:
    if config.rope_parameters.rope_type != "proportional" or config.rope_parameters.factor != 1:
        export.refuse("has only the proportional RoPE on its global layers")
    return _ROPE.write(config, export)


def _read_layers(keys: gguf.TextKeys, fields: gguf.Values) -> gguf.Values:
    types = fields["layer_types"]
    if types[-1] != FULL:
        keys.fail("the last layer slides, which Gemma 4's never does")
    kv_heads = dict(zip(types, keys.by_layer("attention.head_count_kv", keys.heads), strict=True))
    embedding_width = keys.integer("embedding_length_per_layer_input", 0)
    return {
        "head_dim": keys.integer("attention.key_length_swa"),
        "global_head_dim": keys.head_size,
        "num_key_value_heads": kv_heads.get(SLIDING, fields["num_key_value_heads"]),
        "num_global_key_value_heads": kv_heads.get(FULL),
        "attention_k_eq_v": f"blk.{types.index(FULL)}.attn_v.weight" not in keys.file.tensors,
        "use_double_wide_mlp": len(set(keys.by_layer("feed_forward_length"))) > 1,
        "enable_moe_block": keys.any_layer_has("ffn_gate_inp.weight"),
        "hidden_size_per_layer_input": embedding_width,
        "vocab_size_per_layer_input": fields["vocab_size"],
        "pad_token_id": keys.file.get("tokenizer.ggml.padding_token_id", int, 0),
        # No key holds this. The published models have it if they have no per-layer embeddings.
        "use_bidirectional_attention": None if embedding_width else "vision",
    }


def _write_layers(config: Gemma4Config, export: gguf.Export) -> gguf.Values:
    layers = range(config.num_hidden_layers)
    head_sizes = {(config.layer_type(i), config.heads(i)[2]) for i in layers}
    if sorted(kind for kind, _ in head_sizes) != [FULL, SLIDING]:
        export.refuse("has sliding layers with one head size, and global layers with one")
    cached = [config.layer_type(i) for i in layers if not config.shares_cache(i)]
    if config.num_kv_shared_layers and cached[-2:] != [SLIDING, FULL]:
        export.refuse("shares only the caches of a sliding layer and of the global one after it")
    export.padding_token = config.pad_token_id
    lengths = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return {f"{key}_swa": dict(head_sizes)[SLIDING] for key in lengths} | {
        "attention.head_count_kv": [config.heads(i)[1] for i in layers],
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input or 0,
        "feed_forward_length": [config.mlp_width(i) for i in layers],
    }


_NAMES = gguf.layer_names(
    "per_layer_input_gate=inp_gate per_layer_projection=proj post_per_layer_input_norm=post_norm",
    "layer_scalar=layer_output_scale.weight pre_feedforward_layernorm_2=pre_ffw_norm_2",
    "post_feedforward_layernorm_1=post_ffw_norm_1 post_feedforward_layernorm_2=post_ffw_norm_2",
    "router.scale=ffn_gate_inp.scale router.per_expert_scale=ffn_down_exps.scale",
) + gguf.names(
    "model.embed_tokens_per_layer=per_layer_token_embd",
    "model.per_layer_model_projection=per_layer_model_proj",
    "model.per_layer_projection_norm=per_layer_proj_norm",
)

GGUF = gguf.GgufMapping(
    "gemma4",
    "gemma4_text",
    keys=(
        *gemma3.GEMMA_KEYS,
        gguf.Key("attention.shared_kv_layers", "num_kv_shared_layers", default=0),
        gguf.Rule(_read_layers, _write_layers),
        gguf.Experts("num_experts", "top_k_experts", "moe_intermediate_size"),
    ),
    names=gemma3.GEMMA_NAMES + _NAMES + gguf.expert_names("experts", "router.proj"),
    rope=gguf.Rule(_read_rope, _write_rope),
    activation=gemma3.GEMMA_ACTIVATION,
    correct=ollama.correct,
    tokenizer=TokenizerQuirks(byte_fallback_style=Style.BYTE_FALLBACK),
)

TEXT = TextModel(("gemma4_text",), Gemma4Config, build, GGUF)
