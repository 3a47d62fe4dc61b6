"""The rendering that the three GPU languages share."""

from collections.abc import Mapping
from typing import ClassVar

from lmcast.kernels.gpu.group import WorkGroup
from lmcast.kernels.language.expression import Expr, Type
from lmcast.kernels.language.function import Statement
from lmcast.kernels.language.render import Renderer


class GpuRenderer(Renderer):
    """Renders one kernel. A subclass gives its language's words, and the kernel's opening.

    Every integer has 32 bits, whatever its type in the kernel language.
    """

    names: ClassVar[Mapping[str, str]]  # of the types f32, i32, u32 and u32x4
    barriers: ClassVar[tuple[str, str]]  # for shared memory alone, and for scratch too
    helpers: ClassVar[Mapping[str, str]] = {}  # each is defined if the source has its name

    def __init__(self, kernel: WorkGroup) -> None:
        super().__init__(kernel.table.instructions)
        self.kernel = kernel

    def opening(self) -> str:
        """Return the kernel up to its first statement, with `item` and `group` defined."""
        raise NotImplementedError

    def source(self) -> str:
        body = "\n".join(self.block(self.kernel.body, 1))
        text = f"{self.text()}\n{self.opening()}\n{body}\n}}\n".lstrip()
        helpers = [code.strip() for name, code in self.helpers.items() if f"{name}(" in text]
        return "\n\n".join([*helpers, text])

    def type(self, type: Type) -> str:
        element = "f32" if type.is_float else f"{type.element[0]}32"
        return self.names[str(Type(element, type.lanes))]

    def statement(self, statement: Statement) -> str:
        match statement.kind, statement.operands:
            case "barrier", _:
                return self.barriers[statement.count]
            case "unroll", _:
                return ""
            case "array", (pointer,):
                return f"{self.type(pointer.type.pointee)} {pointer.detail}[{statement.count}]"
        return super().statement(statement)

    def dialect_expr(self, e: Expr, texts: list[str]) -> str | None:
        match e.kind, e.detail:
            case "math", str(name):
                return self.instructions[name].format(*texts)
            case "lane", int(index):
                return f"{texts[0]}.{'xyzw'[index]}"
            case "convert", _ if self.type(e.type) == self.type(e.operands[0].type):
                return f"({texts[0]})" if " " in texts[0] else texts[0]
        return None
