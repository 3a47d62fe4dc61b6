"""Renders functions of the kernel language as OpenCL C 1.2."""

from collections.abc import Sequence
from typing import ClassVar

from lmcast.kernels.gpu.group import WORK_GROUP_SIZE
from lmcast.kernels.language.expression import Expr, Type
from lmcast.kernels.language.function import Function, Statement
from lmcast.kernels.language.render import Renderer

_ELEMENTS = {"f32": "float", "i32": "int", "u32": "uint", "i16": "short", "u16": "ushort"}
_ELEMENTS |= {"i8": "char", "u8": "uchar"}

# Every device reads float16 from memory, even one that cannot compute in it.
_INSTRUCTIONS = {
    f"from_f16_{Type('f32', lanes)}": f"vload_half{lanes if lanes > 1 else ''}(0, (half *)&{{0}})"
    for lanes in (1, 2, 4, 8)
}


def render(kernels: Sequence[Function], is_large: bool) -> str:
    """Return one OpenCL program that defines these kernels.

    GPUs are slow at 64-bit integers, so indices have 32 bits unless a buffer `is_large`.
    """
    renderer = _OpenClRenderer({**_ELEMENTS, "i64": "long" if is_large else "int"})
    for kernel in kernels:
        renderer.function(kernel)
    return renderer.text()


class _OpenClRenderer(Renderer):
    """The renderer of OpenCL C.

    Every pointer variable is declared to point to global memory. So a kernel must use a local or a
    private array through its own name, and never keep its address in a variable.
    """

    linkage: ClassVar[dict[str, str]] = {
        "inline": "static inline ",
        "exported": f"__kernel __attribute__((reqd_work_group_size({WORK_GROUP_SIZE}, 1, 1)))\n",
    }

    def __init__(self, elements: dict[str, str]) -> None:
        super().__init__(_INSTRUCTIONS)
        self._elements = elements

    def type(self, type: Type) -> str:
        if type.indirection:
            return f"__global {self.type(type.pointee)} *"
        return self._elements[type.element] + str(type.lanes) * (type.lanes > 1)

    def statement(self, statement: Statement) -> str:
        match statement.kind, statement.operands:
            case "array" | "shared" as kind, (pointer,):
                space = "__local " * (kind == "shared")
                return (
                    f"{space}{self.type(pointer.type.pointee)} {pointer.detail}[{statement.count}]"
                )
            case "store", (pointer, vector) if vector.type.lanes > 1:
                return f"vstore{vector.type.lanes}({self.expr(vector)}, 0, {self.expr(pointer)})"
            case "store", (pointer, value):
                return f"*({self.expr(pointer)}) = {self.expr(value)}"
            case "barrier", _:
                fences = "CLK_LOCAL_MEM_FENCE" + " | CLK_GLOBAL_MEM_FENCE" * statement.count
                return f"barrier({fences})"
        return super().statement(statement)

    def dialect_expr(self, e: Expr, texts: list[str]) -> str | None:
        type, lanes = self.type(e.type), e.type.lanes
        match e.kind, e.detail:
            case "math", name:
                return f"{name}({texts[0]})"
            case "place", name:
                return f"({type}){name}"
            case "splat", _:
                return f"({type})({texts[0]})"
            case "count", _:
                return f"({type})({', '.join(map(str, range(lanes)))})"
            case "load", _:
                return f"vload{lanes}(0, {texts[0]})" if lanes > 1 else f"*({texts[0]})"
            case "lane", int(index):
                return f"({texts[0]}).s{index:x}" if e.operands[0].type.lanes > 1 else texts[0]
            case "shuffle", tuple(order):
                return f"({texts[0]}).s{''.join(f'{index:x}' for index in order)}"
            case "convert", _ if lanes > 1:
                return f"convert_{type}({texts[0]})"
            case "bitcast", _:
                return f"as_{type}({texts[0]})"
            case "where", _ if lanes > 1:
                return f"select({texts[2]}, {texts[1]}, {texts[0]})"
        return None
