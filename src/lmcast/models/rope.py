"""The kinds of rotary position embedding, each as the frequencies that it gives a head."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveFloat, model_validator

from lmcast.formats import Array

# What `transformers` takes for configs from before the field existed, such as Llama 2's.
_ORIGINAL_THETA = 10_000.0


class RopeConfig(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    rope_type: str
    rope_theta: PositiveFloat
    partial_rotary_factor: Literal[1] = 1
    factor: PositiveFloat = 1
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 1
    original_max_position_embeddings: PositiveFloat = 1

    def frequencies(self, head_size: int) -> Array:
        """Radians a position for each pair, in float32 as `transformers` computes them."""
        exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
        plain = 1 / (self.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
        return _KINDS[self.rope_type][0](self, plain)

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


def gather_rope_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """The RoPE settings from wherever a config keeps them, ranked as `transformers` does."""
    inner = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(inner, dict) or any(isinstance(value, dict) for value in inner.values()):
        raise ValueError("rope_scaling and rope_parameters must be one flat object of settings")
    fields = {
        name: config[name] for name in ("rope_theta", "partial_rotary_factor") if name in config
    }
    fields |= {name: value for name, value in inner.items() if value is not None}
    fields.setdefault("rope_type", fields.get("type", "default"))
    if original := config.get("original_max_position_embeddings"):
        fields["original_max_position_embeddings"] = original
    elif "max_position_embeddings" in config:
        fields.setdefault("original_max_position_embeddings", config["max_position_embeddings"])
    match config.get("rope_parameters"):
        case {"rope_theta": theta} if theta is not None:
            fields.setdefault("rope_theta", theta)
    if "rope_theta" not in fields:
        message = f"config.json has no rope_theta; taking {_ORIGINAL_THETA:g}, as transformers does"
        warnings.warn(message, stacklevel=1)
        fields["rope_theta"] = _ORIGINAL_THETA
    return fields


def _llama3(rope: RopeConfig, frequencies: Array) -> Array:
    """Slows the waves that turn few times in the original context, and blends those in between."""
    turns = rope.original_max_position_embeddings / (2 * np.pi / frequencies)
    kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    kept = np.clip(kept, 0, 1)
    return np.asarray((1 - kept) * frequencies / rope.factor + kept * frequencies)


# Each kind's change to the plain frequencies, and the fields that it needs.
_KINDS: Mapping[str, tuple[Callable[[RopeConfig, Array], Array], tuple[str, ...]]] = {
    "default": (lambda rope, frequencies: frequencies, ()),
    "linear": (lambda rope, frequencies: frequencies / rope.factor, ("factor",)),
    "llama3": (
        _llama3,
        ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    ),
}
