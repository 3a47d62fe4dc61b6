"""The names of tensors in `transformers` and in GGUF, by architecture and by tower."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

_LAYER = re.compile(r"(?<=layers\.)\d+|(?<=blk\.)\d+")


@dataclass(frozen=True)
class Names:
    """Pairs of tensors or of modules, with # for a layer's number. A name's first pair counts."""

    pairs: tuple[tuple[str, str], ...]

    def __add__(self, other: "Names") -> "Names":
        return Names(self.pairs + other.pairs)

    def within(self, *prefixes: str) -> "Names":
        return Names(tuple((prefixes[0] + a, prefixes[1] + b) for a, b in self.pairs))

    def to_gguf(self, name: str) -> str | None:
        return _translate(name, self._tables[0])

    def from_gguf(self, name: str) -> str | None:
        return _translate(name, self._tables[1])

    @cached_property
    def _tables(self) -> tuple[dict[str, str], dict[str, str]]:
        return dict(self.pairs[::-1]), {b: a for a, b in self.pairs[::-1]}


def _translate(name: str, table: dict[str, str]) -> str | None:
    layer, pattern = _LAYER.search(name), _LAYER.sub("#", name)
    module, dot, last = pattern.rpartition(".")
    found = table.get(pattern) or (table[module] + dot + last if module in table else None)
    return found.replace("#", layer[0]) if found and layer else found


def _names(*words: str) -> Names:
    """Each word is `ours=theirs`."""
    pairs: Iterable[list[str]] = (word.split("=") for line in words for word in line.split())
    return Names(tuple((ours, theirs) for ours, theirs in pairs))


def _layers(*words: str) -> Names:
    return _names(*words).within("model.layers.#.", "blk.#.")


_QKV = "self_attn.q_proj=attn_q self_attn.k_proj=attn_k self_attn.v_proj=attn_v"
_QK_NORMS = "self_attn.q_norm=attn_q_norm self_attn.k_norm=attn_k_norm"
_MLP = "mlp.gate_proj=ffn_gate mlp.up_proj=ffn_up mlp.down_proj=ffn_down"
_PLAIN_MLP = "mlp.fc1=ffn_up mlp.fc2=ffn_down"
_NORMS = "input_layernorm=attn_norm post_attention_layernorm=ffn_norm"

_LLAMA = _names("model.embed_tokens=token_embd model.norm=output_norm lm_head=output") + _layers(
    _QKV, "self_attn.o_proj=attn_output", _QK_NORMS, _MLP, _NORMS
)
_GEMMA = _layers(
    "post_attention_layernorm=post_attention_norm pre_feedforward_layernorm=ffn_norm",
    "post_feedforward_layernorm=post_ffw_norm per_layer_input_gate=inp_gate",
    "per_layer_projection=proj post_per_layer_input_norm=post_norm",
    "layer_scalar=layer_output_scale.weight",
) + _names(
    "model.embed_tokens_per_layer=per_layer_token_embd",
    "model.per_layer_model_projection=per_layer_model_proj",
    "model.per_layer_projection_norm=per_layer_proj_norm",
)
_LFM2 = _names("model.embedding_norm=token_embd_norm model.embedding_norm=output_norm") + _layers(
    "operator_norm=attn_norm ffn_norm=ffn_norm self_attn.out_proj=attn_output",
    "self_attn.q_layernorm=attn_q_norm self_attn.k_layernorm=attn_k_norm",
    "feed_forward.w1=ffn_gate feed_forward.w3=ffn_up feed_forward.w2=ffn_down",
    *(f"conv.{part}=shortconv.{part}" for part in ("conv", "in_proj", "out_proj")),
)
_CROSS = _layers(
    *(f"cross_attn.{part}_proj=cross_attn_{part}_proj" for part in "qkvo"),
    *(f"cross_attn.{part}_norm=cross_attn_{part}_norm" for part in "qk"),
    *(f"cross_attn_{part}_gate=cross_attn_{part}_gate" for part in ("attn", "mlp")),
)

TEXT = {
    "gemma3": _GEMMA + _LLAMA,
    "gemma4": _GEMMA + _LLAMA,
    "lfm2": _LFM2 + _LLAMA,
    "llama": _LLAMA,
    "mllama": _CROSS + _LLAMA,
    "phi3": _layers("self_attn.qkv_proj=attn_qkv mlp.gate_up_proj=ffn_up") + _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
}

_SIGLIP = _names(
    "embeddings.patch_embedding=patch_embd embeddings.position_embedding=position_embd",
    "post_layernorm=post_ln",
) + _names(_QKV, "self_attn.out_proj=attn_out layer_norm1=ln1 layer_norm2=ln2", _PLAIN_MLP).within(
    "encoder.layers.#.", "blk.#."
)

_CLIPPED = _names(_QKV, "self_attn.o_proj=attn_out", _MLP)
_GEMMA_LAYER = (
    Names(tuple((f"{ours}.linear.weight", f"{theirs}.weight") for ours, theirs in _CLIPPED.pairs))
    + _CLIPPED
    + _names(
        "input_layernorm=ln1 post_attention_layernorm=attn_post_norm",
        "pre_feedforward_layernorm=ln2 post_feedforward_layernorm=ffn_post_norm",
        _QK_NORMS,
    )
)
_GEMMA_TOWER = _GEMMA_LAYER.within("encoder.layers.#.", "blk.#.") + _names(
    "patch_embedder.input_proj=patch_embd std_bias=std_bias std_scale=std_scale",
    "patch_embedder.position_embedding_table=position_embd.weight",
)

# Ollama's own converter gives the first of each spelling, and its older projector files the second.
_MLLAMA_LAYER = _names(
    "self_attn.o_proj=attn_output self_attn.o_proj=attn_out gate_attn=attn_gate gate_ffn=ffn_gate",
    _NORMS,
    "input_layernorm=ln1 post_attention_layernorm=ln2",
    _QKV,
    _PLAIN_MLP,
)
_MLLAMA_TOWER = (
    _MLLAMA_LAYER.within("transformer.layers.#.", "blk.#.")
    + _MLLAMA_LAYER.within("global_transformer.layers.#.", "global.blk.#.")
    + _names(
        "patch_embedding=patch_embd class_embedding=class_embd",
        "layernorm_pre=pre_ln layernorm_post=post_ln",
        "gated_positional_embedding.embedding=position_embd.weight",
        "gated_positional_embedding.tile_embedding.weight=tile_position_embd.weight",
        "gated_positional_embedding.gate=tile_position_embd.gate",
        *(
            f"{when}_tile_positional_embedding.{ours}={when}_tile_position_embd.{theirs}"
            for when in ("pre", "post")
            for ours, theirs in (("embedding.weight", "weight"), ("gate", "gate"))
        ),
    )
)

TOWERS = {
    "gemma4v": _GEMMA_TOWER.within("vision_tower.", "v.")
    + _names("embed_vision.embedding_projection=mm.input_projection"),
    "idefics3": _SIGLIP.within("vision_model.", "v.")
    + _names("connector.modality_projection.proj=mm.model.fc"),
    "lfm2": _SIGLIP.within("vision_tower.", "v.")
    + _names("layer_norm=input_norm linear_1=1 linear_2=2").within("multi_modal_projector.", "mm."),
    "mllama": _MLLAMA_TOWER.within("vision_model.", "v.") + _names("multi_modal_projector=mm.0"),
}
