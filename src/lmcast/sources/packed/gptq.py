"""Reads GPTQ and AWQ checkpoints, which store a matrix as `qweight`, `qzeros` and `scales`.

Both store the matrix transposed, as codes packed into 32-bit words. GPTQ packs along the inputs,
and may list each input's group in `g_idx`. AWQ packs along the outputs, and puts the even outputs
of each word first.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Literal

import numpy as np
from pydantic import AliasChoices, BaseModel, Field, field_validator

from lmcast.errors import SourceError
from lmcast.formats import Array, Stored
from lmcast.sources.integers import column_order, integer_matrix, unpack_bits
from lmcast.sources.safetensors import TensorView

_PARTS = ("qweight", "qzeros", "scales", "g_idx")


_Bits = Literal[2, 3, 4, 8]


class _Override(BaseModel):
    """The settings that GPTQModel's `dynamic` gives some of the modules."""

    bits: _Bits | None = None
    group_size: int | None = Field(default=None, ge=-1)


class Gptq(BaseModel):
    """The settings of a GPTQ or an AWQ checkpoint."""

    quant_method: Literal["gptq", "awq"]
    checkpoint_format: Literal["gptq", "gptq_v2", "gemm"] = Field(
        default="gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    version: Literal["gemm"] = "gemm"
    bits: _Bits = Field(validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(ge=-1, validation_alias=AliasChoices("group_size", "q_group_size"))
    # By a pattern of modules' names. No pattern is run, since the shapes show which one applied.
    dynamic: dict[str, _Override | bool | None] = {}

    @field_validator("checkpoint_format", "version", mode="before")
    @classmethod
    def _lower(cls, name: object) -> object:
        return name.lower() if isinstance(name, str) else name

    def unpacked(self, views: Mapping[str, TensorView]) -> dict[str, Stored]:
        modules = [name.removesuffix(".qweight") for name in views if name.endswith(".qweight")]
        taken = {f"{module}.{part}" for module in modules for part in _PARTS}
        return {name: view.stored() for name, view in views.items() if name not in taken} | {
            f"{module}.weight": _matrix(module, views, self) for module in modules
        }

    @cached_property
    def choices(self) -> list[tuple[int, int]]:
        """The bits and the group size that a matrix may have, with the usual ones first."""
        others = (other for other in self.dynamic.values() if isinstance(other, _Override))
        found = ((o.bits or self.bits, o.group_size or self.group_size) for o in others)
        return list(dict.fromkeys([(self.bits, self.group_size), *found]))


def _matrix(module: str, views: Mapping[str, TensorView], packing: Gptq) -> Stored:
    """Return a module's packed matrix, after checking that its parts' shapes agree."""
    for part in _PARTS[:3]:
        if len(getattr(views.get(f"{module}.{part}"), "shape", ())) != 2:
            raise SourceError(f"the checkpoint has {module}.qweight, but no matrix {module}.{part}")
    words, zeros, scales = (views[f"{module}.{part}"] for part in _PARTS[:3])
    count, is_awq = scales.shape[1], packing.quant_method == "awq"
    found = words.shape[1], zeros.shape, scales.shape[0], words.dtype, zeros.dtype
    for bits, size in packing.choices:
        width = words.shape[0] if is_awq else words.shape[0] * 32 // bits
        group = size if size > 0 else width
        groups, across = -(-width // max(group, 1)), count * bits / 32
        expected = (across if is_awq else count), (groups, across), groups, "I32", "I32"
        if found == expected and (bits == 4 or not is_awq):
            break
    else:
        raise SourceError(
            f"the shapes of {module}'s qweight, qzeros and scales do not suit "
            f"{packing.quant_method} with {packing.bits} bits in groups of {packing.group_size}"
            + ", nor any of its `dynamic` settings"
            * bool(packing.dynamic)
        )

    def by_output(view: TensorView, rows: slice) -> Array:
        """Return the codes of a range of outputs, from a tensor that is packed along them.

        Every 32 outputs take exactly `bits` words.
        """
        first, stop = rows.start // 32, min(-(-rows.stop // 32) * bits, view.shape[1])
        codes = unpack_bits(view.integers(np.s_[:, first * bits : stop]), bits)
        if is_awq:
            codes = codes.reshape(len(codes), -1, 2, 4).swapaxes(2, 3).reshape(len(codes), -1)
        return codes[:, rows.start - first * 32 : rows.stop - first * 32].T

    # GPTQ's original format stores each zero point minus one.
    lowered = not is_awq and packing.checkpoint_format == "gptq"
    view = views.get(f"{module}.g_idx")
    return integer_matrix(
        module,
        (count, width),
        bits,
        group,
        lambda r: (
            by_output(words, r) if is_awq else unpack_bits(words.integers(np.s_[:, r]).T, bits)
        ),
        lambda r: scales.floats(np.s_[:, r]).T,
        lambda r: by_output(zeros, r) + np.uint8(lowered) & (1 << bits) - 1,
        column_order(view.name, view.integers(slice(None)), width, group) if view else None,
    )
