"""A device that runs only add, multiply, RMS norm and SiLU. Its hardware is NumPy."""

import json
from functools import partial
from typing import Any

import numpy as np

from lmcast.plugin import Call, Context, Device, Files, Program, Runtime, Segment, Speeds, Tensor

KERNELS: dict[str, Any] = {
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "silu": lambda x: x * np.exp(-np.logaddexp(0, -x)),
    "rms_norm": lambda x, weight, eps: x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight,
}


class Toy(Device):
    speeds = Speeds(bytes=5e9, macs=2e9, link=10e9, call=30e-6)

    def hardware(self) -> str:
        return f"NumPy {np.__version__}"

    def refusal(self, op: Tensor) -> str | None:
        return None if op.op.label in KERNELS else "the toy has no kernel for it"

    def compile(self, segment: Segment) -> Files:
        """A program is a list of instructions on named registers."""
        leaves = segment.inputs | segment.constants
        registers = {tensor: name for name, tensor in leaves.items()}
        registers |= {op: f"r{index}" for index, op in enumerate(segment.ops)}

        def operand(x: Tensor) -> dict[str, Any]:
            """It may be a view: some columns of its origin's rows, in another shape."""
            view = [x.offset, x.width, x.shape[1:]] if x is not x.origin else None
            return {"register": registers[x.origin], "view": view}

        instructions = [
            {
                "kernel": op.op.label,
                "operands": list(map(operand, op.inputs)),
                "attributes": vars(op.op),
                "result": registers[op],
            }
            for op in segment.ops
        ]
        outputs = {name: registers[tensor] for name, tensor in segment.outputs.items()}
        return {"program.json": json.dumps([instructions, outputs]).encode()}

    def open(self, context: Context) -> Runtime:
        return ToyRuntime(context)


class ToyRuntime(Runtime):
    def __init__(self, context: Context) -> None:
        """The weights are copied to the device once. By default they are packed as float32."""
        self.weights = {
            name: np.array(context.packed(name)).view(np.float32).reshape(entry.shape)
            for name, entry in context.weights.items()
        }

    def load(self, files: Files) -> Program:
        return partial(self.run, *json.loads(files["program.json"]))

    def run(self, instructions: list[dict[str, Any]], outputs: dict[str, str], call: Call) -> None:
        with call.trace.transfer(sum(array.nbytes for array in call.inputs.values())):
            registers = {name: array.copy() for name, array in call.inputs.items()}

        def read(register: str, view: list[Any] | None) -> np.ndarray:
            values = registers[register] if register in registers else self.weights[register]
            if view is None:
                return values
            start, width, shape = view
            rows = values.reshape(len(values), np.prod(values.shape[1:]))
            return rows[:, start : start + width].reshape(len(values), *shape)

        for index, each in enumerate(instructions):
            with call.trace.op(index):
                with call.trace.span("fetch operands"):
                    operands = [read(**operand) for operand in each["operands"]]
                result = KERNELS[each["kernel"]](*operands, **each["attributes"])
            registers[each["result"]] = result
            call.trace.count("values computed", result.size)

        with call.trace.transfer(sum(array.nbytes for array in call.outputs.values())):
            for name, target in call.outputs.items():
                target[:] = registers[outputs[name]]
