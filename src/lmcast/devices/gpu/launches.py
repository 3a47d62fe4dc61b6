"""The content of `launches.json`, which lists the kernel launches of one GPU program."""

from typing import TypeAlias

from msgspec import Struct

from lmcast.ir.tensor import Rows

LAUNCHES_FILE, VERSION = "launches.json", 2

# The buffer of indices starts with the number of rows and the number of wanted rows.
COUNTS = 2


class _Buffer(Struct, frozen=True, tag_field="buffer"):
    """The base of the buffers that a kernel can take."""


class Indices(_Buffer, frozen=True, tag="indices"):
    """The program's buffer of counts and integer inputs."""


class Vectors(_Buffer, frozen=True, tag="vectors"):
    """The program's buffer of the constants that are not matrices."""


class Scratch(_Buffer, frozen=True, tag="scratch"):
    """A part of the scratch that all programs share. The parts are as large as a buffer can be."""

    number: int


class Weights(_Buffer, frozen=True, tag="weights"):
    """A constant's bytes from `start` to `stop`, or to its end."""

    name: str
    start: int = 0
    stop: int | None = None


class StateBuffer(_Buffer, frozen=True, tag="state"):
    """A state tensor. Layers may share a program, so each call says which one has this name."""

    name: str


AnyBuffer: TypeAlias = Indices | Vectors | Scratch | Weights | StateBuffer


class Launch(Struct, frozen=True, kw_only=True):
    """A launch of a kernel. A call skips it unless it has from `min_rows` to `max_rows` rows."""

    kernel: str
    file: str  # that holds the kernel's source
    group_size: int  # in work-items
    groups: int  # the work-groups for each `rows_per_group` rows
    rows_per_group: int
    axis: Rows  # whether it runs on all of a call's rows, or on the wanted ones
    min_rows: int
    max_rows: int
    arguments: list[AnyBuffer | int]
    ops: list[int]  # the segment's ops that it computes; with none, it prepares for the next launch


class LaunchList(Struct, frozen=True, kw_only=True):
    """A program's launches in order, and where its tensors lie. Offsets are in bytes."""

    version: int
    limits: dict[str, int]  # the `Limits` that it is compiled for
    scratch: dict[str, int]  # the offset of each output, and of each input that is not an index
    columns: dict[str, int]  # the offset among the indices of each integer input that has rows
    tables: dict[str, int]  # the same for each block table
    indices_size: int
    vectors: dict[str, int]  # the offset of each constant among the vectors
    launches: list[Launch]
