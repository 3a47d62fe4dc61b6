"""Chooses the matrices that go through the pass `rotate`."""

from lmcast.bundle.manifest import Settings
from lmcast.ir.graph import Graph
from lmcast.ir.ops import Matmul, matrix_of
from lmcast.nn.config import Config
from lmcast.quantise.default_formats import Formats, has_own_kernels
from lmcast.quantise.weight_formats import rounded_to


def wants_rotation(config: Config, settings: Settings) -> bool:
    """Return whether a model's matrices are rotated before they are rounded.

    An encoder needs that precision for a text of a word or two, whose few rows average out little
    error. A device with no kernel for it would leave it to the CPU, so its matrices get none.
    """
    return config.encoder is not None and has_own_kernels(settings)


def matrices_to_rotate(graph: Graph, formats: Formats) -> set[str]:
    """Return the names of the matrices that are still to be rounded, and that one matmul reads."""
    matmuls = (tensor for tensor in graph.tensors if isinstance(tensor.op, Matmul))
    alone = (t for t in matmuls if graph.readers[Matmul.operands(t).weights] == [t])
    return {matrix.name for matrix in map(matrix_of, alone) if rounded_to(matrix, formats)}
