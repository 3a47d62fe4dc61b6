"""Runs regions of graphs on a device, on the interpreter's values, and compares the results."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lmcast.checks.expectation import Expectation, Imitators, comparable
from lmcast.devices.layout import lay_out
from lmcast.devices.protocol import Call, Context, Device, Program
from lmcast.devices.registry import device_errors
from lmcast.formats import I32, Array
from lmcast.ir.entry_points import Entry
from lmcast.ir.graph import Graph, Region
from lmcast.ir.interpreter import empty_state, evaluate
from lmcast.ir.patterns import DeviceKernel
from lmcast.ir.rounding import Rounding
from lmcast.ir.segment import Cut, Segment, cut_out
from lmcast.ir.tensor import Capacity, Tensor
from lmcast.trace import NO_TRACE


@dataclass(frozen=True)
class TrialGraph:
    """A graph, and the regions of it that the device runs."""

    graph: Graph
    regions: Sequence[Region]  # in order
    capacity: Capacity
    int8_activations: bool = False
    fused: Sequence[DeviceKernel] = ()


@dataclass(frozen=True)
class OpResult:
    """The device's result for one op, and what a correct one is like."""

    op: Tensor
    values: Array  # the device's
    expected: Expectation


class Trial:
    """A device and the interpreter, run side by side. Each keeps its own state between steps.

    The interpreter rounds as the device says that it does.
    """

    def __init__(
        self,
        device: Device,
        subjects: Mapping[Entry, TrialGraph],
        programs: Mapping[Region, tuple[Cut, Segment, Program]],
    ) -> None:
        self._name, self._subjects, self._programs = device.name, subjects, programs
        ops = {op for region in programs for op in region.tensors}
        self._rounding = Rounding(device.arithmetic, ops)
        # A fused kernel may round what it has computed itself, as when it writes to a cache.
        rounds = device.arithmetic.activations != "f32" or any(s.fused for s in subjects.values())
        self._imitators = Imitators(device.arithmetic, device.tolerance) if rounds else None
        self._state = {
            k: v for subject in subjects.values() for k, v in empty_state(subject.graph).items()
        }
        self.values: Mapping[Tensor, Array] = {}  # the interpreter's, of the last step

    def step(
        self, graph: Entry, inputs: Mapping[str, Array], counts: Capacity
    ) -> Iterator[OpResult]:
        """Run one step of an entry point on both, and yield a result for each region's outputs."""
        subject = self._subjects[graph]
        known = subject.graph.leaves({**self._state, **inputs})
        with np.errstate(all="ignore"):
            self.values = values = evaluate(subject.graph.tensors, known, self._rounding)
        for cut, segment, program in (self._programs[region] for region in subject.regions):
            given = {n: np.array(values[t], _dtype(t), order="C") for n, t in cut.inputs.items()}
            found = {n: np.full(values[t].shape, -99999, _dtype(t)) for n, t in cut.outputs.items()}
            for array in given.values():
                array.flags.writeable = False
            if counts.wanted or any(array.size for array in found.values()) or cut.state:
                with device_errors(self._name, f"run {cut.ops[-1].op.label}"):
                    program(Call(counts.rows, counts.wanted, given, found, cut.state, NO_TRACE))
            stated = {name: comparable(t, values[t]) for name, t in cut.outputs.items()}
            expected = {name: Expectation.exactly(array) for name, array in stated.items()}
            if self._imitators:
                with np.errstate(all="ignore"):
                    expected = self._imitators.expected(cut, segment, given, stated)
            for name, tensor in cut.outputs.items():
                yield OpResult(tensor, comparable(tensor, found[name]), expected[name])


@contextlib.contextmanager
def start_trial(
    device: Device, subjects: Mapping[Entry, TrialGraph], threads: int
) -> Iterator[Trial]:
    """Compile and load the regions on a device, and close it when the block ends."""
    cuts = {r: (cut_out(r, s.fused), s) for s in subjects.values() for r in s.regions}
    segments = {
        r: Segment(cut.graph, s.capacity, device.is_static, None, s.int8_activations, cut.fused)
        for r, (cut, s) in cuts.items()
    }
    distinct = {str(segment): segment for segment in segments.values()}
    layout = lay_out(device, segments, distinct.values())
    with tempfile.NamedTemporaryFile(prefix="lmcast-") as file:
        file.truncate(layout.sizes["weights"])
        for constant in layout.constants:
            layout.write(file.fileno(), constant)
        with device_errors(device.name, "load"):
            runtime = device.open(Context.of(layout.entry, Path(file.name), threads, NO_TRACE))
        try:
            with device_errors(device.name, "compile or load a segment"):
                loaded = {text: runtime.load(device.compile(s)) for text, s in distinct.items()}
            programs = {r: (cuts[r][0], s, loaded[str(s)]) for r, s in segments.items()}
            yield Trial(device, subjects, programs)
        finally:
            with device_errors(device.name, "close"):
                runtime.close()


def _dtype(tensor: Tensor) -> type[np.generic]:
    return np.int32 if tensor.format == I32 else np.float32
