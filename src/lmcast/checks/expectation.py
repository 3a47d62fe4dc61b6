"""What a correct device may give for an op, in the arithmetic that the device states."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lmcast.formats import Array
from lmcast.formats.arithmetic import Arithmetic
from lmcast.ir.interpreter import empty_state, evaluate
from lmcast.ir.leaves import StackedWeights
from lmcast.ir.ops import Embed
from lmcast.ir.paged import PartialAttention
from lmcast.ir.rounding import Rounding
from lmcast.ir.segment import Cut, Segment
from lmcast.ir.tensor import Tensor

# A device's sums may differ from the interpreter's by this share of its tolerance, before they are
# rounded. At the default tolerance, that is some twenty times float32's spacing.
_NUDGE = 1 / 50

# How far apart the values of a float format lie, as a share of a value, at the least.
_SPACINGS = {"bf16": 2.0**-8, "f16": 2.0**-11}

# A shorter row may be small by chance, and is judged together with the others.
_SHORTEST_ROW = 32


@dataclass(frozen=True)
class Expectation:
    """An op's result in the `stated` arithmetic and in `exact` float32, both as [rows, width].

    `slack` is how far each row of a correct result may lie from one of them.
    """

    stated: Array
    exact: Array
    slack: Array | float = 0

    @classmethod
    def exactly(cls, values: Array) -> "Expectation":
        return cls(as_rows(values), as_rows(values))

    def excess(self, found: Array, more_slack: Array | float = 0) -> Array:
        """Return each value's error beyond the slack, which is infinite if it is not finite.

        A row may be as stated or exact. One that overflows as stated may also be not finite.
        """
        found = as_rows(found)
        with np.errstate(invalid="ignore"):
            errors = (
                np.abs(found - x) - self.slack - more_slack for x in (self.stated, self.exact)
            )
            stated, exact = (np.nan_to_num(error, nan=np.inf, posinf=np.inf) for error in errors)
        is_nearer = row_peaks(stated.clip(0)) < row_peaks(exact.clip(0))
        overflows = ~np.isfinite(self.stated).all(1, keepdims=True) & (
            self.stated is not self.exact
        )
        is_reported = overflows & ~np.isfinite(found).all(1, keepdims=True)
        return np.where(is_reported, 0, np.where(is_nearer, stated, exact).clip(0))

    @property
    def peaks(self) -> Array:
        """The largest finite magnitude in each row, against which its errors are measured."""
        return np.maximum(row_peaks(_finite(self.exact)), 1e-30).astype(np.float64)


class Imitators:
    """Interpreters that each run a device's segments as a correct device might, on their own state.

    One does not round. The others round values that lie almost halfway up, and down.
    """

    def __init__(self, arithmetic: Arithmetic, tolerance: float) -> None:
        self._arithmetic, self._nudge = arithmetic, tolerance * _NUDGE
        self._states: list[dict[str, Array]] = [{}, {}, {}]

    def expected(
        self, cut: Cut, segment: Segment, inputs: Mapping[str, Array], stated: Mapping[str, Array]
    ) -> dict[str, Expectation]:
        """Run a segment, and return what to expect of each output, given its `stated` values."""
        graph, ops = segment.graph, set(segment.ops)
        read = {x for op in ops if op.op != Embed() for x in op.inputs}
        whole = (c for c in segment.constants.values() if not isinstance(c.op, StackedWeights))
        constants = {c: c.op.evaluate([]) for c in whole if c in read}
        nudged = (Rounding(self._arithmetic, ops, sign * self._nudge) for sign in (1, -1))
        runs: list[Mapping[Tensor, Array]] = []
        for state, rounding in zip(self._states, (None, *nudged), strict=True):
            blank = empty_state(graph)
            kept = {own: state.setdefault(name, blank[own]) for own, name in cut.state.items()}
            known = graph.leaves({**blank, **kept, **inputs}) | constants
            runs.append(evaluate(graph.tensors, known, rounding))
        return {
            name: self._expectation(
                [as_rows(x) for x in (stated[name], *(comparable(t, r[t]) for r in runs))]
            )
            for name, t in segment.outputs.items()
        }

    def _expectation(self, results: Sequence[Array]) -> Expectation:
        stated, exact, *nudged = results
        # Where a device rounds to floats, and how often, is its own affair.
        spacing = _SPACINGS.get(self._arithmetic.activations, 0)
        others = [*nudged, exact] if spacing else nudged
        with np.errstate(invalid="ignore"):
            spread = sum(row_peaks(_finite(other - stated)) for other in others)
        return Expectation(stated, exact, 2 * spread + 2 * spacing * row_peaks(_finite(exact)))


def comparable(op: Tensor, values: Array) -> Array:
    """Return an op's result in a form that is the same on every correct device.

    A partial attention's peak is only a point of reference for its sums and its total. What counts
    is the sums over the total, and the logarithm of the total with the peak put back.
    """
    if not isinstance(op.op, PartialAttention):
        return values
    sums, peaks, totals = np.split(values, [-2, -1], axis=2)
    with np.errstate(all="ignore"):
        normalised = np.concatenate([sums / totals, peaks + np.log2(totals)], axis=2)
    return np.where(totals == 0, values[..., :-1], normalised)


def as_rows(values: Array) -> Array:
    """Return an op's result as [rows, width]."""
    return values.reshape(len(values), int(np.prod(values.shape[1:])))


def row_peaks(rows: Array) -> Array:
    """Return the largest magnitude in each row or, if the rows are short, in all of them."""
    axis = 1 if rows.shape[1] >= _SHORTEST_ROW else None
    return np.asarray(np.abs(rows).max(axis, keepdims=True, initial=0))


def _finite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0)
