"""Checks a compiled kernel against the interpreter, on random rows."""

import ctypes
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import numpy as np

from lmcast.errors import LmcastError
from lmcast.formats import BF16, F16, I8, Array, BlockedInt8, Grouped, Paged, Plain
from lmcast.formats.activations import BLOCK
from lmcast.formats.plain import F16_LIMIT
from lmcast.ir.graph import Region
from lmcast.ir.interpreter import evaluate, on_demand
from lmcast.ir.leaves import StackedWeights
from lmcast.ir.memory import arguments, offset_of, size_of
from lmcast.ir.ops import Product
from lmcast.ir.paged import StateOp, storage, stored_rows
from lmcast.ir.recurrent import RecurrentOp
from lmcast.ir.samples import Draw, ordinary, sample_inputs
from lmcast.ir.tensor import Tensor
from lmcast.plan.launches import Code

# The error allowed, as a share of an output's largest value. Summing n terms in another order moves
# a value by about √n × 6e-8.
TOLERANCE = 1e-4

# Between them, these numbers of rows use every tile size of every instruction set, both with and
# without staging the unpacked weights.
ROWS = (1, 2, 4, 6, 8, 14, 23)


class KernelError(LmcastError):
    """Generated code gave a wrong result."""


def aligned_bytes(size: int) -> Array:
    """Return uninitialised bytes that start at a multiple of 64."""
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size]


# A function that runs a kernel, given its buffers, a workspace and the numbers of rows and threads.
Execute: TypeAlias = Callable[[Code, list[Array], Array, int, int], None]


@dataclass(frozen=True)
class InProcess:
    """Runs the kernels of a loaded library on the calling thread.

    It runs each phase's tasks from the last to the first, since their order must not matter.
    """

    library: ctypes.CDLL

    def __call__(
        self, kernel: Code, buffers: list[Array], workspace: Array, rows: int, threads: int
    ) -> None:
        addresses = (ctypes.c_void_p * len(buffers))(*(buffer.ctypes.data for buffer in buffers))
        shared = addresses, ctypes.c_int64(rows), ctypes.c_int64(threads)
        for names in kernel.phases:
            count, task = (self.library[name] for name in names)
            count.restype, task.restype = ctypes.c_int64, None
            for index in reversed(range(count(*shared))):
                task(*shared, ctypes.c_int64(index), ctypes.c_void_p(workspace.ctypes.data))


@dataclass(frozen=True)
class KernelCheck:
    """Compares the compiled kernel of one region with the interpreter."""

    region: Region
    code: Code
    execute: Execute
    packed: Mapping[Tensor, Array]  # the bytes of the region's constants
    allocate: Callable[[int], Array] = aligned_bytes

    def run(
        self,
        row_counts: tuple[int, ...] = ROWS,
        threads: int = 2,
        seed: int = 0,
        draw: Draw = ordinary,
    ) -> None:
        """Run the kernel on each number of rows, and raise KernelError if an output is wrong."""
        products = (tensor for tensor in self.region.tensors if isinstance(tensor.op, Product))
        matrices = (Product.factors(product).weights for product in products)
        constants = {matrix: _read_once(matrix) for matrix in matrices}
        first, random = self.region.tensors[0], np.random.default_rng(seed)
        updated = StateOp.states(first) if isinstance(first.op, RecurrentOp) else ()
        for rows in row_counts:
            inputs = sample_inputs(self.region, rows, random, draw)
            memory = self.launch(inputs, rows, threads)
            expected = evaluate(self.region.tensors, {**constants, **inputs})
            for output in (*self.region.outputs, *updated):
                if not _agrees(output, memory[storage(output)], expected):
                    raise KernelError(
                        f"the kernel {self.region} gives a wrong {output.op.label} for {rows} "
                        "rows. This is a fault in lmcast or in the C compiler; "
                        "another --target may avoid it"
                    )

    def launch(
        self, inputs: Mapping[Tensor, Array], rows: int, threads: int
    ) -> dict[Tensor, Array]:
        """Run the kernel once, and return the bytes of each of its arguments afterwards."""
        memory = dict(self.packed)
        for tensor, values in inputs.items():
            assert not isinstance(tensor.format, Grouped)
            # Quantised values encode to the codes that they came from.
            stored = np.ascontiguousarray(tensor.format.encode(values))
            memory[storage(tensor)] = self.allocate(stored.nbytes)
            memory[storage(tensor)][:] = stored.view(np.uint8).ravel()
        for tensor in arguments(self.region):
            if tensor.origin is not tensor:
                memory[tensor] = memory[tensor.origin][offset_of(tensor) :]
            elif tensor not in memory:
                memory[tensor] = self._poisoned(size_of(tensor, rows))

        kernel = self.code
        buffers = [memory[tensor] for tensor in arguments(self.region)]
        buffers.append(self._poisoned(kernel.partials.size(rows) if kernel.partials else 0))
        workspace = self._poisoned(kernel.workspace)
        self.execute(kernel, buffers, workspace, rows, threads)
        return memory

    def _poisoned(self, size: int) -> Array:
        """Return bytes that read as NaN, so that an unwritten value cannot pass for a zero."""
        memory = self.allocate(size)
        memory[:] = 0xFF
        return memory


def _read_once(matrix: Tensor) -> Array:
    """Return a matrix's rounded values. Those of a stack are read as far as they are used."""
    if isinstance(op := matrix.op, StackedWeights):
        return on_demand(op.stored.shape, cache(lambda start, stop: op.rounded(slice(start, stop))))
    return op.evaluate([])


def _agrees(tensor: Tensor, memory: Array, values: Mapping[Tensor, Array]) -> bool:
    """Return whether the bytes of a kernel's output match the interpreter's values.

    Two values may differ by the tolerance, and may then round to neighbours in their format.
    """
    expected = values[tensor].astype(np.float32)
    allowed = TOLERANCE * np.abs(np.nan_to_num(expected)).max()
    if isinstance(tensor.format, Plain):
        found = memory.view(tensor.format.dtype).reshape(expected.shape).astype(np.float32)
    elif isinstance(tensor.format, Paged):
        found = tensor.format.decode(memory, tensor.dim(2), tensor.dim(3)).reshape(expected.shape)
        is_narrow = tensor.format.element in (F16, I8)
        largest = np.abs(values[stored_rows(tensor).origin]).max() if is_narrow else 0
        if largest > F16_LIMIT / 2:
            # Random rows may overflow a cache, and at its limit only one side need give NaN.
            allowed, is_past = TOLERANCE * largest, np.isnan(found) | np.isnan(expected)
            found, expected = np.where(is_past, 0, found), np.where(is_past, 0, expected)
        if tensor.format.element == F16:
            allowed = allowed + np.maximum(np.abs(expected) * 2.0**-10, 2.0**-24)
        elif tensor.format.element == BF16:
            allowed = allowed + np.abs(expected) * 2.0**-7
        elif tensor.format.element == I8:  # one step of the code, and one of its scale
            allowed = allowed + np.abs(expected).max(axis=-1, keepdims=True) * (1 / 127 + 2.0**-9)
    else:
        assert isinstance(tensor.format, BlockedInt8)
        records = memory.view(tensor.format.record).reshape(len(expected), -1)
        offsets = tensor.format.offsets(records)
        if not all(np.array_equal(records[name], offsets[name]) for name in offsets):
            return False
        found = tensor.format.decode(records, tensor.width)
        allowed = allowed + np.repeat(records["scale"], BLOCK, axis=1)[:, : tensor.width]
    untouched = np.isnan(expected) & np.isnan(found)
    return bool(np.all((np.abs(found - expected) <= allowed) | untouched))
