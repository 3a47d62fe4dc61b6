"""Each matrix's format: from `--quant` or the source, then from a recipe, then from `--size`."""

import difflib
import heapq
import re
import statistics
import warnings
from collections.abc import Mapping
from typing import TypeAlias

from lmcast.bundle.manifest import KEPT, Settings
from lmcast.errors import UsageError
from lmcast.formats import F32, Grouped, WeightFormat, weight_format
from lmcast.formats.levels import NL
from lmcast.formats.panels import Panels
from lmcast.ir.graph import CROSS, STEP, TOWER, Graph
from lmcast.ir.leaves import Constant
from lmcast.passes import choose_formats as choose
from lmcast.passes.plan_memory import aligned

Formats: TypeAlias = dict[str, WeightFormat]

# For each matrix and the name of each format, the KL divergence that rounding to it adds.
Costs: TypeAlias = Mapping[str, Mapping[str, float]]

_DEFAULTS = {STEP: choose.step_formats, TOWER: choose.tower_formats, CROSS: choose.wide_formats}


def ladder(group: int) -> list[Grouped]:
    """What `--size` chooses from. Each mix within a layer is one more kernel, so these are few."""
    return [
        Grouped(bits, group, factored=group == 32, codebook=NL if bits == 4 else None)
        for bits in (3, 4, 5, 6, 8)
    ]


def weight_formats(
    graphs: Mapping[str, Graph], settings: Settings, recipe: Mapping[str, str], costs: Costs
) -> Formats:
    constants = {name: op for graph in graphs.values() for name, op in graph.constants.items()}
    formats: Formats = {}
    for name, graph in graphs.items():
        if settings.quant == KEPT:
            formats |= {m: constants[m].stored.format or F32 for m in choose.matrices(graph)}
        else:
            chosen = _DEFAULTS[name](graph, settings.quant, settings.group)
            formats |= {m: _unless_wider(constants[m], format) for m, format in chosen.items()}
    pinned = _from_recipe(recipe, list(formats), settings.group)
    formats |= pinned
    if settings.size is not None:
        free = [constants[name] for name in choose.matrices(graphs[STEP]) if name not in pinned]
        others = (op for op in constants.values() if op not in free)
        taken = sum(_bytes(op, formats.get(op.name)) for op in others)
        formats |= _spend(settings.size, taken, free, ladder(settings.group), costs)
    remedy = "with no --quant, --size, --calibrate or recipe they keep their form"
    warn_of_second_rounding(constants, formats, remedy)
    return formats


def _unless_wider(matrix: Constant, chosen: WeightFormat) -> WeightFormat:
    """More bits cannot bring back what an earlier rounding lost."""
    own = matrix.stored.format
    if isinstance(own, Grouped) and isinstance(chosen, Grouped) and own.bits <= chosen.bits:
        return own
    return chosen


def _from_recipe(recipe: Mapping[str, str], names: list[str], group: int) -> Formats:
    formats: Formats = {}
    for pattern, spelling in recipe.items():
        format = weight_format(spelling, group)
        assert format
        expression = re.compile(".*".join(map(re.escape, re.split(r"\*+", pattern))))
        if not (matches := list(filter(expression.fullmatch, names))):
            nearest = difflib.get_close_matches(pattern, names, 1, cutoff=0)[0]
            raise UsageError(
                f"in the recipe's formats, {pattern!r} matches no matrix of this model; "
                f"the nearest name is {nearest!r}"
            )
        formats |= dict.fromkeys(matches, format)
    return formats


def _bytes(constant: Constant, format: WeightFormat | None) -> int:
    count, *inner = constant.stored.shape
    return aligned(Panels(format, *inner).size(count) if format else F32.row_bytes(count))


def _spend(
    size: int, taken: int, matrices: list[Constant], rungs: list[Grouped], costs: Costs
) -> Formats:
    """From the lowest rung, always take the step that lowers the KL most for each byte."""
    sizes = [[_bytes(matrix, rung) for rung in rungs] for matrix in matrices]
    if (left := size - (least := taken + sum(each[0] for each in sizes))) < 0:
        raise UsageError(
            f"the weights cannot fit --size {size:,}: even in {rungs[0].name} they take "
            f"{least:,} bytes; raise --size to at least that"
        )
    prices, heights = _prices(matrices, rungs, costs), [0] * len(matrices)

    def offer(index: int) -> tuple[float, int, int]:
        at = heights[index]
        extra = sizes[index][at + 1] - sizes[index][at]
        return (prices[index][at + 1] - prices[index][at]) / extra, index, extra

    offers = sorted(map(offer, range(len(matrices))))
    while offers:
        _, index, extra = heapq.heappop(offers)
        if extra <= left:
            left -= extra
            heights[index] += 1
            if heights[index] < len(rungs) - 1:
                heapq.heappush(offers, offer(index))
    return {matrix.name: rungs[height] for matrix, height in zip(matrices, heights, strict=True)}


def _prices(matrices: list[Constant], rungs: list[Grouped], costs: Costs) -> list[list[float]]:
    """A matrix that was not measured counts as a typical one. A bit takes ¾ off the error."""
    counts = {matrix.name: matrix.stored.shape[0] * matrix.stored.shape[1] for matrix in matrices}
    measured = counts.keys() & costs.keys()
    typical = {
        rung: statistics.median(
            [costs[m][rung.name] / counts[m] for m in measured] or [4**-rung.bits]
        )
        for rung in rungs
    }
    return [
        [costs[name][rung.name] if name in costs else typical[rung] * count for rung in rungs]
        for name, count in counts.items()
    ]


def warn_of_second_rounding(
    constants: Mapping[str, Constant], formats: Formats, remedy: str
) -> None:
    sources = {name: constants[name].stored.format for name in formats}
    changed = [n for n, own in sources.items() if isinstance(own, Grouped) and own != formats[n]]
    if changed:
        is_widened = all(formats[name] == F32 for name in changed)
        warnings.warn(
            f"{len(changed)} quantised matrices of the source are "
            f"{'widened to f32' if is_widened else 'rounded again'}; {remedy}",
            stacklevel=1,
        )
