"""Renders a kernel as CUDA C++, which needs no header."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from lmcast.kernels.gpu.render.base import GpuRenderer
from lmcast.kernels.language.expression import F32, Expr
from lmcast.kernels.language.function import Statement

_HALF_TO_FLOAT = """
#ifdef __CUDA_ARCH__
__device__ __forceinline__ float half_to_float(unsigned bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
    return value;
}
#endif
"""

# __byte_perm picks among eight bytes, by the low three bits of each nibble of its last operand.
_LOOK_UP_BYTES = """
__device__ __forceinline__ unsigned look_up_bytes(
    unsigned codes, unsigned a, unsigned b, unsigned c, unsigned d
) {
    unsigned nibbles = __byte_perm(codes | codes >> 4, 0, 0x0020);
    unsigned low = __byte_perm(a, b, nibbles), high = __byte_perm(c, d, nibbles);
    return __byte_perm(low, high, 0x3210 | (nibbles & 0x8888) >> 1);
}
"""


class CudaRenderer(GpuRenderer):
    linkage: ClassVar[dict[str, str]] = {"inline": "__device__ __forceinline__ "}
    names: ClassVar[Mapping[str, str]] = {
        "f32": "float",
        "i32": "int",
        "u32": "unsigned",
        "u32x4": "uint4",
    }
    barriers = "__syncthreads()", "__syncthreads()"
    helpers: ClassVar[Mapping[str, str]] = {
        "half_to_float": _HALF_TO_FLOAT,
        "look_up_bytes": _LOOK_UP_BYTES,
    }

    def opening(self) -> str:
        kernel = self.kernel
        parameters = ", ".join(map(self._parameter, kernel.parameters))
        arrays = (
            f"    __shared__ __align__(16) unsigned {array.detail}[{words}];\n"
            for array, words in kernel.shared_words.items()
        )
        # Without the second bound, the assembler spills registers to fit more blocks.
        return (
            f'extern "C" __global__ void __launch_bounds__({kernel.size}, 1)\n'
            f"{kernel.name}({parameters}) {{\n{''.join(arrays)}"
            "    const int item = threadIdx.x, group = blockIdx.x;"
        )

    def _parameter(self, p: Expr) -> str:
        """A buffer that is written is not `__restrict__`, or loads could move across a barrier."""
        if p in self.kernel.read_only:
            return f"const unsigned *__restrict__ {p.detail}"
        return f"unsigned *{p.detail}" if p.type.indirection else self.declare(p)

    def block(self, statements: list[Statement], depth: int) -> Iterator[str]:
        for statement in statements:
            if statement.kind == "unroll":
                yield f"{'    ' * depth}#pragma unroll {statement.count}"
            yield from super().block([statement], depth)

    def dialect_expr(self, e: Expr, texts: list[str]) -> str | None:
        match e.kind:
            case "load":
                return f"*(const uint4 *)&{texts[0]}[{texts[1]}]"
            case "bitcast" if e.type == F32:
                return f"__uint_as_float({texts[0]})"
            case "bitcast" if e.operands[0].type == F32:
                return f"__float_as_{'uint' if e.type.element == 'u32' else 'int'}({texts[0]})"
        return super().dialect_expr(e, texts)
