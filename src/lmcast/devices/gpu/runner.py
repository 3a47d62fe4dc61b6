"""Runs compiled segments through any GPU's driver.

A call copies its inputs in, replays a recorded list of launches, and waits once, for its outputs.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from lmcast.devices.gpu import launches as stored
from lmcast.devices.gpu.drivers import Dispatch, Driver
from lmcast.devices.protocol import Call, Context, Files, Program, Runtime
from lmcast.devices.stored import parse_file, require_version
from lmcast.errors import Unsuited
from lmcast.formats import Array
from lmcast.ir.tensor import Rows
from lmcast.trace import Event
from lmcast.units import in_units

_WORD = 4

# Two changes in a block table are copied apart if more than this many entries lie between them.
_GAP = 256

# Weights go to the GPU in pieces of this size, which bounds the host's memory for them.
_UPLOAD_BYTES = 64 << 20


class GpuRuntime(Runtime):
    """A driver, with buffers for a bundle's weights, state and scratch."""

    def __init__(self, name: str, driver: Driver[Any, Any], context: Context) -> None:
        self.driver, self._name, self._context = driver, name, context
        self._kernels: dict[Hashable, object] = {}
        self.buffers: dict[stored.AnyBuffer, object] = {}  # those that all programs share
        sizes = {stored.StateBuffer(name): entry.size for name, entry in context.state.items()}
        self._allocate(sizes, is_written=True)

    def load(self, files: Files) -> Program:
        require_version(self._name, files, stored.LAUNCHES_FILE, stored.VERSION)
        program = parse_file(self._name, files, stored.LAUNCHES_FILE, stored.LaunchList)
        self._require_limits(program.limits)
        part, size = program.limits.get("buffer_bytes", 1 << 62), self._context.scratch
        parts = enumerate(range(0, max(1, size), part))
        self._allocate(
            {stored.Scratch(n): min(part, size - at) for n, at in parts}, is_written=True
        )
        with self._context.trace.span("copying weights"):
            used = (x for launch in program.launches for x in launch.arguments)
            self._copy_weights([x for x in dict.fromkeys(used) if isinstance(x, stored.Weights)])
            own = self._own_buffers(program)
        with self._context.trace.span("building kernels"):
            kernels = self._kernels_of(program.launches, files)
        return _Program(self, program, kernels, own, part)

    def close(self) -> None:
        self.driver.close()

    def _require_limits(self, needed: Mapping[str, int]) -> None:
        offered = self.driver.adapter.limits._asdict()
        for name in (name for name, value in needed.items() if offered.get(name, 0) < value):
            raise Unsuited(
                f"the programs for the device {self._name} were compiled for a GPU whose "
                f"{name.replace('_', ' ')} is {needed[name]}, and this one's is "
                f"{int(offered.get(name, 0))}; compile them again on this machine"
            )

    def _allocate(self, sizes: Mapping[Any, int], is_written: bool) -> None:
        """Allocate those of the shared buffers that do not exist yet."""
        new = {key: max(16, size) for key, size in sizes.items() if key not in self.buffers}
        if (size := max(new.values(), default=0)) > (
            limit := self.driver.adapter.limits.buffer_bytes
        ):
            raise MemoryError(
                f"a tensor needs {in_units(size)}, and one buffer holds {in_units(limit)}"
            )
        if new:
            self.buffers |= zip(new, self.driver.allocate([*new.values()], is_written), strict=True)

    def _copy_weights(self, ranges: list[stored.Weights]) -> None:
        context, ranges = self._context, [x for x in ranges if x not in self.buffers]
        sizes = {x: (x.stop or context.weights[x.name].size) - x.start for x in ranges}
        self._allocate(sizes, is_written=False)
        for x, size in sizes.items():
            for start in range(0, size, _UPLOAD_BYTES):
                stop = min(start + _UPLOAD_BYTES, size)
                content = context.packed_range(x.name, x.start + start, x.start + stop)
                self.driver.write(self.buffers[x], start, content)
                self.driver.read([])  # so that the driver stages only so much at a time

    def _own_buffers(self, program: stored.LaunchList) -> dict[stored.AnyBuffer, object]:
        """Return a program's buffer of indices, all zeros, and its buffer of vectors."""
        vectors = map(
            self._context.packed, sorted(program.vectors, key=program.vectors.__getitem__)
        )
        contents: dict[stored.AnyBuffer, Array] = {
            stored.Indices(): np.zeros(program.indices_size, np.uint8),
            stored.Vectors(): np.concatenate([*vectors, np.zeros(_WORD, np.uint8)]),
        }
        buffers = self.driver.allocate([content.size for content in contents.values()], False)
        for buffer, content in zip(buffers, contents.values(), strict=True):
            self.driver.write(buffer, 0, content)
        return dict(zip(contents, buffers, strict=True))

    def _kernels_of(self, launches: list[stored.Launch], files: Files) -> list[object]:
        """Return each launch's kernel, and load those that no program has loaded yet."""
        keys = [(launch.kernel, files[launch.file]) for launch in launches]
        if new := {k: x for k, x in zip(keys, launches, strict=True) if k not in self._kernels}:
            self._kernels |= zip(new, self.driver.load([*new.values()], files), strict=True)
        return [self._kernels[key] for key in keys]


class _Program:
    """One segment's launches, which are recorded once for each power of two of rows."""

    def __init__(
        self,
        runtime: GpuRuntime,
        program: stored.LaunchList,
        kernels: list[object],
        own: Mapping[stored.AnyBuffer, object],
        scratch_part: int,
    ) -> None:
        self._driver, self._program, self._kernels = runtime.driver, program, kernels
        self._shared, self._own, self._scratch_part = runtime.buffers, own, scratch_part
        self._indices = np.zeros(program.indices_size // _WORD, np.int32)  # a copy of the GPU's
        self._columns_end = min(program.tables.values(), default=program.indices_size) // _WORD
        self._bound: dict[Hashable, object] = {}
        self._recorded: dict[Hashable, Callable[[], None]] = {}

    def __call__(self, call: Call) -> None:
        driver, trace = self._driver, call.trace
        outputs = [
            (*self._in_scratch(name), array) for name, array in call.outputs.items() if array.size
        ]
        copies = self._input_copies(call)
        with trace.transfer(sum(array.nbytes for *_, array in copies)):
            for copy in copies:
                driver.write(*copy)
        for name, offset in self._program.tables.items():  # only now is the GPU sure to have them
            self._indices[offset // _WORD :][: call.inputs[name].size] = call.inputs[name].ravel()
        if trace.is_on:
            self._run_timed(call)
        else:
            key = _bucket(call.rows), _bucket(call.wanted), *call.state.values()
            if key not in self._recorded:
                self._recorded[key] = driver.record([d for _, d in self._dispatches(call)])
            self._recorded[key]()
        with trace.transfer(sum(array.nbytes for *_, array in outputs)):
            driver.read(outputs)

    def _input_copies(self, call: Call) -> list[tuple[object, int, Array]]:
        """Return what to copy: the float inputs, the columns, and what has changed in a table."""
        program, indices, buffer = self._program, self._indices, self._own[stored.Indices()]
        indices[: stored.COUNTS] = call.rows, call.wanted
        copies = [(buffer, 0, indices[: self._columns_end])]
        for name, array in call.inputs.items():
            if name in program.columns:
                indices[program.columns[name] // _WORD :][: array.size] = array.ravel()
            elif name in program.tables:
                offset, values = program.tables[name], array.ravel()
                changed = np.flatnonzero(indices[offset // _WORD :][: values.size] != values)
                for run in np.split(changed, np.flatnonzero(np.diff(changed) > _GAP) + 1):
                    if run.size:
                        copies.append(
                            (buffer, offset + int(run[0]) * _WORD, values[run[0] : run[-1] + 1])
                        )
            elif array.size:
                copies.append((*self._in_scratch(name), array))
        return copies

    def _in_scratch(self, name: str) -> tuple[object, int]:
        number, offset = divmod(self._program.scratch[name], self._scratch_part)
        return self._shared[stored.Scratch(number)], offset

    def _dispatches(self, call: Call) -> list[tuple[stored.Launch, Dispatch[object]]]:
        """Return the launches for this many rows, with enough work-groups for all of its bucket."""
        found = []
        for index, launch in enumerate(self._program.launches):
            rows = _bucket(call.wanted if launch.axis is Rows.WANTED else call.rows)
            # A limit between two powers of two is the program's capacity, which no call passes.
            if launch.min_rows <= rows and rows // 2 < launch.max_rows:
                groups = launch.groups * -(-rows // launch.rows_per_group)
                found.append((launch, Dispatch(self._bind(index, call.state), groups)))
        return found

    def _bind(self, index: int, state: Mapping[str, str]) -> object:
        def value(argument: stored.AnyBuffer | int) -> object:
            if isinstance(argument, stored.StateBuffer):
                return self._shared[stored.StateBuffer(state[argument.name])]
            if isinstance(argument, int):
                return argument
            return self._own[argument] if argument in self._own else self._shared[argument]

        if (key := (index, *state.values())) not in self._bound:
            values = list(map(value, self._program.launches[index].arguments))
            self._bound[key] = self._driver.bind(self._kernels[index], values)
        return self._bound[key]

    def _run_timed(self, call: Call) -> None:
        """Run the launches, and add each one's time to the trace."""
        launches, since = self._dispatches(call), None
        times = self._driver.timed([dispatch for _, dispatch in launches])
        for (launch, _), (start, end) in zip(launches, times, strict=True):
            since = since or start
            if launch.ops:
                call.trace.add(Event("op", since, end, ops=launch.ops))
                since = None


def _bucket(rows: int) -> int:
    """Round a number of rows up to a power of two. Zero stays zero."""
    return rows and 1 << (rows - 1).bit_length()
