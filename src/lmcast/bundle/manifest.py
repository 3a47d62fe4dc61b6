"""The manifest: all that the runtime must know about a bundle. `docs/bundle.md` describes it."""

import json
from collections import Counter
from typing import Annotated, Any, Literal

import xxhash
from pydantic import BaseModel, ConfigDict, StringConstraints

FORMAT = "lmcast-bundle"
VERSION = 1
ABI = 1

MANIFEST_FILE = "manifest.json"
WEIGHTS_FILE = "weights.bin"
TOKENIZER_FILE = "tokenizer.json"
TEMPLATE_FILE = "chat_template.jinja"
RECIPE_FILE = "recipe.toml"

# The `quant` of a bundle whose matrices keep the source's formats, or have a recipe's or a size's.
KEPT, MIXED = "source", "mixed"

# In the order in which the library takes them.
BUFFERS = ("weights", "inputs", "outputs", "scratch", "state")

FileName = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")]


class Entry(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Source(Entry):
    name: str  # a Hugging Face id, or an absolute path
    mmproj: str | None
    revision: str | None
    family: str


class Settings(Entry):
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


class Images(Entry):
    """How a prompt takes pictures."""

    placeholder: int  # the token that stands for a part of one
    filler: int  # the token of a row whose embedding is given
    attention: Literal["causal", "both ways", "cross"]
    tiler: dict[str, Any]


class StateEntry(Entry):
    """The tensors that one block table addresses. A kind with a `reach` is a ring."""

    kind: Literal["pages", "window", "convolution", "images"]
    table: str
    blocks: int
    cells: int
    reach: int | None
    tensors: list[str]


class TensorEntry(Entry):
    buffer: str
    offset: int
    size: int
    shape: list[int]
    format: str


class ScratchEntry(TensorEntry):
    """It is needed from launch `first` to launch `last`."""

    first: int
    last: int


class LayerEntry(Entry):
    """The embedding or a layer's result, and the launch that stores it."""

    tensor: str
    launch: int


class ProgramEntry(Entry):
    name: str
    graph: str
    rows: int
    wanted: int
    first_launch: int
    ops: int
    scratch: int
    devices: dict[str, int]
    inputs: list[str]
    outputs: list[str]
    tensors: dict[str, ScratchEntry]

    @property
    def launches(self) -> slice:
        return slice(self.first_launch, self.first_launch + self.ops)


class OpEntry(Entry):
    op: str
    inputs: list[str]
    output: str
    type: str
    attributes: dict[str, Any]


class LaunchEntry(Entry):
    """A launch, and its work: for each row, and for each position that a row attends to."""

    kernel: str
    rows: str
    arguments: list[str]
    ops: list[OpEntry]
    weight_bytes: int
    row_macs: int
    position_bytes: int
    position_macs: int
    window: int | None

    @property
    def label(self) -> str:
        return "+".join(op.op for op in self.ops)


class Library(Entry):
    target: str
    machine: str
    features: list[str]
    packing: Literal["panels-16"]
    file: FileName


class File(Entry):
    size: int
    xxh3: str


class Manifest(Entry):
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

    def programs_of(self, graph: str) -> list[ProgramEntry]:
        return [program for program in self.programs if program.graph == graph]

    @property
    def matrix_formats(self) -> Counter[str]:
        """The bytes of the weight matrices, by format."""
        sizes = Counter[str]()
        for tensor in self.tensors.values():
            if tensor.buffer == "weights" and len(tensor.shape) == 2:
                sizes[tensor.format] += tensor.size
        return sizes

    @property
    def weights_label(self) -> str:
        """The formats, from the one that takes the most bytes."""
        return " + ".join(name for name, _ in self.matrix_formats.most_common())

    def to_json(self) -> str:
        content = self.model_dump()
        return json.dumps({**content, "xxh3": checksum(content)}) + "\n"


def checksum(content: dict[str, Any]) -> str:
    """Of a manifest's content, however its file is laid out. The library trusts these sizes."""
    canonical = json.dumps({k: v for k, v in content.items() if k != "xxh3"}, sort_keys=True)
    return xxhash.xxh3_64_hexdigest(canonical.encode())
