"""The GPU kernels against the interpreter, in each of their three languages."""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import count

import pytest

from lmcast.checks import conformance
from lmcast.checks.conformance import conform, sample_formats
from lmcast.devices.gpu import cubins
from lmcast.devices.gpu.devices import WebGpu
from lmcast.ir.graph import Graph
from lmcast.ir.memory import panels_of
from lmcast.kernels.gpu import tables

HOT = "matvec", "matmul", "attention", "scan"


def is_small(case):
    """Return whether a case has neither a real model's matrix nor a long sequence."""
    matrices = filter(panels_of, Graph(case.variants).tensors)
    longest = max(run.stop for step in case.steps for _, run in step.runs)
    is_long = longest > 300 and conformance._kind(case) == "attention"
    return not is_long and all(max(matrix.shape) <= 4096 for matrix in matrices)


def sampled(step):
    """Return a test that passes each op's first small case, and every `step`-th after that."""
    counters = defaultdict(count)
    return lambda case: is_small(case) and next(counters[conformance._kind(case)]) % step == 0


@pytest.fixture
def only(monkeypatch):
    """A function that leaves out the cases for which a test is false."""
    cases = conformance._cases
    return lambda test: monkeypatch.setattr(
        conformance, "_cases", lambda *a: filter(test, cases(*a))
    )


def assert_conforms(device, formats=()):
    outcomes = list(conform(device, formats))
    faults = {o.name: o.failed | o.refused for o in outcomes if o.failed or o.refused}
    assert outcomes and all(outcome.passed for outcome in outcomes) and not faults, faults


def test_wgsl_conforms(webgpu, only):
    """The slow suite has all cases. Here CUDA alone checks attention, which takes longest."""
    is_sampled = sampled(8)
    only(lambda case: is_sampled(case) and not conformance._kind(case).endswith("attention"))
    assert_conforms(webgpu)


@pytest.mark.parametrize("is_whole", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_cuda_conforms_and_compiles_with_no_spills(cuda, only, monkeypatch, is_whole):
    reports = {}

    def compiled(source, architecture):
        if (source, architecture) not in reports:
            reports[source, architecture] = cubins.compile_cubin(source, architecture)
        return reports[source, architecture][0]

    monkeypatch.setattr(cubins, "_cached", compiled)
    if is_whole:
        assert_conforms(f"{cuda}:sm_75,sm_86,sm_90", sample_formats())
        assert {75, 86, 90} <= {architecture for _, architecture in reports}
    else:
        only(sampled(4))
        assert_conforms(f"{cuda}:sm_86")
    hot = [log for _, log in reports.values() if re.search(rf"for ({'|'.join(HOT)})_", log)]
    clean = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
    assert len(hot) > 10 and [log for log in hot if clean not in log] == []


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["webgpu", "opencl"], indirect=True)
def test_every_case_and_format_conforms(gpu):
    assert_conforms(gpu, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "limits",
    [
        tables.WGSL_LEAST._replace(group_size=64),
        tables.WGSL_LEAST._replace(group_size=tables.LEAST_GROUP_SIZE, subgroup=4),
    ],
    ids=["no features", "smallest groups"],
)
def test_the_least_limits_conform(webgpu, only, monkeypatch, limits):
    monkeypatch.setattr(WebGpu, "table", replace(tables.WGSL, limits=limits))
    only(is_small)
    assert_conforms(webgpu)
