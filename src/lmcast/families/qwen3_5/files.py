"""How GGUF stores a Qwen3.5.

In a checkpoint, the value heads that share a key are neighbours. llama.cpp repeats the whole list
of keys instead, so its files have each key's first value head, then each key's second, and so on.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from lmcast.families import gguf
from lmcast.families.gguf import recurrent
from lmcast.families.gguf.variants import cut
from lmcast.formats import Array, Stored
from lmcast.nn.config import FULL, LINEAR
from lmcast.nn.recurrent import LENGTH_EPS
from lmcast.sources.gguf.file import File

_SCAN = recurrent.Scan(
    heads="linear_num_value_heads",
    value_size="linear_value_head_dim",
    key_heads="linear_num_key_heads",
    key_size="linear_key_head_dim",
    taps="linear_conv_kernel_dim",
)


def _read_layers(keys: gguf.TextKeys, fields: gguf.Values) -> gguf.Values:
    """Tell the layers' types by their tensors, since older files can only state a period."""
    layers = range(fields["num_hidden_layers"])
    return {"layer_types": [LINEAR if keys.layer_has(i, "ssm_") else FULL for i in layers]}


def _write_layers(config: Any, export: gguf.Export) -> gguf.Values:
    if config.linear_key_head_dim != config.linear_value_head_dim:
        export.refuse("has only keys and values of one size in its recurrent layers")
    if config.rms_norm_eps != LENGTH_EPS:
        export.differences.append("takes rms_norm_eps to normalise the recurrent layers' keys")
    attends = [config.has_attention(layer) for layer in range(config.num_hidden_layers)]
    recurrent.require_both_kinds(not all(attends), any(attends), export)
    return {
        "attention.recurrent_layers": [not each for each in attends],
        "full_attention_interval": attends.index(True) + 1,
    }


def _value_heads(
    pattern: str, pick: Callable[[Stored, Array], Stored], axis: int
) -> gguf.Transform:
    """Return the transform of tensors that have all the heads' values at the end of an axis.

    An axis that is shorter than that has one number for each head.
    """

    def transposed(tensor: Stored, heads: int, size: int, first: int) -> Stored:
        if len(tensor.shape) <= axis or first <= 0 or heads % first:
            return tensor  # building the model refuses it, with a better message
        length = tensor.shape[axis]
        if (start := length - (heads if length == heads else heads * size)) < 0:
            return tensor
        values = np.arange(start, length).reshape(first, heads // first, -1).swapaxes(0, 1)
        return pick(tensor, np.concatenate([np.arange(start), values.ravel()]))

    def read(tensor: Stored, fields: gguf.Values) -> Stored:
        heads, key_heads = fields[_SCAN.heads], max(1, fields[_SCAN.key_heads])
        return transposed(tensor, heads, fields[_SCAN.value_size], heads // key_heads)

    def write(tensor: Stored, config: Any) -> Stored:
        sizes = config.scan_sizes
        return transposed(tensor, sizes.heads, sizes.value_size, sizes.key_heads)

    return gguf.Transform(pattern, read, write)


def _correct(file: File) -> File:
    """Cut apart what newer converters store as one matrix, and mend a name of Ollama's."""
    file = file.renamed({r"\.ssm_dt$": ".ssm_dt.bias"})
    keys, tensors = gguf.TextKeys(file), dict(file.tensors)
    # For each such matrix: its two parts, and the rows of the second.
    fusions = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate", keys.integer("ssm.inner_size")),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", keys.integer("ssm.time_step_rank")),
    }
    for name in file.tensors:
        match name.split("."):
            case ["blk", layer, module, kind] if module in fusions:
                *parts, rows = fusions[module]
                first, second = (f"blk.{layer}.{part}.{kind}" for part in parts)
                tensors |= cut(file, name, first, {second: rows})
                del tensors[name]
    return replace(file, tensors=tensors)


GGUF = gguf.GgufMapping(
    "qwen35",
    "qwen3_5_text",
    keys=(gguf.Rule(_read_layers, _write_layers), _SCAN),
    names=gguf.names(
        "in_proj_qkv=attn_qkv in_proj_z=attn_gate in_proj_a=ssm_alpha in_proj_b=ssm_beta",
        "conv1d=ssm_conv1d dt_bias=ssm_dt.bias A_log=ssm_a norm=ssm_norm out_proj=ssm_out",
    ).within("model.layers.#.linear_attn.", "blk.#.")
    + gguf.layer_names("post_attention_layernorm=post_attention_norm")
    + gguf.names(
        "fc=eh_proj pre_fc_norm_embedding=enorm pre_fc_norm_hidden=hnorm norm=shared_head_norm"
    ).within("mtp.", "blk.#.nextn."),
    transforms=(
        gguf.norm_offset(r"(?<!ssm_)norm\.weight$"),
        recurrent.DECAY_RATES,
        recurrent.CONVOLUTION,
        _value_heads(r"\.(attn_(qkv|gate)|ssm_(a|alpha|beta|dt|conv1d))\b", Stored.picked, axis=0),
        _value_heads(r"\.ssm_out\.weight$", Stored.permuted, axis=1),
    ),
    rope=gguf.Rope(mrope_section=(11, 11, 10)),
    correct=_correct,
    draft_layers="mtp_num_hidden_layers",
)
