"""Compares models by their quality on a text or a task, their size and their speed."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from lmcast.errors import UsageError
from lmcast.files import TextFile
from lmcast.native import host
from lmcast.progress import Workers
from lmcast.reports.bench import bench
from lmcast.reports.evaluation.contender import Contender, require_same_tokens
from lmcast.reports.evaluation.statistics import Difference
from lmcast.reports.evaluation.tasks import Asking, TaskScores, score_task
from lmcast.reports.evaluation.text import TextScores, score_text
from lmcast.units import in_units

# The speeds are the medians of short runs. `lmcast bench` measures them better.
_PREFILL_TOKENS, _DECODE_TOKENS, _REPETITIONS = 128, 32, 3


@dataclass(frozen=True)
class Measured:
    """One model's line in the table."""

    name: str
    adapter: str | None
    formats: str
    size: int  # of its weights, in bytes
    prefill: float  # in tokens a second, as `decode` is
    decode: float
    scores: TextScores | TaskScores

    @property
    def label(self) -> str:
        return f"{self.name} + {self.adapter}" if self.adapter else self.name

    @property
    def quality(self) -> tuple[float, float | None, Difference | None]:
        """Its perplexity or its accuracy, the standard error, and the difference from the first."""
        if isinstance(scores := self.scores, TextScores):
            return scores.perplexity, scores.perplexity_error, scores.perplexity_difference
        return scores.accuracy, scores.accuracy_error, scores.accuracy_difference


@dataclass(frozen=True)
class Evaluation:
    """The results of `lmcast eval`, with what they were measured on."""

    file: str
    window: int | None  # None for a task
    cpu: str
    threads: int
    models: list[Measured]

    def as_json(self) -> dict[str, Any]:
        """Return the results with each model's scores beside its other fields."""
        fields = asdict(self)
        for model in fields["models"]:
            model |= {name: x for name, x in model.pop("scores").items() if x is not None}
        return fields

    @property
    def method(self) -> str:
        """A sentence that says what was measured, and on which machine."""
        if isinstance(scores := self.models[0].scores, TextScores):
            amount = f"{scores.tokens:,} tokens of {self.file}, in windows of {self.window:,}"
        else:
            amount = f"{scores.rows:,} rows of {self.file}"
        return f"{amount}. Speeds are in tokens/s, on {self.cpu} with {self.threads} threads."

    @property
    def table(self) -> list[list[str]]:
        """The headings, and then the cells of each model."""
        rows = [_cells(model) for model in self.models]
        headings = list(rows[-1])
        return [headings, *([row.get(heading, "") for heading in headings] for row in rows)]

    def lines(self) -> Iterator[str]:
        table = self.table
        first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        for name, *cells in table:
            yield "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
        yield from ("", self.method, *self.notes)

    @property
    def notes(self) -> list[str]:
        """Sentences that explain the table's signs, and say which differences are only noise."""
        first, notes = self.models[0].label, ["After each ± is a standard error."]
        score = "perplexity" if self.window else "accuracy"
        for model in self.models[1:]:
            difference = model.quality[2]
            assert difference
            if difference.within_noise:
                finding = f"differs from {first} in {score} only within the noise"
            else:
                is_better = (difference.value < 0) == bool(self.window)
                finding = f"has a {'better' if is_better else 'worse'} {score} than {first}"
            notes.append(f"{model.label} {finding}.")
        return notes


def evaluate(
    contenders: Sequence[Contender], file: TextFile, method: int | Asking, workers: Workers
) -> Evaluation:
    """Measure models on a text, in windows of so many tokens, or on a task that is asked so."""
    require_same_tokens(contenders)
    scores: Sequence[TextScores | TaskScores]
    if isinstance(method, Asking):
        window, scores = None, score_task(contenders, file, method, workers)
    else:
        window = min(method, *(each.runner.manifest.settings.context for each in contenders))
        if window < 2:
            raise UsageError("a window needs at least two tokens; give a larger -c")
        scores = score_text(contenders, file, window, workers)
    timed = workers.track("Timing", contenders)
    models = [_measured(contender, scores[index]) for index, contender in enumerate(timed)]
    return Evaluation(file.name, window, host.name(), contenders[0].runner.threads, models)


def _measured(contender: Contender, scores: TextScores | TaskScores) -> Measured:
    runner, manifest = contender.runner, contender.runner.manifest
    counts = (min(n, manifest.settings.context) for n in (_PREFILL_TOKENS, _DECODE_TOKENS))
    prompt, new = counts
    speeds = bench(runner, prompt, new, 0, _REPETITIONS, adapter=contender.adapter)
    assert speeds.prefill and speeds.decode
    ranks = [rank.sizes for rank in manifest.shard.ranks] if manifest.shard else [manifest.sizes]
    return Measured(
        contender.name,
        contender.adapter,
        manifest.weights_label,
        sum(sizes["weights"] for sizes in ranks),
        speeds.prefill.tokens_per_second,
        speeds.decode.tokens_per_second,
        scores,
    )


def _cells(model: Measured) -> dict[str, str]:
    """Return a model's cells in the table, by their headings."""
    scores, (value, error, difference) = model.scores, model.quality
    score, form = ("Perplexity", ".3f") if isinstance(scores, TextScores) else ("Accuracy", ".1%")
    cells = {
        "Model": model.label,
        "Size": in_units(model.size),
        "Prefill": f"{model.prefill:.0f}",
        "Decode": f"{model.decode:.1f}",
        score: _with_error(value, error, form),
    }
    if difference:
        change = _with_error(difference.value, difference.standard_error, form, "+")
        cells["Difference"] = change + " (noise)" * difference.within_noise
    if isinstance(scores, TextScores) and scores.kl is not None and scores.top1 is not None:
        cells["KL"] = _with_error(scores.kl, scores.kl_error, ".4f" if scores.kl > 1e-3 else ".1e")
        cells["Top-1"] = _with_error(scores.top1, scores.top1_error, ".1%")
    return cells


def _with_error(value: float, error: float | None, form: str, sign: str = "") -> str:
    return f"{value:{sign}{form}}" + ("" if error is None else f" ± {error:{form}}")
