"""Decides each matrix's format: from `--quant` or the source, then a recipe, then `--size`."""

import difflib
import heapq
import math
import re
import statistics
import warnings
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias, cast

from lmcast.bundle.manifest import KEPT, Settings
from lmcast.bundle.sizes import aligned
from lmcast.errors import UsageError
from lmcast.formats import F16, F32, FLOATS, Grouped, Stored, WeightFormat, weight_format
from lmcast.formats.arithmetic import UNSTATED, Arithmetic
from lmcast.formats.panels import Panels
from lmcast.formats.ranges import format_that_holds
from lmcast.ir.entry_points import Entry
from lmcast.ir.graph import Graph
from lmcast.ir.leaves import Constant, FloatWeights, StackedWeights
from lmcast.quantise import default_formats as choose
from lmcast.quantise.default_formats import Formats
from lmcast.units import in_units

# For each matrix and the name of each format, the KL divergence that rounding to it adds.
Costs: TypeAlias = Mapping[str, Mapping[str, float]]

_DEFAULTS = {
    Entry.STEP: choose.step_formats,
    Entry.TOWER: choose.tower_formats,
    Entry.CROSS: choose.prefill_formats,
    Entry.DRAFT: choose.draft_formats,
}


@dataclass(frozen=True)
class _Candidate:
    """A format that `--size` may give a matrix."""

    format: Grouped
    size: int  # in bytes
    cost: float  # the KL divergence that it adds


def size_candidates(group: int, arithmetic: Arithmetic = UNSTATED) -> list[Grouped]:
    """Return the formats that `--size` chooses from for a device, in order of size.

    They are few, because each different mix of formats within a layer is one more kernel.
    """
    nearest = (arithmetic.nearest(choose.compact(bits, group)) for bits in (3, 4, 5, 6, 8))
    if found := list({f.bits: f for f in nearest if isinstance(f, Grouped)}.values()):
        return found
    raise UsageError("--size chooses among integer formats, and the device takes none")


def weight_formats(
    graphs: Mapping[Entry, Graph],
    settings: Settings,
    recipe: Mapping[str, str],
    costs: Costs,
    has_weights: bool,
    arithmetic: Arithmetic,
    unscaled: Container[str],
) -> Formats:
    """Return the format of each matrix in the graphs.

    `recipe` has formats by name pattern, and `costs` guides `--size`. If `has_weights`, the values
    are read, and a matrix gets float32 numbers where float16 ones would not hold it. Unless
    the recipe names its format, a matrix gets the nearest one that the device's `arithmetic` has.
    The `unscaled` ones lack a static scale that the device needs, and get floats if it takes those.
    """

    def fit(matrix: Constant, format: WeightFormat) -> WeightFormat:
        return format_that_holds(format, matrix.stored) if has_weights else format

    constants = {name: op for graph in graphs.values() for name, op in graph.constants.items()}
    formats: Formats = {}
    for entry, graph in graphs.items():
        if settings.quant == KEPT:
            formats |= {m: constants[m].stored.kept_format for m in choose.matrices(graph)}
        else:
            for m, format in _DEFAULTS[entry](graph, settings).items():  # the first graph decides
                formats.setdefault(m, _unless_wider(constants[m], format))
    floats = [name for name, op in constants.items() if isinstance(op, FloatWeights)]
    if settings.quant != KEPT:
        formats |= dict.fromkeys(floats, FLOATS.get(settings.quant, F16))
    wanted = dict(formats)
    for name in (name for name in formats if not isinstance(constants[name], StackedWeights)):
        needs_float = name in unscaled and isinstance(formats[name], Grouped)
        is_float = needs_float and arithmetic.reaches(F16)
        formats[name] = arithmetic.nearest(F16 if is_float else formats[name])
    pinned = _from_recipe(recipe, list(formats), floats, settings.group)
    formats = {m: fit(constants[m], format) for m, format in (formats | pinned).items()}
    if settings.size is not None:
        fixed = {*pinned, *floats}
        free = [constants[m] for m in choose.matrices(graphs[Entry.STEP]) if m not in fixed]
        others = (op for op in constants.values() if op not in free)
        taken = sum(_bytes(op, formats.get(op.name)) for op in others)
        choices = _candidates(
            free, size_candidates(settings.group, arithmetic), costs, fit, arithmetic
        )
        if (least := taken + sum(first.size for first, *_ in choices.values())) > settings.size:
            named = f", with the {len(pinned)} matrices that the recipe fixes," * bool(pinned)
            raise UsageError(
                f"the weights cannot fit --size {settings.size:,}: at their smallest{named} they "
                f"take {least:,} bytes; raise --size to at least that"
            )
        formats |= _spend(settings.size - least, choices)
    remedy = "with no --quant, --size, --calibrate or recipe they keep their form"
    if any(isinstance(f, Grouped) and not arithmetic.takes(f) for f in wanted.values()):
        remedy = "the device or the export takes other formats, so start from a float checkpoint"
    warn_of_second_rounding(constants, formats, remedy)
    return formats


def _unless_wider(matrix: Constant, chosen: WeightFormat) -> WeightFormat:
    """Return the chosen format, or the source's integer format if that has no more bits.

    More bits cannot bring back what an earlier rounding lost.
    """
    source = matrix.stored.format
    if isinstance(source, Grouped) and isinstance(chosen, Grouped) and source.bits <= chosen.bits:
        return source
    return chosen


def _from_recipe(
    recipe: Mapping[str, str], names: list[str], floats: list[str], group: int
) -> Formats:
    """Return the formats that a recipe gives. Only its whole name gives integers to `floats`."""
    formats: Formats = {}
    for pattern, format_name in recipe.items():
        format = weight_format(format_name, group)
        assert format
        expression = re.compile(".*".join(map(re.escape, re.split(r"\*+", pattern))))
        if not (matches := list(filter(expression.fullmatch, names))):
            nearest = difflib.get_close_matches(pattern, names, 1, cutoff=0)[0]
            raise UsageError(
                f"in the recipe's formats, {pattern!r} matches no matrix of this model; "
                f"the nearest name is {nearest!r}"
            )
        spared = set(floats) - {pattern} if isinstance(format, Grouped) else set()
        formats |= {name: format for name in matches if name not in spared}
    return formats


def _bytes(constant: Constant, format: WeightFormat | None) -> int:
    count, *inner = constant.stored.shape
    format = format or cast(WeightFormat, constant.type.format)
    return aligned(Panels(format, *inner).size(count) if inner else F32.row_bytes(count))


def _spend(left: int, choices: Mapping[str, list[_Candidate]]) -> Formats:
    """Return the formats that result from spending `left` more bytes than the smallest ones take.

    It is greedy: it always takes the upgrade that lowers the KL divergence most for each byte.
    """
    chosen = dict.fromkeys(choices, 0)  # the index of each matrix's candidate
    offers: list[tuple[float, str, int]] = []

    def offer(name: str) -> None:
        for now, then in pairwise(choices[name][chosen[name] :][:2]):
            extra = then.size - now.size
            heapq.heappush(offers, ((then.cost - now.cost) / extra, name, extra))

    for name in choices:
        offer(name)
    while offers:
        _, name, extra = heapq.heappop(offers)
        if extra <= left:
            left -= extra
            chosen[name] += 1
            offer(name)
    return {name: choices[name][index].format for name, index in chosen.items()}


def _candidates(
    matrices: list[Constant],
    formats: list[Grouped],
    costs: Costs,
    fit: Callable[[Constant, WeightFormat], WeightFormat],
    arithmetic: Arithmetic,
) -> dict[str, list[_Candidate]]:
    """Return each matrix's candidate formats, from the smallest.

    A matrix that was not measured gets the median cost for each weight. With no measurements at
    all, each further bit is taken to divide the cost by four.
    """
    counts = {matrix.name: math.prod(matrix.stored.shape) for matrix in matrices}
    measured, found = counts.keys() & costs.keys(), {}
    typical = {
        f.name: statistics.median([costs[m][f.name] / counts[m] for m in measured] or [4**-f.bits])
        for f in formats
    }
    for matrix in matrices:
        name, source = matrix.name, matrix.stored.format
        prices = costs.get(name) or {f: cost * counts[name] for f, cost in typical.items()}
        fitted = {f.name: cast(Grouped, fit(matrix, f)) for f in formats}
        found[name] = [_Candidate(f, _bytes(matrix, f), prices[key]) for key, f in fitted.items()]
        if isinstance(source, Grouped) and arithmetic.takes(source):  # nothing is better
            top = _Candidate(source, _bytes(matrix, source), 0)
            lower = (c for c in found[name] if c.format.bits < source.bits and c.size < top.size)
            found[name] = [*lower, top]
    return found


def rounded_to(matrix: Constant, formats: Mapping[str, WeightFormat]) -> Grouped | None:
    """Return the integer format to which a matrix must still be rounded, or None."""
    format = formats.get(matrix.name)
    return format if isinstance(format, Grouped) and format != matrix.stored.format else None


def require_rounding(graph: Graph, formats: Formats) -> None:
    """Raise UsageError if no matrix is to be rounded, so that `--calibrate` would do nothing."""
    if not any(rounded_to(constant, formats) for constant in graph.constants.values()):
        raise UsageError(
            "--calibrate chooses how weights are rounded to integers, and here none are: each "
            "is a float, or keeps its source's values. Ask for fewer bits, or leave it out"
        )


def warn_of_second_rounding(
    constants: Mapping[str, Constant], formats: Formats, remedy: str
) -> None:
    """Warn, with the remedy, if any matrix that is already quantised gets another format."""
    sources = {name: constants[name].stored.format for name in formats}
    changed = [n for n, old in sources.items() if isinstance(old, Grouped) and old != formats[n]]
    if changed:
        is_widened = all(formats[name] == F32 for name in changed)
        warnings.warn(
            f"{len(changed)} quantised matrices of the source are "
            f"{'widened to f32' if is_widened else 'rounded again'}; {remedy}",
            stacklevel=1,
        )


def warn_of_widening(tensors: Iterable[Stored]) -> None:
    """Warn, with the cost, if matrices that keep their values take more room than in the source."""
    names, before, after = dict[str, None](), 0.0, 0.0
    for matrix in (tensor.flat or tensor for tensor in tensors):
        if matrix.widened:
            names[matrix.widened.name], (count, width) = None, matrix.shape
            before += count * width * matrix.widened.bits / 8
            after += Panels(matrix.kept_format, width).size(count)
    if after > 1.1 * before:
        warnings.warn(
            f"no kernel reads {', '.join(names)}, so those weights are widened from "
            f"{in_units(int(before))} to {in_units(int(after))}, and decode is slower in "
            "proportion; --quant or --size makes them smaller by rounding them again",
            stacklevel=1,
        )
