"""Rotates both factors of some matmuls before they are rounded, after QuaRot (Ashkboos, 2024).

The products stay the same. A block's largest value sets its step, and the rotation spreads a lone
large value over eight smaller ones, in the activations and in the weights.
"""

from collections.abc import Container
from dataclasses import replace
from functools import cache

from lmcast.formats import Stored
from lmcast.ir.graph import Graph
from lmcast.ir.hadamard import Hadamard
from lmcast.ir.ops import Matmul, MatmulOperands, matrix_of
from lmcast.ir.tensor import Tensor


def rotate(graph: Graph, matrices: Container[str]) -> Graph:
    """Return the graph with the matrices of these names rotated, and their inputs too."""
    rotated_input = cache(Hadamard())  # matmuls that share an input share its rotation

    def rule(tensor: Tensor, inputs: tuple[Tensor, ...]) -> Tensor | None:
        if not isinstance(tensor.op, Matmul) or (matrix := matrix_of(tensor)).name not in matrices:
            return None
        weights = replace(matrix, stored=rotated_matrix(matrix.stored))
        return tensor.op(rotated_input(MatmulOperands(*inputs).x), weights())

    return graph.rewrite(rule)


def rotated_matrix(matrix: Stored) -> Stored:
    """Return the float values of a matrix, with each row rotated."""
    return Stored(matrix.shape, lambda rows: Hadamard().evaluate([matrix.read(rows)]))
