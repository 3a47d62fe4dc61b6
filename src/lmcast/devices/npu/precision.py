"""Chooses the type in which each matmul gets its activations, and adds the op that converts them.

The finest type is taken that costs no time worth counting. So decode, which waits for DRAM, has
about 16 bits, and only large prefills are rounded as coarsely as `--activations` allows.
"""

from dataclasses import dataclass
from functools import cache

from lmcast.devices.npu.chip import Chip
from lmcast.devices.npu.constants import Packing
from lmcast.devices.npu.costs import slowness
from lmcast.devices.npu.isa import BLOCK, Narrow
from lmcast.formats import BF16, F32, Q8, Array, Format, every_weight_format
from lmcast.formats.arithmetic import Arithmetic
from lmcast.ir.graph import Graph
from lmcast.ir.ops import Matmul, MatmulOperands, RowOp
from lmcast.ir.segment import Segment
from lmcast.ir.tensor import Tensor, Type

_FINEST_FIRST = Narrow.BF16_PAIR, Narrow.INT8_PAIR, Narrow.BF16, Narrow.INT8

# The format that each coarse type rounds to. The other types are pairs, and as good as exact.
_COARSE: dict[Narrow, Format] = {Narrow.INT8: Q8, Narrow.BF16: BF16}

# Work of fewer cycles is always done finely. A layer of a billion-weight model takes 30 times more.
_NEGLIGIBLE = 20_000


@dataclass(frozen=True)
class Narrowing(RowOp):
    """Converts activations to the type in which the matrix unit takes them."""

    type: Narrow

    def fusion_width(self, result: Tensor) -> int | None:
        return BLOCK if self.type <= Narrow.INT8_PAIR else 1

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        (x,) = inputs
        return x.type

    def evaluate(self, inputs: list[Array]) -> Array:
        (x,) = inputs
        return _COARSE.get(self.type, F32).round(x)


def takes(chip: Chip, format: Format) -> bool:
    """Return whether a chip can multiply by weights of a format. Float ones need bf16 rows."""
    packing = Packing.of(format, chip.matrix.weights)
    return bool(packing and (packing.scale or "bf16" in chip.matrix.activations))


def arithmetic_of(chip: Chip) -> Arithmetic:
    """Return the formats that a chip wants. Its activations are chosen for each matmul."""
    weights = [format.name for format in every_weight_format() if takes(chip, format)]
    return Arithmetic(weights, cache="bf16" if "bf16" in weights and "f16" not in weights else None)


def rounds(graph: Graph) -> bool:
    """Return whether any matmul in a graph takes coarsely rounded activations."""
    return any(isinstance(t.op, Narrowing) and t.op.type in _COARSE for t in graph.tensors)


def packing_of(chip: Chip, matrix: Tensor) -> Packing:
    """Return the packing of a matrix that the chip is known to take."""
    packing = Packing.of(matrix.format, chip.matrix.weights)
    assert packing
    return packing


def finest(chip: Chip, macs: int, dram_bytes: int, is_float: bool) -> Narrow:
    """Return the finest activation type that does not slow some work down, or else the fastest.

    The work is given as its multiply-accumulates and its bytes read from DRAM. Float weights take
    only bf16.
    """
    machine, kinds = chip.machine, {"bf16"} if is_float else set(chip.matrix.activations)
    types = [type for type in _FINEST_FIRST if type.name.lower().removesuffix("_pair") in kinds]
    spare = max(0.8 * dram_bytes / machine.dram_bandwidth, _NEGLIGIBLE)
    cycles = macs / (machine.tiles * machine.depth * machine.width)
    quickest = min(types, key=lambda type: slowness(machine, type))
    return next((type for type in types if cycles * slowness(machine, type) <= spare), quickest)


def with_narrowing(chip: Chip, segment: Segment) -> Graph:
    """Return a segment's graph with a `Narrowing` of each tensor that matmuls read."""
    graph = segment.graph

    @cache
    def narrowed(old: Tensor, new: Tensor) -> Tensor:
        matrices = [Matmul.operands(r).weights for r in graph.readers[old] if r.op == Matmul()]
        packings = [packing_of(chip, matrix) for matrix in matrices]
        size = sum(m.dim(0) * p.stored(m.width) for m, p in zip(matrices, packings, strict=True))
        macs = segment.capacity.of(old) * sum(m.dim(0) * m.width for m in matrices)
        is_float = not all(packing.scale for packing in packings)
        type = finest(chip, macs * segment.int8_activations, size, is_float)
        return Narrowing(type)(new.reshape(new.width))

    def rule(tensor: Tensor, inputs: tuple[Tensor, ...]) -> Tensor | None:
        if tensor.op != Matmul():
            return None
        old, new = Matmul.operands(tensor), MatmulOperands(*inputs)
        return Matmul()(narrowed(old.x.origin, new.x.origin), new.weights)

    return graph.rewrite(rule)
