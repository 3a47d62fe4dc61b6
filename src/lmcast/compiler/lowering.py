"""From a checkpoint to a plan: the passes, in order. No weight is encoded, and no C is compiled."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from lmcast.bundle.manifest import MIXED, Images, Settings
from lmcast.compiler.adapters import read_adapters
from lmcast.compiler.options import Options
from lmcast.compiler.weight_formats import Costs, weight_formats
from lmcast.devices.cpu.plan import Plan, plan
from lmcast.formats import F16, F32, Stored
from lmcast.ir.check import check_graph
from lmcast.ir.graph import CROSS, STEP, TOWER, Graph
from lmcast.ir.tensor import Capacity
from lmcast.models import Vision, build_graphs, read_config, read_vision
from lmcast.models.config import Config
from lmcast.models.state import Limits
from lmcast.passes.adapt import adapt
from lmcast.passes.choose_formats import Formats
from lmcast.passes.narrow import narrow
from lmcast.passes.quantise import quantise, substitute
from lmcast.sources import Checkpoint

# Rows of the tower's results whose keys and values are computed in one run.
_CROSS_ROWS = 512


@dataclass(frozen=True)
class Tuning:
    """What running the model on text has given. Without it, `--size` spreads its bytes evenly."""

    costs: Costs = field(default_factory=dict)
    constants: Mapping[str, Stored] = field(default_factory=dict)


UNTUNED = Tuning()


@dataclass(frozen=True)
class Lowered:
    """The graphs that a device gets: plain ops, with every number format chosen."""

    graphs: Mapping[str, Graph]
    capacities: Mapping[str, list[Capacity]]  # of each graph's programs
    settings: Settings
    images: Images | None
    formats: Formats


@dataclass(frozen=True)
class Planned:
    settings: Settings
    images: Images | None
    formats: Formats
    plan: Plan

    @property
    def total(self) -> int:
        return sum(self.plan.sizes.values())


@dataclass(frozen=True)
class FloatModel:
    config: Config
    vision: Vision | None
    limits: Limits
    graphs: Mapping[str, Graph]

    @property
    def image_attention(self) -> Literal["causal", "both ways", "cross"]:
        if self.vision and self.vision.config.crosses:
            return "cross"
        return "both ways" if self.limits.together else "causal"


def float_model(checkpoint: Checkpoint, options: Options) -> FloatModel:
    config = read_config(checkpoint)
    vision = read_vision(checkpoint) if options.images else None
    results = vision.tiler.capacity[1] if vision else 0
    limits = options.limits(
        config.rope_parameters.context,
        results * config.images_go_both_ways,
        results * bool(vision and vision.config.crosses),
        max(config.window(i) or math.inf for i in range(config.num_hidden_layers)),
    )
    return FloatModel(config, vision, limits, build_graphs(checkpoint, config, vision, limits))


def lower(checkpoint: Checkpoint, options: Options, tuning: Tuning = UNTUNED) -> Lowered:
    model = float_model(checkpoint, options)
    vision, limits = model.vision, model.limits
    shapes = (c.stored.shape for graph in model.graphs.values() for c in graph.constants.values())
    settings = options.settle(limits, sum(map(math.prod, shapes)), checkpoint.keeps_values)

    graphs = {**model.graphs, STEP: narrow(model.graphs[STEP])}
    if adapters := read_adapters(options.lora, checkpoint, graphs.values()):
        format = F32 if settings.quant == "f32" else F16
        graphs = {name: adapt(name, graph, adapters, format) for name, graph in graphs.items()}
    formats = weight_formats(graphs, settings, options.formats, tuning.costs)
    if options.formats or options.size:
        settings = settings.model_copy(update={"quant": MIXED})
    for name, graph in graphs.items():
        graph = substitute(graph, tuning.constants)
        graphs[name] = quantise(graph, formats, settings.activations == "int8")
        check_graph(graphs[name])

    patches, results = vision.tiler.capacity if vision else (0, 0)
    powers = (1 << exponent for exponent in range(settings.batch.bit_length()))
    steps = sorted({*powers, settings.batch, settings.chunk, limits.rows})
    capacities = {
        STEP: [Capacity(rows, rows) for rows in steps],
        TOWER: [Capacity(patches, results)],
        CROSS: [Capacity(min(_CROSS_ROWS, results), 0)],
    }
    images = vision and Images(
        placeholder=vision.config.image_token_id,
        filler=model.config.filler_token,
        attention=model.image_attention,
        tiler=vision.tiler.model_dump(mode="json"),
    )
    return Lowered(graphs, capacities, settings, images or None, formats)


def plan_model(checkpoint: Checkpoint, options: Options, tuning: Tuning = UNTUNED) -> Planned:
    lowered = lower(checkpoint, options, tuning)
    planned = plan(lowered.graphs, options.table, lowered.capacities)
    return Planned(lowered.settings, lowered.images, lowered.formats, planned)
