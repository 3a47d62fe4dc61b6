"""Collects an ONNX graph's nodes, inputs, outputs and constants."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from lmcast.devices.onnx.weights import WeightArray
from lmcast.formats import Array
from lmcast.ir.segment import name_of
from lmcast.ir.tensor import Tensor
from lmcast.version import __version__

# A value's name, or a literal: a float is float32, and integers are int64.
Operand: TypeAlias = "str | float | Sequence[int] | Array"
Shape: TypeAlias = Sequence[int | str]


class Builder:
    """An ONNX graph under construction. Calling it adds a node, and returns its result's name.

    Weights are external data. The `location` of each is its constant's name, until `locate` sets it
    to a file.
    """

    def __init__(self, arrays_of: Callable[[Tensor], list[WeightArray]]) -> None:
        self._arrays_of = arrays_of
        self.scope = "main"  # the prefix of the names of the nodes that are added next
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: dict[str, onnx.ValueInfoProto] = {}
        self._outputs: list[onnx.ValueInfoProto] = []
        self._renamed: dict[str, str] = {}
        self._constants: dict[object, TensorProto] = {}

    def __call__(self, kind: str, *operands: Operand, **attributes: Any) -> str:
        return self.several(1, kind, *operands, **attributes)[0]

    def several(self, count: int, kind: str, *operands: Operand, **attributes: Any) -> list[str]:
        """Add a node with `count` results, and return their names."""
        name = f"{self.scope}.{len(self._nodes)}"
        results = [f"{name}:{index}" for index in range(count)]
        inputs = [x if isinstance(x, str) else self._literal(x) for x in operands]
        self._nodes.append(helper.make_node(kind, inputs, results, name, **attributes))
        return results

    def cast(self, value: str, dtype: Any) -> str:
        return self("Cast", value, to=_type(dtype))

    def slice(self, value: str, start: int, stop: int, axis: int = -1) -> str:
        return self("Slice", value, [start], [stop], [axis])

    def input(self, name: str, dtype: Any, shape: Shape) -> str:
        self._inputs[name] = helper.make_tensor_value_info(name, _type(dtype), shape)
        return name

    def output(self, name: str, value: str, dtype: Any, shape: Shape) -> None:
        """Declare an output. Its value is renamed, so it is computed in the caller's memory."""
        self._renamed[value] = name
        self._outputs.append(helper.make_tensor_value_info(name, _type(dtype), shape))

    def weights(self, constant: Tensor) -> list[str]:
        """Declare a constant's arrays as external data, and return their names."""
        names, offset = [], 0
        for array in self._arrays_of(constant):
            names.append(name := f"{name_of(constant)}.{array.name}")
            type = TensorProto.INT4 if array.has_nibbles else _type(array.dtype)
            tensor = TensorProto(name=name, data_type=type, dims=array.shape)
            tensor.data_location = TensorProto.EXTERNAL
            place = {"location": name_of(constant), "offset": offset, "length": array.size}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            self._constants[name], offset = tensor, offset + array.padded_size
        return names

    def model(self, name: str) -> onnx.ModelProto:
        """Return the finished model, without the nodes, inputs and weights that no output needs."""
        needed, nodes = {output.name for output in self._outputs}, []
        for node in reversed(self._nodes):
            for names in (node.input, node.output):
                names[:] = [self._renamed.get(value, value) for value in names]
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        inputs = [value for name, value in self._inputs.items() if name in needed]
        constants = [tensor for tensor in self._constants.values() if tensor.name in needed]
        graph = helper.make_graph(nodes[::-1], name, inputs, self._outputs, constants)
        versions = {"": 21} | {node.domain: 1 for node in nodes if node.domain}
        return helper.make_model(
            graph,
            opset_imports=[helper.make_opsetid(*opset) for opset in versions.items()],
            ir_version=10,
            producer_name="lmcast",
            producer_version=__version__,
        )

    def _literal(self, value: "float | Sequence[int] | Array") -> str:
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._constants:
            self._constants[key] = numpy_helper.from_array(array, f"c{len(self._constants)}")
        return self._constants[key].name


def locate(model: onnx.ModelProto, file: str, offsets: Mapping[str, int]) -> None:
    """Point a model's external weights at a file, given each constant's offset in it."""
    for tensor in model.graph.initializer:
        if tensor.external_data:
            location, offset, _ = tensor.external_data
            offset.value, location.value = str(int(offset.value) + offsets[location.value]), file


def _type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
