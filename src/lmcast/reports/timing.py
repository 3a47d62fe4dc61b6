"""Adds up the times that a device reports for its programs, into the speeds that a user sees."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lmcast.bundle.manifest import DeviceLaunch, KernelLaunch, Manifest, ProgramEntry
from lmcast.images.tiler import Layout
from lmcast.ir.entry_points import Entry
from lmcast.plan.work import Speeds
from lmcast.reports.traffic import Link, traffic_of

# The time to the first token is that of a prompt of this many, or of the whole context if less.
_PROMPT = 512


@dataclass(frozen=True)
class Timing:
    """The seconds that some work takes: simulated on the device, and estimated elsewhere."""

    work: str
    tokens: int
    device: float
    host: float  # in the CPU's kernels and on the link between the ranks
    cycles: Mapping[str, int]  # of the device, by kind of op, from the most

    @property
    def seconds(self) -> float:
        return self.device + self.host

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds


@dataclass(frozen=True)
class _Run:
    """One run of an entry point, with `depth` positions in the cache before it."""

    entry: Entry
    rows: int
    wanted: int
    depth: int = 0


@dataclass(frozen=True)
class Timer:
    """Times runs of a bundle whose device reports its programs' seconds. With shards, on rank 0."""

    manifest: Manifest
    host: Speeds
    link: Link

    def timings(self, images: Mapping[str, Layout]) -> dict[str, Timing]:
        """Return the timings of decode, prefill and images, or none if the device has none."""
        manifest, context = self.manifest, self.manifest.settings.context
        reports = list(manifest.device.reports.values()) if manifest.device else []
        if not (reports and all("seconds" in report for report in reports)):
            return {}
        prompt = min(_PROMPT, context)
        works = {"decode": ("Decode with an empty cache", 1, [_Run(Entry.STEP, 1, 1)])}
        # Without `depths`, only a split step's attention has a time for each length.
        if manifest.settings.split or all("depths" in report for report in reports):
            last = _Run(Entry.STEP, 1, 1, context - 1)
            works["decode_full"] = f"Decode with {context:,} tokens cached", 1, [last]
        if manifest.pooling:
            works.clear()
        works["prefill"] = f"Prefill of {prompt} tokens", prompt, list(self._prefill(prompt))
        for tower in manifest.programs_of(Entry.TOWER):
            for name, tokens in (
                {n: x.tokens for n, x in images.items()} or {"": tower.wanted}
            ).items():
                label = f"{name or 'An image'} of {tokens:,} tokens"
                works[f"image {name}".strip()] = label, tokens, list(self._image(tower, tokens))
        return {key: self._timing(*work) for key, work in works.items()}

    def _prefill(self, tokens: int) -> Iterator[_Run]:
        chunk = self.manifest.settings.chunk
        for start in range(0, tokens, chunk):
            yield _Run(Entry.STEP, min(chunk, tokens - start), start + chunk >= tokens, start)

    def _image(self, tower: ProgramEntry, tokens: int) -> Iterator[_Run]:
        """Yield the runs of the tower for an image, and those in which the text model reads it."""
        yield from [_Run(Entry.TOWER, tower.rows, tower.wanted)] * -(-tokens // tower.wanted)
        if not (crosses := self.manifest.programs_of(Entry.CROSS)):
            yield from self._prefill(min(tokens, self.manifest.settings.context))
        for cross in crosses:
            yield from [_Run(Entry.CROSS, cross.rows, 0)] * -(-tokens // cross.rows)

    def _timing(self, work: str, tokens: int, runs: list[_Run]) -> Timing:
        device, host, cycles = 0.0, 0.0, Counter[str]()
        for run in runs:
            program = self.manifest.programs[self.manifest.program_for(run.entry, run.rows)]
            host += self.link.seconds(traffic_of(self.manifest, run.rows)) * (
                run.entry is Entry.STEP
            )
            for launch in self.manifest.launches[program.launches]:
                if not (rows := run.wanted if launch.rows == "wanted" else run.rows):
                    continue
                if isinstance(launch, KernelLaunch):
                    host += sum(self.host.seconds(each, rows, run.depth) for each in launch.work)
                elif isinstance(launch, DeviceLaunch):
                    for share, time in self._times(program, launch, run):
                        device += share * time["seconds"]
                        by_op = time.get("cycles_by_op", {})
                        cycles.update({op: round(share * count) for op, count in by_op.items()})
        return Timing(work, tokens, device, host, dict(cycles.most_common()))

    def _times(
        self, program: ProgramEntry, launch: DeviceLaunch, run: _Run
    ) -> list[tuple[float, Mapping[str, Any]]]:
        """Return the two reported times that a launch's lies between, each with its share."""
        assert self.manifest.device
        segment, end = launch.segment, min(run.depth + run.rows, self.manifest.settings.context)
        length = min(end, (segment.window or end) + run.rows - 1) * (segment.each == "sequence")
        length = min(length, max(variant.length or 0 for variant in segment.variants))
        folder = segment.program(1 if segment.each == "row" else run.rows, length)
        report = self.manifest.device.reports[folder]
        times, depth = report.get("depths") or [report], self._local_depth(program, launch, run)
        below = next((t for t in reversed(times) if t.get("depth", 0) <= depth), times[0])
        if (above := next((t for t in times if t.get("depth", 0) > depth), below)) is below:
            return [(1, below)]
        share = (depth - below["depth"]) / (above["depth"] - below["depth"])
        return [(1 - share, below), (share, above)]

    def _local_depth(self, program: ProgramEntry, launch: DeviceLaunch, run: _Run) -> int:
        """Return the positions in a launch's cache, of which a rank may hold only a share."""
        for op, work in zip(launch.ops, launch.work, strict=True):
            if op.op == "partial_attention":
                ops = (each for x in self.manifest.launches[program.launches] for each in x.ops)
                table = next(each for each in ops if each.output == op.inputs[-1])
                return int(
                    min(run.depth, work.window or run.depth) // table.attributes["group_size"]
                )
        return run.depth
