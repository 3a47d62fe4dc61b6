"""Each pointwise op as a kernel expression. Every back end uses this one definition."""

from lmcast.ir import activations, experts, ops
from lmcast.ir.tensor import Op
from lmcast.kernels import arithmetic
from lmcast.kernels.language.expression import Expr


def pointwise_value(op: Op, *operands: Expr) -> Expr:
    """Return a pointwise op's result, given its operands as scalars or as vectors."""
    match op, operands:
        case ops.Add(), (a, b):
            return a + b
        case ops.Mul(), (a, b):
            return a * b
        case ops.Scale(factor), (x,):
            return x * factor
        case ops.Silu(), (x,):
            return arithmetic.silu(x)
        case experts.Sigmoid(), (x,):
            return arithmetic.sigmoid(x)
        case activations.Exp(), (x,):
            return arithmetic.exp2(x * arithmetic.LOG2_E)
        case activations.Softplus(), (x,):
            return arithmetic.softplus(x)
        case activations.SquaredRelu(), (x,):
            return arithmetic.maximum(0.0, x) * arithmetic.maximum(0.0, x)
        case ops.Clamp(), (x, low, high):
            return arithmetic.minimum(high, arithmetic.maximum(low, x))
        case ops.Gelu(), (x,):
            return arithmetic.gelu(x)
        case ops.GeluTanh(), (x,):
            return arithmetic.gelu_tanh(x)
        case ops.SoftCap(limit), (x,):
            return arithmetic.tanh(x * (1 / limit)) * limit
    raise NotImplementedError(f"{op.label} has no case in lmcast.kernels.pointwise")
