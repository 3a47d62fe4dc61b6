"""The files of a bundle's NPU programs, by the names that `lmcast plan` shows."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from lmcast.bundle.manifest import DEVICE_PROGRAMS, DEVICE_WEIGHTS
from lmcast.bundle.read import Bundle, looks_like_bundle, open_bundle
from lmcast.devices.npu.check import run_check
from lmcast.devices.npu.encode import disassemble
from lmcast.devices.npu.program import BINARY, CHECK, STATISTICS, Program
from lmcast.devices.npu.runtime import NpuRuntime
from lmcast.devices.npu.simulator import SimulationError
from lmcast.devices.protocol import Context, Files
from lmcast.devices.session import read_programs
from lmcast.devices.trace import NO_TRACE
from lmcast.errors import UsageError


@dataclass(frozen=True)
class Checked:
    name: str
    error: float | None  # as a share of an output's range; None if the simulator stopped
    limit: float
    fault: str | None
    statistics: dict[str, Any]

    @property
    def passed(self) -> bool:
        return self.error is not None and self.error <= self.limit


def listing(folder: Path, pattern: str) -> Iterator[str]:
    for name, files in _programs(_opened(folder), pattern):
        yield f"; {name}"
        for index, region in enumerate(Program.read(files).manifest["regions"], 2):
            yield f"; region {index}: {region['name']}, {region['size']:,} bytes"
        yield from disassemble(files[BINARY])


def check(folder: Path, pattern: str) -> Iterator[Checked]:
    bundle = _opened(folder)
    assert bundle.manifest.device
    bundle.check(DEVICE_WEIGHTS)
    runtime = NpuRuntime(Context.of(bundle.manifest.device, folder / DEVICE_WEIGHTS, 1, NO_TRACE))
    for name, files in _programs(bundle, pattern):
        numbers = {k: v for k, v in json.loads(files[STATISTICS]).items() if k != "timeline"}
        try:
            worst, _ = run_check(runtime, Program.read(files), files[CHECK])
            yield Checked(name, *worst, None, numbers)
        except SimulationError as error:
            yield Checked(name, None, 0, str(error), numbers)


def _opened(folder: Path) -> Bundle:
    bundle = open_bundle(folder) if looks_like_bundle(folder) else None
    if not (bundle and bundle.manifest.device and bundle.manifest.device.name == "npu"):
        raise UsageError(f"{folder} is no bundle for the NPU; compile one with --device npu")
    return bundle


def _programs(bundle: Bundle, pattern: str) -> Iterator[tuple[str, Files]]:
    keys = bundle.manifest.device_programs
    chosen = [name for name in keys if fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")]
    if not chosen:
        raise UsageError(
            f"no program on the NPU is named {pattern!r:.80}; `lmcast plan` lists them"
        )
    files = dict(read_programs(bundle.read(DEVICE_PROGRAMS)))
    return ((name, files[keys[name]]) for name in chosen)
