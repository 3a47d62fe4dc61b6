"""Devices as chip vendors would write them, with nothing but the public names of a plug-in."""

import json
import math
import tempfile
import zlib
from functools import partial
from multiprocessing.connection import Client, Listener

import ml_dtypes
import numpy as np
from lmcast_toy import KERNELS, Toy, ToyRuntime

from lmcast.plugin import Arithmetic, Device, Runtime, float_weights, input_scale, integer_weights
from lmcast.plugin.npu import Npu, Simulator

BF16 = ml_dtypes.bfloat16


def by_row(x, rounding=np.rint):
    """Return rows as int8 codes, and the scale of each."""
    scales = np.abs(x).max(axis=1, keepdims=True, initial=0) / np.float32(127)
    return rounding(x / np.where(scales > 0, scales, 1)), scales


class Kernels(Device):
    """A device that runs each of a segment's kernels by the function of that name in NumPy.

    A matrix is packed as its int8 values, and then a scale for each output.
    """

    def hardware(self):
        return "NumPy"

    def refusal(self, op):
        return "it has only fused kernels"

    def names(self, kernel):
        """Return the operands and the results of a kernel, by the names that its function takes."""
        raise NotImplementedError

    def size(self, leaf):
        if len(leaf.shape) == 2:
            return leaf.shape[0] * (leaf.width + 4)
        return math.prod(leaf.shape) * (4 if len(leaf.shape) == 1 else 2)

    def pack(self, constant):
        if len(constant.shape) == 1:
            return float_weights(constant)
        parts = list(integer_weights(constant))
        assert all(p.group == constant.width and (p.scales >= 0).all() for p in parts)
        return [p.values for p in parts] + [p.scales for p in parts]

    def compile(self, segment):
        leaves = segment.inputs | segment.constants | segment.state
        registers = {tensor: name for name, tensor in leaves.items()}
        registers |= {op: f"r{index}" for index, op in enumerate(segment.ops)}

        def operand(x):
            return [registers[x.origin], x.offset, x.shape[1:] if x.rows else None]

        program = []
        for kernel in segment.kernels:
            operands, results, attributes = self.names(kernel)
            operands, results = list(map(operand, operands)), [registers[y] for y in results]
            ops = list(map(segment.ops.index, kernel.ops))
            program.append([kernel.name, operands, results, attributes, ops])
        outputs = {name: registers[tensor] for name, tensor in segment.outputs.items()}
        return {"program.json": json.dumps([program, outputs]).encode()}

    def open(self, context):
        return KernelsRuntime(self, context)


class KernelsRuntime(Runtime):
    def __init__(self, device, context):
        self._device, self._weights = device, {}
        self._state = {n: np.zeros(entry.shape, BF16) for n, entry in context.state.items()}
        for name, entry in context.weights.items():
            data, count = context.packed(name).copy(), math.prod(entry.shape)
            self._weights[name] = (
                data.view(np.float32)
                if len(entry.shape) == 1
                else (
                    data[:count].view(np.int8).reshape(entry.shape),
                    data[count:].view(np.float32),
                )
            )

    def load(self, files):
        return partial(self._run, *json.loads(files["program.json"]))

    def _run(self, program, outputs, call):
        values = (
            self._weights | {n: self._state[s] for n, s in call.state.items()} | dict(call.inputs)
        )

        def read(register, offset, shape):
            if shape is None:
                return values[register]
            whole = values[register]
            rows = whole.reshape(len(whole), math.prod(whole.shape[1:]))
            return rows[:, offset : offset + math.prod(shape)].reshape(len(rows), *shape)

        for name, operands, results, attributes, ops in program:
            with call.trace.op(*ops), np.errstate(all="ignore"):
                found = getattr(self._device, name)(*(read(*x) for x in operands), *attributes)
            values |= zip(results, found, strict=True)
        for name, target in call.outputs.items():
            target[:] = values[outputs[name]].reshape(target.shape)


class Fused(Kernels):
    """A device with only fused kernels, per-channel int8 weights and a scale for each row.

    Its argument names a kernel that is subtly broken, or is `unstated` to keep its rounding secret.
    """

    arithmetic = Arithmetic(weights=["int8c"], activations="int8-row", cache="bf16")
    patterns = {  # noqa: RUF012
        "mlp": "matmul(mul(silu(matmul(x, gate)), matmul(x, up)), down)",
        "add_norm": "rms_norm(total := add(a, b), weight)",
        "attend": """attention(
            rope(q, angles),
            cache_write(keys, rope(k, angles), positions, slots, tables),
            cache_write(values, v, positions, slots, tables),
            positions, slots, tables
        )""",
    }

    def __init__(self, argument=""):
        super().__init__(argument)
        if argument == "unstated":
            self.arithmetic = Arithmetic(weights=["int8c"], cache="bf16")

    def fused_refusal(self, kernel):
        if kernel.name == "attend" and kernel["angles"].width != kernel["q"].shape[2]:
            return "it rotates whole heads"
        if kernel.name == "attend" and kernel["keys"].op.label != "state":
            return "it has no tower"
        return None

    def names(self, kernel):
        op, (given, kept) = (
            kernel.result.op,
            {
                "mlp": ("x gate up down", ""),
                "add_norm": ("a b weight", "total"),
                "attend": ("q k v angles keys values positions slots tables", ""),
            }[kernel.name],
        )
        results = [*(kernel[name] for name in kept.split()), kernel.result]
        return [kernel[name] for name in given.split()], results, list(vars(op).values())

    def _product(self, x, matrix):
        codes, scales = by_row(x, np.trunc if self.argument == "mlp" else np.rint)
        return (codes @ matrix[0].T.astype(np.float32)) * scales * matrix[1]

    def mlp(self, x, gate, up, down):
        gated = KERNELS["silu"](self._product(x, gate)) * self._product(x, up)
        return [self._product(gated, down)]

    def add_norm(self, a, b, weight, eps):
        gain = 1.002 if self.argument == "add_norm" else 1
        return a + b, KERNELS["rms_norm"](a + b, weight, eps) * gain

    def attend(self, q, k, v, angles, keys, values, positions, slots, tables, scale, window):
        cos, sin = np.split(angles[:, None], 2, axis=2)

        def rotated(x):
            a, b = np.split(x, 2, axis=2)
            return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=2)

        def place(positions, slots):
            entries, offsets = np.divmod(positions, keys.shape[2])
            return tables[slots, entries % tables.shape[1]], slice(None), offsets

        keys[place(positions, slots)], values[place(positions, slots)] = rotated(k), v
        q, result = rotated(q) * scale, np.zeros_like(q)
        for row, (last, slot) in enumerate(zip(positions, slots, strict=True)):
            first = max(0, last + 1 - (window or last + 1))
            first += self.argument == "attend" and last > 30  # it forgets one position
            seen = place(np.arange(first, last + 1), slot)
            own_keys, own_values = (
                x[seen].astype(np.float32).swapaxes(0, 1) for x in (keys, values)
            )
            scores = q[row].reshape(len(own_keys), -1, q.shape[2]) @ own_keys.swapaxes(1, 2)
            weights = np.exp(scores - scores.max(axis=2, keepdims=True))
            result[row] = (weights @ own_values / weights.sum(2, keepdims=True)).reshape(
                q.shape[1:]
            )
        return [result]


class Rounder(Kernels):
    """A device with a matmul alone. Its argument is the activations that it rounds to.

    After a comma comes what it states, if that is another kind.
    """

    def __init__(self, argument=""):
        super().__init__(argument)
        self._kind, _, stated = argument.partition(",")
        self.arithmetic = Arithmetic(["int4c", "int8c"], stated or self._kind)

    def refusal(self, op):
        return None if op.op.label == "matmul" else "it only multiplies"

    def names(self, kernel):
        x, matrix = kernel.result.inputs
        return [x, matrix], [kernel.result], [input_scale(matrix)]

    def matmul(self, x, matrix, scale):
        if self._kind == "int8-row":
            x = np.multiply(*by_row(x))
        elif self._kind == "int8-static":
            x = np.rint(x / np.float32(scale)).clip(-127, 127) * np.float32(scale)
        else:
            x = x.astype({"bf16": BF16, "f16": np.float16}[self._kind]).astype(np.float32)
        return [x @ matrix[0].T.astype(np.float32) * matrix[1]]


class Linked(Toy):
    """The toy with links of its own, which are Unix sockets to the first rank.

    The rank that its argument names fails before it has met the others.
    """

    has_links = True

    def refusal(self, op):
        return None if op.op.label in ("all_reduce", "merge_attention") else super().refusal(op)

    def open(self, context):
        if self.argument == str(context.ranks.rank):
            raise OSError("its cable is loose")
        return LinkedRuntime(context)


class LinkedRuntime(ToyRuntime):
    def __init__(self, context):
        super().__init__(context)
        self._ranks = ranks = context.ranks
        with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/link") as listener:
            first, *_ = ranks.exchange(listener.address.encode())
            self._links = [Client(first.decode())] if ranks.rank else []
            self._links += [listener.accept() for _ in range(0 if ranks.rank else ranks.count - 1)]
        KERNELS.update(all_reduce=self._all_reduce, merge_attention=self._merge_attention)

    def close(self):
        del KERNELS["all_reduce"], KERNELS["merge_attention"]

    def _gathered(self, own, number):
        """Return every rank's array, and check that all are in the same collective."""
        if self._ranks.rank:
            self._links[0].send((self._ranks.rank, number, own))
            return self._links[0].recv()
        said = sorted((link.recv() for link in self._links), key=lambda each: each[0])
        assert {other for _, other, _ in said} == {number}
        everyone = [own, *(array for *_, array in said)]
        for link in self._links:
            link.send(everyone)
        return everyone

    def _all_reduce(self, x, number):
        return sum(self._gathered(x, number)) if len(x) else x

    def _merge_attention(self, x, number, first, count):
        if not len(x):
            return x[..., :-2]
        peaks, totals = np.moveaxis(self._gathered(x[..., -2:], number)[first:][:count], -1, 0)
        top = np.where(totals > 0, peaks, -1e30).max(axis=0)
        whole = (np.exp2(np.minimum(peaks - top, 0)) * totals).sum(axis=0)
        shares = np.exp2(np.minimum(x[..., -2] - top, 0)) / np.maximum(whole, 1e-30)
        return x[..., :-2] * shares[..., None]


class Acme(Npu):
    """An NPU with an encoding and a driver of its own. Behind the driver is the simulator."""

    default_chip = "large"

    def hardware(self):
        return "an Acme board"

    def encode(self, machine, instructions):
        return b"ACME" + zlib.compress(super().encode(machine, instructions))

    def disassemble(self, binary):
        return ["; Acme", *super().disassemble(zlib.decompress(binary[4:]))]

    def open_driver(self):
        return AcmeDriver()


class AcmeDriver(Simulator):
    def load(self, binary, manifest):
        assert binary.startswith(b"ACME")
        return super().load(zlib.decompress(binary[4:]), manifest)

    def run(self, program, table, regions):
        super().run(program, table, regions)
        return {"doorbells": 1}
