"""The executor that runs a bundle's programs in this process."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from lmcast.bundle.manifest import DeviceLaunch, HostLaunch, KernelLaunch
from lmcast.formats import Array
from lmcast.ir.entry_points import Entry, InputName, OutputName
from lmcast.native.session import Session
from lmcast.runtime.executors import Executor, Outputs

if TYPE_CHECKING:
    from lmcast.devices.loaded import LoadedDevice

# A part of a program, ready to run. It takes the number of rows and of wanted rows.
Action: TypeAlias = Callable[[int, int], object]

# Makes the action for a host op, given a function that finds the program's tensors by name.
BindHost: TypeAlias = Callable[[HostLaunch, Callable[[str], Array]], Action]


class LocalExecutor(Executor):
    """Runs kernels in a native `session`, segments on a `device`, and host ops in Python.

    Each run of adjacent kernels is one native call, so a step on the CPU alone is one call in all.
    """

    def __init__(
        self, session: Session, device: LoadedDevice | None, bind_host: BindHost | None = None
    ) -> None:
        self.manifest, self.session, self.device = session.manifest, session, device
        self._bind_host = bind_host
        points = self.manifest.entry_points
        self._inputs = {entry: self._views(point.inputs) for entry, point in points.items()}
        self._outputs = {
            name: session.view(tensor)
            for p in points.values()
            for name, tensor in p.outputs.items()
        }
        if Entry.DRAFT in points:
            shape = self._inputs[Entry.DRAFT][InputName.EMBEDDINGS].shape
            self._outputs[OutputName.LAST_LAYER] = np.empty(shape, np.float32)
        self._by_program: dict[tuple[int, Outputs], list[Action]] = {}
        self._by_rows: dict[tuple[Entry, int, Outputs], list[Action]] = {}

    def inputs(self, entry: Entry) -> Mapping[str, Array]:
        return self._inputs[entry]

    def run(self, entry: Entry, rows: int, wanted: int, outputs: Outputs) -> None:
        if OutputName.HIDDEN in outputs:
            shape = wanted, *self.manifest.row_shape(OutputName.HIDDEN)
            self._outputs[OutputName.HIDDEN] = np.empty(shape, np.float32)
        for action in self._by_rows.get((entry, rows, outputs)) or self._find(entry, rows, outputs):
            action(rows, wanted)

    def output(self, name: OutputName) -> Array:
        return self._outputs[name]

    def sample(
        self, row: int, temperature: float, top_k: int, top_p: float, min_p: float, uniform: float
    ) -> int:
        return self.session.sample(row, temperature, top_k, top_p, min_p, uniform)

    def close(self) -> None:
        self.session.close()
        if self.device:
            self.device.close()

    def _views(self, tensors: Mapping[str, str]) -> dict[str, Array]:
        return {name: self.session.view(tensor) for name, tensor in tensors.items()}

    def _find(self, entry: Entry, rows: int, outputs: Outputs) -> list[Action]:
        """Return the actions of the program that takes this many rows, and remember them."""
        key = self.manifest.program_for(entry, rows), outputs
        if key not in self._by_program:
            self._by_program[key] = list(self._actions(*key))
        return self._by_rows.setdefault((entry, rows, outputs), self._by_program[key])

    def _actions(self, program: int, outputs: Outputs) -> Iterator[Action]:
        """Yield a program's actions, as far as the outputs need them.

        A layer's result lies in scratch, which later launches reuse. So for the hidden states the
        program stops after each layer, and that result is copied. For the last layer's result,
        every row is wanted up to there.
        """
        entry, start = self.manifest.programs[program], 0
        with_hidden, with_last = OutputName.HIDDEN in outputs, OutputName.LAST_LAYER in outputs
        layers = range(len(self.manifest.layers))
        if with_last:
            yield self._want_other_rows
        for index in layers if with_hidden else layers[-1:] if with_last else ():
            stop = max(start, entry.tensors[self.manifest.layers[index].tensor].first + 1)
            launches = self._launches(program, range(start, stop), outputs)
            yield from map(_on_every_row, launches) if with_last else launches
            if with_hidden:
                yield _copying(self._outputs, index, *self._layer_rows(program, index))
            start = stop
        if with_last:
            yield partial(self._copy_last_layer, *self._layer_rows(program, layers[-1]))
        if outputs != {OutputName.HIDDEN}:
            yield from self._launches(program, range(start, entry.launch_count), outputs)

    def _launches(self, program: int, indices: range, outputs: Outputs) -> Iterator[Action]:
        """Yield the actions for some of a program's launches, with adjacent kernels as one."""
        entry, view = self.manifest.programs[program], partial(self.session.view, program=program)
        launches = self.manifest.launches[entry.launches]
        for are_kernels, run in groupby(indices, lambda i: isinstance(launches[i], KernelLaunch)):
            adjacent = list(run)
            if are_kernels:
                yield partial(self.session.run, program, adjacent[0], adjacent[-1] + 1)
                continue
            for index in adjacent:
                match launch := launches[index]:
                    case DeviceLaunch():
                        assert self.device
                        yield self.device.bind(entry.first_launch + index, view, outputs)
                    case HostLaunch():
                        assert self._bind_host
                        yield self._bind_host(launch, view)

    def _want_other_rows(self, rows: int, wanted: int) -> None:
        """List the step's other rows after the wanted ones, which so keep their places."""
        inputs = self._inputs[Entry.STEP]
        order = inputs[InputName.WANTED]
        order[wanted:rows] = np.delete(np.arange(rows), order[:wanted])
        if InputName.WANTED_ADAPTERS in inputs:  # only drafts depend on these rows
            inputs[InputName.WANTED_ADAPTERS][wanted:rows] = 0

    def _copy_last_layer(self, result: Array, picks: Array | None, rows: int, wanted: int) -> None:
        order = self._inputs[Entry.STEP][InputName.WANTED][:rows] if picks is None else slice(rows)
        self._outputs[OutputName.LAST_LAYER][order] = result[:rows]

    def _layer_rows(self, program: int, index: int) -> tuple[Array, Array | None]:
        """Return a layer's result and, unless it has only the wanted rows, their indices."""
        layer, wanted = self.manifest.layers[index], self._inputs[Entry.STEP][InputName.WANTED]
        return self.session.view(layer.tensor, program), None if layer.rows == "wanted" else wanted


def _on_every_row(action: Action) -> Action:
    return lambda rows, wanted: action(rows, rows)


def _copying(
    outputs: Mapping[OutputName, Array], layer: int, result: Array, picks: Array | None
) -> Action:
    """Return an action that copies the wanted rows of a layer's result to the hidden states."""

    def copy(rows: int, wanted: int) -> None:
        chosen = slice(wanted) if picks is None else picks[:wanted]
        outputs[OutputName.HIDDEN][:, layer] = result[chosen]

    return copy
