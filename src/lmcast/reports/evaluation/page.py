"""Renders an evaluation as one self-contained HTML page, which plots quality against size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lmcast.reports.evaluation import Evaluation, Measured
from lmcast.reports.pages import render_page
from lmcast.units import in_units

# The edges of the plot's area, in pixels.
_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 700, 15, 335


@dataclass(frozen=True)
class _Axis:
    """Maps a range of values, which begins and ends at a round number, to pixels."""

    ticks: Sequence[float]
    start: float
    end: float

    @classmethod
    def over(cls, values: Sequence[float], start: float, end: float) -> "_Axis":
        margin = (max(values) - min(values)) / 10 or abs(values[0]) / 10 or 1
        least, most = max(0, min(values) - margin), max(values) + margin
        power = 10.0 ** math.floor(math.log10((most - least) / 6))
        step = next(n * power for n in (1, 2, 5, 10) if (most - least) / (n * power) <= 6)
        numbers = range(math.floor(least / step), math.ceil(most / step) + 1)
        return cls([number * step for number in numbers], start, end)

    def at(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)


def evaluation_page(evaluation: Evaluation) -> str:
    """Return an evaluation as HTML. Each point's bar is the standard error of its difference."""
    models, is_text = evaluation.models, evaluation.window is not None
    ranges = [_range_of(model, len(models) == 1) for model in models]
    x = _Axis.over([model.size for model in models], _LEFT, _RIGHT)
    y = _Axis.over([end for ends in ranges for end in ends], _BOTTOM, _TOP)
    return render_page(
        "evaluation.html",
        evaluation=evaluation,
        score="Perplexity (lower is better)" if is_text else "Accuracy",
        area={"left": _LEFT, "right": _RIGHT, "top": _TOP, "bottom": _BOTTOM},
        x_ticks=[(x.at(tick), in_units(tick)) for tick in x.ticks],
        y_ticks=[(y.at(t), f"{t:.6g}" if is_text else f"{100 * t:.4g}%") for t in y.ticks],
        points=[
            (model, x.at(model.size), y.at(model.quality[0]), *map(y.at, ends))
            for model, ends in zip(models, ranges, strict=True)
        ],
    )


def _range_of(model: Measured, is_alone: bool) -> tuple[float, float]:
    """Return the ends of a model's error bar. The first of several models has none."""
    value, own_error, difference = model.quality
    error = (own_error if is_alone else difference and difference.standard_error) or 0
    return value - error, value + error
