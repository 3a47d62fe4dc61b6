"""How GGUF stores a Granite 4."""

from dataclasses import replace
from typing import Any

from lmcast.families import gguf, granite, granite_moe
from lmcast.families.gguf import recurrent
from lmcast.families.gguf.transforms import interleaved
from lmcast.nn.config import FULL, LINEAR
from lmcast.sources.gguf.file import File

_ROPE = gguf.Rope(has_factors=True)
_SCAN = recurrent.Scan(
    "mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_d_state", "mamba_d_conv"
)


def _read_rope(keys: gguf.TextKeys, fields: gguf.Values) -> gguf.Values:
    if not keys.integer(granite.ROPE_SWITCH_KEY, True):
        return {"position_embedding_type": "nope"}
    return {"position_embedding_type": "rope"} | _ROPE.read(keys, fields)


def _write_rope(config: Any, export: gguf.Export) -> gguf.Values:
    return {granite.ROPE_SWITCH_KEY: config.has_rope(0)} | _ROPE.write(config, export)


def _read_layers(keys: gguf.TextKeys, fields: gguf.Values) -> gguf.Values:
    types = [LINEAR if keys.layer_has(layer, "ssm_") else FULL for layer in range(keys.layers)]
    return {
        "layer_types": types,
        "mamba_expand": keys.integer("ssm.inner_size") // max(1, keys.width),
        "shared_intermediate_size": keys.integer(gguf.SHARED_WIDTH_KEY, 0)
        or fields["intermediate_size"],
    }


def _write_layers(config: Any, export: gguf.Export) -> gguf.Values:
    if config.mamba_expand != 2:
        export.refuse(f"always has mamba_expand = 2, and not {config.mamba_expand}")
    attends = [config.has_attention(layer) for layer in range(config.num_hidden_layers)]
    recurrent.require_both_kinds(config.has_mamba, any(attends), export)
    return {"attention.head_count_kv": [config.heads(0)[1] * each for each in attends]}


def _write_widths(config: Any, export: gguf.Export) -> gguf.Values:
    shared = config.shared_intermediate_size
    width = config.intermediate_size if config.routing else shared
    return {"feed_forward_length": width, gguf.SHARED_WIDTH_KEY: shared}


_WIDTHS = gguf.Rule(write=_write_widths)


def _with_true_heads(file: File) -> File:
    """Put right the converter's mistakes about attention.

    It drops `head_dim`. And it takes a layer of the type `full_attention` for Mamba-2, so that it
    gives it no KV heads and does not permute its Q and K.
    """
    keys, prefix = gguf.TextKeys(file), f"{file.architecture}.attention"
    if not (layers := [i for i in range(keys.layers) if keys.layer_has(i, "attn_k.")]):
        return file
    queries, kv = (file.shape(f"blk.{layers[0]}.attn_{part}.weight")[0] for part in "qk")
    size = max(1, queries // keys.heads)
    file = file.amended({f"{prefix}.key_length": size}, {})
    if any(keys.by_layer("attention.head_count_kv", keys.heads)):
        return file
    if len(layers) == keys.layers:
        keys.fail(
            "every layer is marked as Mamba-2 and none is, so the file cannot say whether the "
            "model has RoPE; convert it again with `attention` in its layer_types"
        )
    tensors = {
        name: interleaved(tensor, size) if gguf.INTERLEAVED_ROPE.applies_to(name) else tensor
        for name, tensor in file.tensors.items()
    }
    return replace(file, tensors=tensors).amended({}, {f"{prefix}.head_count_kv": kv // size})


def _for_export(config: Any) -> gguf.GgufMapping:
    """Return the mapping for a model. One that has RoPE and no Mamba-2 is an older Granite."""
    older = granite_moe.GGUF if config.routing else granite.GGUF
    mapping = GGUF
    if config.has_rope(0) and not config.has_mamba:
        mapping = replace(older, keys=(*older.keys, _WIDTHS))
    return replace(mapping, names=older.names + GGUF.names)


GGUF: gguf.GgufMapping = gguf.GgufMapping(
    "granitehybrid",
    "granitemoehybrid",
    keys=(
        *granite.FACTOR_KEYS,
        gguf.Experts(),
        gguf.Rule(_read_layers, _write_layers),
        _WIDTHS,
        _SCAN,
        recurrent.MambaSettings(bias="mamba_proj_bias", conv_bias="mamba_conv_bias"),
    ),
    # GGUF calls the shared MLP a shared expert if there are other experts, and else a plain MLP.
    names=gguf.layer_names(*(f"shared_mlp.{p}_proj=ffn_{p}" for p in ("gate", "up", "down")))
    + granite_moe.GGUF.names
    + recurrent.mamba_names("mamba"),
    transforms=(gguf.INTERLEAVED_ROPE, *recurrent.MAMBA_TRANSFORMS),
    rope=gguf.Rule(_read_rope, _write_rope),
    has_biases=True,
    correct=_with_true_heads,
    for_export=_for_export,
)
