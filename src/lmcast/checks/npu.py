"""Disassembles and checks NPU programs, in a bundle or loose, by the names that `plan` shows."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec

from lmcast.bundle.manifest import DEVICE_WEIGHTS, PLUGIN, DeviceEntry
from lmcast.bundle.read import looks_like_bundle, open_bundle
from lmcast.bundle.v1.devices import translate_loose_npu_program
from lmcast.devices.npu import Npu
from lmcast.devices.npu.check import CheckFile, run_check
from lmcast.devices.npu.program import BINARY, CHECK, STATISTICS, NpuProgram, Statistics
from lmcast.devices.npu.runtime import NpuRuntime
from lmcast.devices.npu.simulator import SimulationError
from lmcast.devices.protocol import Context, Files
from lmcast.devices.registry import device_errors, find_device
from lmcast.devices.stored import parse_file
from lmcast.errors import UsageError
from lmcast.trace import NO_TRACE


@dataclass(frozen=True)
class CheckResult:
    """The result of running one program on its check file."""

    name: str
    error: float | None  # as a share of an output's range; None if there is a fault
    limit: float
    left_out: int  # the outputs that rounding moves too far to compare
    fault: str | None
    statistics: dict[str, Any]

    @property
    def passed(self) -> bool:
        return self.error is not None and self.error <= self.limit


@dataclass(frozen=True)
class _StoredProgram:
    """A program's files, its device, and a function that loads the weights that it runs on."""

    files: Files
    device: Npu
    open_runtime: Callable[[], NpuRuntime]


def listing(folder: Path, pattern: str) -> Iterator[str]:
    """Yield the lines of the disassembly of each program whose name matches."""
    for name, stored in _programs(folder, pattern, ExitStack()).items():
        program = NpuProgram.read(stored.files)
        yield f"; {name}"
        for index, region in enumerate(program.manifest.regions, 2):
            yield f"; region {index}: {region.name}, {region.size:,} bytes"
        with device_errors(stored.device.name, "disassemble a program"):
            lines = list(stored.device.disassemble(program.binary))
        yield from lines


def check(folder: Path, pattern: str) -> Iterator[CheckResult]:
    """Run each program whose name matches on its check file, and yield the results."""
    with ExitStack() as stack:
        yield from _checked(_programs(folder, pattern, stack))


def _checked(programs: Mapping[str, _StoredProgram]) -> Iterator[CheckResult]:
    for name, stored in programs.items():
        if CHECK not in (files := stored.files):
            raise UsageError(f"{name} has no check file; compile it without --stop-after")
        program, statistics = (
            NpuProgram.read(files),
            parse_file("npu", files, STATISTICS, Statistics),
        )
        summary = {key: value for key, value in statistics.items() if key != "timeline"}
        try:
            with device_errors(stored.device.name, f"run {name}"):
                worst = run_check(
                    stored.open_runtime(), program, CheckFile.from_bytes(files[CHECK])
                )
            if math.isinf(worst.error):
                fault = "an output is not finite, or none could be compared"
                yield CheckResult(name, None, worst.limit, worst.left_out, fault, summary)
            else:
                yield CheckResult(name, *worst, None, summary)
        except SimulationError as error:
            yield CheckResult(name, None, 0, 0, str(error), summary)


def _programs(folder: Path, pattern: str, stack: ExitStack) -> dict[str, _StoredProgram]:
    """Return the programs whose names match. `stack` closes the runtime that is open."""
    found = dict((_in_bundle if looks_like_bundle(folder) else _loose)(folder, stack))
    if not found:
        raise UsageError(f"{folder} has no programs for the NPU; compile with --device npu")
    chosen = {
        n: f for n, f in found.items() if fnmatchcase(n, pattern) or n.startswith(f"{pattern}.")
    }
    if not chosen:
        raise UsageError(
            f"no program on the NPU is named {pattern!r:.80}; `lmcast plan` lists them"
        )
    return chosen


def _in_bundle(folder: Path, stack: ExitStack) -> Iterator[tuple[str, _StoredProgram]]:
    bundle = open_bundle(folder)
    if not ((entry := bundle.manifest.device) and (device := _npu_of(entry))):
        return

    @cache
    def open_runtime() -> NpuRuntime:
        bundle.check(DEVICE_WEIGHTS)
        return _runtime(device, entry, folder, stack)

    files = bundle.device_programs()
    for name, key in bundle.manifest.device_programs.items():
        yield name, _StoredProgram(files[key], device, open_runtime)


def _loose(folder: Path, stack: ExitStack) -> Iterator[tuple[str, _StoredProgram]]:
    """Yield the programs that `--only` or `--stop-after` wrote, which are in no bundle."""

    def open_runtime(device: Npu, part: Path, files: Files) -> NpuRuntime:
        entry = _loose_entry(part)
        scratch = NpuProgram.read(files).manifest.scratch  # `device.json` has none planned
        return _runtime(
            device, entry.changed(buffers=entry.buffers | {"scratch": scratch}), part, stack
        )

    for binary in sorted(folder.glob(f"*/*.{BINARY}")):
        part, prefix = binary.parent, binary.name.removesuffix(BINARY)
        files = {f.name.removeprefix(prefix): f.read_bytes() for f in part.glob(f"{prefix}*")}
        files = translate_loose_npu_program(files)
        if device := _npu_of(_loose_entry(part)):
            program = _StoredProgram(files, device, partial(open_runtime, device, part, files))
            yield f"{part.name}.{prefix[:-1]}", program


def _loose_entry(part: Path) -> DeviceEntry:
    """Return a loose program's device. Programs that stop before `compile` have no weights."""
    if not (path := part / "device.json").exists():
        return DeviceEntry(name="npu", argument="", buffers={}, tensors={})
    return msgspec.json.decode(path.read_bytes(), type=DeviceEntry)


def _npu_of(entry: DeviceEntry) -> Npu | None:
    device = None if entry.name == PLUGIN else find_device(entry.spec)
    return device if isinstance(device, Npu) else None


def _runtime(device: Npu, entry: DeviceEntry, folder: Path, stack: ExitStack) -> NpuRuntime:
    """Open a runtime, after closing the one before it, since a chip may hold only one."""
    stack.close()
    runtime = NpuRuntime(
        device.open_driver(), Context.of(entry, folder / DEVICE_WEIGHTS, 1, NO_TRACE)
    )
    stack.callback(runtime.close)
    return runtime
