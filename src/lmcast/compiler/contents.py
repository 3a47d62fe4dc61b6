"""Records what quantising decided about a model's graphs, and restores it in a later build."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from lmcast.bundle.index import AdapterEntry, ConstantEntry, Contents, FactorsEntry, Rescaling
from lmcast.bundle.manifest import Settings, StaticInput
from lmcast.compiler.adapters import Unmerged
from lmcast.errors import SourceError, UsageError
from lmcast.formats import Array, Stored
from lmcast.ir.graph import Graph
from lmcast.ir.hadamard import Hadamard
from lmcast.ir.leaves import Constant
from lmcast.ir.memory import shape_of
from lmcast.ir.ops import Matmul, Reorder, matrix_of
from lmcast.ir.tensor import Tensor, Type
from lmcast.passes.adapt import adapters_in, is_for_adapters
from lmcast.passes.quantise import ORDER_SUFFIX
from lmcast.sources.lora import Factors
from lmcast.sources.quantised import Quantised

_WEIGHT_SETTINGS = ("quant", "group", "calibrated", "size", "lora")


def contents_of(
    graphs: Iterable[Graph],
    quant: str,
    settings: Settings,
    gains: Mapping[str, Array],
    adapters: Mapping[str, Unmerged],
    rescalings: Sequence[Rescaling],
    static_inputs: Mapping[str, StaticInput],
) -> Contents:
    """Return the index's record of some graphs whose constants have their final formats."""
    tensors = [tensor for graph in graphs for tensor in graph.tensors]
    matmuls = {matrix_of(t).name: t for t in tensors if isinstance(t.op, Matmul)}
    orders = {name: _order_of(matmul) for name, matmul in matmuls.items()}
    rotated = {name for name, t in matmuls.items() if Matmul.operands(t).x.op == Hadamard()}
    return Contents(
        quant=quant,
        settings={name: getattr(settings, name) for name in _WEIGHT_SETTINGS},
        constants={
            t.op.name: ConstantEntry(
                shape=shape_of(t),
                format=t.format.name,
                order=orders.get(t.op.name),
                rotated=t.op.name in rotated,
            )
            for t in tensors
            if isinstance(t.op, Constant)
        },
        gains={name: values.tolist() for name, values in gains.items()},
        adapters={
            name: AdapterEntry(
                digest=a.digest, modules={m: _entry(f) for m, f in a.modules.items()}
            )
            for name, a in adapters.items()
        },
        rescalings=list(rescalings),
        static_inputs=dict(static_inputs),
    )


def recorded_adapters(quantised: Quantised) -> dict[str, Unmerged]:
    """Return the adapters that some quantised weights hold, in their order."""
    contents = quantised.index.contents
    entries = {name: contents.adapters[name] for name in contents.settings["lora"]}
    shapes = [entry.modules for entry in entries.values()]
    return {
        name: Unmerged(entry.digest, modules)
        for (name, entry), modules in zip(
            entries.items(), adapters_in(quantised.constants, shapes), strict=True
        )
    }


def restored(graph: Graph, quantised: Quantised, has_new_adapters: bool) -> Graph:
    """Return a graph with the values and the formats that its constants were quantised to.

    With new adapters, the stacks of all adapters' factors are made anew. Any other constant
    that is not stored must follow from the config, or else UsageError is raised.
    """

    def rule(tensor: Tensor, _: tuple[Tensor, ...]) -> Tensor | None:
        if not isinstance(op := tensor.op, Constant):
            return None
        if has_new_adapters and is_for_adapters(op):
            return None
        stored = quantised.constants.get(op.name)
        if stored and stored.format and stored.shape == op.stored.shape:
            return replace(op, type=Type(tensor.shape, stored.format), stored=stored)()
        if stored is None and len(tensor.shape) == 1 and _is_readable(op.stored):
            return None
        source = quantised.index.source
        raise UsageError(
            f"{quantised.folder} cannot be rebuilt: {source.quantised_by} stored no {op.name} of "
            f"the shape {shape_of(tensor)}; compile it again from its source, {source.name}"
        )

    return graph.rewrite(rule)


def _order_of(matmul: Tensor) -> str | None:
    """Return the name of the vector by which the pass `quantise` permutes a matmul's input."""
    x = Matmul.operands(matmul).x
    vectors = (t.op for t in x.inputs if isinstance(x.op, Reorder))
    names = (op.name for op in vectors if isinstance(op, Constant))
    return next((name for name in names if name.endswith(ORDER_SUFFIX)), None)


def _entry(factors: Factors) -> FactorsEntry:
    (rank, inputs), (outputs, _) = factors.down.shape, factors.up.shape
    return FactorsEntry(rank=rank, inputs=inputs, outputs=outputs, is_table=factors.is_table)


def _is_readable(stored: Stored) -> bool:
    try:
        stored.read()
    except SourceError:
        return False
    return True
