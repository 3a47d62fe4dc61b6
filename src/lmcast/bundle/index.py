"""The index of a model's quantised weights, from which programs can be built with no checkpoint.

`docs/contributing/bundle-format.md` describes it.
"""

from typing import Any

import msgspec

from lmcast.bundle.manifest import (
    CPU_LAYOUT_DEVICES,
    VERSION,
    File,
    FileName,
    Source,
    StaticInput,
)
from lmcast.bundle.read import Bundle, DamagedBundle
from lmcast.bundle.record import Record
from lmcast.errors import UsageError

INDEX_FILE = "weights.json"

# Raise this when a constant keeps its name and its shape but changes its meaning or its packing.
# Older weights are then quantised again in the cache, and refused by `lmcast compile BUNDLE`.
INDEX_VERSION = 2


class ConstantEntry(Record, frozen=True, kw_only=True, omit_defaults=True):
    """The shape and the format of a stored constant."""

    shape: list[int]
    format: str
    order: str | None = None  # the vector that lists its columns, if they are stored permuted
    rotated: bool = False  # whether the pass `rotate` was applied to it


class FactorsEntry(Record, frozen=True, kw_only=True):
    """The shapes of the two LoRA factors that one adapter has for one module."""

    rank: int
    inputs: int
    outputs: int
    is_table: bool


class AdapterEntry(Record, frozen=True, kw_only=True):
    """An unmerged adapter, with a digest of its files and the shapes of its factors by module."""

    digest: str
    modules: dict[str, FactorsEntry]


class Rescaling(Record, frozen=True, kw_only=True):
    """Factors by which some matrices were rescaled before rounding, which later adapters need."""

    gains: bytes  # in float32, one for each value of an input that the `columns` share
    columns: list[str]  # the matrices whose columns were multiplied by the gains
    rows: list[str]  # those that make the input, and whose rows were divided by them


class Contents(Record, frozen=True, kw_only=True):
    """All that quantising has decided, apart from the values themselves."""

    quant: str  # `--quant` with its default filled in, before a recipe or `--size` mixed formats
    settings: dict[str, Any]  # the fields of the manifest's settings that describe the weights
    constants: dict[str, ConstantEntry]
    gains: dict[str, list[float]]  # of each head, in the caches that are rescaled unless float32
    adapters: dict[str, AdapterEntry]  # by name; `settings` has their order
    rescalings: list[Rescaling]
    static_inputs: dict[str, StaticInput] = msgspec.field(default_factory=dict)  # by matrix


class WeightsFile(File, frozen=True, kw_only=True):
    """A file of packed constants, with the offset in bytes of each."""

    offsets: dict[str, int]


class Index(Record, frozen=True, kw_only=True):
    """The content of `weights.json`."""

    version: int = INDEX_VERSION
    source: Source
    contents: Contents
    files: dict[FileName, WeightsFile]
    options: dict[str, Any]  # the build options that were given, which a rebuild carries over


def read_index(bundle: Bundle) -> Index:
    """Return a bundle's index. Raise UsageError if no other bundle can be built from this one."""
    if reason := _why_no_index(bundle):
        raise _refusal(bundle, reason)
    content = bundle.read(INDEX_FILE)
    try:
        if msgspec.json.decode(content, type=dict).get("version") != INDEX_VERSION:
            raise _refusal(bundle, f"{bundle.manifest.producer} stored its weights in another way")
        return msgspec.json.decode(content, type=Index)
    except msgspec.DecodeError as cause:
        raise DamagedBundle(bundle.folder, f"in {INDEX_FILE}: {cause}") from cause


def has_index(bundle: Bundle) -> bool:
    """Return whether a bundle has an index, and so can be rebuilt."""
    return INDEX_FILE in bundle.manifest.files


def _why_no_index(bundle: Bundle) -> str | None:
    manifest = bundle.manifest
    if has_index(bundle):
        return None
    if manifest.version < VERSION:
        return f"it is of format {manifest.version}, which has no index of its weights"
    if manifest.shard:
        return "its weights are divided among shards"
    if manifest.device and manifest.device.name not in CPU_LAYOUT_DEVICES:
        return f"its weights are packed for the device {manifest.device.name}"
    return "it has no index of its weights"


def _refusal(bundle: Bundle, reason: str) -> UsageError:
    return UsageError(
        f"{bundle.folder} cannot be rebuilt with other options: {reason}; "
        f"compile it again from its source, {bundle.manifest.source.name}"
    )
