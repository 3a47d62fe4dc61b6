"""Adds LoRA adapters to a graph, unmerged. An input says which adapter each row takes, if any."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import pairwise

import numpy as np

from lmcast.bundle.index import FactorsEntry
from lmcast.formats import I32, Plain, Stored
from lmcast.formats.panels import PANEL
from lmcast.formats.ranges import format_that_holds
from lmcast.ir.entry_points import Entry, InputName
from lmcast.ir.graph import Graph
from lmcast.ir.leaves import AdapterWeights, Constant, Input, constant
from lmcast.ir.ops import Adapt, Add, Choose, Embed, Matmul, matrix_of
from lmcast.ir.tensor import Rows, Tensor, Type
from lmcast.sources.lora import Factors

_TABLE, _HEAD = "model.embed_tokens", "lm_head"


def module_of(use: Tensor) -> tuple[str, slice]:
    """Return the checkpoint's module for an `Embed` or a `Matmul`, and the outputs that it gives.

    The outputs are only a part of the module's where a fused matrix has been cut apart.
    """
    found = re.fullmatch(r"(.+?)(?:\.weight(?:\[(\d+):(\d+)\])?)?", matrix_of(use).name)
    assert found
    module = found[1]
    if module in (_TABLE, _HEAD):  # even where they share weights, each has its own adapter
        module = _HEAD if isinstance(use.op, Matmul) else _TABLE
    return module, slice(int(found[2]), int(found[3])) if found[2] else slice(0, use.width)


def adapt(
    entry: Entry, graph: Graph, adapters: Sequence[Mapping[str, Factors]], format: Plain
) -> Graph:
    """Return the graph with x × Aᵀ × Bᵀ added to the result of each module that has an adapter.

    Each adapter's factors are by module. `entry` is the graph's entry point, and `format` is the
    format of the factors.
    """

    @cache
    def adapter_indices(rows: Rows | None) -> Tensor:
        assert rows
        name = InputName.WANTED_ADAPTERS if rows is Rows.WANTED else InputName.ADAPTERS
        return Input(entry.tensor_name(name), Type((rows,), I32))()

    made: dict[str, Tensor] = {}

    def weights(name: str, stored: Stored) -> Tensor:
        type = Type(stored.shape, format_that_holds(format, stored))
        return made.setdefault(name, AdapterWeights(name, type, stored)())

    @cache
    def projected_down(module: str, x: Tensor) -> Tensor:
        """Return x × Aᵀ. For an embedding, `x` is tokens, and the product is a look-up."""
        downs = [adapter[module].down if module in adapter else None for adapter in adapters]
        rank = max(down.shape[0] for down in downs if down)
        if x.format != I32:
            stack = weights(f"{module}.lora_A", _stacked(downs, rank, x.width))
            return Adapt(len(adapters), rank)(x, stack, adapter_indices(x.rows))
        zeros = constant(f"{module}.lora_zeros", Stored.of(np.zeros(rank)))
        tables = (
            down and weights(f"{module}.lora_A.{index}", _transposed(down, rank))
            for index, down in enumerate(downs)
        )
        looked_up = (Embed()(table, x) if table else zeros for table in tables)
        return Choose()(adapter_indices(x.rows), zeros, *looked_up)

    def rule(tensor: Tensor, inputs: tuple[Tensor, ...]) -> Tensor | None:
        if not isinstance(tensor.op, Embed | Matmul):
            return None
        module, outputs = module_of(tensor)
        rows = np.arange(outputs.start, outputs.stop)
        ups = [a[module].up.picked(rows) if module in a else None for a in adapters]
        if not any(ups):
            return None
        (x,) = (operand for operand in inputs if operand.rows)  # activations, or tokens
        low = projected_down(module, x)
        stack = weights(f"{module}.lora_B[{rows[0]}:]", _stacked(ups, len(rows), low.width))
        update = Adapt(len(adapters), len(rows))(low, stack, adapter_indices(low.rows))
        return Add()(tensor.op(*inputs), update)

    return graph.rewrite(rule)


def is_for_adapters(constant: Constant) -> bool:
    """Return whether `adapt` has made a constant."""
    return isinstance(constant, AdapterWeights) or constant.name.endswith(".lora_zeros")


def adapters_in(
    constants: Mapping[str, Stored], adapters: Sequence[Mapping[str, FactorsEntry]]
) -> list[dict[str, Factors]]:
    """Return the adapters of these shapes from which `adapt` has made some constants."""
    starts: defaultdict[str, list[int]] = defaultdict(list)  # of the parts of each module's outputs
    for found in filter(None, (re.fullmatch(r"(.+)\.lora_B\[(\d+):\]", n) for n in constants)):
        starts[found[1]].append(int(found[2]))

    def part(name: str, index: int, rows: int, width: int) -> Stored:
        first = index * (constants[name].shape[0] // len(adapters))
        chosen = constants[name].sliced(range(first, first + rows))
        return chosen.changed(lambda values: values[:, :width], rows, width)

    def factors(module: str, index: int, entry: FactorsEntry) -> Factors:
        if entry.is_table:
            down = constants[f"{module}.lora_A.{index}"].transposed().sliced(range(entry.rank))
        else:
            down = part(f"{module}.lora_A", index, entry.rank, entry.inputs)
        bounds = pairwise([*sorted(starts[module]), entry.outputs])
        ups = [part(f"{module}.lora_B[{a}:]", index, b - a, entry.rank) for a, b in bounds]
        return Factors(down, Stored.joined(ups), entry.is_table)

    return [
        {module: factors(module, index, entry) for module, entry in adapter.items()}
        for index, adapter in enumerate(adapters)
    ]


def _stacked(matrices: Sequence[Stored | None], rows: int, depth: int) -> Stored:
    """Stack matrices vertically, each padded with zeros to whole panels and to `depth` columns."""
    rows += -rows % PANEL
    absent = Stored.of(np.zeros((0, depth)))
    return Stored.joined([(matrix or absent).padded(rows, depth) for matrix in matrices])


def _transposed(down: Stored, rank: int) -> Stored:
    whole = cache(lambda: np.pad(down.read().T, ((0, 0), (0, rank - down.shape[0]))))
    return Stored((down.shape[1], rank), lambda rows: whole()[rows])
