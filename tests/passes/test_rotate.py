"""The rotation of a matmul's factors before they are rounded."""

import numpy as np

from lmcast.formats import Grouped
from lmcast.ir import ops
from lmcast.ir.graph import Graph
from lmcast.ir.hadamard import Hadamard
from lmcast.ir.interpreter import interpret
from lmcast.passes.quantise import quantise, round_activations
from lmcast.passes.rotate import rotate
from tests.graphs import constant, rows

RANDOM = np.random.default_rng(0)
X = rows("x", 139)
GRAPH = Graph({n: ops.Matmul()(X, constant(n, RANDOM.standard_normal((48, 139)))) for n in "abc"})
SPARSE = {"x": RANDOM.standard_normal((50, 139), np.float32)}
SPARSE["x"][:, ::40] *= 50


def test_the_products_stay_the_same_and_matrices_share_their_inputs_rotation():
    rotated = rotate(GRAPH, {"a", "b"})
    found, expected = interpret(rotated, SPARSE), interpret(GRAPH, SPARSE)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=1e-6 * np.abs(values).max())
    assert sum(tensor.op == Hadamard() for tensor in rotated.tensors) == 1
    assert rotated.outputs["c"].inputs[0] is X


def test_rounding_activations_with_lone_large_values_loses_less():
    def error(graph):
        weights_only = quantise(graph, {"a": Grouped(8, 32)})
        both = weights_only.replaced(round_activations(weights_only, ()))
        return np.std(interpret(both, SPARSE)["a"] - interpret(weights_only, SPARSE)["a"])

    assert error(rotate(GRAPH, {"a"})) < 0.6 * error(GRAPH)


def test_the_transform_is_the_one_that_stored_weights_were_rotated_by():
    signs = np.array([[(-1) ** (i & j).bit_count() for j in range(8)] for i in range(8)])
    expected = np.eye(40)
    expected[:32, :32] = np.kron(signs, np.eye(4)) / 8**0.5
    np.testing.assert_allclose(Hadamard().evaluate([np.eye(40)]), expected, atol=1e-12)
