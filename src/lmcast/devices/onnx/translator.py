"""Translates a segment into an ONNX graph, op by op. How state is held is left to subclasses."""

from abc import ABC, abstractmethod

import onnx

from lmcast.devices.onnx import Onnx
from lmcast.devices.onnx.builder import Builder, Shape
from lmcast.formats import Plain
from lmcast.ir.leaves import Constant, Input, State
from lmcast.ir.memory import shape_of
from lmcast.ir.segment import Segment
from lmcast.ir.tensor import Columns, Mark, Reshape, Tensor


class Translator(ABC):
    """The translation of one segment. Methods add nodes, and return the names of their values.

    Each op's nodes are named after its index in the segment, by which the profiler finds them.
    """

    def __init__(self, segment: Segment, device: Onnx) -> None:
        self.segment, self.builder, self._rules = segment, Builder(device.arrays_of), device.rules
        self.values: dict[Tensor, str] = {}  # empty for a leaf that is added where it is read

    def model(self, name: str = "segment") -> onnx.ModelProto:
        """Translate the whole segment, and return it as a graph with this name."""
        scopes = {op: f"op{index}" for index, op in enumerate(self.segment.ops)}
        for tensor in self.segment.graph.tensors:
            self.builder.scope = scopes.get(tensor.origin, "main")
            self.values[tensor] = self._translate(tensor)
        for output_name, tensor in self.segment.outputs.items():
            self.output(output_name, tensor)
        return self.builder.model(name)

    def operands(self, tensor: Tensor) -> list[str]:
        """Return the values of an op's operands."""
        return [self.values[x] for x in tensor.inputs]

    def input(self, name: str, tensor: Tensor) -> str:
        """Declare one of the segment's inputs."""
        assert isinstance(tensor.format, Plain)
        return self.builder.input(name, tensor.format.dtype, self.shape(tensor))

    def output(self, name: str, tensor: Tensor) -> None:
        """Declare one of the segment's outputs."""
        assert isinstance(tensor.format, Plain)
        self.builder.output(name, self.values[tensor], tensor.format.dtype, self.shape(tensor))

    def shape(self, tensor: Tensor) -> Shape:
        """Return a tensor's ONNX shape. Its rows are a named axis, unless the segment is static."""
        shape: list[int | str] = [*shape_of(tensor, self.segment.capacity.of(tensor))]
        return (
            shape if self.segment.is_static or not tensor.rows else [str(tensor.rows), *shape[1:]]
        )

    @abstractmethod
    def write(self, tensor: Tensor) -> str:
        """Translate a `CacheWrite`."""

    @abstractmethod
    def attend(self, tensor: Tensor) -> str:
        """Translate an `Attention`."""

    @abstractmethod
    def history(self, tensor: Tensor) -> list[str]:
        """Return, for each tap of a `Convolve`, the rows of its state that the tap multiplies."""

    def finish_matmul(self, tensor: Tensor, product: str) -> str:
        """Return the result of a `Matmul`, given its product. A subclass may add nodes here."""
        return product

    def _translate(self, tensor: Tensor) -> str:
        match tensor.op, self.operands(tensor):
            case Input(name), _:
                return self.input(name, tensor)
            case Constant() | State(), _:
                return "" if len(tensor.shape) > 1 else self.builder.weights(tensor)[0]
            case Mark(), [x]:
                return x
            case Reshape(inner), [x]:
                return self.builder("Reshape", x, [-1, *inner])
            case Columns(start, count), [x]:
                return self.builder.slice(x, start, start + count)
        return self._rules[type(tensor.op)](self, tensor)
