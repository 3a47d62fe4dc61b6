"""Compares the kernels of recurrent layers with the interpreter, on buffers with guard pages."""

import numpy as np
import pytest

from lmcast.formats import F32, I32, Paged
from lmcast.ir import ops
from lmcast.ir.activations import Exp, Softplus, SquaredRelu
from lmcast.ir.leaves import Input, State
from lmcast.ir.recurrent import RecurrentConvolve, Scan
from lmcast.ir.tensor import Type
from lmcast.native.check import KernelError
from tests.graphs import constant, rows
from tests.kernels.harness import checks, every_width, on_tables

ADDRESSES = (
    rows("positions", format=I32),
    rows("slots", format=I32),
    Input("t", Type((3, 3), I32))(),
)


def state(name, *shape):
    return State(name, Type((6, *shape), Paged(F32)))()


def scan(name, is_delta, key_heads, key_size, heads, value_size):
    q, k = (rows(f"{name}.{part}", key_heads, key_size) for part in "qk")
    gates = (rows(f"{name}.{gate}", heads) for gate in ("decays", "strengths"))
    matrices, v = state(name, heads, key_size, value_size), rows(f"{name}.v", heads, value_size)
    return Scan(is_delta)(matrices, q, k, v, *gates, *ADDRESSES)


def convolution(name, taps, width):
    values = np.random.default_rng(taps).standard_normal((taps, width))
    vectors = (constant(f"{name}.{index}", tap) for index, tap in enumerate(values))
    history, x = state(name, 1, taps - 1, width), rows(f"{name}.x", width)
    return RecurrentConvolve()(history, x, *vectors, *ADDRESSES)


@every_width
def test_scans_and_convolutions_follow_the_interpreter(table):
    heads = ops.Silu()(convolution("wide", 4, 45 * 26)).reshape(45, 26)
    outputs = [
        scan("delta", True, 2, 13, 6, 147),
        scan("mamba", False, 1, 40, 3, 5),
        ops.RmsNorm(1e-6)(heads, constant("weight", np.arange(26))),
        convolution("narrow", 2, 7),
    ]
    for check in checks(table, *outputs):
        for seed in range(3):
            check.run((1, 2, 5, 40), seed=seed)


@on_tables("avx2")
def test_the_check_sees_a_wrong_state_behind_right_results(table, monkeypatch):
    (check,) = checks(table, scan("delta", True, 1, 8, 2, 8))
    evaluate = Scan.evaluate

    def spoiling(op, inputs):
        result = evaluate(op, inputs)
        inputs[0] *= 1.01
        return result

    monkeypatch.setattr(Scan, "evaluate", spoiling)
    with pytest.raises(KernelError, match="wrong state"):
        check.run((9,))


@on_tables("avx2", "x86-64")
def test_the_gates_keep_their_precision_over_the_whole_range(table):
    x, values = rows("x", 1601), np.linspace(-80, 80, 1601, dtype=np.float32)[None]
    for check in checks(table, Softplus()(x), Exp()(x), SquaredRelu()(x)):
        (output,) = check.region.outputs
        found = check.launch({x: values}, 1, 1)[output].view(np.float32)
        assert np.allclose(found, output.op.evaluate([values.astype(float)])[0], 1e-5, 0)
