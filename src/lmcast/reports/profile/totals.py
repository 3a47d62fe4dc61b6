"""Adds up what a profile has recorded."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from lmcast.bundle.manifest import CPU, KernelLaunch, LaunchEntry, Manifest, Work
from lmcast.errors import DeviceError
from lmcast.ir.entry_points import Entry
from lmcast.runtime.profile import PROGRAMS, Profile, ProfiledRun
from lmcast.trace import Event


@dataclass
class OpTotal:
    """The totals of one line of the profile: an op, or the ops that run as one kernel.

    `bytes` is the least that must be moved: weights once a call, and the KV cache once a sequence.
    """

    calls: int = 0
    seconds: float = 0
    bytes: int = 0
    macs: int = 0


@dataclass
class DeviceUse:
    """The seconds that a device has spent on loading, on transfers and on computing."""

    load: float = 0
    transfer: float = 0
    busy: float = 0
    moved: int = 0  # bytes


class Totals:
    """A profile, added up by op and by device.

    `phases` has the totals of each (device, ops, kernel) in prefill, in decode and in each other
    entry point. `spans` and `counters` sum the events of those kinds that a device has reported.
    """

    def __init__(self, profile: Profile, manifest: Manifest, end: float | None = None) -> None:
        self.wall = (end or time.perf_counter()) - profile.start
        self.phases: dict[str, dict[tuple[str, str, str], OpTotal]] = {}
        self.devices = {CPU: DeviceUse(load=profile.parts["load"])}
        self.spans: dict[str, tuple[int, float]] = {}
        self.counters: dict[str, float] = defaultdict(float)
        self._profile, self._manifest = profile, manifest
        if manifest.device:
            load = _covered(event for event in profile.load.events or () if event.kind == "load")
            self.devices[CPU].load -= load
            self.devices[manifest.device.name] = DeviceUse(load=load)
            self._add_extras(profile.load.events or ())
        for run in profile.runs:
            self._add_run(run)

    @property
    def parts(self) -> dict[str, float]:
        """The seconds of each part of the wall time, with the programs' time split by device."""
        host = dict(self._profile.parts)
        del host["load"]
        parts, programs = dict[str, float](), host.pop(PROGRAMS, 0)
        for name, use in self.devices.items():
            times = {"load": use.load, "transfer": use.transfer, "busy": use.busy}
            parts |= {f"{name} {part}": seconds for part, seconds in times.items() if seconds}
            programs -= use.transfer + use.busy
        return parts | {"launching and waiting": max(0, programs)} | host

    def _add_run(self, run: ProfiledRun) -> None:
        program = self._manifest.programs[run.program]
        is_decode = len(set(run.slots)) == len(run.slots) == len(run.wanted)
        phase = str(program.graph)
        if program.graph is Entry.STEP:
            phase = "decode" if is_decode else "prefill"
        totals = self.phases.setdefault(phase, defaultdict(OpTotal))

        @cache
        def extent(axis: str, window: int | None) -> tuple[int, int, int]:
            """Count the rows on an axis, and the positions that they attend to.

            The positions are counted twice: once for each sequence, and once for each row.
            """
            rows = run.wanted if axis == "wanted" else range(len(run.slots))
            seen = [min(run.positions[row] + 1, window or run.positions[row] + 1) for row in rows]
            by_slot = {run.slots[row]: n for n, row in sorted(zip(seen, rows, strict=True))}
            return len(rows), sum(by_slot.values()), sum(seen)

        def add(key: tuple[str, str, str], works: Iterable[Work], times: Sequence[float]) -> None:
            total = totals[key]
            total.calls, total.seconds = total.calls + len(times), total.seconds + sum(times)
            for work in works:
                rows, cached, attended = extent(work.rows, work.window)
                total.bytes += len(times) * bool(rows) * work.weight_bytes
                total.bytes += rows * work.row_bytes + cached * work.position_bytes
                total.bytes += len(set(run.slots)) * work.sequence_bytes
                total.macs += rows * work.row_macs + attended * work.position_macs

        self.devices[CPU].busy += float(run.seconds.sum())
        for launch, seconds in zip(
            self._manifest.launches[program.launches], run.seconds[program.launches], strict=True
        ):
            if isinstance(launch, KernelLaunch) and extent(launch.rows, None)[0]:
                add((CPU, launch.label, launch.kernel), launch.work, [float(seconds)])

        timed: dict[tuple[int, tuple[int, ...]], list[float]] = defaultdict(list)
        for index, trace in run.calls:
            for event in self._add_call(self._manifest.launches[index], trace.events or []):
                timed[index, tuple(event.ops)].append(event.end - event.start)
        for (index, ops), times in timed.items():
            launch = self._manifest.launches[index]
            add((launch.device, label_of(launch, ops), ""), (launch.work[i] for i in ops), times)

    def _add_call(self, launch: LaunchEntry, events: list[Event]) -> list[Event]:
        """Add a call to its device's totals, and return the events of its ops.

        If the device has timed no op, one event for them all takes the time that transfers leave.
        """
        use, copies = self.devices[launch.device], [e for e in events if e.kind == "transfer"]
        ops, transfer = [event for event in events if event.kind == "op"], _covered(copies)
        if any(not 0 <= index < len(launch.ops) for event in ops for index in event.ops):
            raise DeviceError(f"the device {launch.device} has timed an op that its segment lacks")
        busy = _covered([*ops, *copies]) - transfer
        if not ops:
            (call,) = (event for event in events if event.kind == "call")
            busy = max(0, call.end - call.start - transfer)
            ops = [Event("op", call.start, call.start + busy, ops=range(len(launch.ops)))]
        use.transfer, use.busy = use.transfer + transfer, use.busy + busy
        use.moved += int(sum(event.amount for event in copies))
        self._add_extras(events)
        return ops

    def _add_extras(self, events: Iterable[Event]) -> None:
        for event in events:
            if event.kind == "counter":
                self.counters[event.name] += event.amount
            elif event.kind == "span":
                calls, seconds = self.spans.get(event.name, (0, 0))
                self.spans[event.name] = calls + 1, seconds + event.end - event.start


def label_of(launch: LaunchEntry, ops: Sequence[int]) -> str:
    """Return a label for some of a launch's ops. Many ops are counted by kind."""
    names = [launch.ops[index].op for index in ops]
    if len(names) > 16:
        return ", ".join(f"{count} × {name}" for name, count in Counter(names).most_common())
    return "+".join(names) or "the device's own"


def _covered(events: Iterable[Event]) -> float:
    """Return the seconds in which at least one of the events was going on."""
    total, reached = 0.0, -float("inf")
    for event in sorted(events, key=lambda event: event.start):
        total += max(0, event.end - max(event.start, reached))
        reached = max(reached, event.end)
    return total
