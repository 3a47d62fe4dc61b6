"""Reports on a manifest: its programs, its memory, and the fastest that decoding can be."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from lmcast.bundle.manifest import (
    AnyLaunch,
    DeviceLaunch,
    KernelLaunch,
    LaunchEntry,
    Manifest,
    OpEntry,
    ProgramEntry,
    ProgramSummary,
    StateEntry,
    Work,
)
from lmcast.bundle.sizes import Sizes, StateShape
from lmcast.errors import UsageError
from lmcast.images import read_tiler
from lmcast.images.decode import decode
from lmcast.images.tiler import Layout
from lmcast.ir.entry_points import Entry
from lmcast.plan.work import CPU_SPEEDS
from lmcast.reports.timing import Timer, Timing
from lmcast.reports.traffic import Link, traffic_of
from lmcast.units import in_units


@dataclass(frozen=True)
class Ceiling:
    """The decoding speed that memory bandwidth allows, with `depth` tokens in the cache.

    A decode step reads each active matrix and its sequence's cache once, which makes `bytes`.
    """

    depth: int
    bytes: int
    tokens_per_second: float


@dataclass(frozen=True)
class DeviceFit:
    """The bytes that a model needs on a device, and those that the device has."""

    needed: int
    size: int
    fits: bool

    def __str__(self) -> str:
        verdict = "fits" if self.fits else "DOES NOT FIT"
        needed, size = in_units(self.needed), in_units(self.size)
        return f"The model {verdict}: it needs {needed} of the device's {size}."


@dataclass(frozen=True)
class LayerKind:
    """The layers that launch the same kernels, with the launches of the first of them."""

    layers: list[int]
    launches: range


@dataclass(frozen=True)
class Placement:
    """How many ops of one kind run on one device for one reason."""

    op: str
    device: str
    reason: str
    count: int


@dataclass(frozen=True)
class Report:
    """What `lmcast plan` tells about a manifest, as text, as JSON or for its page."""

    manifest: Manifest
    bandwidth: float  # bytes a second
    image_layouts: Mapping[str, Layout] = field(default_factory=dict)
    link: Link = field(default_factory=Link)

    @property
    def memory(self) -> dict[str, int]:
        """The bytes of each buffer and their total, for the rank that needs the most."""
        return _memory(self.manifest.largest_sizes)

    @property
    def one_sequence(self) -> int:
        """The bytes in all, if the state holds just one sequence of the whole context."""
        manifest, context = self.manifest, self.manifest.settings.context
        total, alone = sum(manifest.sizes.values()), Sizes(context, context, 1)
        for state in manifest.state:
            blocks = StateShape.of(manifest, state).blocks(alone)
            total -= self._size(state) * (state.blocks - blocks) // state.blocks
        return total

    @property
    def ranks(self) -> list[dict[str, int]]:
        """The `memory` of each rank, or nothing if there are no shards."""
        ranks = self.manifest.shard.ranks if self.manifest.shard else []
        return [
            _memory(r.sizes) | ({} if r.on_device is None else {"on_device": r.on_device})
            for r in ranks
        ]

    @property
    def parts(self) -> dict[str, dict[str, int]]:
        """The bytes of the weights by format, and of the KV cache by kind of state."""
        formats: Counter[str] = Counter()
        for _, tensor in self.manifest.all_tensors:
            formats[tensor.format] += tensor.size if tensor.buffer == "weights" else 0
        states = Counter[str]()
        for state in self.manifest.state:
            states[self._describe(state)] += self._size(state)
        return {"weights": dict((+formats).most_common()), "kv_cache": states}

    @property
    def ceilings(self) -> list[Ceiling]:
        """The limits on decoding speed, with an empty cache and with a full one."""
        if self.manifest.pooling:  # it never decodes
            return []
        sizes = {
            depth: sum(
                _bytes_read(w, depth) for launch in self.launches(Entry.STEP) for w in launch.work
            )
            for depth in (0, self.manifest.settings.context)
        }
        waiting = self.link.seconds(traffic_of(self.manifest, 1))
        speed = self.decode_bandwidth
        return [Ceiling(d, size, 1 / (size / speed + waiting)) for d, size in sizes.items()]

    @property
    def decode_bandwidth(self) -> float:
        """The bandwidth that limits decoding, which is the device's if it reports one."""
        return float(
            next(
                (r["bandwidth"] for r in self.reports.values() if "bandwidth" in r), self.bandwidth
            )
        )

    @cached_property
    def timings(self) -> dict[str, Timing]:
        """How long decode, prefill and images take, if the device times its programs."""
        host = replace(CPU_SPEEDS, bytes=self.bandwidth)
        return Timer(self.manifest, host, self.link).timings(self.image_layouts)

    @property
    def device_fit(self) -> DeviceFit | None:
        """How the rank that needs the most fits its device, if that states its memory."""
        if not ((device := self.manifest.device) and device.memory):
            return None
        ranks = (
            (rank.on_device or 0 for rank in self.manifest.shard.ranks)
            if self.manifest.shard
            else ()
        )
        needed = max([sum(device.buffers.values()), *ranks])
        return DeviceFit(needed, device.memory, needed <= device.memory)

    @property
    def layer_kinds(self) -> list[LayerKind]:
        """The layers that call no device, grouped by the kernels that they launch."""
        kinds: dict[tuple[str, ...], LayerKind] = {}
        tensors = self.manifest.programs[0].tensors
        ends = [tensors[layer.tensor].first + 1 for layer in self.manifest.layers]
        for layer, launches in enumerate(map(range, ends, ends[1:])):
            calls = [self.manifest.launches[index] for index in launches]
            if calls and not any(isinstance(call, DeviceLaunch) for call in calls):
                kernels = tuple(c.kernel if isinstance(c, KernelLaunch) else c.label for c in calls)
                kinds.setdefault(kernels, LayerKind([], launches)).layers.append(layer)
        return list(kinds.values())

    @property
    def programs(self) -> Sequence[ProgramSummary]:
        """The programs to list: the small ones with `--split`, and else the whole ones."""
        return self.manifest.split_programs or self.manifest.programs

    @property
    def graphs(self) -> list[Entry]:
        return list(self.manifest.entry_points)

    @property
    def reports(self) -> dict[str, dict[str, Any]]:
        """The device's report on each of its programs, by the program's name."""
        by_folder = self.manifest.device.reports if self.manifest.device else {}
        return {
            name: by_folder[key]
            for name, key in self.manifest.device_programs.items()
            if key in by_folder
        }

    def placement(self, graph: Entry) -> list[Placement]:
        """Return where each kind of op in an entry point runs, and why."""
        counts = Counter(
            (op.op, launch.device, op.reason or _plain_reason(launch, op))
            for launch in self.launches(graph)
            for op in launch.ops
        )
        return [Placement(*key, count) for key, count in sorted(counts.items())]

    def launches(self, graph: Entry) -> list[AnyLaunch]:
        """Return the launches of an entry point's smallest program."""
        return self.manifest.launches[self.manifest.programs_of(graph)[0].launches]

    def as_json(self, full: bool) -> dict[str, Any]:
        """Return the content of `plan --json`, which holds the whole manifest if `full`."""
        content = self.manifest.plain()
        if not full:
            content = {key: content[key] for key in ("source", "settings", "parameters")}
            content["programs"] = list(map(self._program_json, self.programs))
        if device := self.manifest.device:
            content["placement"] = {g: list(map(vars, self.placement(g))) for g in self.graphs}
            content |= {"device_memory": device.buffers, "device_reports": self.reports}
        if fit := self.device_fit:
            content["device_fit"] = asdict(fit)
        if self.timings:
            content["speed"] = {
                key: asdict(t) | {"seconds": t.seconds, "tokens_per_second": t.tokens_per_second}
                for key, t in self.timings.items()
            }
        kinds = Counter[str]()
        for state in self.manifest.state:
            kinds[self._kind(state)] += self._size(state)
        decode = {"bandwidth": self.decode_bandwidth, "ceilings": list(map(vars, self.ceilings))}
        if self.ranks:
            traffic = asdict(traffic_of(self.manifest, 1))
            content |= {"ranks": self.ranks, "traffic": traffic, "link": asdict(self.link)}
        if self.image_layouts:
            content["image_layouts"] = {
                name: asdict(layout) for name, layout in self.image_layouts.items()
            }
        return content | {"memory": self.memory, "kv_cache": kinds, "decode": decode}

    def lines(self) -> Iterator[str]:
        """Yield the lines of the report as text."""
        manifest = self.manifest
        yield f"{manifest.source.name}: {manifest.source.family}, {len(manifest.layers) - 1} layers"
        if counts := manifest.parameters:
            active = f", of which {counts.active:,} are active" * (counts.active < counts.total)
            yield f"{counts.total:,} parameters{active}"
        yield manifest.settings.in_words

        yield from self._division()

        yield f"\n{'Program':<20}{'Rows':>6}{'Ops':>6}{'Scratch':>10}"
        for p in self.programs:
            shares = ", ".join(f"{count} on {name}" for name, count in p.devices.items())
            line = f"{p.name:<20}{p.rows:>6}{p.ops:>6}{in_units(p.scratch):>10}"
            yield line + f"  {shares}" * bool(manifest.device) + self._time_of(p)

        for graph in self.graphs:
            launches = self.launches(graph)
            if manifest.device:
                count = sum(isinstance(launch, DeviceLaunch) for launch in launches)
                yield f"\nWhere a {graph}'s ops run. Segments on {manifest.device.name}: {count}"
                for row in self.placement(graph):
                    yield f"{row.count:>6} × {row.op:<12} {row.device:<8} {row.reason}"
                continue
            yield f"\nOps in each {graph}"
            for label, count in Counter(launch.label for launch in launches).most_common():
                yield f"{count:>6} × {label}"

        for tower in manifest.programs_of(Entry.TOWER):
            yield f"\nThe tower has room for {tower.wanted:,} tokens of an image at a time."
        for name, layout in self.image_layouts.items():
            yield f"\n{name}: {layout}"

        yield "\nMemory" + " of rank 0" * bool(self.ranks)
        for name, size in _memory(manifest.sizes).items():
            yield f"{in_units(size):>10}  {name.replace('kv_cache', 'KV cache')}"
            for part, share in self.parts.get(name, {}).items():
                yield f"{in_units(share):>22}  {part}"

        yield f"{in_units(self.one_sequence):>10}  total for one sequence"
        if device := manifest.device:
            there, cache = (
                in_units(n) for n in (sum(device.buffers.values()), device.buffers["state"])
            )
            yield f"{there:>10}  of the total on {device.name}, with {cache} of the KV cache"
        yield from [str(self.device_fit)] * bool(self.device_fit)

        if limits := manifest.settings.load_limits:
            yield (
                f"That is for a context of {manifest.settings.context}. Loading takes any up to "
                f"{limits.longest_context}, and by default what fits the free memory."
            )

        yield from self._between_ranks()
        yield from self._speeds() if self.timings else self._ceiling()

    def _ceiling(self) -> Iterator[str]:
        if not self.ceilings:
            return
        yield f"\nDecode ceiling, if memory is read at {self.bandwidth / 1e9:g} GB/s (--bandwidth)"
        yield from ["It is an estimate, and includes the time on the link"] * bool(self.ranks)
        for ceiling in self.ceilings:
            rate = f"{ceiling.tokens_per_second:10.1f} tokens/s"
            yield f"{rate} at depth {ceiling.depth}, reading {in_units(ceiling.bytes)} a token"

    def _program_json(self, program: ProgramSummary) -> dict[str, Any]:
        """Return a program as JSON. A whole one lists its inputs and outputs, not its scratch."""
        if not isinstance(program, ProgramEntry):
            return program.plain()
        point = self.manifest.entry_points[program.graph]
        names = {"inputs": list(point.inputs.values()), "outputs": list(point.outputs.values())}
        return program.plain("tensors") | names

    def _division(self) -> Iterator[str]:
        """Yield which layers and experts stay on the CPU, if there is a device and some do."""
        settings, layers = self.manifest.settings, len(self.manifest.layers) - 1
        if not (device := self.manifest.device):
            return
        if 0 <= settings.ngl < layers:
            yield f"The last {settings.ngl} of the {layers} layers run on {device.name}"
        has_experts = any(op.op == "route" for x in self.launches(Entry.STEP) for op in x.ops)
        if has_experts and (
            count := layers if settings.cpu_moe else min(layers, settings.n_cpu_moe)
        ):
            yield f"The experts of the first {count} of the {layers} layers run on the CPU"

    def _between_ranks(self) -> Iterator[str]:
        if not self.ranks:
            return
        titles = {"kv_cache": "KV cache", "on_device": "on device"}
        names = [
            n
            for n in ("weights", "kv_cache", "scratch", "total", "on_device")
            if n in self.ranks[0]
        ]
        yield "\nRank" + "".join(f"{titles.get(name, name):>11}" for name in names)
        for rank, memory in enumerate(self.ranks):
            yield f"{rank:>4}" + "".join(f"{in_units(memory[name]):>11}" for name in names)
        speed, latency = self.link.bandwidth / 1e9, self.link.latency * 1e6
        yield f"\nTraffic, at {speed:g} GB/s (--link-bandwidth) and {latency:g} µs (--link-latency)"
        for label, rows in (("a token", 1), ("a chunk", self.manifest.settings.chunk)):
            traffic = traffic_of(self.manifest, rows)
            yield (
                f"{in_units(traffic.bytes):>10} into rank 0 for {label}, in {traffic.collectives} "
                f"collectives: an estimated {self.link.seconds(traffic) * 1e3:.2f} ms"
            )

    def _time_of(self, program: ProgramSummary) -> str:
        """Return the words that give a program's simulated time, if the device reports one."""
        own = [r for name, r in self.reports.items() if name.partition(".")[0] == program.name]
        if not (own and all("seconds" in report for report in own)):
            return ""
        share = own[0].get("share_of_roofline") if len(own) == 1 else None
        words = f"; {sum(report['seconds'] for report in own) * 1e3:.3f} ms simulated"
        return f"{words}, {share:.0%} of the roofline" if share else words

    def _speeds(self) -> Iterator[str]:
        yield "\nSpeed for one sequence. The device's time is simulated, and the host's estimated."
        yield f"{'':<36}{'Device ms':>12}{'Host ms':>10}{'Tokens/s':>11}"
        for t in self.timings.values():
            times = f"{t.device * 1e3:12,.2f} {t.host * 1e3:9,.2f}"
            yield f"{t.work:<36}{times} {t.tokens_per_second:10,.1f}"
        prefill = self.timings["prefill"]
        yield f"The first token comes {prefill.seconds * 1e3:,.1f} ms after that prefill starts."
        for t in (t for t in self.timings.values() if t.cycles):
            yield f"\nCycles by kind of op: {t.work[0].lower()}{t.work[1:]}"
            for op, cycles in t.cycles.items():
                yield f"{cycles:>16,}{cycles / sum(t.cycles.values()):8.1%}  {op}"

    def _size(self, state: StateEntry) -> int:
        return sum(entry.size for name, entry in self.manifest.all_tensors if name in state.tensors)

    def _kind(self, state: StateEntry) -> str:
        """Return how a kind of state is held at this context. A long window is held as pages."""
        shape = StateShape.of(self.manifest, state)
        return "pages" if shape.is_pooled(self.manifest.settings.context) else state.kind

    def _describe(self, state: StateEntry) -> str:
        positions, slots = state.blocks * state.block_size, self.manifest.settings.batch
        if state.kind == "images":
            return f"images: {slots} × {positions // slots:,} positions, touched as they are used"
        if self._kind(state) == "pages":
            return f"pages: {positions:,} positions, touched as they are used"
        held = StateShape.of(self.manifest, state).slot_blocks(self.manifest.settings.context)
        spare = state.blocks - slots * held
        if state.kind == "recurrent":
            return f"recurrent state: {slots} running, and {spare} for resume points"
        rings = f"rings for a {state.kind} of {state.window}"
        more = f", and {spare * state.block_size:,} for resume points" * bool(spare)
        return f"{rings}: {slots} × {held * state.block_size:,} positions{more}"


def _memory(sizes: Mapping[str, int]) -> dict[str, int]:
    named = {"weights": sizes["weights"], "kv_cache": sizes["state"]}
    named |= {name: size for name, size in sizes.items() if name != "state"}
    return named | {"total": sum(named.values())}


def _bytes_read(work: Work, depth: int) -> int:
    cached = work.position_bytes * min(depth, work.window or depth)
    return work.weight_bytes + work.sequence_bytes + cached


def _plain_reason(launch: LaunchEntry, op: OpEntry) -> str:
    """Return why an op runs where it does, if the manifest records no reason for it."""
    if isinstance(launch, DeviceLaunch):
        return "the device supports it"
    return f"a matmul on the CPU needs {op.op}"


def image_layouts(
    manifest: Manifest, paths: Iterable[str], most_tokens: int | None
) -> dict[str, Layout]:
    """Return how the model would tile each of some image files."""
    layouts = {}
    for path in paths:
        if manifest.images is None:
            raise UsageError("this model has no image tower, so it reads only text")
        layouts[path] = read_tiler(manifest.images.tiler).layout(decode(path).size, most_tokens)
    return layouts
