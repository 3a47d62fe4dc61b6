"""Reads the stacks of MXFP4 matrices in a checkpoint, as gpt-oss stores its experts.

`NAME_blocks` is [matrices, rows, groups, 16], with two codes in a byte and the low one first.
`NAME_scales` is [matrices, rows, groups], with one exponent for each 32 weights.
"""

from collections.abc import Mapping

from pydantic import BaseModel

from lmcast.errors import SourceError
from lmcast.formats import MXFP4, Coded, Stored
from lmcast.sources.integers import unpack_bits
from lmcast.sources.safetensors import TensorView


class Mxfp4(BaseModel):
    """The settings of such a checkpoint, none of which is needed."""

    def unpacked(self, views: Mapping[str, TensorView]) -> dict[str, Stored]:
        names = [name.removesuffix("_blocks") for name in views if name.endswith("_blocks")]
        taken = {f"{name}_{part}" for name in names for part in ("blocks", "scales")}
        tensors = {name: view.stored() for name, view in views.items() if name not in taken}
        return tensors | {f"{name}.weight": _stack(name, views) for name in names}


def _stack(name: str, views: Mapping[str, TensorView]) -> Stored:
    blocks, scales = views[f"{name}_blocks"], views.get(f"{name}_scales")
    if scales is None:
        raise SourceError(f"the checkpoint has {name}_blocks, but no {name}_scales")
    found = blocks.shape, len(scales.shape), all(scales.shape), blocks.dtype, scales.dtype
    if found != ((*scales.shape, MXFP4.group // 2), 3, True, "U8", "U8"):
        raise SourceError(f"the shapes or types of {name}_blocks and {name}_scales are not MXFP4's")
    codes, exponents = blocks.flattened(2), scales.flattened(2)

    def fetch(rows: slice) -> Coded:
        fields = {"scale": exponents.integers(rows)}
        return Coded(MXFP4, unpack_bits(codes.integers(rows), MXFP4.bits), fields)

    return Stored.stack(Stored((codes.shape[0], 2 * codes.shape[1]), fetch, MXFP4), blocks.shape[0])
