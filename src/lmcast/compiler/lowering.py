"""From a checkpoint to a plan: the passes, in order. No weight is encoded, and no C is compiled."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from lmcast.bundle.manifest import Images, Settings
from lmcast.compiler.options import Options
from lmcast.devices.cpu.plan import Plan, plan
from lmcast.ir.check import check_graph
from lmcast.ir.graph import CROSS, STEP, TOWER, Graph
from lmcast.ir.leaves import Constant
from lmcast.ir.tensor import Capacity
from lmcast.models import build_graphs, read_config, read_vision
from lmcast.passes.narrow import narrow
from lmcast.passes.quantise import (
    Formats,
    choose_formats,
    choose_tower_formats,
    choose_wide_formats,
    quantise,
)
from lmcast.sources import Checkpoint

# Rows of the tower's results whose keys and values are computed in one run.
_CROSS_ROWS = 512


@dataclass(frozen=True)
class Lowered:
    """The graphs that a device gets: plain ops, with every number format chosen."""

    graphs: Mapping[str, Graph]
    capacities: Mapping[str, list[Capacity]]  # of each graph's programs
    settings: Settings
    images: Images | None


@dataclass(frozen=True)
class Planned:
    settings: Settings
    images: Images | None
    plan: Plan

    @property
    def total(self) -> int:
        return sum(self.plan.sizes.values())


def lower(checkpoint: Checkpoint, options: Options) -> Lowered:
    config = read_config(checkpoint.config)
    vision = read_vision(checkpoint) if options.images else None
    patches, results = vision.tiler.capacity if vision else (0, 0)
    crosses = bool(vision and vision.config.crosses)
    limits = options.limits(
        config.rope_parameters.context,
        results * config.images_go_both_ways,
        results * crosses,
        max(config.window(i) or math.inf for i in range(config.num_hidden_layers)),
    )
    graphs = build_graphs(checkpoint, config, vision, limits)
    constants = (t for g in graphs.values() for t in g.tensors if isinstance(t.op, Constant))
    settings = options.settle(limits, sum(c.dim(0) * c.width for c in constants))

    def quantised(choose: Callable[[Graph, str, int], Formats]) -> Callable[[Graph], Graph]:
        return lambda graph: quantise(graph, choose(graph, settings.quant, settings.group))

    passes = {
        STEP: (narrow, quantised(choose_formats)),
        TOWER: (quantised(choose_tower_formats),),
        CROSS: (quantised(choose_wide_formats),),
    }
    for name in graphs:
        for transform in passes[name]:
            graphs[name] = transform(graphs[name])
            check_graph(graphs[name])

    powers = (1 << exponent for exponent in range(settings.batch.bit_length()))
    steps = sorted({*powers, settings.batch, settings.chunk, limits.rows})
    capacities = {
        STEP: [Capacity(rows, rows) for rows in steps],
        TOWER: [Capacity(patches, results)],
        CROSS: [Capacity(min(_CROSS_ROWS, results), 0)],
    }
    images = vision and Images(
        placeholder=vision.config.image_token_id,
        filler=config.filler_token,
        attention="cross" if crosses else "both ways" if limits.together else "causal",
        tiler=vision.tiler.model_dump(mode="json"),
    )
    return Lowered(graphs, capacities, settings, images or None)


def plan_model(checkpoint: Checkpoint, options: Options) -> Planned:
    lowered = lower(checkpoint, options)
    planned = plan(lowered.graphs, options.table, lowered.capacities)
    return Planned(lowered.settings, lowered.images, planned)
