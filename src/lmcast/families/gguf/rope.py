"""The rule for a text model's RoPE settings, which GGUF keeps in both keys and tensors."""

from dataclasses import dataclass

import numpy as np

from lmcast.families.gguf.keys import Export, TextKeys, Values
from lmcast.formats import Array
from lmcast.nn.config import Config
from lmcast.nn.rope import MropeSection, RopeConfig, yarn_gain
from lmcast.sources.rope import partial_rotation, rope_from_factors

# These tensors hold a divisor for each frequency: for all sequences, or for short and long ones.
FACTORS = "rope_freqs.weight"
_SHORT_FACTORS, _LONG_FACTORS = "rope_factors_short.weight", "rope_factors_long.weight"
FACTOR_TENSORS = FACTORS, _SHORT_FACTORS, _LONG_FACTORS

# M-RoPE's section, with a fourth number for an axis that no supported model uses.
_SECTION_KEY = "rope.dimension_sections"

# The divisor that stands for a frequency of zero.
INFINITE_FACTOR = 1e30


@dataclass(frozen=True)
class Rope:
    """A rule for the field `rope_parameters`.

    Every architecture has the default, linear and YaRN kinds. The flags say what else llama.cpp
    can run in this one, and so what may be exported. Reading accepts all kinds.
    """

    has_factors: bool = False  # it loads the tensor `rope_freqs`, as for Llama 3
    has_longrope: bool = False  # it loads the tensors `rope_factors_short` and `rope_factors_long`
    names_longrope: bool = True  # its files then have "longrope" as the scaling's type
    mrope_section: MropeSection | None = None  # if it requires one, that of a config with none

    def read(self, keys: TextKeys, fields: Values) -> Values:
        """Return `rope_parameters`. Keys that are missing get llama.cpp's defaults."""
        if not keys.has("rope.freq_base"):
            keys.fail(
                "rope.freq_base is missing, and models of this kind differ in it; "
                "convert the model again with a current llama.cpp, or give its checkpoint"
            )
        rope: Values = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base")}
        rotated = keys.integer("rope.dimension_count", keys.head_size)
        rope |= partial_rotation(rotated, keys.head_size)
        return {"rope_parameters": rope | _read_scaling(keys) | _read_section(keys)}

    def write(self, config: Config, export: Export) -> Values:
        rope, (*_, head_size) = config.rope_parameters, config.heads(config.num_hidden_layers - 1)
        rope.require_context(export.context)
        rotated = 2 * len(rope.rotation(head_size).frequencies)
        scaling = self._write_scaling(rope, head_size, export)
        section = self.mrope_section and (rope.mrope_section or self.mrope_section)
        return {
            **({_SECTION_KEY: [*section, 0]} if section else {}),
            "rope.freq_base": float(rope.rope_theta),
            "rope.dimension_count": rotated,
            **{f"rope.scaling.{key}": value for key, value in scaling.items()},
        }

    def _write_scaling(self, rope: RopeConfig, head_size: int, export: Export) -> Values:
        """Return the keys under `rope.scaling`, and add any tensors of factors to the export."""
        rotation, original = rope.rotation(head_size), rope.original_max_position_embeddings
        if rope.rope_type in ("default", "dynamic"):
            return {}
        if rope.rope_type == "linear":
            return {"type": "linear", "factor": float(rope.factor)}
        if rope.rope_type == "yarn":
            if (rope.beta_fast, rope.beta_slow, rope.truncate) != (32, 1, True):
                export.refuse("has only YaRN's default beta_fast, beta_slow and truncate")
            return {
                "type": "yarn",
                "factor": float(rope.stretch),
                "original_context_length": original,
                # llama.cpp multiplies this by YaRN's usual gain.
                "attn_factor": rotation.scale / yarn_gain(rope.stretch),
            }
        short = rotation.frequencies
        long = rotation.long_frequencies if export.context > original else None
        if self.has_factors and long is None and rotation.scale == 1:
            export.tensors[FACTORS] = _factors(rope, short)
            return {}
        if not self.has_longrope:
            export.refuse(f"does not have the RoPE type {rope.rope_type}")
        export.tensors[_SHORT_FACTORS] = _factors(rope, short)
        export.tensors[_LONG_FACTORS] = _factors(rope, short if long is None else long)
        if long is not None:
            export.differences.append(
                "takes LongRoPE's long factors even for a short text, unless you export with "
                f"--context {original}"
            )
        named: Values = {"type": "longrope"} if self.names_longrope else {}
        return named | {"original_context_length": original, "attn_factor": float(rotation.scale)}


def stored_factors(keys: TextKeys, name: str) -> list[float]:
    """Return the values in a tensor of factors, or none if the file does not have it."""
    tensor = keys.file.tensors.get(name)
    return list(tensor.read().ravel().tolist()) if tensor else []


def _read_section(keys: TextKeys) -> Values:
    if not keys.has(_SECTION_KEY):
        return {}
    if len(section := keys.integers(_SECTION_KEY)) < 3 or any(section[3:]):
        keys.fail(f"{_SECTION_KEY} is {section!r:.80}, and M-RoPE is supported only on three axes")
    return {"mrope_section": section[:3]}


def _read_scaling(keys: TextKeys) -> Values:
    kind = keys.text("rope.scaling.type", "linear")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1)) or 1
    factor = 1 if kind == "none" else factor
    original = keys.integer("rope.scaling.original_context_length", keys.context)
    scale = keys.number("rope.scaling.attn_factor", 1)
    both, short, long = (stored_factors(keys, name) for name in FACTOR_TENSORS)
    if both or short or long:
        if kind == "yarn" and factor != 1:
            keys.fail("YaRN on top of a factor for each frequency is not supported")
        short, long = ([factor * value for value in values or both] for values in (short, long))
        return rope_from_factors(short, long, scale, original)
    if kind == "yarn":
        # yarn_attn_factor is not read. It is a copy of a field that transformers ignores too.
        return {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": original,
            "attention_factor": yarn_gain(factor) * scale,
            "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32),
            "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1),
            "truncate": bool(keys.integer("rope.scaling.yarn_truncate", True)),
        }
    if kind not in ("linear", "none") or scale != 1:
        keys.fail(f"the RoPE scaling {kind!r}, with a gain of {scale}, is not supported")
    return {"rope_type": "linear", "factor": factor} if factor != 1 else {}


def _factors(rope: RopeConfig, frequencies: Array) -> Array:
    """Return the divisors that turn the unscaled frequencies into these."""
    unscaled = rope.unscaled(2 * len(frequencies))
    factors = np.full_like(frequencies, INFINITE_FACTOR)
    return np.asarray(np.divide(unscaled, frequencies, out=factors, where=frequencies > 0))
