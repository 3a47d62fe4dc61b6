"""How GGUF stores the sizes and the tensors of recurrent layers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lmcast.families.gguf.keys import Export, TextKeys, Values
from lmcast.families.gguf.rules import Fixed
from lmcast.families.gguf.tensor_names import Names, names
from lmcast.families.gguf.transforms import Transform
from lmcast.formats import Array, Stored
from lmcast.nn.recurrent import NO_LIMITS, ScanSizes


@dataclass(frozen=True)
class Scan:
    """A rule for a config's `scan_sizes`. Its fields name the config's field for each size."""

    heads: str
    value_size: str
    key_heads: str
    key_size: str
    taps: str

    def read(self, keys: TextKeys, fields: Values) -> Values:
        heads, values = keys.integer("ssm.time_step_rank"), keys.integer("ssm.inner_size")
        if heads <= 0 or values % heads:
            keys.fail(f"ssm.inner_size, {values}, cannot be divided among {heads} heads")
        return {
            self.heads: heads,
            self.value_size: values // heads,
            self.key_heads: keys.integer("ssm.group_count"),
            self.key_size: keys.integer("ssm.state_size"),
            self.taps: keys.integer("ssm.conv_kernel"),
        }

    def write(self, config: Any, export: Export) -> Values:
        sizes: ScanSizes = config.scan_sizes
        return {
            "ssm.time_step_rank": sizes.heads,
            "ssm.inner_size": sizes.values,
            "ssm.group_count": sizes.key_heads,
            "ssm.state_size": sizes.key_size,
            "ssm.conv_kernel": sizes.taps,
        }


def require_both_kinds(has_recurrence: bool, has_attention: bool, export: Export) -> None:
    """Refuse to export a hybrid with only one kind of state, on which llama.cpp aborts."""
    if not (has_recurrence and has_attention):
        export.refuse("needs both a recurrent layer and one with attention")


def _logarithms(rates: Array) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):  # compiling refuses a NaN by name
        return np.asarray(np.log(-rates))


# A checkpoint has the logarithm of each head's rate of decay, and GGUF has the rate, negated.
DECAY_RATES = Transform(
    r"\.ssm_a$",
    read=lambda rates, fields: rates.changed(_logarithms),
    write=lambda logs, config: logs.changed(lambda values: -np.exp(values)),
    is_in_graph=True,
)


def _with_channel_axis(taps: Stored, fields: Values) -> Stored:
    return taps.reshaped(taps.shape[0], 1, -1)


# A depthwise convolution is [channels, 1, taps] in a checkpoint, and [channels, taps] in GGUF.
CONVOLUTION = Transform(
    r"\.ssm_conv1d\.weight$", _with_channel_axis, lambda taps, c: taps.reshaped(*taps.shape[::2])
)


@dataclass(frozen=True)
class MambaSettings:
    """A rule for what llama.cpp builds into Mamba-2. Its fields name those of the config.

    A file may lack the convolution's bias or have the projections', though llama.cpp cannot run it.
    """

    bias: str
    conv_bias: str

    def read(self, keys: TextKeys, fields: Values) -> Values:
        return {
            self.bias: keys.any_layer_has("ssm_in.bias"),
            self.conv_bias: keys.any_layer_has("ssm_conv1d.bias"),
        }

    def write(self, config: Any, export: Export) -> Values:
        fixed = {self.bias: False, self.conv_bias: True, "time_step_limit": NO_LIMITS}
        for field, value in fixed.items():
            Fixed(field, value).write(config, export)
        return {}


def mamba_names(module: str) -> Names:
    """Return the pairs for a Mamba-2 layer in `module`."""
    return names(
        "in_proj=ssm_in conv1d=ssm_conv1d dt_bias=ssm_dt.bias A_log=ssm_a D=ssm_d",
        "norm=ssm_norm out_proj=ssm_out",
    ).within(f"model.layers.#.{module}.", "blk.#.")


def _flat(tensor: Stored, fields: Values) -> Stored:
    return tensor.reshaped(-1)


def _by_group(weights: Stored, config: Any) -> Stored:
    return weights.reshaped(config.scan_sizes.key_heads, -1)


# GGUF stores Mamba-2's vectors as matrices, with a row for each head or for each group.
MAMBA_TRANSFORMS = (
    DECAY_RATES,
    CONVOLUTION,
    Transform(r"\.ssm_[ad]$", _flat, lambda values, config: values.reshaped(-1, 1)),
    Transform(r"\.ssm_norm\.weight$", _flat, _by_group),
)
