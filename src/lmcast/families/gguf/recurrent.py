"""How GGUF stores the sizes and the tensors of recurrent layers."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmcast.families.gguf.keys import Export, TextKeys, Values
from lmcast.families.gguf.transforms import Transform
from lmcast.formats import Array, Stored
from lmcast.nn.recurrent import ScanSizes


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
    return taps.reshaped(taps.shape[0], 1, math.prod(taps.shape[1:]))


# A depthwise convolution is [channels, 1, taps] in a checkpoint, and [channels, taps] in GGUF.
CONVOLUTION = Transform(
    r"\.ssm_conv1d\.weight$", _with_channel_axis, lambda taps, c: taps.reshaped(*taps.shape[::2])
)
