"""The rounding by which the interpreter follows the arithmetic that a device states."""

from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from lmcast.formats import F32, FLOATS, Array, Grouped
from lmcast.formats.arithmetic import Arithmetic
from lmcast.formats.levels import inverse
from lmcast.ir.ops import Matmul, matrix_of
from lmcast.ir.paged import stored_rows, writes_state
from lmcast.ir.tensor import Tensor


@dataclass(frozen=True)
class Rounding:
    """Rounds the operands and the results of a device's `ops`.

    A value that lies almost halfway between two codes may round either way on a correct device.
    To show how much that matters, a `nudge` moves each value before it is rounded, by that share of
    its row's largest.
    """

    arithmetic: Arithmetic
    ops: Container[Tensor]
    nudge: float = 0

    def operand(self, tensor: Tensor, index: int, values: Array) -> Array:
        """Return one of an op's operands as the device takes it."""
        x = tensor.inputs[index]
        if tensor not in self.ops or not (x.rows and x.format == F32 and values.size):
            return values
        if writes_state(tensor) and x is stored_rows(tensor):
            values = values + self.nudge * _peaks(values)
        largest = self.arithmetic.largest_code
        if not (largest and tensor.op == Matmul()):
            return self.result(tensor, values)
        if not isinstance((matrix := matrix_of(tensor)).type.format, Grouped):
            return values
        is_static = self.arithmetic.is_static
        scales = np.array(matrix.input_scale, np.float32) if is_static else _peaks(values) / largest
        with np.errstate(invalid="ignore"):
            codes = (values * inverse(scales)).clip(-largest, largest)
            return np.asarray(np.rint(codes + self.nudge * _peaks(codes)) * scales)

    def result(self, tensor: Tensor, values: Array) -> Array:
        """Return an op's result as the device holds it."""
        if tensor not in self.ops or values.dtype != F32.dtype:
            return values
        return FLOATS.get(self.arithmetic.activations, F32).round(values)


def _peaks(values: Array) -> Array:
    """Return the largest magnitude in each row, in a shape that broadcasts to the values."""
    return np.asarray(np.abs(values).max(tuple(range(1, values.ndim)), keepdims=True))
