"""Reads checkpoints in which a matrix lies beside a grid of scales, each for one block of it.

Those are FP8 in its several spellings, `compressed-tensors` and NVIDIA's ModelOpt. A block may be
the whole matrix, a row, a group within a row, or a rectangle. The tensors' types and shapes say
most of what is needed, so the settings' patterns of module names are not read.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NoReturn

import numpy as np
from pydantic import BaseModel, PositiveInt, field_validator

from lmcast.errors import SourceError
from lmcast.formats import F32, MXFP4, Array, Coded, Grouped, Stored
from lmcast.formats.levels import FP4
from lmcast.formats.stored import Widened
from lmcast.sources.integers import column_order, integer_matrix, unpack_bits
from lmcast.sources.safetensors import TensorView

# These say how the tool would round activations and the KV cache, which lmcast does in its own way.
_NOT_FOR_WEIGHTS = re.compile(
    r"\.((input|output)_(global_scale|scale|scale_ub|zero_point)|activation_scale|qscale_act"
    r"|(q|k|v|kv|prob)_(scale|zero_point))$|_proj_activation_scale$"
)
_SCALE_NAMES = ("{}_scale", "{}_scale_inv", "{module}.qscale_weight", "{module}.scale")
_OTHER_PARTS = ("zero_point", "global_scale", "scale_2", "shape", "g_idx")
_CODE_TYPES = ("F8_E4M3", "F8_E5M2", "I8", "U8")


class Scaled(BaseModel):
    """The settings of an FP8 or a ModelOpt checkpoint."""

    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None

    @property
    def block_sides(self) -> list[tuple[int, int]]:
        """The heights and widths that the settings state for blocks."""
        return [self.weight_block_size] if self.weight_block_size else []

    def unpacked(self, views: Mapping[str, TensorView]) -> dict[str, Stored]:
        rest = {name: view for name, view in views.items() if not _NOT_FOR_WEIGHTS.search(name)}
        tensors = {}
        for name, view in views.items():
            is_matrix = len(view.shape) > 1 and name.endswith(("weight", "_proj"))
            if name.endswith(".weight_packed") or (is_matrix and view.dtype in _CODE_TYPES):
                name, module = name.removesuffix("_packed"), name.rpartition(".")[0]
                names = (pattern.format(name, module=module) for pattern in _SCALE_NAMES)
                if not (scales := next((rest.pop(n) for n in names if n in rest), None)):
                    raise SourceError(f"the checkpoint has {view.name} in codes, but no scales")
                parts = {p: rest.pop(f"{name}_{p}") for p in _OTHER_PARTS if f"{name}_{p}" in rest}
                tensors[name] = _Matrix(rest.pop(view.name), scales, parts, self).stored()
        return {name: view.stored() for name, view in rest.items()} | tensors


class _Weights(BaseModel):
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None


class _Scheme(BaseModel):
    weights: _Weights | None = None


class CompressedTensors(Scaled):
    """The settings of a `compressed-tensors` checkpoint, as llm-compressor writes them."""

    config_groups: dict[str, _Scheme] = {}
    format: Literal[
        "dense",
        "naive-quantized",
        "int-quantized",
        "float-quantized",
        "pack-quantized",
        "mixed-precision",
        "nvfp4-pack-quantized",
        "mxfp4-pack-quantized",
        "mxfp8-quantized",
    ] = "dense"
    sparsity_config: dict[str, Any] = {}
    transform_config: dict[str, Any] = {}

    @property
    def block_sides(self) -> list[tuple[int, int]]:
        stated = (scheme.weights for scheme in self.config_groups.values() if scheme.weights)
        return [w.block_structure or (1, max(1, w.group_size or 1)) for w in stated]

    @field_validator("sparsity_config")
    @classmethod
    def _is_dense(cls, settings: dict[str, Any]) -> dict[str, Any]:
        if settings.get("format", "dense") != "dense":
            raise ValueError("matrices that are stored sparse are not supported")
        return settings

    @field_validator("transform_config")
    @classmethod
    def _has_no_rotation(cls, settings: dict[str, Any]) -> dict[str, Any]:
        if settings.get("config_groups"):
            raise ValueError("weights under a rotation, such as Hadamard's, are not supported")
        return settings


@dataclass(frozen=True)
class _Matrix:
    """The tensors that hold one matrix, or a stack of matrices."""

    codes: TensorView
    scales: TensorView
    parts: Mapping[str, TensorView]  # those of `_OTHER_PARTS` that it has
    settings: Scaled

    def stored(self) -> Stored:
        *leading, count, length = self.codes.shape if len(self.codes.shape) > 1 else (0, 0)
        is_fp8 = self.codes.dtype.startswith("F8")
        if not all((*leading, count, length)) or len(leading) > is_fp8:
            self._refuse()
        if is_fp8:
            matrix = self._floats(count, length)
            return Stored.stack(matrix, leading[0]) if leading else matrix
        if self.codes.dtype == "U8":
            return self._four_bit_floats(count, 2 * length)
        return self._integers(count, length)

    def _floats(self, count: int, width: int) -> Stored:
        codes, group = self.codes.flattened(len(self.codes.shape) - 1), self._side(1, width)
        widened = Widened("FP8", bits=8 + 32 / group / self._side(0, count))
        if "zero_point" in self.parts and self.parts["zero_point"].floats(slice(None)).any():
            self._refuse()

        def fetch(rows: slice) -> Array:
            scales = self._scales_of(rows, count).repeat(group, axis=1)
            return np.asarray(codes.floats(rows) * scales[:, :width])

        return Stored((codes.shape[0], width), fetch, widened=widened)

    def _four_bit_floats(self, count: int, width: int) -> Stored:
        """Return a matrix in MXFP4, or in NVFP4, which has one more scale for the whole of it."""
        is_mx = self.scales.dtype == "U8"
        format = MXFP4 if is_mx else Grouped(4, 16, codebook=FP4, scale=F32)
        if self.scales.shape != (count, width / format.group):
            self._refuse()
        times, over = (
            self.parts[name].floats(slice(None)).ravel() if name in self.parts else np.ones(1, "f4")
            for name in ("scale_2", "global_scale")
        )
        if times.size != 1 or over.size != 1:
            self._refuse()

        def fetch(rows: slice) -> Coded:  # the codebook's levels are twice the floats
            scales = self.scales.integers(rows) if is_mx else self.scales.floats(rows)
            fields = {"scale": scales if is_mx else scales * times / over / 2}
            return Coded(format, unpack_bits(self.codes.integers(rows), 4), fields)

        return Stored(
            (count, width), fetch, format, widened=None if is_mx else Widened("NVFP4", 4.5)
        )

    def _integers(self, count: int, length: int) -> Stored:
        """Return a matrix of signed integers. If they are packed, half their range is added."""
        is_packed, width, bits = self.codes.dtype == "I32", length, 8
        if is_packed:
            shape = (
                self.parts["shape"].integers(slice(None)) if "shape" in self.parts else np.ones(0)
            )
            width = int(shape[1]) if shape.shape == (2,) and shape[0] == count else 0
            bits = next((n for n in range(2, 9) if -(-width * n // 32) == length), 0)
        if not bits:
            self._refuse()
        group, view = self._side(1, width), self.parts.get("g_idx")

        def codes(rows: slice) -> Array:
            found = self.codes.integers(rows)
            return unpack_bits(found, bits) if is_packed else found.view(np.uint8) ^ np.uint8(128)

        def zeros(rows: slice) -> Array:
            found = self.parts["zero_point"].integers(slice(None))
            if found.dtype == np.int32 and found.ndim == 2:  # packed along the outputs
                found = unpack_bits(found.T, bits).T[:count]
            else:
                found = (found.astype(np.int32) + (1 << bits - 1)).astype(np.uint8)
            if found.size != math.prod(self._grid.shape):
                self._refuse()
            return np.asarray(found.reshape(self._grid.shape)[self._blocks(rows, count)])

        return integer_matrix(
            self.codes.name,
            (count, width),
            bits,
            group,
            codes,
            lambda rows: self._scales_of(rows, count),
            zeros if "zero_point" in self.parts else None,
            column_order(view.name, view.integers(slice(None)), width, group) if view else None,
        )

    @property
    def _grid_shape(self) -> tuple[int, int, int]:
        """The number of matrices, and of each one's blocks down and across."""
        matrices = self.codes.shape[0] if len(self.codes.shape) == 3 else 1
        shape = self.scales.shape[len(self.codes.shape) - 2 :]
        down, across = (*shape, 1, 1)[:2]
        if math.prod(self.scales.shape) != matrices * down * across or not down * across:
            self._refuse()
        return matrices, down, across

    @cached_property
    def _grid(self) -> TensorView:
        matrices, down, across = self._grid_shape
        return self.scales.reshaped(matrices * down, across)

    def _side(self, axis: int, length: int) -> int:
        """Return a block's side along an axis. If it does not divide the axis, it is stated."""
        blocks = self._grid_shape[1 + axis]
        stated = (sides[axis] for sides in self.settings.block_sides)
        fitting = (side for side in (*stated, length // blocks) if side)
        side = next((side for side in fitting if -(-length // side) == blocks), 0)
        return side or self._refuse()

    def _blocks(self, rows: slice, count: int) -> Array:
        """Return the row of the grid for each of some rows, where a matrix has `count` rows."""
        matrices, down, _ = self._grid_shape
        matrix, row = np.divmod(np.arange(*rows.indices(matrices * count)), count)
        return np.asarray(matrix * down + row // self._side(0, count))

    def _scales_of(self, rows: slice, count: int) -> Array:
        """Return the scales of each of some rows. In bytes they are exponents, as in MXFP8."""
        blocks = self._blocks(rows, count)
        part = slice(blocks[0], blocks[-1] + 1)
        if self.scales.dtype == "U8":
            scales = np.exp2(self._grid.integers(part) - np.float32(127))
        else:
            scales = self._grid.floats(part)
        return np.asarray(scales[blocks - blocks[0]])

    def _refuse(self) -> NoReturn:
        views = self.codes, self.scales, *self.parts.values()
        listed = ", ".join(f"{view.name} is {view.dtype} {list(view.shape)}" for view in views)
        raise SourceError(f"the parts of a quantised matrix do not suit each other: {listed}")
