"""From a checkpoint to a plan: the passes, in order. No weight is encoded, and no C is compiled."""

from dataclasses import dataclass

from lmcast.bundle.manifest import Settings
from lmcast.compiler.options import Options, capacities
from lmcast.devices.cpu.plan import Plan, plan
from lmcast.ir.check import check_graph
from lmcast.ir.graph import Graph
from lmcast.ir.leaves import Constant
from lmcast.models import build_graph, read_config
from lmcast.passes.narrow import narrow
from lmcast.passes.quantise import choose_formats, quantise
from lmcast.sources import Checkpoint


@dataclass(frozen=True)
class Planned:
    settings: Settings
    plan: Plan

    @property
    def total(self) -> int:
        return sum(self.plan.sizes.values())


def lower(checkpoint: Checkpoint, options: Options) -> tuple[Graph, Settings]:
    """The graph that a device gets: plain ops, with every number format chosen."""
    config = read_config(checkpoint.config)
    limits = options.limits(config.rope_parameters.context)
    graph = build_graph(checkpoint, config, limits)
    constants = (tensor for tensor in graph.tensors if isinstance(tensor.op, Constant))
    settings = options.settle(limits, sum(c.dim(0) * c.width for c in constants))
    for transform in (
        narrow,
        lambda graph: quantise(graph, choose_formats(graph, settings.quant, settings.group)),
    ):
        graph = transform(graph)
        check_graph(graph)
    return graph, settings


def plan_model(checkpoint: Checkpoint, options: Options) -> Planned:
    graph, settings = lower(checkpoint, options)
    return Planned(settings, plan(graph, options.table, capacities(settings)))
