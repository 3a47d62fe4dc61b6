"""A chip's description, as its TOML file gives it. `docs/npu.md` lists the keys."""

from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, ValidationError

from lmcast.devices.npu.isa import Machine
from lmcast.errors import UsageError, explain
from lmcast.files import expanded, read_toml
from lmcast.units import read_size

VERSION = 1

_SHIPPED = Path(__file__).parent / "chips"

Count = Annotated[StrictInt, Field(ge=1, le=4096)]
Rate = Annotated[StrictInt, Field(ge=1, le=1 << 20)]  # bytes a cycle
Cycles = Annotated[StrictInt, Field(ge=0, le=1 << 20)]
Size = Annotated[int, BeforeValidator(read_size), Field(ge=64, le=1 << 30)]


class _Table(BaseModel):
    """A table of the file, which may have no unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Tiles(_Table):
    """The grid of tiles, and each tile's L1 memory."""

    rows: Annotated[StrictInt, Field(ge=1, le=64)]
    columns: Annotated[StrictInt, Field(ge=1, le=64)]
    l1: Size
    l1_bandwidth: Rate


class Matrix(_Table):
    """A tile's matrix unit, which computes `depth` × `width` int8 products a cycle."""

    depth: Count
    width: Count
    weights: tuple[Literal["int4", "int8", "f16", "bf16"], ...] = Field(min_length=1)
    activations: tuple[Literal["int8", "bf16"], ...] = Field(min_length=1)
    bf16_cycles: Count = 2
    latency: Cycles = 16


class Vector(_Table):
    """A tile's float32 vector unit."""

    lanes: Count
    functions: tuple[Literal["exp", "rsqrt", "tanh", "erf"], ...] = ("exp", "rsqrt", "tanh", "erf")
    function_cycles: Count = 4
    latency: Cycles = 8


class Shared(_Table):
    """The L2 memory, which all tiles share."""

    size: Size
    bandwidth: Rate
    latency: Cycles


class Dram(_Table):
    """The memory off the chip. A transfer of a row is rounded up to whole bursts."""

    bandwidth: Rate
    latency: Cycles
    burst: Count = 32
    size: Annotated[int, BeforeValidator(read_size), Field(ge=1)] | None = None


class Chip(_Table):
    """A whole chip description."""

    name: str = ""
    clock_mhz: Annotated[StrictInt, Field(ge=1, le=100_000)]
    queue_depth: Count
    tiles: Tiles
    matrix: Matrix
    vector: Vector
    l2: Shared
    dram: Dram

    @cached_property
    def machine(self) -> Machine:
        """The parameters that a binary carries for the simulator."""
        tiles, matrix, vector = self.tiles, self.matrix, self.vector
        return Machine(
            clock_mhz=self.clock_mhz,
            queue_depth=self.queue_depth,
            tiles=tiles.rows * tiles.columns,
            l1=tiles.l1,
            l1_bandwidth=tiles.l1_bandwidth,
            depth=matrix.depth,
            width=matrix.width,
            bf16_cycles=matrix.bf16_cycles,
            matrix_latency=matrix.latency,
            lanes=vector.lanes,
            function_cycles=vector.function_cycles,
            vector_latency=vector.latency,
            l2=self.l2.size,
            l2_bandwidth=self.l2.bandwidth,
            l2_latency=self.l2.latency + tiles.rows + tiles.columns,  # a cycle for each hop
            dram_bandwidth=self.dram.bandwidth,
            dram_latency=self.dram.latency,
            burst=self.dram.burst,
        )


def read_chip(name: str) -> Chip:
    """Read a chip description, given its path or the name of one that comes with lmcast."""
    shipped = {path.stem: path for path in _SHIPPED.iterdir()}
    path = shipped.get(name) or expanded(name)
    if not path.exists():
        known = " or ".join(sorted(shipped))
        raise UsageError(f"there is no chip file {path}; give a TOML file, or {known}")
    content = read_toml(path, "chip description", VERSION)
    try:
        return Chip.model_validate({"name": path.stem} | content)
    except ValidationError as cause:
        raise UsageError(f"in the chip description {path}, {explain(cause)}") from cause
