"""Renders a kernel as OpenCL C 1.2."""

from collections.abc import Mapping
from typing import ClassVar

from lmcast.kernels.gpu.render.base import GpuRenderer
from lmcast.kernels.language.expression import Expr

_HALF_TO_FLOAT = """
static inline float half_to_float(uint bits) {
    ushort stored = bits;
    return vload_half(0, (half *)&stored);
}
"""


class OpenClRenderer(GpuRenderer):
    linkage: ClassVar[dict[str, str]] = {"inline": "static inline "}
    names: ClassVar[Mapping[str, str]] = {
        "f32": "float",
        "i32": "int",
        "u32": "uint",
        "u32x4": "uint4",
    }
    barriers = "barrier(CLK_LOCAL_MEM_FENCE)", "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)"
    helpers: ClassVar[Mapping[str, str]] = {"half_to_float": _HALF_TO_FLOAT}

    def opening(self) -> str:
        kernel = self.kernel
        parameters = ", ".join(
            f"__global {'const ' * (p in kernel.read_only)}uint *{p.detail}"
            if p.type.indirection
            else self.declare(p)
            for p in kernel.parameters
        )
        arrays = (
            f"    __local uint {array.detail}[{words}];\n"
            for array, words in kernel.shared_words.items()
        )
        return (
            f"__kernel __attribute__((reqd_work_group_size({kernel.size}, 1, 1)))\n"
            f"void {kernel.name}({parameters}) {{\n{''.join(arrays)}"
            "    const int item = get_local_id(0), group = get_group_id(0);"
        )

    def dialect_expr(self, e: Expr, texts: list[str]) -> str | None:
        match e.kind:
            case "load":
                return f"vload4(0, &{texts[0]}[{texts[1]}])"
            case "bitcast":
                return f"as_{self.type(e.type)}({texts[0]})"
        return super().dialect_expr(e, texts)
