"""Which ops a device's patterns claim, and the order in which those then run."""

import numpy as np
import pytest

from lmcast.ir.graph import Graph, computed
from lmcast.ir.ops import Add, Gelu, Mul, RmsNorm, Silu
from lmcast.ir.order import ops_in_order
from lmcast.ir.patterns import claimed
from lmcast.ir.ranks import AllReduce
from lmcast.passes.partition import segments
from tests.graphs import constant, planned, rows

X, Y = rows("x", 8), rows("y", 8)


def kernels(pattern, *outputs):
    graph = Graph({str(index): tensor for index, tensor in enumerate(outputs)})
    return claimed(graph, {"fused": pattern}, lambda kernel: True)


def test_an_inner_result_leaves_a_kernel_only_if_the_pattern_names_it():
    total = Add()(X, Y)
    norm = RmsNorm(0.1)(total, weight := constant("w", np.ones(8)))
    assert kernels("rms_norm(add(a, b), w)", norm)
    assert not kernels("rms_norm(add(a, b), w)", norm, total)
    assert not kernels("rms_norm(add(a, b), w)", norm, Silu()(total))
    (kernel,) = kernels("rms_norm(total := add(a, b), w)", norm, Silu()(total))
    assert kernel.ops == (total, norm)
    assert [kernel[name] for name in ("a", "b", "total", "w")] == [X, Y, total, weight]


def test_a_reshape_matches_only_where_the_pattern_has_one():
    by_head = RmsNorm(0.1)(Add()(X, Y).reshape(2, 4), constant("w", np.ones(4)))
    assert not kernels("rms_norm(add(a, b), w)", by_head)
    assert kernels("rms_norm(reshape(add(a, b)), w)", by_head)


def test_a_name_is_one_tensor_and_a_product_matches_either_way_round():
    (kernel,) = kernels("mul(silu(gate), up)", Mul()(Y, Silu()(X)))
    assert (kernel["gate"], kernel["up"]) == (X, Y)
    assert kernels("mul(silu(x), x)", Mul()(Silu()(X), X))
    assert not kernels("mul(silu(x), x)", Mul()(Silu()(X), Y))
    assert kernels("mul(silu(_), _)", Mul()(Silu()(X), Y))


def test_an_operand_that_the_pattern_leaves_out_is_never_ignored():
    assert not kernels("add(a)", Add()(X, Y))
    assert kernels("add(a, ...)", Add()(X, Y))


def test_a_kernel_that_would_wait_for_its_own_result_is_not_claimed():
    first = Silu()(X)
    assert not kernels("add(inner := silu(x), other)", Add()(first, Gelu()(first)))


def test_two_kernels_never_wait_for_each_other():
    a, b = Silu()(X), Silu()(Y)
    outputs = Add()(a, Gelu()(b)), Add()(b, Gelu()(a))
    assert len(kernels("add(inner := silu(x), other)", *outputs)) == 1


def test_a_kernel_stays_in_one_segment():
    inner = Silu()(X)
    last = Add()(inner, other := Gelu()(Y))
    ops, fused = computed(Graph({"y": last}).tensors), kernels("add(silu(x), other)", last)
    assert segments(ops, {inner, last}, fused) == [[other], [inner, last]]


def test_collectives_run_by_their_numbers_whatever_their_depth():
    first, second = AllReduce(0)(Silu()(Silu()(X))), AllReduce(1)(Y)
    ops = ops_in_order(computed(Graph({"y": Add()(first, second)}).tensors))
    assert ops.index(first) < ops.index(second)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("add(a, b", "is no expression"),
        ("x", "has no op"),
        ("swiglu(x)", "swiglu is no op; there are add, mul"),
        ("add(a, 2)", "2 is neither an op nor a name"),
    ],
)
def test_a_mistake_in_a_pattern_is_named(pattern, message):
    with pytest.raises(ValueError, match=message):
        kernels(pattern, Add()(X, Y))


def test_a_kernel_is_given_up_where_it_would_cross_a_split_or_leave_its_state(family):
    def places(**options):
        found = planned(family("qwen3"), device="fused", **options).placement("step")
        return {(place.op, place.device) for place in found}

    assert {("attention", "fused"), ("rope", "fused"), ("silu", "fused")} <= places()
    for options in ({"split": "layers", "chunk": 64, "context": 64}, {"on_cpu": "cache_write"}):
        assert {("attention", "cpu"), ("rope", "cpu"), ("silu", "fused")} <= places(**options)
        assert ("rope", "fused") not in places(**options)
