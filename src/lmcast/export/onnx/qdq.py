"""The QDQ form of a split export, in which standard ops say how each matmul is quantised.

A matrix is integers behind a `DequantizeLinear`. A matmul's input passes through a `QuantizeLinear`
and a `DequantizeLinear` with a calibrated scale. All other ops stay float.
"""

import math
from collections.abc import Iterator

import numpy as np

from lmcast.devices.onnx import Onnx, rules, weights
from lmcast.devices.onnx.translator import Translator
from lmcast.devices.onnx.weights import WeightArray
from lmcast.devices.weights import input_scale, integer_weights
from lmcast.formats import F32, Array, Grouped
from lmcast.formats.arithmetic import Arithmetic
from lmcast.ir.ops import Embed, Matmul
from lmcast.ir.tensor import Tensor


class QdqTarget(Onnx):
    """The device that such an export is planned for, with activations of 8 or 16 bits."""

    name = "onnx"

    def __init__(self, bits: int, group: int) -> None:
        super().__init__()
        self.arithmetic = Arithmetic(("int8c", f"int4g{group}", "f16", "f32"), f"int{bits}-static")
        self._zero = np.zeros((), f"i{bits // 8}")
        self.rules = {**rules.RULES, Matmul: self._matmul, Embed: self._embed}

    def identity(self) -> str:
        return f"{super().identity()} {self.arithmetic}"

    def arrays_of(self, constant: Tensor) -> list[WeightArray]:
        if not isinstance(format := constant.format, Grouped):
            return weights.arrays_of(constant)
        rows, width = constant.dim(0), constant.width
        scales = (rows,) if format.per_channel else (rows, math.ceil(width / format.group))
        codes = WeightArray("codes", np.dtype(np.int8), (rows, width), format.bits == 4)
        return [codes, WeightArray("scales", F32.dtype, scales)]

    def pack(self, constant: Tensor) -> Iterator[Array]:
        if not isinstance(constant.format, Grouped):
            yield from weights.pack(constant)
            return
        (codes, _), scales = self.arrays_of(constant), []
        for part in integer_weights(constant):  # all parts but the last have an even size
            scales.append(part.scales)
            values = part.values.view(np.uint8).ravel()
            pairs = np.pad(values, (0, len(values) % 2))
            yield pairs[::2] & 15 | pairs[1::2] << 4 if codes.has_nibbles else values
        yield np.zeros(codes.padded_size - codes.size, np.uint8)
        yield from scales

    def _matmul(self, t: Translator, tensor: Tensor) -> str:
        b, (x, matrix) = t.builder, Matmul.operands(tensor)
        if not isinstance(matrix.format, Grouped):
            return rules.RULES[Matmul](t, tensor)
        codes = b("QuantizeLinear", t.values[x], scale := input_scale(matrix) or 1.0, self._zero)
        rounded = b("DequantizeLinear", codes, scale, self._zero)
        return b("Gemm", rounded, _dequantised(t, matrix), transB=1)

    def _embed(self, t: Translator, tensor: Tensor) -> str:
        b, (table, tokens) = t.builder, Embed.operands(tensor)
        if not isinstance(table.format, Grouped):
            return rules.RULES[Embed](t, tensor)
        if not table.format.per_channel:  # `Gather` takes no 4-bit integers
            return b("Gather", _dequantised(t, table), t.values[tokens])
        rows = (b("Gather", array, t.values[tokens]) for array in b.weights(table))
        return b("DequantizeLinear", *rows, axis=0)


def _dequantised(t: Translator, matrix: Tensor) -> str:
    assert isinstance(matrix.format, Grouped)
    blocked = {"axis": 1, "block_size": matrix.format.group}
    how = {"axis": 0} if matrix.format.per_channel else blocked
    return t.builder("DequantizeLinear", *t.builder.weights(matrix), **how)
