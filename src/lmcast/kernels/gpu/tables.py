"""The description of each GPU back end, from which the kernels are generated."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class Limits(NamedTuple):
    """What a GPU offers to a kernel. A kernel for some limits runs wherever none is lower."""

    group_size: int  # the most work-items in a work-group, as a power of two
    shared_bytes: int  # of the memory that a work-group shares
    buffers: int  # that one kernel can use
    buffer_bytes: int  # in one buffer
    subgroup: int  # how many adjacent work-items can exchange registers; 1 means that none can
    f16: bool  # whether an instruction converts float16


# A matvec finishes the 16 outputs of a panel side by side.
LEAST_GROUP_SIZE = 16

# An index is a signed 32-bit count of words. The margin lets it run a little past a buffer's end.
_MOST_BYTES = (1 << 33) - (1 << 20)


@dataclass(frozen=True)
class GpuTable:
    """A back end's language, limits and instructions.

    `instructions` has the text of each builtin, and of each `primitive` whose portable definition
    an instruction replaces. {0} is the first operand. With `dot`, which adds the four products of
    two words' signed bytes to a sum, quantised matmuls may round their activations to int8. No
    table has a matrix instruction, so a tile's product is built from `dot` or from floats.
    """

    language: Literal["cuda", "wgsl", "opencl"]
    limits: Limits
    instructions: Mapping[str, str] = field(compare=False)

    @property
    def group_size(self) -> int:
        """The work-items in most kernels' groups. Only a kernel for one wide row takes more."""
        return min(128, self.limits.group_size)

    @property
    def has_dot(self) -> bool:
        return "dot" in self.instructions


# Each table's limits are the most that its kernels make use of.
CUDA = GpuTable(
    "cuda",
    Limits(1024, 48 << 10, 64, _MOST_BYTES, subgroup=32, f16=True),
    {
        "dot": "__dp4a((int){0}, (int){1}, {2})",
        "shuffle_xor": "__shfl_xor_sync(0xffffffffu, {0}, {1})",
        "half": "half_to_float({0})",
        "look_up_u32": "look_up_bytes({0}, {1}, {2}, {3}, {4})",
        "fma_f32": "fmaf({0}, {1}, {2})",
        "exp2_f32": "exp2f({0} > 126.0f ? 126.0f : {0})",
        **{name: f"{name}f({{0}})" for name in ("exp2", "log", "sqrt", "rint")},
    },
)

WGSL = GpuTable(
    "wgsl",
    Limits(256, 32 << 10, 16, (1 << 31) - 256, subgroup=32, f16=True),
    {
        # wgpu uses the adapter's packed dot product if it has one, and else spells it out.
        "dot": "(dot4I8Packed({0}, {1}) + {2})",
        "shuffle_xor": "subgroupShuffleXor({0}, {1})",
        "half": "unpack2x16float({0}).x",
        "fma_f32": "fma({0}, {1}, {2})",
        "exp2_f32": "exp2(select({0}, 126.0f, {0} > 126.0f))",
        "rint": "round({0})",
        "uniform": "uniform_value({0}, item)",
        **{name: f"{name}({{0}})" for name in ("exp2", "log", "sqrt")},
    },
)

# OpenCL 1.2 has neither subgroups nor a dot product, but every device reads float16.
OPENCL = GpuTable(
    "opencl",
    Limits(128, 32 << 10, 64, _MOST_BYTES, subgroup=1, f16=True),
    {
        "half": "half_to_float({0})",
        "exp2_f32": "exp2({0} > 126.0f ? 126.0f : {0})",
        **{name: f"{name}({{0}})" for name in ("exp2", "log", "sqrt", "rint")},
    },
)

# What WebGPU promises of every adapter.
WGSL_LEAST = Limits(256, 16 << 10, 8, 128 << 20, subgroup=1, f16=False)
