"""Estimates how much KL divergence each format would add in each matrix.

To second order, an error e in the weights adds ½ E[(e · g)²], where g is the gradient of the log
probability of tokens that the model itself draws. One backward pass gives g for every matrix, and
a few of a matrix's rows, drawn by how much they matter, stand for all of them.
"""

from dataclasses import dataclass
from typing import cast

import numpy as np

from lmcast.formats import Array, Grouped, Stored
from lmcast.formats.ranges import format_that_holds
from lmcast.ir.experts import StackedMatmul, StackedOperands
from lmcast.ir.interpreter import evaluate
from lmcast.ir.leaves import FloatWeights
from lmcast.ir.ops import Embed, Matmul, Product, matrix_of
from lmcast.ir.tensor import Tensor
from lmcast.quantise.calibration.gradients import backpropagate
from lmcast.quantise.calibration.rounding import Feedback
from lmcast.quantise.calibration.stages import Stage, TextRun, Values, rows_of
from lmcast.quantise.weight_formats import Costs

# The rows that are drawn from each matrix, for each window of text.
_ROWS = 24


@dataclass(frozen=True)
class _Probe:
    """Some rows of a matrix, and their gradients, scaled up to stand for all rows."""

    rows: Array
    gradients: Array


def measure_costs(run: TextRun, formats: list[Grouped], calibrated: bool) -> Costs:
    """Run the stages forward and then backward, and return each matrix's cost in each format."""
    journal = run.journal
    if "costs-0" not in journal:
        for stage in run.workers.track("Running the text", run.stages[:-1]):
            if not any(f"{kind}-{stage.index + 1}" in journal for kind in ("inputs", "costs")):
                run.forward(stage, stage.read_constants())
        for stage in run.workers.track("Measuring tensors", run.stages[::-1]):
            if f"costs-{stage.index}" not in journal:
                journal.save(
                    f"costs-{stage.index}", {"kl": _measure(run, stage, formats, calibrated)}
                )
            journal.drop(f"inputs-{stage.index}")
            journal.drop(f"gradients-{stage.index + 1}")

    totals: dict[str, Array] = {}
    for stage in run.stages:
        for use, costs in zip(
            _uses(stage), journal.array(f"costs-{stage.index}", "kl"), strict=True
        ):
            name = matrix_of(use).name
            totals[name] = totals.get(name, 0) + costs
    names = [format.name for format in formats]
    return {name: dict(zip(names, costs.tolist(), strict=True)) for name, costs in totals.items()}


def _uses(stage: Stage) -> list[Tensor]:
    """Return the ops of a stage that read a weight matrix, unless it is a router's."""
    uses = (tensor for tensor in stage.tensors if isinstance(tensor.op, Product | Embed))
    return [use for use in uses if not isinstance(matrix_of(use), FloatWeights)]


def _measure(run: TextRun, stage: Stage, formats: list[Grouped], calibrated: bool) -> Array:
    """Return a stage's costs as [uses, formats], and save the gradients for the stage before."""
    constants, inputs, uses = stage.read_constants(), run.inputs(stage), _uses(stage)
    later = run.load(f"gradients-{stage.index + 1}", stage.outputs) if stage.outputs else {}

    def backward(window: slice) -> tuple[list[_Probe], Values, Values]:
        """Return for one window the probes, the inputs' gradients and the matmuls' inputs."""
        random = np.random.default_rng([stage.index, window.start])
        values = evaluate(stage.tensors, constants | rows_of(inputs, window))
        known = rows_of(later, window)
        if not stage.outputs:
            known[stage.tensors[-1]] = _drawn_gradient(values[stage.tensors[-1]], random)
        gradients = backpropagate(stage.tensors, values, known)
        probes = [_probe(use, values, gradients[use], random) for use in uses]
        earlier = {x: gradients[x] for x in stage.inputs if x in gradients}
        return probes, earlier, {x: values[x] for x in stage.matmuls if calibrated}

    memory = 3 * run.window_bytes(stage.tensors)  # values, gradients and their squares
    probes, earlier, seen = zip(*run.parallel(backward, run.window_rows, memory), strict=True)
    joined = {x: np.concatenate([window[x] for window in earlier]) for x in earlier[0]}
    run.save(f"gradients-{stage.index}", stage.inputs, joined)
    feedbacks = {x: Feedback.of(np.concatenate([window[x] for window in seen])) for x in seen[0]}

    def costs(index: int) -> list[float]:
        rows = np.concatenate([window[index].rows for window in probes])
        gradients = np.concatenate([window[index].gradients for window in probes])
        use, importance = uses[index], None
        if calibrated and isinstance(use.op, Matmul):
            feedback = feedbacks[Matmul.operands(use).x]
            gradients, importance = feedback.residual(gradients), feedback.importance
        fitted = (cast(Grouped, format_that_holds(format, Stored.of(rows))) for format in formats)
        errors = (format.encode(rows, importance).decode() - rows for format in fitted)
        return [np.square(error * gradients).sum(dtype=np.float64) for error in errors]

    found = np.array(run.parallel(costs, range(len(uses)), memory=0))
    return np.asarray(found.reshape(len(uses), len(formats)) / (2 * run.rows))


def _drawn_gradient(logits: Array, random: np.random.Generator) -> Array:
    """Draw a token for each row, and return the gradient of its cross-entropy by the logits."""
    shares: Array = np.exp(np.maximum(logits - logits.max(axis=1, keepdims=True), -50))
    for row in shares:
        row /= row.sum()
        row[_draw(row, 1, random)] -= 1
    return shares


def _probe(use: Tensor, values: Values, gradient: Array, random: np.random.Generator) -> _Probe:
    """Draw rows of the matrix that an op reads, given the gradient of the op's result."""
    if isinstance(use.op, Embed):
        tokens, places = np.unique(values[Embed.operands(use).indices], return_inverse=True)
        sums = np.zeros((len(tokens), use.width), np.float32)
        np.add.at(sums, places, gradient)
        drawn, weights = _by_score(np.vecdot(sums, sums), random)
        return _Probe(matrix_of(use).pick(tokens[drawn]), sums[drawn] * weights)
    if isinstance(use.op, StackedMatmul):
        operands = StackedOperands(*(values[x] for x in use.inputs))
        return _probe_stack(use.op, operands, gradient, random)
    x, matrix = (values[operand] for operand in Matmul.operands(use))
    scores = np.vecdot(x, x) @ np.square(gradient) * np.vecdot(matrix, matrix)
    drawn, weights = _by_score(scores, random)
    return _Probe(matrix[drawn], gradient[:, drawn].T @ x * weights)


def _probe_stack(
    op: StackedMatmul,
    operands: StackedOperands[Array],
    gradient: Array,
    random: np.random.Generator,
) -> _Probe:
    """Draw rows from those matrices of a stack that are in use, and read no others."""
    by_slot = gradient.reshape(*op.choices(operands).shape, -1)
    uses = [(rows.start, x, by_slot[places]) for rows, places, x in op.uses(operands)]
    scores = np.concatenate([np.vecdot(x, x) @ np.square(seen) for _, x, seen in uses])
    drawn, weights = _by_score(scores, random)
    rows, gradients = [], []
    for index, row in (divmod(int(number), by_slot.shape[2]) for number in drawn):
        start, x, seen = uses[index]
        rows.append(operands.weights[start + row : start + row + 1])
        gradients.append(seen[:, row] @ x)
    return _Probe(np.concatenate(rows), np.array(gradients) * weights)


def _by_score(scores: Array, random: np.random.Generator) -> tuple[Array, Array]:
    """Draw rows in proportion to their scores, and return them with their importance weights."""
    scores = scores.astype(np.float64) + (scores.mean(dtype=np.float64) / 4 or 1)
    drawn = _draw(scores, _ROWS, random)
    return drawn, np.sqrt(scores.sum() / (_ROWS * scores[drawn, None])).astype(np.float32)


def _draw(scores: Array, count: int, random: np.random.Generator) -> Array:
    """Draw indices in proportion to their scores, at even steps through the running sum."""
    sums = np.cumsum(scores, dtype=np.float64)
    points = (np.arange(count) + random.random()) / count * sums[-1]
    return np.asarray(np.searchsorted(sums[:-1], points))
