"""Renders functions of the kernel language as C, with the vector extensions of Clang and GCC."""

from collections.abc import Sequence
from typing import ClassVar

from lmcast.kernels.cpu.targets import InstructionTable
from lmcast.kernels.language.expression import Expr, Type
from lmcast.kernels.language.function import Function, Statement
from lmcast.kernels.language.render import Renderer

_ELEMENTS = {"f": "float", "i": "int{}_t", "u": "uint{}_t"}
_LOCALITY = {1: 3, 2: 2}  # `__builtin_prefetch`'s locality, by the level of the cache


def render(functions: Sequence[Function], table: InstructionTable) -> str:
    """Return one C file that defines these functions and all that they call."""
    renderer = _CRenderer(table)
    for function in functions:
        renderer.function(function)
    return renderer.text("\n".join(["#include <stdint.h>", *table.prelude]))


class _CRenderer(Renderer):
    """The renderer of C for one instruction table."""

    linkage: ClassVar[dict[str, str]] = {
        "inline": "static inline __attribute__((always_inline)) ",
        "separate": "static __attribute__((noinline)) ",
        "exported": "",
    }

    def __init__(self, table: InstructionTable) -> None:
        super().__init__(table.instructions)
        self._constraint = table.vector_constraint

    def type(self, type: Type) -> str:
        if type.indirection:
            return f"{self.type(type.pointee)} *".replace("* *", "**")
        if type not in self.types:
            if type.lanes == 1:
                base, suffix = _ELEMENTS[type.element[0]].format(type.element[1:]), ""
            else:
                base, suffix = self.type(type.x(1)), f" __attribute__((vector_size({type.size})))"
            self.types[type] = f"typedef {base} {type}{suffix};"
        return str(type)

    def statement(self, statement: Statement) -> str:
        match statement.kind, statement.operands:
            case "array", (pointer,):
                element = self.type(pointer.type.pointee)
                return f"_Alignas(64) {element} {pointer.detail}[{statement.count}]"
            case "store", (pointer, vector):
                type = self.type(vector.type)
                body = "__builtin_memcpy(p, &v, count * sizeof v[0]);"
                store = self._helper(f"store_{type}", "void", f"void *p, {type} v, int count", body)
                return f"{store}({self.expr(pointer)}, {self.expr(vector)}, {statement.count})"
            case "prefetch", (pointer,):
                return f"__builtin_prefetch({self.expr(pointer)}, 0, {_LOCALITY[statement.count]})"
            case "pin", (variable,):
                pin = f'__asm__ volatile("" : "+{self._constraint}"({variable.detail}))'
                return pin if self._constraint else ""
        return super().statement(statement)

    def dialect_expr(self, e: Expr, texts: list[str]) -> str | None:
        type, is_vector = self.type(e.type), e.type.lanes > 1
        match e.kind, e.detail:
            case "math", name:
                return f"__builtin_{name}f({texts[0]})"
            case "splat", _:
                body = f"return ({type}){{{', '.join('x' * e.type.lanes)}}};"
                splat = self._helper(f"splat_{type}", type, f"{e.type.element} x", body)
                return f"{splat}({texts[0]})"
            case "load", count:
                body = f"{type} v = {{0}}; __builtin_memcpy(&v, p, count * sizeof v[0]); return v;"
                load = self._helper(f"load_{type}", type, "const void *p, int count", body)
                return f"{load}({texts[0]}, {count})"
            case "shuffle", tuple(order):
                return f"__builtin_shufflevector({', '.join([*texts, *map(str, order)])})"
            case "convert", _ if is_vector:
                return f"__builtin_convertvector({texts[0]}, {type})"
            case "bitcast", _ if not is_vector:
                source = self.type(e.operands[0].type)
                return f"(union {{ {source} from; {type} to; }}){{{texts[0]}}}.to"
            case "where", _ if is_vector:
                mask = self.type(e.operands[0].type)
                body = f"return ({type})((m & ({mask})a) | (~m & ({mask})b));"
                blend = self._helper(f"where_{type}", type, f"{mask} m, {type} a, {type} b", body)
                return f"{blend}({', '.join(texts)})"
        return None

    def _helper(self, name: str, result: str, parameters: str, body: str) -> str:
        """Define a one-line inline function if it is not yet defined, and return its name."""
        text = f"{self.linkage['inline']}{result} {name}({parameters}) {{ {body} }}"
        self.definitions.setdefault(name, text)
        return name
