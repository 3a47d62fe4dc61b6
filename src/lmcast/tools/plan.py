"""What a manifest means for its user: programs, memory, and the fastest that decode can be."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from lmcast.bundle.manifest import LaunchEntry, Manifest, StateEntry
from lmcast.errors import UsageError
from lmcast.images import read_tiler
from lmcast.images.decode import decode
from lmcast.images.tiler import Layout
from lmcast.units import in_units


@dataclass(frozen=True)
class Ceiling:
    """A decode step reads each matrix and its sequence's cache once, and memory sets its pace."""

    depth: int
    bytes: int
    tokens_per_second: float


@dataclass(frozen=True)
class LayerKind:
    """Layers that launch the same kernels, with the launches of the first."""

    layers: list[int]
    launches: range


@dataclass(frozen=True)
class Report:
    manifest: Manifest
    bandwidth: float  # bytes a second
    pictures: Mapping[str, Layout] = field(default_factory=dict)

    @property
    def memory(self) -> dict[str, int]:
        sizes = dict(self.manifest.buffers)
        sizes = {"weights": sizes.pop("weights"), "kv_cache": sizes.pop("state"), **sizes}
        return sizes | {"total": sum(sizes.values())}

    @property
    def parts(self) -> dict[str, dict[str, int]]:
        """For the weights and the KV cache, what they are made of."""
        formats: Counter[str] = Counter()
        for tensor in self.manifest.tensors.values():
            formats[tensor.format] += tensor.size if tensor.buffer == "weights" else 0
        states = {self._describe(state): self._size(state) for state in self.manifest.state}
        return {"weights": dict((+formats).most_common()), "kv_cache": states}

    @property
    def ceilings(self) -> list[Ceiling]:
        """With an empty cache and with a full one."""
        sizes = {
            depth: sum(_bytes_read(launch, depth) for launch in self.launches("step"))
            for depth in (0, self.manifest.settings.context)
        }
        return [Ceiling(depth, size, self.bandwidth / size) for depth, size in sizes.items()]

    @property
    def layer_kinds(self) -> list[LayerKind]:
        kinds: dict[tuple[str, ...], LayerKind] = {}
        ends = [layer.launch + 1 for layer in self.manifest.layers]
        for layer, launches in enumerate(map(range, ends, ends[1:])):
            kernels = tuple(self.manifest.launches[index].kernel for index in launches)
            if launches:
                kinds.setdefault(kernels, LayerKind([], launches)).layers.append(layer)
        return list(kinds.values())

    def launches(self, graph: str) -> list[LaunchEntry]:
        return self.manifest.launches[self.manifest.programs_of(graph)[0].launches]

    def as_json(self, full: bool) -> dict[str, Any]:
        content = self.manifest.model_dump()
        if not full:
            content = {key: content[key] for key in ("source", "settings", "programs")}
            for program in content["programs"]:
                del program["tensors"]
        kinds = {state.kind: 0 for state in self.manifest.state}
        for state in self.manifest.state:
            kinds[state.kind] += self._size(state)
        decode = {"bandwidth": self.bandwidth, "ceilings": list(map(vars, self.ceilings))}
        if self.pictures:
            content["pictures"] = {name: asdict(layout) for name, layout in self.pictures.items()}
        return content | {"memory": self.memory, "kv_cache": kinds, "decode": decode}

    def lines(self) -> Iterator[str]:
        manifest = self.manifest
        yield f"{manifest.source.name}: {manifest.source.family}, {len(manifest.layers) - 1} layers"
        yield ", ".join(f"{name} {value}" for name, value in manifest.settings)

        yield f"\n{'Program':<12}{'Rows':>6}{'Ops':>6}{'Scratch':>10}"
        for p in manifest.programs:
            yield f"{p.name:<12}{p.rows:>6}{p.ops:>6}{in_units(p.scratch):>10}"

        for graph in dict.fromkeys(program.graph for program in manifest.programs):
            yield f"\nOps in each {graph} program"
            for label, count in Counter(each.label for each in self.launches(graph)).most_common():
                yield f"{count:>6} × {label}"

        for name, layout in self.pictures.items():
            yield f"\n{name}: {layout}"

        yield "\nMemory"
        for name, size in self.memory.items():
            yield f"{in_units(size):>10}  {name.replace('kv_cache', 'KV cache')}"
            for part, share in self.parts.get(name, {}).items():
                yield f"{in_units(share):>22}  {part}"

        yield f"\nDecode ceiling, if memory is read at {self.bandwidth / 1e9:g} GB/s (--bandwidth)"
        for ceiling in self.ceilings:
            rate = f"{ceiling.tokens_per_second:10.1f} tokens/s"
            yield f"{rate} at depth {ceiling.depth}, reading {in_units(ceiling.bytes)} a token"

    def _size(self, state: StateEntry) -> int:
        return sum(self.manifest.tensors[name].size for name in state.tensors)

    def _describe(self, state: StateEntry) -> str:
        positions, slots = state.blocks * state.cells, self.manifest.settings.batch
        if state.kind == "images":
            return f"images: {slots} × {positions // slots:,} positions, touched as they are used"
        if state.kind == "pages":
            return f"pages: {positions:,} positions, touched as they are used"
        return (
            f"rings for a {state.kind} of {state.reach}: {slots} × {positions // slots:,} positions"
        )


def _bytes_read(launch: LaunchEntry, depth: int) -> int:
    return launch.weight_bytes + launch.position_bytes * min(depth, launch.window or depth)


def lay_out(manifest: Manifest, paths: Iterable[str], most_tokens: int | None) -> dict[str, Layout]:
    """How the model would tile some pictures."""
    layouts = {}
    for path in paths:
        if manifest.images is None:
            raise UsageError("this model has no image tower, so it reads only text")
        layouts[path] = read_tiler(manifest.images.tiler).layout(decode(path).size, most_tokens)
    return layouts
