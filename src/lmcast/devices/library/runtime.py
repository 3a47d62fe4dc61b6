"""Runs segments on a device in C, from Python. `native/c/devices.c` does the same from C."""

import ctypes
import time
from collections.abc import Mapping
from ctypes import c_double, c_uint64, c_void_p

import numpy as np

from lmcast.devices.library import abi
from lmcast.devices.library.segments import BUFFERS, SegmentInfo
from lmcast.devices.protocol import Call, Context, Files, Program, Ranks, Runtime
from lmcast.devices.stored import parse_file, require_version
from lmcast.errors import DeviceError
from lmcast.formats import Array
from lmcast.trace import Event

SEGMENT_FILE = "segment.json"


def as_text(given: bytes | None) -> str:
    """Return a library's text, which is empty for NULL."""
    return (given or b"").decode(errors="replace")


class LibraryRuntime(Runtime):
    """An open device, with a buffer each for a bundle's weights, state and scratch."""

    def __init__(self, name: str, table: abi.CTable, context: Context) -> None:
        self._name, self._table, self._device = name, table, c_void_p()
        self._entries = {**context.weights, **context.state}
        self._segments: list[abi.CSegment] = []  # which must last as long as the device
        ranks, exchange = context.ranks, _exchange(context.ranks)
        options = abi.COptions(context.threads, ranks.rank, ranks.count, ranks.ordinal, exchange)
        self._check("open", table.open(options, self._device))
        try:
            ends = (
                (e.offset + e.size for e in x.values()) for x in (context.weights, context.state)
            )
            sizes = *(max(each, default=0) for each in ends), context.scratch
            self._buffers = list(map(self._allocate, sizes))
            for constant, entry in context.weights.items():
                start = self._buffers[BUFFERS.index("weights")]
                self._write(start + entry.offset, context.packed(constant))
        except BaseException:
            self.close()
            raise

    def load(self, files: Files) -> Program:
        require_version("plugin", files, SEGMENT_FILE, abi.VERSION)
        info, program = parse_file("plugin", files, SEGMENT_FILE, SegmentInfo), c_void_p()
        if info.device != self._name:
            raise DeviceError(
                f"the bundle is for the device {info.device}, and this library is {self._name}"
            )
        self._segments.append(segment := info.c_segment())
        self._check("load a segment", self._table.load(self._device, segment, program))
        bound: dict[tuple[str, ...], ctypes.Array[c_uint64]] = {}

        def run(call: Call) -> None:
            if (key := tuple(call.state.values())) not in bound:
                bound[key] = self._addresses(info, call.state)
            self._run(info, program, bound[key], call)

        return run

    def close(self) -> None:
        self._table.close(self._device)

    def _addresses(self, info: SegmentInfo, state: Mapping[str, str]) -> "ctypes.Array[c_uint64]":
        places = info.places(self._entries, state)
        return (c_uint64 * len(places))(*(self._buffers[index] + at for index, at in places))

    def _run(
        self, info: SegmentInfo, program: c_void_p, addresses: "ctypes.Array[c_uint64]", call: Call
    ) -> None:
        table, device = self._table, self._device
        with call.trace.transfer(sum(array.nbytes for array in call.inputs.values())):
            for name, array in call.inputs.items():
                self._write(addresses[info.inputs[name]], array)
        start = time.perf_counter()
        self._check("run", table.run(device, program, abi.CCall(call.rows, call.wanted, addresses)))
        if call.trace.is_on and table.times:
            seconds = (c_double * len(info.ops))()
            self._check("report its times", table.times(device, program, seconds))
            for first, op in enumerate(info.ops):
                if ops := range(first, first + op.kernel_ops):
                    end = start + sum(seconds[index] for index in ops)
                    call.trace.add(Event("op", start, end, ops=ops))
                    start = end
        with call.trace.transfer(sum(array.nbytes for array in call.outputs.values())):
            for name, target in call.outputs.items():
                if (found := np.empty(target.shape, target.dtype)).size:
                    source = addresses[info.outputs[name]]
                    self._check("copy", table.read(device, found.ctypes.data, source, found.nbytes))
                    target[:] = found

    def _allocate(self, size: int) -> int:
        address = c_uint64()
        if size:
            self._check("allocate memory", self._table.allocate(self._device, size, address))
        return address.value

    def _write(self, address: int, array: Array) -> None:
        if array.size:
            self._check(
                "copy", self._table.write(self._device, address, array.ctypes.data, array.nbytes)
            )

    def _check(self, task: str, message: bytes | None) -> None:
        if message is not None:
            raise DeviceError(f"the device {self._name} failed to {task}: {as_text(message):.600}")


def _exchange(ranks: Ranks) -> object:
    """Return `Ranks.exchange` as a C function."""

    def exchange(own: int, size: int, everyone: int) -> int:
        try:
            gathered = b"".join(ranks.exchange(ctypes.string_at(own, size)))
        except (DeviceError, SystemExit):  # the ranks have stopped, and say why after `open`
            return 1
        if len(gathered) != size * ranks.count:
            return 1
        ctypes.memmove(everyone, gathered, len(gathered))
        return 0

    return abi.Exchange(exchange)
