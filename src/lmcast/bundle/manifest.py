"""The manifest: all that the runtime must know about a bundle. `docs/bundle.md` describes it.

These are msgspec's structs, because importing pydantic would be a fifth of a bundle's start-up.
"""

import json
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

import msgspec
import xxhash

FORMAT = "lmcast-bundle"
VERSION = 1
ABI = 1

MANIFEST_FILE = "manifest.json"
WEIGHTS_FILE = "weights.bin"
TOKENIZER_FILE = "tokenizer.json"
TEMPLATE_FILE = "chat_template.jinja"
HEADER_FILE = "lmcast.h"
NATIVE_FILE = "native.bin"
RECIPE_FILE = "recipe.toml"
DEVICE_WEIGHTS = "device.bin"
DEVICE_PROGRAMS = "device.zip"

CPU = "cpu"

# What runs the collectives of a sharded bundle, in place of a device.
HOST = "ranks"

# The target that stands for the best one of this CPU.
NATIVE = "native"

# The `quant` of a bundle whose matrices keep the source's formats, or have a recipe's or a size's.
KEPT, MIXED = "source", "mixed"

# In the order in which the library takes them.
BUFFERS = ("weights", "inputs", "outputs", "scratch", "state")

FileName = Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]*\Z")]


# The keys that no library relies on.
_LOOSE = ("producer", "source", "end_tokens", "special_tokens", "libraries", "files")


class Entry(msgspec.Struct, frozen=True):
    def plain(self, *without: str) -> dict[str, Any]:
        return {k: v for k, v in msgspec.to_builtins(self).items() if k not in without}

    def changed(self, **fields: object) -> Self:
        return msgspec.structs.replace(self, **fields)


class Source(Entry, frozen=True, kw_only=True):
    name: str  # a Hugging Face id if there is a revision, and else the last part of a path
    mmproj: str | None
    revision: str | None
    family: str
    digests: dict[str, str] = {}  # the SHA-256 of each file of weights, and of the config


class Settings(Entry, frozen=True, kw_only=True):
    """The compile options, with every default filled in."""

    quant: str
    group: int
    activations: str
    calibrated: bool
    size: int | None
    kv: str
    context: int
    batch: int
    chunk: int
    images: int
    kv_tokens: int
    lora: list[str] = []  # the adapters' names
    device: str = CPU
    offload: str = "all"
    ngl: int = -1
    on_cpu: list[str] = []
    split: str | None = None
    shards: int = 1

    @property
    def in_words(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in self.plain().items())


class Images(Entry, frozen=True, kw_only=True):
    """How a prompt takes pictures."""

    placeholder: int  # the token that stands for a part of one
    filler: int  # the token of a row whose embedding is given
    attention: Literal["causal", "both ways", "cross"]
    tiler: dict[str, Any]


class StateEntry(Entry, frozen=True, kw_only=True):
    """The tensors that one block table addresses. A kind with a `reach` is a ring."""

    kind: Literal["pages", "window", "convolution", "images"]
    table: str
    blocks: int
    cells: int
    reach: int | None
    tensors: list[str]


class TensorEntry(Entry, frozen=True, kw_only=True):
    buffer: str
    offset: int
    size: int
    shape: list[int]
    format: str


class ScratchEntry(TensorEntry, frozen=True, kw_only=True):
    """It is needed from launch `first` to launch `last`."""

    first: int
    last: int


class LayerEntry(Entry, frozen=True, kw_only=True):
    """The embedding or a layer's result."""

    name: str
    tensor: str
    rows: str


class PieceEntry(Entry, frozen=True, kw_only=True):
    """Launches at one capacity. `ops` counts a CPU's launch as one, and a device's ops each."""

    name: str
    graph: str
    rows: int
    wanted: int
    length: int | None = None  # of the cache that a bucket of attention sees
    first_launch: int
    launch_count: int
    ops: int
    scratch: int
    devices: dict[str, int]

    @property
    def launches(self) -> slice:
        return slice(self.first_launch, self.first_launch + self.launch_count)


class ProgramEntry(PieceEntry, frozen=True, kw_only=True):
    inputs: list[str]
    outputs: list[str]
    tensors: dict[str, ScratchEntry]


class OpEntry(Entry, frozen=True, kw_only=True):
    op: str
    inputs: list[str]
    output: str
    type: str
    attributes: dict[str, Any]
    reason: str | None = None  # why it is not on the device


class Work(Entry, frozen=True, kw_only=True):
    """For a launch, for each of its `rows`, and for each position that a row attends to."""

    rows: str
    weight_bytes: int
    row_bytes: int
    row_macs: int
    position_bytes: int
    position_macs: int
    window: int | None


class Binding(Entry, frozen=True, kw_only=True):
    """Of each row of a tensor, the values from `start`, in a `shape`."""

    tensor: str
    rows: str | None
    start: int
    shape: list[int]


class Variant(Entry, frozen=True, kw_only=True):
    rows: int
    length: int | None
    program: FileName  # its folder among the device's programs


class SegmentEntry(Entry, frozen=True, kw_only=True):
    """What a device's program calls each tensor. A call takes the first variant that fits."""

    each: Literal["step", "sequence", "row"]
    window: int | None  # of attention that runs for each sequence
    variants: list[Variant]
    inputs: dict[str, Binding]
    outputs: dict[str, Binding]
    spare: list[str]  # the outputs that only tools read
    state: dict[str, str]

    def program(self, rows: int, length: int | None) -> str:
        fitting = (v for v in self.variants if v.rows >= rows and (v.length or 0) >= (length or 0))
        return next(fitting).program


class LaunchEntry(Entry, frozen=True, kw_only=True):
    """A kernel on the CPU with the `work` of all its ops, or a `segment` with that of each."""

    device: str
    kernel: str
    rows: str
    arguments: list[str]
    ops: list[OpEntry]
    work: list[Work]
    segment: SegmentEntry | None = None

    @property
    def label(self) -> str:
        return "+".join(op.op for op in self.ops)


class DeviceEntry(Entry, frozen=True, kw_only=True):
    name: str
    argument: str
    buffers: dict[str, int]
    tensors: dict[str, TensorEntry]
    reports: dict[str, dict[str, Any]] = {}  # what it says of each of its programs

    @property
    def spelling(self) -> str:
        return f"{self.name}:{self.argument}".removesuffix(":")

    def tensors_in(self, buffer: str) -> dict[str, TensorEntry]:
        return {name: entry for name, entry in self.tensors.items() if entry.buffer == buffer}


class RankEntry(Entry, frozen=True, kw_only=True):
    identity: str  # of its own bundle; empty for the first, and in a plan
    sizes: dict[str, int]


class Shard(Entry, frozen=True, kw_only=True):
    """Only the first rank's manifest lists the ranks."""

    rank: int
    ranks: list[RankEntry]


def spelt_device(given: str) -> str:
    """llama.cpp calls the CPU alone `none`."""
    return CPU if given == "none" else given


def rank_folder(rank: int) -> str:
    return f"rank-{rank}"


class Library(Entry, frozen=True, kw_only=True):
    """The targets of one machine and system share a file."""

    target: str
    machine: str
    system: str
    features: list[str]
    packing: Literal["panels-16"]
    file: FileName


class File(Entry, frozen=True, kw_only=True):
    size: int
    xxh3: str


class Manifest(Entry, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    producer: str
    source: Source
    settings: Settings
    vocabulary: int
    end_tokens: list[int]
    special_tokens: dict[str, str]
    buffers: dict[str, int]
    libraries: list[Library]
    files: dict[FileName, File]
    state: list[StateEntry]
    images: Images | None
    needs_tokens: bool  # whether a row's token is looked up even if its embedding is given
    regime_length: int | None
    layers: list[LayerEntry]
    programs: list[ProgramEntry]
    launches: list[LaunchEntry]
    tensors: dict[str, TensorEntry]
    placeholders: list[int] = []  # tokens that stand for images, video or audio, tower or not
    suppressed_tokens: list[int] = []  # they are never sampled
    pieces: list[PieceEntry] = []  # of a split bundle
    device: DeviceEntry | None = None
    shard: Shard | None = None

    @property
    def sizes(self) -> dict[str, int]:
        """Of the buffers on the CPU and the device together."""
        others = self.device.buffers if self.device else {}
        return {name: size + others.get(name, 0) for name, size in self.buffers.items()}

    @property
    def all_tensors(self) -> list[tuple[str, TensorEntry]]:
        """A constant that both the CPU and the device use comes twice."""
        return [*self.tensors.items(), *(self.device.tensors.items() if self.device else ())]

    @property
    def device_programs(self) -> dict[str, str]:
        """The folder of each, by its name in the plan. Several in one are NAME.0, NAME.1, ..."""
        found = {}
        for each in self.pieces or self.programs:
            own = [launch.segment for launch in self.launches[each.launches] if launch.segment]
            for index, segment in enumerate(own):
                found[each.name + f".{index}" * (len(own) > 1)] = segment.program(
                    each.rows, each.length
                )
        return found

    @property
    def largest_sizes(self) -> dict[str, int]:
        """Those of the rank that needs most."""
        every = [rank.sizes for rank in self.shard.ranks] if self.shard else []
        return dict(max(every or [self.sizes], key=lambda sizes: sum(sizes.values())))

    @property
    def rank_folders(self) -> list[str]:
        return list(map(rank_folder, range(1, len(self.shard.ranks) if self.shard else 0)))

    @property
    def runs_alone(self) -> bool:
        """Whether its library needs no Python."""
        return not (self.device or self.shard)

    @property
    def window(self) -> int | None:
        return next((state.reach for state in self.state if state.kind == "window"), None)

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(library.target for library in self.libraries))

    def programs_of(self, graph: str) -> list[ProgramEntry]:
        return [program for program in self.programs if program.graph == graph]

    @property
    def matrix_formats(self) -> Counter[str]:
        """The bytes of the weight matrices, by format."""
        sizes = Counter[str]()
        for _, tensor in self.all_tensors:
            if tensor.buffer == "weights" and len(tensor.shape) == 2:
                sizes[tensor.format] += tensor.size
        return sizes

    @property
    def weights_label(self) -> str:
        """The formats, from the one that takes the most bytes."""
        return " + ".join(name for name, _ in self.matrix_formats.most_common())

    def to_json(self) -> str:
        content = self.plain()
        return json.dumps({**content, "xxh3": f"{checksums(content)[1]:016x}"}) + "\n"


def checksums(content: dict[str, Any]) -> tuple[int, int]:
    """Of what the library trusts and of the whole, however the file is laid out."""

    def of(keys: Iterable[str], seed: int) -> int:
        text = json.dumps({key: content.get(key) for key in keys}, sort_keys=True)
        return xxhash.xxh3_64_intdigest(text.encode(), seed)

    layout = of(content.keys() - {*_LOOSE, "xxh3"}, 0)
    return layout, of(_LOOSE, layout)
