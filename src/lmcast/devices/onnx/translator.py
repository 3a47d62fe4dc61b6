"""A segment's ops as ONNX nodes. How state is held is left to subclasses."""

import math
from abc import ABC, abstractmethod

import numpy as np
import onnx

from lmcast.devices.onnx.builder import MICROSOFT, Builder, Shape
from lmcast.devices.onnx.weights import bits_of
from lmcast.formats import F16, Grouped, Paged, Plain
from lmcast.formats.plain import F16_LIMIT
from lmcast.ir import ops
from lmcast.ir.leaves import Constant, Input, State
from lmcast.ir.memory import shape_of
from lmcast.ir.paged import Attention, CacheWrite, Convolve
from lmcast.ir.segment import Segment
from lmcast.ir.tensor import Columns, Mark, Reshape, Tensor


class Translator(ABC):
    """Each op's nodes are named after its place in the segment, for the profiler."""

    def __init__(self, segment: Segment) -> None:
        self.segment, self.b = segment, Builder()
        self.values: dict[Tensor, str] = {}

    def model(self, name: str = "segment") -> onnx.ModelProto:
        places = {op: index for index, op in enumerate(self.segment.ops)}
        for tensor in self.segment.graph.tensors:
            self.b.scope = f"op{places[tensor.origin]}" if tensor.origin in places else "main"
            self.values[tensor] = self._value(tensor, *(self.values[x] for x in tensor.inputs))
        for own, tensor in self.segment.outputs.items():
            self.output(own, tensor)
        return self.b.model(name)

    def input(self, name: str, tensor: Tensor) -> str:
        assert isinstance(tensor.format, Plain)
        return self.b.input(name, tensor.format.dtype, self.shape(tensor))

    def output(self, name: str, tensor: Tensor) -> None:
        assert isinstance(tensor.format, Plain)
        self.b.output(name, self.values[tensor], tensor.format.dtype, self.shape(tensor))

    def shape(self, tensor: Tensor) -> Shape:
        shape: list[int | str] = [*shape_of(tensor, self.segment.capacity.of(tensor))]
        return (
            shape if self.segment.is_static or not tensor.rows else [str(tensor.rows), *shape[1:]]
        )

    @abstractmethod
    def write(self, tensor: Tensor, x: str) -> str: ...

    @abstractmethod
    def attend(self, tensor: Tensor, q: str) -> str: ...

    @abstractmethod
    def history(self, tensor: Tensor) -> list[str]:
        """For each tap of a convolution, the rows that it meets."""

    def project(self, tensor: Tensor, x: str) -> str:
        """The result of a `Matmul`."""
        return self._matmul(x, tensor.inputs[1])

    def stored(self, cache: Tensor, x: str) -> str:
        """Rows in a cache's number type, with NaN for what that cannot hold."""
        assert isinstance(cache.format, Paged)
        if cache.format.element != F16:
            return x
        fits = self.b("Less", self.b("Abs", x), F16_LIMIT)
        return self.b.cast(self.b("Where", fits, x, math.nan), np.float16)

    def dense(self, tensor: Tensor, q: str, keys: str, values: str, mask: str) -> str:
        """Attention to [heads, positions, size], with a mask that adds to [rows, positions]."""
        assert isinstance(tensor.op, Attention)
        b, heads, size = self.b, tensor.inputs[1].dim(1), tensor.dim(2)
        keys, values = (b("Unsqueeze", b.cast(x, np.float32), [1]) for x in (keys, values))
        q = b("Mul", q, float(tensor.op.scale))
        q = b(
            "Reshape", b("Transpose", q, perm=[1, 0, 2]), [heads, tensor.dim(1) // heads, -1, size]
        )
        keys = b("Transpose", keys, perm=[0, 1, 3, 2])  # which ONNX Runtime folds into the matmul
        shares = b("Softmax", b("Add", b("MatMul", q, keys), mask), axis=-1)
        result = b("Reshape", b("MatMul", shares, values), [tensor.dim(1), -1, size])
        result = b("Transpose", result, perm=[1, 0, 2])
        if len(tensor.inputs) == 6:
            return result
        sees = b("Equal", b("ReduceMax", mask, [1], keepdims=1), 0.0)  # with firsts, some may not
        return b("Mul", result, b("Unsqueeze", b.cast(sees, np.float32), [2]))

    def columns(self, x: str, start: int, stop: int, axis: int = -1) -> str:
        return self.b("Slice", x, [start], [stop], [axis])

    def _value(self, tensor: Tensor, *inputs: str) -> str:
        b = self.b
        match tensor.op:
            case Input(name):
                return self.input(name, tensor)
            case Constant() | State():
                return "" if len(tensor.shape) > 1 else b.weights(tensor)[0]
            case Mark():
                return inputs[0]
            case Reshape(inner):
                return b("Reshape", inputs[0], [-1, *inner])
            case Columns(start, count):
                return self.columns(inputs[0], start, start + count)
            case ops.Pointwise() as op:
                return self._pointwise(op, *inputs)
            case ops.RmsNorm(eps):
                mean = b("ReduceMean", b("Pow", inputs[0], 2.0), [-1], keepdims=1)
                return b(
                    "Mul", b("Div", inputs[0], b("Sqrt", b("Add", mean, float(eps)))), inputs[1]
                )
            case ops.Centre():
                return b("Sub", inputs[0], b("ReduceMean", inputs[0], [-1], keepdims=1))
            case ops.Mean():
                return b("ReduceMean", inputs[0], [1], keepdims=0)
            case ops.Reorder():
                return b("Gather", inputs[0], b.cast(inputs[1], np.int64), axis=1)
            case ops.Select():
                return b("Gather", *inputs)
            case ops.Embed():
                return self._embed(tensor.inputs[0], inputs[1])
            case ops.Choose():
                result = inputs[1]
                for index, option in enumerate(inputs[2:], 1):
                    result = b("Where", self._is(inputs[0], index), option, result)
                return result
            case ops.Angles(scale):
                angles = b("Mul", b("Unsqueeze", b.cast(inputs[0], np.float32), [1]), inputs[1])
                return b(
                    "Mul", b("Concat", b("Cos", angles), b("Sin", angles), axis=1), float(scale)
                )
            case ops.Rope(start):
                return self._rope(tensor, start, *inputs)
            case ops.Adapt() as op:
                every = self._matmul(inputs[0], tensor.inputs[1])
                result = b("Mul", self.columns(every, 0, op.width), 0.0)
                for index in range(op.count):
                    own = self.columns(every, index * op.stride, index * op.stride + op.width)
                    result = b("Where", self._is(inputs[2], index + 1), own, result)
                return result
            case ops.Matmul():
                return self.project(tensor, inputs[0])
            case CacheWrite():
                return self.write(tensor, inputs[1])
            case Attention():
                return self.attend(tensor, inputs[0])
            case Convolve():
                terms = zip(self.history(tensor), inputs[1:-3], strict=True)
                return b("Sum", *(b("Mul", rows, tap) for rows, tap in terms))
        raise NotImplementedError(tensor.op.label)

    def _pointwise(self, op: ops.Pointwise, x: str, *others: str) -> str:
        b = self.b
        match op:
            case ops.Add() | ops.Mul():
                return b(type(op).__name__, x, *others)
            case ops.Scale(factor):
                return b("Mul", x, float(factor))
            case ops.Silu():
                return b("Mul", x, b("Sigmoid", x))
            case ops.Gelu() | ops.GeluTanh():
                return b("Gelu", x, approximate="none" if op == ops.Gelu() else "tanh")
            case ops.Clamp():
                return b("Min", b("Max", x, others[0]), others[1])
            case ops.SoftCap(limit):
                return b("Mul", b("Tanh", b("Div", x, float(limit))), float(limit))
        raise NotImplementedError(op.label)

    def _is(self, column: str, index: int) -> str:
        return self.b("Unsqueeze", self.b("Equal", column, np.array(index, np.int32)), [1])

    def _rope(self, tensor: Tensor, start: int, x: str, angles: str) -> str:
        b, half, size = self.b, tensor.inputs[1].width // 2, tensor.dim(2)
        cos, sin = b.several(2, "Split", b("Unsqueeze", angles, [1]), [half, half], axis=2)
        low, high = (self.columns(x, at, at + half) for at in (start, start + half))
        turned = (
            b("Sub", b("Mul", low, cos), b("Mul", high, sin)),
            b("Add", b("Mul", high, cos), b("Mul", low, sin)),
        )
        before = [self.columns(x, 0, start)] * (start > 0)
        after = [self.columns(x, start + 2 * half, size)] * (start + 2 * half < size)
        return b("Concat", *before, *turned, *after, axis=2)

    def _matmul(self, x: str, matrix: Tensor) -> str:
        b, format, (values, *numbers) = self.b, matrix.format, self.b.weights(matrix)
        if not isinstance(format, Grouped):
            return b("Gemm", x, b.cast(values, np.float32) if format == F16 else values, transB=1)
        count, depth = shape_of(matrix)
        if short := -depth % format.group:
            x = b("Pad", x, [0, 0, 0, short])
        shape = {
            "K": depth + short,
            "N": count,
            "bits": bits_of(format),
            "block_size": format.group,
        }
        level = 4 if self.segment.int8_activations else 0  # 4 lets it round activations to int8
        result = b(
            "MatMulNBits", x, values, numbers[0], domain=MICROSOFT, accuracy_level=level, **shape
        )
        for bases in numbers[1:]:
            groups = b("Reshape", x, [-1, (depth + short) // format.group, format.group])
            result = b("Gemm", b("ReduceSum", groups, [2], keepdims=0), bases, result, transB=1)
        return result

    def _embed(self, table: Tensor, tokens: str) -> str:
        b, format = self.b, table.format
        rows, *numbers = (b("Gather", part, tokens) for part in b.weights(table))
        rows = b.cast(rows, np.float32)
        if not isinstance(format, Grouped):
            return rows
        groups = math.ceil(table.width / format.group)
        if bits_of(format) == 4:
            rows = b("Unsqueeze", rows, [3])
            high = b("Floor", b("Mul", rows, 1 / 16))
            pairs = b("Concat", b("Sub", rows, b("Mul", high, 16.0)), high, axis=3)
            rows = b("Reshape", pairs, [-1, groups, format.group])
        rows = b("Sub", rows, float(1 << bits_of(format) - 1))
        for kind, number in zip(("Mul", "Add"), numbers, strict=False):
            rows = b(kind, rows, b("Unsqueeze", number, [2]))
        return self.columns(b("Reshape", rows, [-1, groups * format.group]), 0, table.width)
