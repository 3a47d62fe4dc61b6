"""What the host does around each run of an NPU's program, through any driver."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from lmcast.devices.addresses import padded
from lmcast.devices.npu.driver import Driver
from lmcast.devices.npu.program import NpuProgram, ProgramManifest
from lmcast.devices.npu.table import fill_table
from lmcast.devices.protocol import Call, Context, Files, Program, Runtime
from lmcast.formats import Array


@dataclass(frozen=True)
class LoadedProgram:
    """A program as the driver has loaded it, with the region for its attention bounds."""

    handle: object
    manifest: ProgramManifest
    bounds: object


class NpuRuntime(Runtime):
    """A chip's DRAM, with a bundle's weights, state and scratch in it."""

    def __init__(self, driver: Driver, context: Context) -> None:
        self.driver = driver
        try:
            self._weights = {n: driver.allocate(e.size, False) for n, e in context.weights.items()}
            for name, region in self._weights.items():
                driver.write(region, 0, context.packed(name))
            self._state = {n: driver.allocate(e.size, True) for n, e in context.state.items()}
            self._scratch = driver.allocate(context.scratch, True)
        except BaseException:
            driver.close()
            raise

    def load(self, files: Files) -> Program:
        return partial(self._call, self.loaded(NpuProgram.read(files)))

    def close(self) -> None:
        self.driver.close()

    def loaded(self, program: NpuProgram) -> LoadedProgram:
        """Give a program to the driver."""
        manifest = program.manifest
        rows = sum(each.rows for each in manifest.lists if each.kind == "attention")
        bounds = self.driver.allocate(8 * rows, False)
        return LoadedProgram(self.driver.load(program.binary, manifest), manifest, bounds)

    def run(
        self,
        program: LoadedProgram,
        inputs: Mapping[str, Array],
        outputs: Mapping[str, Array],
        state: Mapping[str, object],
    ) -> Mapping[str, float]:
        """Run a program on some regions of state, fill `outputs`, and return the driver's counters.

        Inputs are padded to its capacity with zeros.
        """
        driver, manifest = self.driver, program.manifest
        for name, area in manifest.inputs.items():
            driver.write(self._scratch, area.offset, as_bytes(padded(inputs[name], area.rows)))
        table, bounds = fill_table(manifest.lists, inputs)
        driver.write(program.bounds, 0, as_bytes(bounds))
        regions = ((state if r.is_state else self._weights)[r.name] for r in manifest.regions)
        counters = driver.run(program.handle, table, [self._scratch, program.bounds, *regions])
        for name, area in manifest.outputs.items():
            if (output := outputs.get(name)) is not None:
                found = driver.read(self._scratch, area.offset, len(output) * area.size)
                output[:] = found.view(np.float32).reshape(output.shape)
        return counters

    def _call(self, program: LoadedProgram, call: Call) -> None:
        state = {local_name: self._state[name] for local_name, name in call.state.items()}
        for name, amount in self.run(program, call.inputs, call.outputs, state).items():
            call.trace.count(name, amount)


def as_bytes(values: Array) -> Array:
    """Return an array as the flat bytes that a driver takes."""
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)
