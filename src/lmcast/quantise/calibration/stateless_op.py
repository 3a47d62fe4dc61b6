"""The base of the ops that take the place of those on state during calibration."""

from dataclasses import dataclass
from typing import ClassVar

from lmcast.formats import Array
from lmcast.ir.tensor import Op


@dataclass(frozen=True)
class StatelessOp(Op):
    """The form that an op on state takes when its rows are one whole sequence."""

    reads_other_rows: ClassVar[bool] = True

    def backward(self, inputs: list[Array], gradient: Array) -> list[Array]:
        """Return the gradients of the leading operands, given the gradient of the result."""
        raise NotImplementedError
