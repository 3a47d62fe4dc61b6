"""The simulated chip as a device's runtime."""

from functools import partial

from lmcast.devices import protocol
from lmcast.devices.npu.encode import machine_of
from lmcast.devices.npu.isa import Machine
from lmcast.devices.npu.program import Program
from lmcast.devices.npu.simulator import Region, on_chip_memory
from lmcast.devices.protocol import Call, Context, Files, Runtime
from lmcast.formats import Array


class NpuRuntime(Runtime):
    def __init__(self, context: Context) -> None:
        self.weights = {
            n: Region(e.size, False, context.packed(n)) for n, e in context.weights.items()
        }
        self._state = {name: Region.blank(entry.size) for name, entry in context.state.items()}
        self.scratch, self._memories = Region.blank(context.scratch), dict[Machine, Array]()

    def load(self, files: Files) -> protocol.Program:
        return partial(self._call, Program.read(files))

    def memory(self, program: Program) -> Array:
        if (machine := machine_of(program.binary)) not in self._memories:
            self._memories[machine] = on_chip_memory(machine)
        return self._memories[machine]

    def _call(self, program: Program, call: Call) -> None:
        lasting = self.weights | {own: self._state[name] for own, name in call.state.items()}
        result = program.run(call.inputs, call.outputs, lasting, self.scratch, self.memory(program))
        call.trace.count("simulated cycles", result.cycles)
        call.trace.count("simulated DRAM bytes", result.dram_read + result.dram_written)
