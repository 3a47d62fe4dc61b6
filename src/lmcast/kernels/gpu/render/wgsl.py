"""Renders a kernel as WGSL.

The buffers are the first bindings, and the offsets are one more, of uniform memory. A comparison is
a `bool` here and an integer in C, so no kernel may use one as a number.
"""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from lmcast.kernels.gpu.group import WorkGroup
from lmcast.kernels.gpu.render.base import GpuRenderer
from lmcast.kernels.language.expression import Expr
from lmcast.kernels.language.function import Function, Statement

_UNIFORM_VALUE = """
var<workgroup> uniform_slot: i32;

fn uniform_value(value: i32, item: i32) -> i32 {
    if (item == 0) {
        uniform_slot = value;
    }
    return workgroupUniformLoad(&uniform_slot);
}
"""


class WgslRenderer(GpuRenderer):
    names: ClassVar[Mapping[str, str]] = {name: name for name in ("f32", "i32", "u32")} | {
        "u32x4": "vec4u"
    }
    barriers = "workgroupBarrier()", "storageBarrier(); workgroupBarrier()"
    helpers: ClassVar[Mapping[str, str]] = {"uniform_value": _UNIFORM_VALUE}

    def __init__(self, kernel: WorkGroup) -> None:
        super().__init__(kernel)
        # WGSL has no casts of pointers, so a matrix is read in 16-byte loads only if it is declared
        # as an array of vectors.
        self._of_vectors = set(_loaded_by_vector(kernel.body)) & kernel.read_only

    def opening(self) -> str:
        kernel, lines = self.kernel, list[str]()
        buffers = [p for p in kernel.parameters if p.type.indirection]
        offsets = [p.detail for p in kernel.parameters if not p.type.indirection]
        for index, buffer in enumerate(buffers):
            access = "read" if buffer in kernel.read_only else "read_write"
            array = f"{buffer.detail}: array<{'vec4u' if buffer in self._of_vectors else 'u32'}>"
            lines.append(f"@group(0) @binding({index}) var<storage, {access}> {array};")
        return "\n".join(
            [
                *lines,
                f"struct Offsets {{ {', '.join(f'{name}: i32' for name in offsets)} }}",
                f"@group(0) @binding({len(buffers)}) var<uniform> offsets: Offsets;",
                *(
                    f"var<workgroup> {a.detail}: array<u32, {n}>;"
                    for a, n in kernel.shared_words.items()
                ),
                f"\n@compute @workgroup_size({kernel.size})",
                f"fn {kernel.name}(",
                "    @builtin(local_invocation_index) item_index: u32,",
                "    @builtin(workgroup_id) group_id: vec3u,",
                "    @builtin(num_workgroups) grid: vec3u,",
                ") {",
                "    let item = i32(item_index);",
                "    let group = i32(group_id.y * grid.x + group_id.x);",
                *(f"    let {name} = offsets.{name};" for name in offsets),
            ]
        )

    def definition(self, f: Function, name: str) -> str:
        assert f.result
        parameters = ", ".join(f"{p.detail}: {self.type(p.type)}" for p in f.parameters)
        lines = self.block(f.body, 1)
        if instruction := self.instructions.get(f.name):
            lines = iter([f"    return {instruction.format(*(p.detail for p in f.parameters))};"])
        return "\n".join([f"fn {name}({parameters}) -> {self.type(f.result)} {{", *lines, "}"])

    def declare(self, variable: Expr) -> str:
        return f"var {variable.detail}"

    def statement(self, statement: Statement) -> str:
        if statement.kind == "array":
            (pointer,) = statement.operands
            element = self.type(pointer.type.pointee)
            return f"var {pointer.detail}: array<{element}, {statement.count}>"
        return super().statement(statement)

    def dialect_expr(self, e: Expr, texts: list[str]) -> str | None:
        type = self.type(e.type)
        match e.kind:
            case "literal" if type == "i32":
                return f"{e.detail}i"
            case "load" if e.operands[0] in self._of_vectors:
                return f"{texts[0]}[({texts[1]}) >> 2u]"
            case "load":
                return f"vec4u({', '.join(f'{texts[0]}[{texts[1]} + {i}i]' for i in range(4))})"
            case "index" if e.operands[0] in self._of_vectors:
                return f"{texts[0]}[({texts[1]}) >> 2u][({texts[1]}) & 3i]"
            case "bitcast":
                return f"bitcast<{type}>({texts[0]})"
            case "convert" if type != self.type(e.operands[0].type):
                return f"{type}({texts[0]})"
            case "where":
                return f"select({texts[2]}, {texts[1]}, ({texts[0]}))"
            case "<<" | ">>" if type != "u32":
                return f"({texts[0]}) {e.kind} u32({texts[1]})"
        return super().dialect_expr(e, texts)


def _loaded_by_vector(statements: list[Statement]) -> Iterator[Expr]:
    """Yield the array of each 16-byte load."""
    for statement in statements:
        yield from (x.operands[0] for x in statement.operands if x.kind == "load")
        yield from _loaded_by_vector(statement.body)
