"""The kinds of rotary position embedding (RoPE), and the frequencies that each gives a head."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from lmcast.errors import UsageError
from lmcast.formats import Array

# How many of a head's pairs M-RoPE rotates by a row's position in time, in height and in width.
MropeSection = tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt]


@dataclass(frozen=True)
class Rotation:
    """RoPE's frequency for each pair of a head's values, in radians for each position.

    The frequencies are float32, and rounded as `transformers` rounds them.
    """

    frequencies: Array
    scale: float = 1.0  # of the cosines and sines
    long_frequencies: Array | None = None  # for a sequence longer than the original context


class RopeConfig(BaseModel):
    """The settings of a RoPE of any kind, under the names of `transformers`' `rope_parameters`."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    rope_type: str
    rope_theta: Annotated[float, Field(gt=1)]
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1
    max_position_embeddings: PositiveInt
    original_max_position_embeddings: Annotated[int, Field(gt=1)]
    factor: PositiveFloat = 1
    attention_factor: PositiveFloat | None = None
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 1
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    mscale: float = 0
    mscale_all_dim: float = 0
    truncate: bool = True
    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()
    # M-RoPE differs from plain RoPE only once a sequence has an image.
    mrope_section: MropeSection | None = None
    mrope_interleaved: Literal[True] = True

    @property
    def stretch(self) -> float:
        """The ratio of the extended context to the original one."""
        if "factor" in self.model_fields_set:
            return self.factor
        return self.max_position_embeddings / self.original_max_position_embeddings

    @property
    def context(self) -> int:
        """The longest sequence that the model was made for. Turning YaRN on extends it."""
        extended = self.stretch * self.original_max_position_embeddings * (self.rope_type == "yarn")
        return max(self.max_position_embeddings, int(extended))

    def require_context(self, context: int) -> None:
        """Raise UsageError if sequences of this length need frequencies that lmcast lacks."""
        if self.rope_type == "dynamic" and context > self.context:
            raise UsageError(
                f"past {self.context} tokens, this model's dynamic RoPE changes with every token, "
                f"which is not supported; give a --context of at most {self.context}"
            )

    def rotation(self, head_size: int) -> Rotation:
        """Return the frequencies and the scale for heads of this size."""
        return _KINDS[self.rope_type][0](self, head_size)

    def unscaled(self, size: int) -> Array:
        """Return the frequencies for `size` rotated values, before any scaling."""
        return unscaled_frequencies(self.rope_theta, size)

    def rotated_size(self, head_size: int) -> int:
        """Return how many of a head's values are rotated."""
        return int(head_size * self.partial_rotary_factor)

    def check(self, head_size: int, may_be_partial: bool) -> None:
        """Raise ValueError if the settings do not suit heads of this size."""
        if self.rope_type == "proportional":
            return
        size = self.rotated_size(head_size)
        if size != head_size and not (may_be_partial and size and size % 2 == 0):
            raise ValueError(
                f"partial_rotary_factor is {self.partial_rotary_factor}, "
                "which is not supported for these heads"
            )
        if self.rope_type == "longrope" and {len(self.short_factor), len(self.long_factor)} != {
            size // 2
        }:
            raise ValueError(f"short_factor and long_factor must each have {size // 2} numbers")

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if self.rope_type not in _KINDS:
            known = ", ".join(_KINDS)
            raise ValueError(
                f"the RoPE type {self.rope_type!r} is not supported; lmcast has: {known}"
            )
        for name in _KINDS[self.rope_type][1]:
            if name not in self.model_fields_set:
                raise ValueError(f"the RoPE type {self.rope_type!r} needs {name}")
        if self.rope_type == "llama3" and self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be above low_freq_factor")
        return self


def unscaled_frequencies(theta: float, size: int) -> Array:
    """Return theta to the power of -2i ÷ size, for each pair i."""
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    return 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)


def yarn_gain(stretch: float, weight: float = 1.0) -> float:
    """Return the factor by which YaRN sharpens attention in a context that is stretched so far."""
    return 1 + 0.1 * weight * math.log(max(1, stretch))


def mrope_axes(section: MropeSection, pairs: int) -> Array:
    """Return the axis by which M-RoPE rotates each pair: 0 for time, 1 for height or 2 for width.

    The axes take turns, until height and width have had their share. Time has all the other pairs.
    """
    turns, axes = np.divmod(np.arange(pairs), 3)
    return np.where(turns < np.array(section)[axes], axes, 0)


def gather_rope_fields(config: Mapping[str, Any], default_theta: float) -> dict[str, Any]:
    """Return the fields of a `RopeConfig`, from the several places where configs keep them."""
    inner = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(inner, dict) or any(isinstance(value, dict) for value in inner.values()):
        raise ValueError("rope_scaling and rope_parameters must be one flat object of settings")
    fields = {
        name: config[name] for name in ("rope_theta", "partial_rotary_factor") if name in config
    }
    fields |= {name: value for name, value in inner.items() if value is not None}
    fields.setdefault("rope_type", fields.get("type", "default"))
    fields["max_position_embeddings"] = config["max_position_embeddings"]
    if original := config.get("original_max_position_embeddings"):
        fields["original_max_position_embeddings"] = original
    fields.setdefault("original_max_position_embeddings", config["max_position_embeddings"])
    if isinstance(newer := config.get("rope_parameters"), dict):
        for name, default in (("rope_theta", default_theta), ("partial_rotary_factor", 1)):
            if newer.get(name) is not None and fields.setdefault(name, default) != newer[name]:
                raise ValueError(
                    f"rope_scaling hides the {name} in rope_parameters, so transformers would take "
                    f"{fields[name]} and not {newer[name]}; move the scaling into rope_parameters"
                )
    if unknown := sorted(fields.keys() - RopeConfig.model_fields.keys() - {"type"}):
        warnings.warn(f"the RoPE setting {unknown[0]} is ignored, as in transformers", stacklevel=1)
    if "rope_theta" not in fields:
        message = f"config.json has no rope_theta; taking {default_theta:g}, as transformers does"
        warnings.warn(message, stacklevel=1)
        fields["rope_theta"] = default_theta
    return fields


def _default(rope: RopeConfig, head_size: int) -> Rotation:
    return Rotation(rope.unscaled(rope.rotated_size(head_size)))


def _linear(rope: RopeConfig, head_size: int) -> Rotation:
    return Rotation(rope.unscaled(rope.rotated_size(head_size)) / rope.factor)


def _proportional(rope: RopeConfig, head_size: int) -> Rotation:
    """Take the whole head's frequencies, and set those past the rotated part to zero."""
    frequencies = rope.unscaled(head_size) / rope.factor
    frequencies[rope.rotated_size(head_size) // 2 :] = 0
    return Rotation(frequencies)


def _llama3(rope: RopeConfig, head_size: int) -> Rotation:
    """Apply Llama 3's scaling, which divides the low frequencies by `factor`.

    High frequencies stay as they are, and those in between are blended.
    """
    unscaled = rope.unscaled(rope.rotated_size(head_size))
    turns = rope.original_max_position_embeddings / (2 * np.pi / unscaled)
    kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    kept = np.clip(kept, 0, 1)
    return Rotation((1 - kept) * unscaled / rope.factor + kept * unscaled)


def _yarn(rope: RopeConfig, head_size: int) -> Rotation:
    """Slow the low frequencies, blending by the pair's index, and sharpen attention."""
    size, stretch = rope.rotated_size(head_size), rope.stretch

    def pair_that_makes(turns: float) -> float:
        wavelength = rope.original_max_position_embeddings / turns
        return size / 2 * math.log(wavelength / (2 * math.pi), rope.rope_theta)

    low, high = pair_that_makes(rope.beta_fast), pair_that_makes(rope.beta_slow)
    if rope.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    slowed = np.clip((np.arange(size // 2, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)
    scale = yarn_gain(stretch)
    if rope.mscale and rope.mscale_all_dim:
        scale = yarn_gain(stretch, rope.mscale) / yarn_gain(stretch, rope.mscale_all_dim)
    unscaled = rope.unscaled(size)
    return Rotation(
        slowed * unscaled / stretch + (1 - slowed) * unscaled, rope.attention_factor or scale
    )


def _longrope(rope: RopeConfig, head_size: int) -> Rotation:
    """Divide each frequency by its own factor, with one list for each LongRoPE mode."""
    unscaled = rope.unscaled(rope.rotated_size(head_size))
    short, long = (
        unscaled / np.array(f, np.float32) for f in (rope.short_factor, rope.long_factor)
    )
    scale = math.sqrt(1 + math.log(max(1, rope.stretch), rope.original_max_position_embeddings))
    switches = rope.short_factor != rope.long_factor
    return Rotation(short, rope.attention_factor or scale, long if switches else None)


# For each `rope_type`, the function that computes its rotation and the fields that it requires.
_KINDS: Mapping[str, tuple[Callable[[RopeConfig, int], Rotation], tuple[str, ...]]] = {
    "default": (_default, ()),
    "dynamic": (_default, ("factor",)),  # within the trained length; see `require_context`
    "linear": (_linear, ("factor",)),
    "proportional": (_proportional, ()),
    "llama3": (_llama3, ("factor", "low_freq_factor", "high_freq_factor")),
    "yarn": (_yarn, ()),
    "longrope": (_longrope, ("short_factor", "long_factor")),
}
