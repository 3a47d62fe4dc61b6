"""The rules that a graph must keep between passes. Each check raises GraphError."""

from collections import Counter
from collections.abc import Container, Sequence

from lmcast.ir.graph import Graph, Region, computed
from lmcast.ir.leaves import Leaf, State
from lmcast.ir.paged import CacheWrite
from lmcast.ir.tensor import GraphError, Tensor, require


def check_graph(graph: Graph) -> None:
    for tensor in graph.tensors:
        inferred = tensor.op(*tensor.inputs).type
        require(inferred == tensor.type, f"{tensor!r} should be {inferred}")
        if isinstance(tensor.op, State):
            readers = graph.readers[tensor]
            written = any(isinstance(reader.op, CacheWrite) for reader in readers)
            rule = f"{tensor.op.name} is written in place, so only the result may be used"
            require(not written or len(readers) == 1, rule)
    names = Counter(tensor.op.name for tensor in graph.tensors if isinstance(tensor.op, Leaf))
    for name, count in names.items():
        require(count == 1, f"{count} leaves are named {name}")


def check_regions(graph: Graph, regions: Sequence[Region], foreign: Container[Region] = ()) -> None:
    """The regions compute each op of the graph once, and after all that it reads.

    Only a `foreign` one, which is no single kernel, may read some columns of its own results.
    """
    covered = Counter(tensor for region in regions for tensor in region.tensors)
    require(covered == Counter(computed(graph.tensors)), "each op must be in exactly one region")
    stored: set[Tensor] = {tensor for tensor in graph.tensors if isinstance(tensor.op, Leaf)}
    for region in regions:
        earlier: set[Tensor] = set()
        for tensor in region.tensors:
            for x in tensor.inputs:
                if not (
                    x.origin in stored or (x.origin if region in foreign else x.base) in earlier
                ):
                    raise GraphError(f"{region} reads {x!r} before it is stored")
            earlier.add(tensor)
        stored.update(region.outputs)
    for name, tensor in {**graph.outputs, **graph.marks}.items():
        require(tensor.origin in stored, f"the output {name} is never stored")
