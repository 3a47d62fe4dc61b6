"""Builds a bundle's libraries: one for each machine and system, with all its targets' kernels."""

import ctypes
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lmcast.bundle.manifest import WEIGHTS_FILE, Library, device_library
from lmcast.compiler.options import Options
from lmcast.devices.library.segments import RunsFromC
from lmcast.ir.leaves import Constant
from lmcast.native import host
from lmcast.native.check import InProcess, KernelCheck
from lmcast.native.checksum import checked_file
from lmcast.native.library import Numbers, chat_unit, kernel_units, runtime_units
from lmcast.native.session import lacking
from lmcast.native.toolchain import Toolchain, Unit, find_toolchain
from lmcast.plan.launches import Code, Plan, retargeted
from lmcast.progress import Workers


@dataclass(frozen=True)
class Libraries:
    """The plans whose kernels go into a bundle's libraries."""

    plans: Mapping[tuple[str, str], list[Plan]]  # by machine and system, best target first
    workers: Workers
    with_chat: bool = False

    @classmethod
    def of(cls, plan: Plan, options: Options, workers: Workers) -> "Libraries":
        """Plan for each target, and compile the kernels into the cache."""
        plans: dict[tuple[str, str], list[Plan]] = {}
        for target_plan in (retargeted(plan, table) for table in options.tables):
            for system in options.systems:
                plans.setdefault((target_plan.table.machine or host.machine(), system), []).append(
                    target_plan
                )
        for platform, platform_plans in plans.items():
            find_toolchain(*platform).objects(_kernels(platform_plans), workers)
        return cls(plans, workers, options.executable)

    def write(
        self, standalone: Mapping[str, Numbers], device: RunsFromC | None, folder: Path
    ) -> list[Library]:
        """Link the libraries into the folder that has the weights, and return their entries.

        A `device` in C gets its library copied there too.
        The kernels of each target that this CPU can run are checked on those weights.
        """
        entries = []
        for (machine, system), plans in self.plans.items():
            toolchain = find_toolchain(machine, system)
            copied = _write_device_library(device, toolchain, plans[-1], folder) if device else {}
            units = _kernels(plans) + runtime_units(plans, {**standalone, **copied})
            file = self._link(toolchain, units, folder)
            for plan in plans:
                features = list(plan.table.features)
                if (
                    plan.kernels
                    and system == host.system()
                    and not host.missing_features(machine, features)
                ):
                    self._check(plan, folder, file)
                place: dict[str, Any] = {"machine": machine, "system": system, "file": file}
                entries.append(
                    Library(target=plan.table.name, features=features, packing="panels-16", **place)
                )
        return entries

    def _link(self, toolchain: Toolchain, units: list[Unit], folder: Path) -> str:
        """Write a library under two names, and any `chat`, and return the name that has a hash.

        The other is the same in every bundle, so that a program which links to it runs any of
        them. Where several platforms would share such a name, all but the first add to it.
        """
        machine, system, quiet = (
            toolchain.machine,
            toolchain.system,
            replace(self.workers, show=False),
        )
        platforms = sorted(
            self.plans, key=lambda each: (each[0] != host.machine(), each[1] != "linux")
        )
        first = next(other for other, its_system in platforms if its_system == system)
        linked = toolchain.library_name("lmcast" + f"-{machine}" * (machine != first))
        content, hashed = toolchain.build(units, quiet, linked), toolchain.name(units)
        for name in (hashed, linked):
            (folder / name).write_bytes(content)
        if self.with_chat:
            path = folder / ("chat" + f"-{machine}-{system}" * ((machine, system) != platforms[0]))
            path.touch(0o777)
            path.write_bytes(toolchain.program(chat_unit(), linked, content))
        return hashed

    def _check(self, plan: Plan, folder: Path, file: str) -> None:
        """Check each kernel against the interpreter, using the files that will be published."""
        loaded, weights = InProcess(ctypes.CDLL(str(folder / file))), np.empty(0, np.uint8)
        if lacking(loaded.library, plan.table.name):  # the system may refuse what the CPU has
            return
        if plan.sizes["weights"]:
            weights = np.memmap(folder / WEIGHTS_FILE, np.uint8, "r")

        def check(code: Code) -> None:
            launch = plan.kernels[code]
            constants = (x for x in launch.region.inputs if isinstance(x.op, Constant))
            packed = {x: weights[plan.places[x].offset :] for x in constants}
            KernelCheck(launch.region, code, loaded, packed).run()

        # One at a time, because each holds its weights in float32.
        replace(self.workers, jobs=1).map("Checking kernels", check, list(plan.kernels))


def _write_device_library(
    device: RunsFromC, toolchain: Toolchain, least: Plan, folder: Path
) -> dict[str, Numbers]:
    """Write a device's library for a platform, if it has one, and return `Standalone`'s fields."""
    if (content := device.library(toolchain, least.table.flags)) is None:
        warnings.warn(
            f"the bundle has no library of its device for {toolchain.machine} {toolchain.system}; "
            "name one when you run it there",
            stacklevel=1,
        )
        return {}
    (path := folder / device_library(toolchain.machine, toolchain.system)).write_bytes(content)
    return {"device_library": list(path.name.encode()), "device_library_file": checked_file(path)}


def _kernels(plans: list[Plan]) -> list[Unit]:
    return [unit for plan in plans for unit in kernel_units(plan)]
