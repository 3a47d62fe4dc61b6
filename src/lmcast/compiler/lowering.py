"""Lowers a checkpoint to graphs in which every op has its number formats and its device.

The family builds the float graphs. The passes `rescale_caches`, `narrow`, `adapt`, `rotate`,
`quantise` and `shard` then run in that order. Last, each op goes to the CPU or to the device.

If the checkpoint's weights are quantised already, whatever depends on their values comes from their
index, and the same passes give the same graphs.
"""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from lmcast.bundle.index import Contents, Rescaling
from lmcast.bundle.manifest import KEPT, MIXED, Images, Parameters, Settings, StaticInput
from lmcast.bundle.pooling import Encoder
from lmcast.compiler.adapters import Unmerged, read_adapters
from lmcast.compiler.contents import contents_of, recorded_adapters, restored
from lmcast.compiler.device_formats import formats_to_choose_from, static_inputs
from lmcast.compiler.offload import divide
from lmcast.compiler.options import DEFAULT_CHUNK, Options
from lmcast.devices.protocol import Device
from lmcast.families import Vision, build_graphs, own_context, read_config, read_vision
from lmcast.formats import F16, F32, Array, Stored
from lmcast.ir.check import check_graph
from lmcast.ir.entry_points import Entry, OutputName
from lmcast.ir.graph import Graph, computed
from lmcast.ir.greedy import Greedy
from lmcast.ir.patterns import DeviceKernel
from lmcast.ir.tensor import Capacity, Tensor
from lmcast.nn.config import Config
from lmcast.nn.originals import Original
from lmcast.nn.state import Limits
from lmcast.passes.adapt import adapt
from lmcast.passes.narrow import narrow
from lmcast.passes.partition import Reasons
from lmcast.passes.quantise import (
    quantise,
    round_activations,
    share_constants,
    substitute,
    with_input_scales,
)
from lmcast.passes.rescale_caches import estimate_gains, rescale_caches
from lmcast.passes.rotate import rotate
from lmcast.passes.shard import shard
from lmcast.passes.split import residual_after_last_mixer
from lmcast.quantise.default_formats import Formats, matrices
from lmcast.quantise.rescaling import (
    balanced_columns,
    faint_columns,
    raised_constants,
    rescaled_adapter,
)
from lmcast.quantise.rotation import matrices_to_rotate, wants_rotation
from lmcast.quantise.weight_formats import Costs, warn_of_widening, weight_formats
from lmcast.sources import Checkpoint
from lmcast.sources.quantised import Quantised

# Cross-attention's keys and values are computed for at most this many of the tower's rows a run.
_CROSS_ROWS = 512

# A GPU compares each logit's index with every suppressed token, so with more the CPU picks tokens.
_MOST_SUPPRESSED = 64

# The rows of an encoder's small programs, which serve a query or two.
_SHORT_TEXTS = 16, 64


@dataclass(frozen=True)
class Tuning:
    """The results of running the model on text: each format's cost, and calibrated weights.

    Without the costs, `--size` spreads its bytes evenly.
    """

    costs: Costs = field(default_factory=dict)
    constants: Mapping[str, Stored] = field(default_factory=dict)
    static_inputs: Mapping[str, StaticInput] = field(default_factory=dict)
    rescalings: Sequence[Rescaling] = ()  # those that gave the `constants`
    raises_faint_columns: bool = True  # False gives the weights of a bundle of format 1


UNTUNED = Tuning()


@dataclass(frozen=True)
class Lowered:
    """A model's graphs, with every number format chosen and every op placed.

    `offloaded` has the ops that run on the `device`, some of them in its `fused` kernels. `reasons`
    says why the others stay on the CPU.
    """

    graphs: Mapping[Entry, Graph]
    capacities: Mapping[Entry, list[Capacity]]  # the sizes of each graph's programs
    settings: Settings
    images: Images | None
    formats: Formats
    contents: Contents  # what the index of the weights records
    parameters: Parameters
    suppressed_tokens: tuple[int, ...]
    device: Device | None = None
    offloaded: Set[Tensor] = frozenset()
    reasons: Reasons = field(default_factory=dict)
    fused: Sequence[DeviceKernel] = ()
    rank: int = 0
    encoder: Encoder | None = None


@dataclass(frozen=True)
class FloatModel:
    """A model's graphs as its family builds them, before any pass or quantisation."""

    config: Config
    vision: Vision | None
    limits: Limits
    graphs: Mapping[Entry, Graph]
    parameters: Parameters
    originals: Mapping[str, Original]

    @property
    def image_attention(self) -> Literal["causal", "bidirectional", "cross"]:
        """How the text model attends to an image's rows."""
        if self.vision and self.vision.config.uses_cross_attention:
            return "cross"
        return "bidirectional" if self.limits.bidirectional_rows else "causal"


def float_model(checkpoint: Checkpoint, options: Options) -> FloatModel:
    """Read a checkpoint's config, and build its graphs for the options' limits."""
    config = read_config(checkpoint)
    vision = read_vision(checkpoint, options.tower_tokens) if options.images else None
    results = vision.tiler.capacity[1] if vision else 0
    for layer in range(config.num_hidden_layers):
        config.rope(layer).require_context(options.context or 0)
    options.require_generator(checkpoint.pooling.task if checkpoint.pooling else "generate")
    if config.encoder:
        limits = options.encoder_limits(own_context(checkpoint, config), config.most_positions)
    else:
        limits = options.limits(
            own_context(checkpoint, config),
            results * config.has_bidirectional_images,
            results * bool(vision and vision.config.uses_cross_attention),
            max(config.window(i) or math.inf for i in range(config.num_hidden_layers)),
            config.routing is not None,
        )
    return FloatModel(config, vision, limits, *build_graphs(checkpoint, config, vision, limits))


def lower(checkpoint: Checkpoint, options: Options, tuning: Tuning = UNTUNED) -> Lowered:
    """Lower the whole model, even if the options ask for shards."""
    return placed(formatted(checkpoint, options, tuning), options)


def lower_ranks(checkpoint: Checkpoint, options: Options, tuning: Tuning) -> Iterator[Lowered]:
    """Yield each rank's part of the lowered model, which is all of it without `--shards`."""
    whole = formatted(checkpoint, options, tuning)
    for rank in range(options.shards):
        graphs = shard(whole.graphs, rank, options.shards) if options.shards > 1 else whole.graphs
        yield placed(replace(whole, graphs=graphs, rank=rank), options)


def formatted(checkpoint: Checkpoint, options: Options, tuning: Tuning) -> Lowered:
    """Build the graphs, add the adapters, and give each matrix its format."""
    model = float_model(checkpoint, options)
    vision, limits = model.vision, model.limits
    pools = checkpoint.pooling is not None
    settings = options.resolve(limits, model.parameters.total, checkpoint.keeps_values, pools)
    has_weights, quant = checkpoint.tensors is not None, settings.quant
    held, rescalings, rotated = {}, tuning.rescalings, set()
    if finished := _finished_weights(checkpoint, options):
        recorded = finished.index.contents
        settings, quant = settings.changed(**recorded.settings), recorded.quant
        held, rescalings = recorded_adapters(finished), recorded.rescalings
        rotated = {name for name, entry in recorded.constants.items() if entry.rotated}
    gains = _cache_gains(model, finished, has_weights)
    plain = rescale_caches(model.graphs, gains)
    added = read_adapters(options, checkpoint, model.graphs.values(), held)
    settings = settings.changed(lora=list(held | added))

    def adapters() -> dict[str, Unmerged]:
        return held | {
            name: replace(new, modules=rescaled_adapter(plain[Entry.STEP], rescalings, new.modules))
            for name, new in added.items()
        }

    def narrowed(whole: Tensor | None) -> dict[Entry, Graph]:
        graphs = {**plain, Entry.STEP: narrow(plain[Entry.STEP], whole)}
        format, factors = F32 if quant == "f32" else F16, [a.modules for a in adapters().values()]
        graphs = {n: adapt(n, g, factors, format) if factors else g for n, g in graphs.items()}
        # A draft head runs without the adapters. That may cost drafts, but changes no answer.
        return graphs | {n: narrow(g) for n, g in plain.items() if n is Entry.DRAFT}

    graphs, formats, values = narrowed(None), Formats(), tuning.constants
    calibrated = [] if finished else _calibrated_matrices(checkpoint, options)
    if not finished:
        arithmetic, settings = formats_to_choose_from(options, settings)
        wanted, quant = settings.changed(device=options.weights_device), settings.quant
        names = {name for graph in graphs.values() for name in matrices(graph)}
        unscaled = names.difference(calibrated) if arithmetic.is_static else ()
        formats = weight_formats(
            graphs, wanted, options.formats, tuning.costs, has_weights, arithmetic, unscaled
        )
        if quant == KEPT and checkpoint.tensors:
            warn_of_widening(checkpoint.tensors.values())
        if has_weights and tuning.raises_faint_columns and not (options.calibrate or values):
            step = narrow(plain[Entry.STEP])
            raisings = balanced_columns(step, formats) or faint_columns(step, formats)
            rescalings = [raising.record for raising in raisings]
            graphs, values = narrowed(None), raised_constants(raisings)
        if wants_rotation(model.config, wanted):
            rotated = matrices_to_rotate(graphs[Entry.STEP], formats)
    if options.formats or options.size:
        settings = settings.changed(quant=MIXED)
    if options.split:  # after the formats are chosen, so that a split changes no weight
        graphs = narrowed(residual_after_last_mixer(plain[Entry.STEP]))
    graphs = {name: rotate(substitute(graph, values), rotated) for name, graph in graphs.items()}
    if finished:
        graphs = {name: restored(graph, finished, bool(added)) for name, graph in graphs.items()}
        stored = {m: finished.constants[m] for graph in graphs.values() for m in matrices(graph)}
        formats = {name: matrix.format or F32 for name, matrix in stored.items()}
    graphs = {name: quantise(graph, formats) for name, graph in graphs.items()}
    measured = finished.index.contents.static_inputs if finished else tuning.static_inputs
    static = static_inputs(options, measured, calibrated)
    scales = {name: found.scale for name, found in static.items()}
    graphs = {n: with_input_scales(g, scales) if scales else g for n, g in graphs.items()}
    if Entry.DRAFT in graphs:
        graphs[Entry.DRAFT] = share_constants(graphs[Entry.DRAFT], graphs[Entry.STEP])
    contents = contents_of(graphs.values(), quant, settings, gains, adapters(), rescalings, static)

    images = vision and Images(
        placeholder=vision.config.image_token_id,
        filler=model.config.filler_token,
        attention=model.image_attention,
        deepstack_layers=vision.config.image_rows.deepstack_layers,
        tiler=vision.tiler.model_dump(mode="json"),
    )
    sizes, suppressed = _capacities(settings, limits, vision), tuple(checkpoint.suppressed_tokens)
    return Lowered(
        graphs,
        sizes,
        settings,
        images or None,
        formats,
        contents,
        model.parameters,
        suppressed,
        encoder=model.config.encoder,
    )


def _cache_gains(
    model: FloatModel, finished: Quantised | None, has_weights: bool
) -> dict[str, Array]:
    """Return the caches' gains, which are estimated from the weights before they are rounded."""
    if finished:
        return {name: np.array(values) for name, values in finished.index.contents.gains.items()}
    return estimate_gains(model.graphs) if has_weights else {}


def _calibrated_matrices(checkpoint: Checkpoint, options: Options) -> list[str]:
    """Return the matrices whose inputs calibration would measure, if the device needs that.

    It reads only text, and so reaches neither a tower nor the layers of cross-attention.
    """
    if not options.arithmetic.is_static:
        return []
    with warnings.catch_warnings(action="ignore"):  # the whole model has given the same ones
        text = float_model(checkpoint, options.model_copy(update={"images": 0}))
    return matrices(text.graphs[Entry.STEP])


def _finished_weights(checkpoint: Checkpoint, options: Options) -> Quantised | None:
    """Return a checkpoint's quantised weights, unless the options ask for other formats.

    Only the plans behind the advice of `--memory` do, and those need no values.
    """
    if not (quantised := checkpoint.quantised):
        return None
    contents = quantised.index.contents
    is_same = (
        options.quant in (None, contents.quant) and options.group == contents.settings["group"]
    )
    return quantised if is_same else None


def placed(lowered: Lowered, options: Options) -> Lowered:
    """Decide which ops go to the device, add the rounding of activations, and check the graphs."""
    graphs, capacities, settings = dict(lowered.graphs), lowered.capacities, lowered.settings
    device = options.new_device()
    reasons, fused = divide(graphs, capacities, device, options) if device else ({}, [])
    offloaded = {t for g in graphs.values() for t in computed(g.tensors) if device} - reasons.keys()
    if device and (token := _greedy_token(lowered, device, offloaded)):
        graphs[Entry.STEP] = Graph({**graphs[Entry.STEP].outputs, OutputName.TOKEN.value: token})
        offloaded.add(token)
    for name, graph in graphs.items():
        if settings.activations == "int8":
            new = round_activations(graph, offloaded)
            graphs[name] = graph.replaced(new)
            offloaded = {new.get(tensor, tensor) for tensor in offloaded}
            reasons = {new.get(tensor, tensor): reason for tensor, reason in reasons.items()}
            fused = [kernel.rewritten(new) if kernel.result in new else kernel for kernel in fused]
        check_graph(graphs[name])
    return replace(
        lowered, graphs=graphs, device=device, offloaded=offloaded, reasons=reasons, fused=fused
    )


def _greedy_token(lowered: Lowered, device: Device, offloaded: Set[Tensor]) -> Tensor | None:
    """Return the op that picks a greedy step's token, if a GPU has the logits and can do that."""
    logits, settings = lowered.graphs[Entry.STEP].outputs.get(OutputName.LOGITS), lowered.settings
    if logits is None:
        return None
    is_whole = settings.shards == 1 and not settings.split and logits.origin in offloaded
    if device.takes_every_op and is_whole and len(lowered.suppressed_tokens) <= _MOST_SUPPRESSED:
        return Greedy(lowered.suppressed_tokens)(logits)
    return None


def _capacities(
    settings: Settings, limits: Limits, vision: Vision | None
) -> dict[Entry, list[Capacity]]:
    """Return the sizes of each entry point's programs.

    A step has a program for each power of two up to `--batch`, and one each for `--batch`,
    `--chunk` and the largest step. A split step has only those for one row and for the largest
    step. The long chunks of a model with experts get no more wanted rows than a usual chunk has.
    """
    patches, results = vision.tiler.capacity if vision else (0, 0)
    powers = (1 << exponent for exponent in range(settings.batch.bit_length()))
    between: Iterable[int] = () if settings.split else (*powers, settings.batch, settings.chunk)
    if limits.whole_texts:
        between = (min(size, limits.rows) for size in (*_SHORT_TEXTS, settings.chunk))
    wanted = limits.rows
    if limits.has_experts:  # logits for all of its long chunk would take hundreds of megabytes
        wanted = max(DEFAULT_CHUNK, settings.batch + limits.bidirectional_rows)
    return {
        Entry.STEP: [Capacity(n, min(n, wanted)) for n in sorted({1, *between, limits.rows})],
        Entry.DRAFT: [Capacity(limits.rows, settings.batch)],
        Entry.TOWER: [Capacity(patches, results)],
        Entry.CROSS: [Capacity(min(_CROSS_ROWS, results), 0)],
    }
