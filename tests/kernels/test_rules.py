"""Tests each back end's table of rules, which is the only place where it lists ops."""

import subprocess
import sys
from dataclasses import dataclass

import pytest

from lmcast.devices.gpu.program import Compiler
from lmcast.ir.graph import Graph, Region
from lmcast.ir.ops import RowOp
from lmcast.ir.paged import StateOp
from lmcast.ir.segment import Segment
from lmcast.ir.tensor import MODEL_OPS, Capacity
from lmcast.kernels import cpu
from lmcast.kernels.cpu.render import render
from lmcast.kernels.cpu.targets import TABLES
from lmcast.kernels.gpu import rules, tables
from tests.graphs import rows


@dataclass(frozen=True)
class NewOp(RowOp, StateOp):
    def infer(self, inputs):
        (x,) = inputs
        return x.type


def region_of_a_new_op():
    result = NewOp()(rows("x", 8))
    return Region((result,), (result,))


@pytest.mark.parametrize("table", [cpu.RULES, rules.RULES], ids=["cpu", "gpu"])
def test_every_op_of_a_model_has_a_rule(table):
    assert [label for label, kind in MODEL_OPS.items() if not issubclass(kind, (*table,))] == []


def test_one_entry_gives_the_cpu_a_new_op(monkeypatch):
    region, table = region_of_a_new_op(), TABLES["portable"]
    with pytest.raises(NotImplementedError, match="new_op has no entry"):
        cpu.generate(region, table)
    rule = cpu.Rule(lambda strip, tensor: strip.f.set(strip.write(tensor)[3], 7.0))
    monkeypatch.setitem(cpu.RULES, NewOp, rule)
    (phase,) = cpu.generate(region, table).phases
    assert "[3] = 7.0f;" in render([phase.task], table)


def test_one_entry_gives_the_gpu_a_new_op(monkeypatch):
    (op,), compiler = region_of_a_new_op().tensors, Compiler(tables.OPENCL)
    assert compiler.refusal(op) == "it has no kernel"
    rule = rules.Rule(lambda strip, tensor: strip.g.set(strip.row(tensor)[3], 7.0))
    monkeypatch.setitem(rules.RULES, NewOp, rule)
    assert compiler.refusal(op) is None
    files = compiler.files(Segment(Graph({"y": op}), Capacity(1, 1)))
    assert b" + 3] = as_uint(7.0f);" in b"".join(files.values())


def test_the_shared_layouts_can_be_imported_before_either_back_end():
    subprocess.run([sys.executable, "-c", "import lmcast.kernels.layout"], check=True)
