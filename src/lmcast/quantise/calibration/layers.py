"""Rounds each layer's matrices to suit the inputs that they get."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from lmcast.bundle.index import Rescaling
from lmcast.bundle.manifest import StaticInput
from lmcast.formats import F32, Array, Coded, Grouped, Stored, WeightFormat
from lmcast.formats.arithmetic import Arithmetic
from lmcast.ir.leaves import constant_of
from lmcast.ir.ops import Matmul, Product
from lmcast.ir.tensor import Tensor
from lmcast.quantise.calibration.journal import Journal
from lmcast.quantise.calibration.rounding import Feedback, round_with_feedback
from lmcast.quantise.calibration.scaling import column_gains, smoothing
from lmcast.quantise.calibration.stacks import round_stack
from lmcast.quantise.calibration.stages import Stage, TextRun
from lmcast.quantise.rescaling import rescaling_of, scaling_constants, smoothing_gains
from lmcast.quantise.weight_formats import rounded_to

# Rows that one task rounds: enough that NumPy's time for each call is small beside the work.
_ROWS = 2560


class Calibrated(NamedTuple):
    """The constants that calibration changes, the matrices' static inputs, and what it rescaled."""

    constants: dict[str, Stored]
    static_inputs: dict[str, StaticInput]
    rescalings: list[Rescaling]


def calibrate(
    run: TextRun, formats: Mapping[str, WeightFormat], arithmetic: Arithmetic
) -> Calibrated:
    """Round the matrices stage by stage, and measure their inputs if the arithmetic is static.

    The rounded matrices stay in the journal, and are read from there when they are needed.
    """
    results, static_inputs, rescalings = {}, {}, []
    # Sixteen bits hold the inputs as they are, and rescaling would only cost the weights precision.
    scales = arithmetic.activations != "int16-static"
    for stage in run.workers.track("Calibrating", run.stages):
        entry, targets = f"rounded-{stage.index}", _targets(stage, formats)
        scaled = _scaled_inputs(stage, targets) if scales else {}
        vectors = [c for constants in scaled.values() for c in constants if c not in targets]
        if entry not in run.journal:
            run.journal.save(entry, _round(run, stage, targets, scaled, vectors, arithmetic))
            run.journal.drop(f"inputs-{stage.index}")
        for index, (matrix, format) in enumerate(targets.items()):
            fetch = partial(_fetch, run.journal, entry, index, format)
            results[constant_of(matrix).name] = Stored((matrix.dim(0), matrix.width), fetch, format)
        for index, vector in enumerate(vectors):
            values = run.journal.array(entry, f"vector-{index}").copy()
            results[constant_of(vector).name] = Stored.of(values)
        for index, (x, scalers) in enumerate(scaled.items()):
            gains = run.journal.array(entry, f"gains-{index}")
            rescalings.append(rescaling_of(gains, _matrices_on(stage, x), scalers))
        for index, x in enumerate(stage.matmuls if arithmetic.is_static else ()):
            assert arithmetic.largest_code
            peak, steps = (run.journal.array(entry, f"{k}-{index}") for k in ("peak", "smoothing"))
            scale = float(np.float32((peak or 1) / arithmetic.largest_code))
            first, *others = (constant_of(matrix).name for matrix in _matrices_on(stage, x))
            static_inputs[first] = StaticInput(scale=scale, smoothing=steps.tolist())
            static_inputs |= dict.fromkeys(others, StaticInput(scale=scale))
    return Calibrated(results, static_inputs, rescalings)


def _targets(stage: Stage, formats: Mapping[str, WeightFormat]) -> dict[Tensor, Grouped]:
    """Return the matrices of a stage that are to be rounded, with their formats."""
    matrices = [matrix for x in stage.matmuls for matrix in _matrices_on(stage, x)]
    matrices += [Product.factors(use).weights for use in stage.stacked]
    found = ((matrix, rounded_to(constant_of(matrix), formats)) for matrix in matrices)
    return {matrix: format for matrix, format in found if format}


def _matrices_on(stage: Stage, x: Tensor) -> list[Tensor]:
    """Return the matrices by which a stage multiplies one input."""
    return [Matmul.operands(matmul).weights for matmul in stage.matmuls[x]]


def _scaled_inputs(stage: Stage, targets: Mapping[Tensor, Grouped]) -> dict[Tensor, list[Tensor]]:
    """Return the matmul inputs that can be rescaled, each with the constants that scale it."""
    graph, found = stage.graph, {}
    for x, matmuls in stage.matmuls.items():
        if x.origin is x and x in stage.tensors and graph.readers[x] == matmuls:
            constants = scaling_constants(graph, x)
            matrices = _matrices_on(stage, x) + [c for c in constants if len(c.shape) > 1]
            if constants and all(m in targets and len(graph.readers[m]) == 1 for m in matrices):
                found[x] = constants
    return found


def _round(
    run: TextRun,
    stage: Stage,
    targets: Mapping[Tensor, Grouped],
    scaled: Mapping[Tensor, list[Tensor]],
    vectors: list[Tensor],
    arithmetic: Arithmetic,
) -> dict[str, Array]:
    """Run a stage, rescale and round its matrices, and return the arrays for the journal."""
    source = {m: x for x in stage.matmuls for m in _matrices_on(stage, x) if m in targets}
    constants = stage.read_constants()
    stacks = {m: use for use in stage.stacked if (m := Product.factors(use).weights) in targets}
    routed = [x for use in stacks.values() for x in use.inputs if x.rows]
    measured = list(stage.matmuls) if arithmetic.is_static else []
    inputs = run.forward(stage, constants, [*source.values(), *routed, *measured])
    peaks = {x: np.maximum(inputs[x].max(axis=0), -inputs[x].min(axis=0)) for x in measured}
    steps = dict.fromkeys(measured, np.zeros(0, int))
    whole = {m: round_stack(run, use, targets[m], constants | inputs) for m, use in stacks.items()}
    feedback = {x: Feedback.of(inputs.pop(x)) for x in dict.fromkeys(source.values())}
    arrays = {}
    for index, (x, scalers) in enumerate(scaled.items()):
        matrices = [constants[matrix] for matrix in _matrices_on(stage, x)]
        if x in peaks:
            steps[x] = smoothing(matrices, peaks[x])
            peaks[x] /= (gains := smoothing_gains(steps[x]))
        else:
            gains = column_gains(matrices, feedback[x].importance)
        feedback[x], arrays[f"gains-{index}"] = feedback[x].scaled(gains), gains
        for values in matrices:
            values *= gains
        for scaler in scalers:
            constants[scaler].T[...] /= gains

    def round_rows(task: tuple[Tensor, int]) -> Coded:
        matrix, start = task
        rows = constants[matrix][start : start + _ROWS]
        return round_with_feedback(rows, targets[matrix], feedback[source[matrix]])

    tasks = [(matrix, start) for matrix in source for start in range(0, matrix.dim(0), _ROWS)]
    memory = 4 * F32.row_bytes(_ROWS * max((matrix.width for matrix in targets), default=0))
    done = dict(zip(tasks, run.parallel(round_rows, tasks, memory), strict=True))
    arrays |= {f"vector-{index}": constants[vector] for index, vector in enumerate(vectors)}
    for index, x in enumerate(measured):
        arrays |= {f"peak-{index}": np.array(peaks[x].max()), f"smoothing-{index}": steps[x]}
    for index, matrix in enumerate(targets):
        parts = [part for task, part in done.items() if task[0] is matrix]
        coded = Coded.joined(parts) if parts else whole[matrix]
        arrays |= {f"{index}-{k}": v for k, v in {"codes": coded.codes, **coded.fields}.items()}
    return arrays


def _fetch(journal: Journal, entry: str, index: int, format: Grouped, rows: slice) -> Coded:
    def read(key: str) -> Array:
        return journal.array(entry, f"{index}-{key}")[rows].copy()

    return Coded(format, read("codes"), {field.name: read(field.name) for field in format.fields})
