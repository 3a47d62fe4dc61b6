"""Finds the first op at which a bundle's device departs from the CPU. It needs no PyTorch.

The interpreter stands for the CPU, since `compile` checks each of the CPU's kernels against it.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lmcast.bundle.manifest import KEPT, MIXED, PLUGIN, Manifest
from lmcast.bundle.read import open_bundle
from lmcast.checks.origin import Sought, find_source, open_origin, source_difference
from lmcast.checks.trial import OpResult, TrialGraph, start_trial
from lmcast.checks.verify import QUESTION, divergences, question_about, windows_of
from lmcast.checks.verify_pooling import relative_errors, sample_texts
from lmcast.compiler.lowering import Lowered, Tuning, float_model, lower
from lmcast.compiler.options import Options
from lmcast.devices.registry import spec_of
from lmcast.errors import SourceError, UsageError
from lmcast.files import expanded
from lmcast.formats import Array, Grouped
from lmcast.ir.entry_points import Entry, InputName, OutputName
from lmcast.ir.graph import Graph, Region, computed
from lmcast.ir.interpreter import empty_state, interpret
from lmcast.ir.leaves import Constant, Input, Transient
from lmcast.ir.order import in_order
from lmcast.ir.paged import storage
from lmcast.ir.tensor import Capacity, Tensor
from lmcast.passes.fuse import region_of
from lmcast.passes.partition import state_of, transient_writes
from lmcast.quantise.rescaling import raised_constants, smoothed_columns
from lmcast.runtime.executors.recording import RecordedRun, RecordingExecutor
from lmcast.runtime.prompts import EncodedPrompt
from lmcast.runtime.runner import Runner
from lmcast.sources import Checkpoint
from lmcast.sources.lora import open_adapter

# The interpreter takes seconds for each hundred million weights, so the text is short.
_TOKENS = 48

# The KL divergence allowed, in nats. Two correct runs with int8 activations differ by about 0.003.
_MAX_KL = {"int8": 0.03, "float": 1e-3}

_ADAPTER_INPUTS = {
    entry.tensor_name(name)
    for entry in Entry
    for name in (InputName.ADAPTERS, InputName.WANTED_ADAPTERS)
}

# A device and the interpreter soon round different values, so the KL divergence between them is up
# to twice that which the rounding gives each. This many times it are allowed too.
_ROUNDINGS = 3


@dataclass(frozen=True)
class DeviceReport:
    """The result of `verify --against cpu`."""

    device: str
    ops: int  # that were compared
    error: float  # the largest error among those ops
    op_tolerance: float
    first_bad_op: str | None
    # That of the bundle from the interpreter, which rounds as the device states. It is not measured
    # if the weights are calibrated, or if an op has failed and no tolerance is given.
    kl: float | None
    tolerance: float
    passed: bool
    rounding_kl: float | None = None  # what that rounding alone costs, if the device states any


def verify_device(
    runner: Runner,
    text: str | None,
    sought: Sought,
    tolerance: float | None,
    images: Sequence[str],
) -> DeviceReport:
    """Run a prompt, then replay each of the device's kernels alone and compare it with the CPU.

    If a `tolerance` is given for the logits, it decides, and a bad op is only named.

    This closes the runner, so that the device need not hold the model twice.
    """
    manifest, hardware = runner.manifest, runner.hardware
    if not (manifest.device and hardware):
        raise UsageError(
            "this bundle runs on the CPU alone; --against cpu is for one with a --device"
        )
    origin = find_source(bundle := open_bundle(runner.folder), sought)
    checkpoint = open_origin(origin, manifest.source)
    if difference := source_difference(manifest.source, checkpoint):
        raise SourceError(f"{difference}; give the right one with --source")
    noted = None if manifest.device.name == PLUGIN else origin.device_of(manifest.device)
    device = spec_of(bundle, runner.device or noted)
    lowered = _lowered(manifest, checkpoint, device, origin.adapters)
    assert lowered.device
    runs = runner.engine.wrap_executor(RecordingExecutor).runs
    logits = _results(runner, text, images, sought.adapter)
    runner.engine.close()
    output = OutputName.POOLED if manifest.pooling else OutputName.LOGITS
    differences = _squared_errors if manifest.pooling else divergences

    rounds = bool(lowered.device.arithmetic.largest_code)
    subjects = {
        name: TrialGraph(
            graph,
            list(_kernels(graph, lowered)),
            lowered.capacities[name][-1],
            rounds,
            lowered.fused,
        )
        for name, graph in lowered.graphs.items()
        if any(run.entry == name for run in runs)
    }
    allowed, errors, stated = lowered.device.tolerance, dict[Tensor, float](), list[Array]()
    bad, decides_by_kl = None, tolerance is not None and not manifest.settings.calibrated
    with start_trial(lowered.device, subjects, runner.threads) as trial:
        for run in runs:
            inputs = _inputs_of(run, lowered.graphs[run.entry])
            for found in trial.step(run.entry, inputs, Capacity(run.rows, run.wanted)):
                errors[found.op] = max(error := _error(found), errors.get(found.op, 0))
                if not (bad or error <= allowed):
                    bad = _described(run.entry, lowered, found.op)
                if bad and not decides_by_kl:
                    worst, limit = max(errors.values()), _max_kl(manifest)
                    return DeviceReport(
                        hardware, len(errors), worst, allowed, bad, None, limit, False
                    )
            if run.entry == Entry.STEP:
                stated.append(trial.values[lowered.graphs[Entry.STEP].outputs[output]])
    if not errors:
        raise UsageError(f"no op of this prompt runs on {manifest.device.name}; see `lmcast plan`")

    expected, rounding_kl = np.concatenate(stated), None
    if lowered.device.arithmetic.activations != "f32":
        rounding_kl = float(np.mean(differences(_exact(lowered, runs, output), expected)))
    kl = None if manifest.settings.calibrated else float(np.mean(differences(expected, logits)))
    if tolerance is None:
        tolerance = _max_kl(manifest) + _ROUNDINGS * (rounding_kl or 0)
    passed, worst = kl is None or kl <= tolerance, max(errors.values())
    return DeviceReport(
        hardware, len(errors), worst, allowed, bad, kl, tolerance, passed, rounding_kl
    )


def _results(runner: Runner, text: str | None, images: Sequence[str], adapter: str | None) -> Array:
    """Return a short prompt's logits, or the pooled results of two short texts."""
    if images:
        return runner.logits(question_about(runner, text or QUESTION, images, adapter))
    if runner.manifest.pooling:
        return np.stack(list(runner.pooled(sample_texts(runner, text)[:2], adapter)))
    tokens = windows_of(runner, text)[0][:_TOKENS]
    return runner.logits(EncodedPrompt(tokens, adapter=runner.prompts.adapter(adapter)))


def _squared_errors(expected: Array, found: Array) -> list[float]:
    """Return what stands for the KL divergence in a model that pools, and is of a like size."""
    return [error**2 for error in relative_errors(expected, found)]


def _error(found: OpResult) -> float:
    """Return a result's largest error, as a share of the largest expected value in any row."""
    excess = found.expected.excess(found.values)
    return float(excess.max(initial=0) / found.expected.peaks.max(initial=1e-30))


def _exact(lowered: Lowered, runs: Sequence[RecordedRun], output: OutputName) -> Array:
    """Return the interpreter's output for some recorded runs, without the device's rounding."""
    state = {k: v for graph in lowered.graphs.values() for k, v in empty_state(graph).items()}
    graphs = (lowered.graphs[run.entry] for run in runs)
    outputs = (interpret(g, state | _inputs_of(r, g)) for r, g in zip(runs, graphs, strict=True))
    return np.concatenate([out[output] for out in outputs if output in out])


def _max_kl(manifest: Manifest) -> float:
    has_integers = any(Grouped.named(name) for name in manifest.matrix_formats)
    return _MAX_KL[manifest.settings.activations if has_integers else "float"]


def _lowered(
    manifest: Manifest, checkpoint: Checkpoint, device: str, adapter: Mapping[str, str]
) -> Lowered:
    """Build the bundle's graphs again from its source, with at most one of its adapters."""
    settings = manifest.settings.plain("size", "lora", "shards")
    matrices = (item for item in manifest.all_tensors if item[1].buffer == "weights")
    formats = {n: t.format for n, t in matrices if len(t.shape) == 2 and ".lora_" not in n}
    if settings["quant"] in (KEPT, MIXED):
        del settings["quant"]
    known = {name: value for name, value in settings.items() if name in Options.model_fields}
    bases = [
        open_adapter(n, expanded(p)).config.base_model_name_or_path for n, p in adapter.items()
    ]
    known |= {"lora": adapter, "lora_base": bases}  # the compile has accepted it already
    options = Options.model_validate(known | {"device": device, "formats": formats})
    tuning = Tuning(raises_faint_columns=manifest.source.quantised_by is not None)
    with warnings.catch_warnings(action="ignore"):
        if manifest.shard:  # a rank's part of a matrix has its range after the matrix's name
            graphs = float_model(checkpoint, options).graphs.values()
            whole = {name for graph in graphs for name in graph.constants}
            formats = {n if n in whole else n.rpartition("[")[0]: f for n, f in formats.items()}
            options = options.model_copy(update={"formats": formats})
        if static := manifest.device and manifest.device.static_inputs:
            step = float_model(checkpoint, options).graphs[Entry.STEP]
            raisings = smoothed_columns(step, {m: found.smoothing for m, found in static.items()})
            records = [raising.record for raising in raisings]
            tuning = Tuning({}, raised_constants(raisings), static, records, False)
        lowered = lower(checkpoint, options, tuning)
    logits = lowered.graphs[Entry.STEP].outputs.get(OutputName.LOGITS)
    if logits and logits.width != manifest.vocabulary:
        raise SourceError("the source has another vocabulary than the bundle")
    return lowered


def _inputs_of(run: RecordedRun, graph: Graph) -> dict[str, Array]:
    """Return the values that a graph's inputs had in a recorded run, by the graph's names."""
    counts, inputs = Capacity(run.rows, run.wanted), {}
    for tensor in graph.tensors:
        if isinstance(tensor.op, Input):
            values = run.inputs[run.entry.short_name(tensor.op.name)]
            inputs[tensor.op.name] = values[: counts.of(tensor)] if tensor.rows else values
    for name in inputs.keys() & _ADAPTER_INPUTS:  # here, the graph has only the one that is checked
        inputs[name] = inputs[name].clip(max=1)
    return inputs


def _kernels(graph: Graph, lowered: Lowered) -> Iterator[Region]:
    """Yield each of the device's kernels as a region, with those that write its transient state."""
    kernels = in_order(computed(graph.tensors), lowered.fused)
    owners = {op: kernel for kernel in kernels for op in kernel.ops}
    for kernel in (kernel for kernel in kernels if kernel.result in lowered.offloaded):
        if not isinstance(storage(kernel.result).op, Transient):
            writers = (owners[write] for op in kernel.ops for write in transient_writes(op))
            yield region_of(graph, [op for k in dict.fromkeys((*writers, kernel)) for op in k.ops])


def _described(name: Entry, lowered: Lowered, op: Tensor) -> str:
    """Return words that say where an op is in the model."""
    graph = lowered.graphs[name]
    layer, where = graph.layers[op], f"the {name}"
    if name == Entry.STEP:
        where = (
            "the embedding"
            if layer < 0
            else "the head"
            if layer == len(graph.marks) - 1
            else f"layer {layer}"
        )
    weights = "".join(f", with {x.op.name}" for x in op.inputs if isinstance(x.op, Constant))
    writes = " (or the writes to its state)" * bool(state_of(op))
    fused = "".join(f" of the kernel {kernel.name}" for kernel in lowered.fused if op in kernel.ops)
    return f"{op.op.label}{fused}{writes} in {where}{weights}, giving {op.type}"
