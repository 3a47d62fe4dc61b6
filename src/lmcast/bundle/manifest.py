"""The manifest, which holds all that the runtime must know about a bundle.

`docs/contributing/bundle-format.md` describes it.
"""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, TypeAlias, get_args

import msgspec
import xxhash

from lmcast.bundle.pooling import Encoder, Pooling, Task
from lmcast.bundle.record import Record
from lmcast.ir.entry_points import Entry, InputName, OutputName

FORMAT = "lmcast-bundle"
VERSION = 2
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

# The `--device` that stands for the best one that is ready.
AUTO = "auto"

# The devices that keep weights in the CPU's layout, and whose kernels depend on no size.
# As with the CPU, their bundles can be rebuilt, and take their sizes at load time.
CPU_LAYOUT_DEVICES = ("cuda", "webgpu", "opencl")

# The device that is whichever C library its argument names.
PLUGIN = "plugin"

# The `device` of a launch that runs a host op of a sharded bundle.
HOST = "ranks"

# The `--target` that stands for the best one that this CPU can run.
NATIVE = "native"

# The `quant` of a bundle whose matrices keep their source's formats, and of one whose formats were
# chosen by a recipe or by `--size`.
KEPT, MIXED = "source", "mixed"

# The buffers that hold all tensors, in the order in which the library takes them.
BUFFERS = ("weights", "inputs", "outputs", "scratch", "state")

FileName = Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]*\Z")]


# The keys that no library relies on, and that the layout checksum therefore leaves out.
_NON_LAYOUT_KEYS = ("producer", "source", "end_tokens", "special_tokens", "libraries", "files")


class Source(Record, frozen=True, kw_only=True):
    """The checkpoint that a bundle was compiled from."""

    name: str  # a Hugging Face id if there is a revision, and else the last part of a path
    mmproj: str | None
    revision: str | None
    family: str
    base: str | None = None  # for a merged adapter, the name of its base model
    digests: dict[str, str] = {}  # the SHA-256 of each file of weights, and of the config
    calibration: str | None = None  # the SHA-256 of the text that `--calibrate` was given
    quantised_by: str | None = None  # the release that made the weights, if it is recorded


class LoadLimits(Record, frozen=True, kw_only=True):
    """What the loader needs to choose a bundle's context, KV pool and batch."""

    own_context: int  # the one that the model was trained for
    longest_context: int  # the one that the block tables have room for
    # The values that were given at compile time, which are the loader's defaults.
    context: int | None
    kv_tokens: int | None
    memory: int | None


class Settings(Record, frozen=True, kw_only=True):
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
    tower_tokens: int | None = None
    kv_tokens: int
    resume_points: bool = False  # whether the state has room for them beside a full batch
    lora: list[str] = []  # the adapters' names
    device: str = CPU
    offload: str = "all"
    ngl: int = -1
    cpu_moe: bool = False
    n_cpu_moe: int = 0
    on_cpu: list[str] = []
    split: str | None = None
    shards: int = 1
    load_limits: LoadLimits | None = None  # None if the bundle keeps its compiled sizes

    @property
    def in_words(self) -> str:
        """The settings as one line of text."""
        return ", ".join(f"{name} {value}" for name, value in self.plain("load_limits").items())


class Images(Record, frozen=True, kw_only=True):
    """How a model takes the images in a prompt."""

    placeholder: int  # the token that stands for a part of an image
    filler: int  # the token of a row whose embedding is given
    attention: Literal["causal", "bidirectional", "cross"]
    tiler: dict[str, Any]
    deepstack_layers: int = 0  # how many features follow the embedding, in each of an image's rows


StateKind: TypeAlias = Literal["pages", "window", "convolution", "images", "recurrent"]
STATE_KINDS = get_args(StateKind)


class StateEntry(Record, frozen=True, kw_only=True):
    """One kind of state: the tensors that one block table addresses.

    A kind with a `window` is a ring buffer.
    """

    kind: StateKind
    table: str
    blocks: int
    block_size: int  # in positions
    window: int | None
    tensors: list[str]


class TensorEntry(Record, frozen=True, kw_only=True):
    """Where a tensor lies and what it holds. `offset` and `size` are in bytes."""

    buffer: str
    offset: int
    size: int
    shape: list[int]
    format: str


class ScratchEntry(TensorEntry, frozen=True, kw_only=True):
    """A tensor in scratch, which is live from its program's launch `first` to launch `last`."""

    first: int
    last: int


class LayerEntry(Record, frozen=True, kw_only=True):
    """Names the tensor that holds the embedding or a layer's result."""

    name: str
    tensor: str
    rows: str


class EntryPoint(Record, frozen=True, kw_only=True):
    """Names the tensor behind each input and output of an entry point, for all its programs."""

    inputs: dict[str, str]
    outputs: dict[OutputName, str]


class ProgramSummary(Record, frozen=True, kw_only=True):
    """A program: a range of the launches of the entry point `graph`, for at most `rows` rows.

    `ops` counts a launch on the CPU as one, and each op on a device as one.
    """

    name: str
    graph: Entry
    rows: int
    wanted: int
    length: int | None = None  # for a split step's attention, the most positions that it sees
    first_launch: int
    launch_count: int
    ops: int
    scratch: int
    devices: dict[str, int]

    @property
    def launches(self) -> slice:
        """The slice of the manifest's launches that the program runs."""
        return slice(self.first_launch, self.first_launch + self.launch_count)


class ProgramEntry(ProgramSummary, frozen=True, kw_only=True):
    """All the launches of an entry point at one capacity, with its tensors in scratch."""

    tensors: dict[str, ScratchEntry]


class OpEntry(Record, frozen=True, kw_only=True):
    """One op within a launch, with the names of its tensors."""

    op: str
    inputs: list[str]
    output: str
    type: str
    attributes: dict[str, Any]
    reason: str | None = None  # why it is not on the device


class Work(Record, frozen=True, kw_only=True):
    """The bytes that a launch or an op moves, and the multiply-accumulates that it does.

    The weights count once a call, the `row_` figures once for each of its `rows`, and the
    `position_` figures once for each position that is attended to, within any `window`.
    """

    rows: str
    weight_bytes: int
    row_bytes: int
    row_macs: int
    position_bytes: int
    position_macs: int
    window: int | None
    sequence_bytes: int = 0  # of recurrent state, read and written once for each sequence


class Binding(Record, frozen=True, kw_only=True):
    """The columns of a tensor that a device reads or writes.

    They begin at column `start`, and the device sees each row's part in the given `shape`.
    """

    tensor: str
    rows: str | None
    start: int
    shape: list[int]


class Variant(Record, frozen=True, kw_only=True):
    """A segment as compiled for at most `rows` rows and, for attention, `length` positions."""

    rows: int
    length: int | None
    program: FileName  # its folder among the device's programs


class SegmentEntry(Record, frozen=True, kw_only=True):
    """A segment, which is a run of ops on a device: its compiled variants and its tensors.

    It is called once for `each` step, sequence or wanted row. `inputs`, `outputs` and `state` map
    the segment's names for tensors to the bundle's.
    """

    each: Literal["step", "sequence", "row"]
    window: int | None  # the sliding window, if it is attention that runs for each sequence
    variants: list[Variant]
    inputs: dict[str, Binding]
    outputs: dict[str, Binding]
    hidden_outputs: list[str]  # the outputs that are needed only for the hidden states
    state: dict[str, str]

    def program(self, rows: int, length: int | None) -> str:
        """Return the folder of the first variant that takes this many rows and positions."""
        fitting = (v for v in self.variants if v.rows >= rows and (v.length or 0) >= (length or 0))
        return next(fitting).program


class Partials(Record, frozen=True, kw_only=True):
    """The scratch in which an attention kernel keeps the partial result of each KV split.

    The kernel uses it in a step of one row, and in one of up to `rows` rows if it then needs no
    more than `most_bytes`.
    """

    split_bytes: int  # for one KV split of one row
    split_positions: int
    most_splits: int  # that a row can touch, given its window or its block table
    rows: int
    most_bytes: int

    def size(self, rows: int, context: int | None = None) -> int:
        """Return its bytes in a program of at most `rows` rows, for a context or for any."""
        splits = -(-context // self.split_positions) if context else self.most_splits
        row_bytes = min(splits, self.most_splits) * self.split_bytes
        return max(row_bytes, min(row_bytes * min(rows, self.rows), self.most_bytes))


class LaunchEntry(Record, frozen=True, kw_only=True, tag_field="kind"):
    """One call in a program, which runs one or more ops. Its subclass says what runs them."""

    device: str
    rows: str
    arguments: list[str]
    ops: list[OpEntry]
    work: list[Work]

    @property
    def label(self) -> str:
        """The labels of its ops, joined with plus signs."""
        return "+".join(op.op for op in self.ops)


class KernelLaunch(LaunchEntry, frozen=True, kw_only=True, tag="kernel"):
    """A kernel of the bundle's library. Its `work` has one item, for all its ops."""

    kernel: str
    partials: Partials | None = None  # if its last argument is sized at load time


class DeviceLaunch(LaunchEntry, frozen=True, kw_only=True, tag="device"):
    """A call of a device's program. Its `work` has an item for each op."""

    segment: SegmentEntry


class HostLaunch(LaunchEntry, frozen=True, kw_only=True, tag="host"):
    """One op of `ir.ranks`, which Python runs."""


AnyLaunch: TypeAlias = KernelLaunch | DeviceLaunch | HostLaunch


class StaticInput(Record, frozen=True, kw_only=True, omit_defaults=True):
    """What calibration has found for a matrix's input, if a device's activations are static."""

    scale: float
    # Each column of the input is divided by 2^(its number here ÷ 4), and the weights are multiplied
    # by as much. Of the matrices that share an input, only the first has these.
    smoothing: list[int] = []


class DeviceEntry(Record, frozen=True, kw_only=True):
    """A bundle's device, with the buffers and the tensors that lie in its memory."""

    name: str
    argument: str
    plugin: str | None = None  # the name and the version of its package, unless it is built in
    buffers: dict[str, int]
    tensors: dict[str, TensorEntry]
    reports: dict[str, dict[str, Any]] = {}  # the device's report on each of its programs
    activations: str = "f32"  # as its arithmetic states them
    static_inputs: dict[str, StaticInput] = {}  # by matrix
    memory: int | None = None  # the bytes that its description gives it, if that says
    runs_from_c: bool = False  # whether a library runs its programs, through `lmcast_device.h`

    @property
    def spec(self) -> str:
        """The device as `--device` takes it: NAME or NAME:ARGUMENT."""
        return f"{self.name}:{self.argument}".removesuffix(":")

    def tensors_in(self, buffer: str) -> dict[str, TensorEntry]:
        return {name: entry for name, entry in self.tensors.items() if entry.buffer == buffer}


class RankEntry(Record, frozen=True, kw_only=True):
    """One rank of a sharded bundle, with the sizes of its buffers."""

    identity: str  # the identity of its bundle; empty for the first rank, and in a plan
    sizes: dict[str, int]
    on_device: int | None = None  # the bytes of those on its device; format 1 does not record them


class Shard(Record, frozen=True, kw_only=True):
    """Which rank a bundle is for. Only the first rank's manifest lists all the `ranks`."""

    rank: int
    ranks: list[RankEntry]


def canonical_device(given: str) -> str:
    """Return a `--device` as lmcast names it. llama.cpp's `none` means the CPU."""
    return CPU if given == "none" else given


def device_library(machine: str, system: str) -> str:
    """Return the name of a bundle's copy of its device's C library, for one platform.

    It has no hyphens, by which programs tell the bundle's own library.
    """
    return f"device_{machine}_{system}.so"


def rank_folder(rank: int) -> str:
    """Return the name of the subfolder that holds the bundle of a rank after the first."""
    return f"rank-{rank}"


class Library(Record, frozen=True, kw_only=True):
    """The native code for one target. Targets of the same machine and system share a file."""

    target: str
    machine: str
    system: str
    features: list[str]
    packing: Literal["panels-16"]
    file: FileName
    guards_weights: bool = True  # whether it survives a mapped weights file that is cut short


class File(Record, frozen=True, kw_only=True):
    """The size and the checksum of one of a bundle's files."""

    size: int
    xxh3: str


class Parameters(Record, frozen=True, kw_only=True):
    """How many parameters a model has, and how many are left without its tower and idle experts."""

    total: int
    active: int


class Manifest(Record, frozen=True, kw_only=True):
    """The content of a bundle's `manifest.json`."""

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
    long_rope_length: int | None  # past this length, a sequence takes LongRoPE's long factors
    entry_points: dict[Entry, EntryPoint]
    layers: list[LayerEntry]
    programs: list[ProgramEntry]
    launches: list[AnyLaunch]
    tensors: dict[str, TensorEntry]
    placeholders: list[int] = []  # tokens that stand for images, video or audio, tower or not
    suppressed_tokens: list[int] = []  # they are never sampled
    split_programs: list[ProgramSummary] = []  # with `--split`, the small programs
    device: DeviceEntry | None = None
    shard: Shard | None = None
    parameters: Parameters | None = None  # format 1 does not record them
    pooling: Pooling | None = None  # None for a model that generates
    encoder: Encoder | None = None

    @property
    def task(self) -> Task:
        return self.pooling.task if self.pooling else "generate"

    @property
    def sizes(self) -> dict[str, int]:
        """The bytes of each buffer, on the CPU and the device together."""
        others = self.device.buffers if self.device else {}
        return {name: size + others.get(name, 0) for name, size in self.buffers.items()}

    @property
    def all_tensors(self) -> list[tuple[str, TensorEntry]]:
        """The CPU's and the device's tensors, by name. A constant that both use comes twice."""
        return [*self.tensors.items(), *(self.device.tensors.items() if self.device else ())]

    @property
    def device_programs(self) -> dict[str, str]:
        """The folder of each of the device's programs, by its name in the plan.

        If one of the bundle's programs calls the device several times, the names are NAME.0, NAME.1
        and so on.
        """
        found = {}
        for program in self.split_programs or self.programs:
            calls = [c for c in self.launches[program.launches] if isinstance(c, DeviceLaunch)]
            for index, call in enumerate(calls):
                name = program.name + f".{index}" * (len(calls) > 1)
                found[name] = call.segment.program(program.rows, program.length)
        return found

    @property
    def largest_sizes(self) -> dict[str, int]:
        """The `sizes` of the rank that needs the most memory."""
        every = [rank.sizes for rank in self.shard.ranks] if self.shard else []
        return dict(max(every or [self.sizes], key=lambda sizes: sum(sizes.values())))

    @property
    def rank_folders(self) -> list[str]:
        """The subfolders that hold the bundles of the other ranks."""
        return list(map(rank_folder, range(1, len(self.shard.ranks) if self.shard else 0)))

    @property
    def runs_alone(self) -> bool:
        """Whether the bundle's own library runs every launch: it has no device or shards."""
        return not (self.device or self.shard)

    @property
    def runs_from_c(self) -> bool:
        """Whether the bundle runs without Python: it has no shards, and any device is in C."""
        return not self.shard and (not self.device or self.device.runs_from_c)

    @property
    def window(self) -> int | None:
        """The length of the sliding window, if some layers have one."""
        return next((state.window for state in self.state if state.kind == "window"), None)

    @property
    def has_resume_points(self) -> bool:
        """Whether it has state that a sequence loses as it runs: a ring, or recurrent state."""
        return any(state.window or state.kind == "recurrent" for state in self.state)

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(library.target for library in self.libraries))

    @property
    def width(self) -> int:
        """The number of values in an embedding of the text model."""
        return self.programs[0].tensors[self.layers[0].tensor].shape[1]

    @property
    def given_width(self) -> int:
        """The number of values in an image's row: its embedding and any deep-stack features."""
        return self.tensors[self.entry_points[Entry.STEP].inputs[InputName.EMBEDDINGS]].shape[1]

    def row_shape(self, output: OutputName) -> list[int]:
        """Return the shape of one row of an output."""
        if output is OutputName.HIDDEN:
            return [len(self.layers), self.width]
        tensors = {n: t for point in self.entry_points.values() for n, t in point.outputs.items()}
        return self.tensors[tensors[output]].shape[1:]

    def programs_of(self, entry: Entry) -> list[ProgramEntry]:
        """Return the programs of an entry point, from the smallest."""
        return [program for program in self.programs if program.graph == entry]

    def program_for(self, entry: Entry, rows: int) -> int:
        """Return the index of an entry point's smallest program that takes this many rows."""
        for index, program in enumerate(self.programs):
            if program.graph == entry and program.rows >= rows:
                return index
        raise ValueError(f"no {entry} program takes {rows} rows")

    @property
    def matrix_formats(self) -> Counter[str]:
        """The bytes that the weight matrices take, by format."""
        sizes = Counter[str]()
        for _, tensor in self.all_tensors:
            if tensor.buffer == "weights" and len(tensor.shape) == 2:
                sizes[tensor.format] += tensor.size
        return sizes

    @property
    def weights_label(self) -> str:
        """The matrices' formats as text, starting with the one that takes the most bytes."""
        return " + ".join(name for name, _ in self.matrix_formats.most_common())

    def to_json(self) -> str:
        """Return the text of `manifest.json`, with its checksum."""
        content = self.plain()
        return json.dumps({**content, "xxh3": f"{checksums(content)[1]:016x}"}) + "\n"


def identity_of(layout: int, files: Mapping[str, File]) -> str:
    """Return a string that is equal for bundles that compute the same, wherever they were made."""
    sums = (files[name].xxh3 for name in (DEVICE_WEIGHTS, WEIGHTS_FILE) if name in files)
    return "-".join([f"{layout:016x}", *sums])


def state_identity(identity: str) -> int:
    """Return the number by which a saved state names a bundle of this identity."""
    return xxhash.xxh3_64_intdigest(identity.encode())


def checksums(content: dict[str, Any]) -> tuple[int, int]:
    """Return two checksums of a manifest: of the layout that the library relies on, and of all.

    Neither depends on the file's white space or on the order of its keys.
    """

    def of(keys: Iterable[str], seed: int) -> int:
        text = json.dumps({key: content.get(key) for key in keys}, sort_keys=True)
        return xxhash.xxh3_64_intdigest(text.encode(), seed)

    layout = of(content.keys() - {*_NON_LAYOUT_KEYS, "xxh3"}, 0)
    return layout, of(_NON_LAYOUT_KEYS, layout)
