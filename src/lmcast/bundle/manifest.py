"""The manifest: all that the runtime must know about a bundle. `docs/bundle.md` describes it."""

import json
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

# In the order in which the library takes them.
BUFFERS = ("weights", "inputs", "outputs", "scratch", "state")

FileName = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")]


class Entry(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Source(Entry):
    name: str  # a Hugging Face id, or the absolute path of a folder
    revision: str | None
    family: str


class Settings(Entry):
    """The compile options, with every default filled in."""

    quant: str
    group: int
    kv: str
    context: int
    batch: int
    chunk: int


class Pages(Entry):
    """The KV pool: `blocks` blocks of `cells` positions."""

    blocks: int
    cells: int


class TensorEntry(Entry):
    buffer: str
    offset: int
    shape: list[int]
    format: str


class ProgramEntry(Entry):
    name: str
    rows: int
    scratch: int


class LaunchEntry(Entry):
    """A launch, and its work: for each row, and for each position that a row attends to."""

    kernel: str
    ops: str
    rows: str
    weight_bytes: int
    row_macs: int
    position_bytes: int
    position_macs: int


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
    pages: Pages
    buffers: dict[str, int]
    libraries: list[Library]
    files: dict[FileName, File]
    programs: list[ProgramEntry]
    launches: list[LaunchEntry]
    tensors: dict[str, TensorEntry]

    def to_json(self) -> str:
        content = self.model_dump()
        return json.dumps({**content, "xxh3": checksum(content)}, indent=1) + "\n"


def checksum(content: dict[str, Any]) -> str:
    """Of a manifest's content, however its file is laid out. The library trusts these sizes."""
    canonical = json.dumps({k: v for k, v in content.items() if k != "xxh3"}, sort_keys=True)
    return xxhash.xxh3_64_hexdigest(canonical.encode())
