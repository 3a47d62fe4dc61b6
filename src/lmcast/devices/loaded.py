"""A device with a bundle's weights and programs on it, and the calls that run its launches."""

import math
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np

from lmcast.bundle.manifest import DEVICE_WEIGHTS, Binding, DeviceLaunch, SegmentEntry
from lmcast.bundle.read import Bundle
from lmcast.devices.protocol import Call, Context, Ranks
from lmcast.devices.registry import device_errors, find_device, spec_of
from lmcast.formats import Array
from lmcast.ir.entry_points import InputName, OutputName
from lmcast.trace import NO_TRACE, Trace


@dataclass(frozen=True)
class _BoundLaunch:
    """A device's launch in one program, with the CPU's memory for each name in its segment."""

    index: int  # among the manifest's launches
    launch: DeviceLaunch
    inputs: Mapping[str, Array]
    outputs: Mapping[str, Array]


class LoadedDevice:
    """A bundle's device, ready to run. `hardware` describes what it runs on."""

    def __init__(
        self, bundle: Bundle, spec: str | None, threads: int, ranks: Ranks | None, trace: Trace
    ) -> None:
        """Load the device. `spec` may give it another argument, as `--device` does."""
        entry = bundle.manifest.device
        assert entry
        self._name, self._launches, self._is_open = entry.name, bundle.manifest.launches, True
        self._traces: list[tuple[int, Trace]] | None = [] if trace.is_on else None
        with bundle.checked(DEVICE_WEIGHTS) as weights, trace.timing("load"):
            device = find_device(spec_of(bundle, spec))
            context = Context.of(entry, weights, threads, trace, ranks)
            device.ordinal = context.ranks.ordinal
            with device_errors(entry.name, "load the model"):
                self.hardware, self._runtime = device.hardware(), device.open(context)
                try:
                    stored = bundle.device_programs().items()
                    self._programs = {name: self._runtime.load(files) for name, files in stored}
                except BaseException:  # a rebuilt bundle may be loaded next, and needs the memory
                    self._runtime.close()
                    raise

    def bind(
        self, index: int, view: Callable[[str], Array], outputs: Set[OutputName]
    ) -> Callable[[int, int], None]:
        """Return a function that runs one of the manifest's launches, on rows and wanted rows.

        `view` finds the CPU's tensors. Of the layers' results, the logits and the greedy token,
        only what `outputs` asks for is copied back.
        """
        launch = self._launches[index]
        assert isinstance(launch, DeviceLaunch)
        segment = launch.segment
        inputs = {name: _columns(view, binding) for name, binding in segment.inputs.items()}
        unasked = {OutputName.LOGITS, OutputName.TOKEN} - outputs
        results = {
            name: _columns(view, binding)
            for name, binding in segment.outputs.items()
            if OutputName.HIDDEN in outputs or name not in segment.hidden_outputs
            if binding.tensor not in unasked
        }
        return partial(self._run, _BoundLaunch(index, launch, inputs, results))

    def take_traces(self) -> list[tuple[int, Trace]]:
        """Return the trace of each call since the last time, with the index of its launch."""
        taken, self._traces = self._traces or [], []
        return taken

    def flush_traces(self) -> None:
        """Have the device add to those traces the events that were not known while they ran."""
        with device_errors(self._name, "give its profile"):
            self._runtime.flush()

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._programs.clear()
            with device_errors(self._name, "close"):
                self._runtime.close()

    def _run(self, bound: _BoundLaunch, rows: int, wanted: int) -> None:
        for call_rows, call_wanted in _calls(bound, rows, wanted):
            self._call(bound, call_rows, call_wanted)

    def _call(self, bound: _BoundLaunch, rows: slice, wanted: slice) -> None:
        segment, picks = bound.launch.segment, {"rows": rows, "wanted": wanted, None: slice(None)}
        inputs = {
            name: np.ascontiguousarray(array[picks[segment.inputs[name].rows]])
            for name, array in bound.inputs.items()
        }
        outputs = {
            name: array[picks[segment.outputs[name].rows]] for name, array in bound.outputs.items()
        }
        counts = rows.stop - rows.start, wanted.stop - wanted.start
        length = _attended_length(segment, inputs) if segment.each == "sequence" else 0
        program = self._programs[segment.program(counts[0], length)]
        trace = NO_TRACE if self._traces is None else Trace([])
        with device_errors(self._name, "run a step"), trace.timing("call"):
            program(Call(*counts, inputs, outputs, segment.state, trace))
        if self._traces is not None:
            self._traces.append((bound.index, trace))


def _columns(view: Callable[[str], Array], binding: Binding) -> Array:
    """Return the part of a tensor that a binding names, in place."""
    whole = view(binding.tensor)
    columns = whole.reshape(len(whole), -1)[:, binding.start :]
    return columns[:, : math.prod(binding.shape)].reshape(-1, *binding.shape)


def _calls(bound: _BoundLaunch, rows: int, wanted: int) -> Iterator[tuple[slice, slice]]:
    """Yield the rows and the wanted rows of each call that a launch makes in a step."""
    if bound.launch.segment.each == "row":
        yield from ((slice(0, 1), slice(row, row + 1)) for row in range(wanted))
    elif bound.launch.segment.each == "sequence":
        stop = 0
        for _, run in groupby(bound.inputs[InputName.SLOTS][:rows].tolist()):
            start, stop = stop, stop + len(list(run))
            yield slice(start, stop), slice(0, 0)
    elif wanted or bound.launch.rows != "wanted":
        yield slice(0, rows), slice(0, wanted)


def _attended_length(segment: SegmentEntry, inputs: Mapping[str, Array]) -> int:
    """Return how many positions lie from the first that a sequence's rows see to the last."""
    lasts = inputs[InputName.LASTS if InputName.LASTS in inputs else InputName.POSITIONS]
    first = max(0, int(lasts.min()) + 1 - segment.window) if segment.window else 0
    return int(lasts.max()) + 1 - first
