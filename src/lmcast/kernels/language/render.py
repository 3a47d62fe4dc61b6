"""The part of rendering the kernel language that C and the languages like it share."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

import numpy as np

from lmcast.kernels.language.expression import Expr, Type
from lmcast.kernels.language.function import Function, Statement

_SUMS, _PRODUCTS = ("+", "-"), ("*", "/", "%")


class Renderer:
    """The rendering that C and its dialects share. A subclass adds its types and its own syntax.

    A function is rendered when it is first called, so callees come before their callers.
    """

    linkage: ClassVar[dict[str, str]]

    def __init__(self, instructions: Mapping[str, str]) -> None:
        self.instructions = instructions
        self.types: dict[Type, str] = {}
        self.definitions: dict[str, str] = {}
        self._names: dict[Function, str] = {}

    def text(self, prelude: str = "") -> str:
        """Return the whole file: the prelude, the type definitions and the functions so far."""
        sections = [prelude, "\n".join(self.types.values()), *self.definitions.values()]
        return "\n\n".join(filter(None, sections)) + "\n"

    def type(self, type: Type) -> str:
        """Return the dialect's name for a type."""
        raise NotImplementedError

    def dialect_expr(self, e: Expr, texts: list[str]) -> str | None:
        """Render an expression that has its own syntax in this dialect, or return None.

        `texts` are its operands, already rendered.
        """
        raise NotImplementedError

    def declare(self, variable: Expr) -> str:
        return f"{self.type(variable.type)} {variable.detail}".replace("* ", "*")

    def function(self, f: Function) -> str:
        """Define a function if it is not yet defined, and return its unique name in the file."""
        if f not in self._names:
            name = f.name
            while name in self._names.values():
                name += "_"
            self._names[f] = name
            self.definitions[name] = self.definition(f, name)
        return self._names[f]

    def definition(self, f: Function, name: str) -> str:
        """Return a function's text, in which an instruction may replace the body."""
        result = self.type(f.result) if f.result else "void"
        parameters = ", ".join(map(self.declare, f.parameters))
        if instruction := self.instructions.get(f.name):
            call = instruction.format(*(p.detail for p in f.parameters))
            body = f"    return ({result}){call};" if f.result else f"    {call};"
        else:
            body = "\n".join(self.block(f.body, 1))
        return f"{self.linkage[f.linkage]}{result} {name}({parameters}) {{\n{body}\n}}"

    def block(self, statements: list[Statement], depth: int) -> Iterator[str]:
        indent = "    " * depth
        for statement in statements:
            if statement.kind in ("loop", "while", "if", "else"):
                yield f"{indent}{self.header(statement)} {{"
                yield from self.block(statement.body, depth + 1)
                yield f"{indent}}}"
            elif text := self.statement(statement):
                yield f"{indent}{text};"

    def header(self, statement: Statement) -> str:
        """Render the part of a loop or a branch that comes before its brace."""
        texts = [self.expr(operand) for operand in statement.operands]
        if statement.kind == "loop":
            index, start, stop = texts
            if (
                _binds_loosely(bound := statement.operands[2])
                and bound.kind not in _SUMS + _PRODUCTS
            ):
                stop = f"({stop})"
            first = f"{self.declare(statement.operands[0])} = {start}"
            return f"for ({first}; {index} < {stop}; {index} += {statement.count})"
        return f"{statement.kind} ({texts[0]})" if texts else statement.kind

    def statement(self, statement: Statement) -> str:
        texts = [self.expr(operand) for operand in statement.operands]
        match statement.kind, statement.operands:
            case "let", (variable, _):
                return f"{self.declare(variable)} = {texts[1]}"
            case "set", _:
                return f"{texts[0]} = {texts[1]}"
            case "return", _:
                return " ".join(["return", *texts])
            case "do", _:
                return texts[0]
        raise AssertionError(statement.kind)

    def expr(self, e: Expr) -> str:
        """Render an expression, with the parentheses that keep its order of operations."""
        if e.kind == "name":
            return str(e.detail)
        type = self.type(e.type)
        texts = [self.expr(operand) for operand in e.operands]
        if text := self.dialect_expr(e, texts):
            return text
        atoms = [
            f"({text})" if _binds_loosely(operand) else text
            for operand, text in zip(e.operands, texts, strict=True)
        ]
        match e.kind, e.detail:
            case "literal", int(value) | float(value):
                return _literal(value, e.type)
            case "call", Function() as callee:
                return f"{self.function(callee)}({', '.join(texts)})"
            case "index", _:
                return f"{_postfix(e.operands[0], texts[0])}[{texts[1]}]"
            case "lane", index:
                return f"{_postfix(e.operands[0], texts[0])}[{index}]"
            case "convert" | "bitcast", _:
                return f"({type}){atoms[0]}"
            case "where", _:
                return f"{atoms[0]} ? {atoms[1]} : {atoms[2]}"
        left, right = e.operands
        if e.kind in _SUMS:
            atoms[0] = texts[0] if left.kind in _SUMS + _PRODUCTS else atoms[0]
            atoms[1] = texts[1] if right.kind in _PRODUCTS else atoms[1]
        return f"{atoms[0]} {e.kind} {atoms[1]}"


def _binds_loosely(e: Expr) -> bool:
    return not e.kind.isalpha() or (e.kind == "where" and e.type.lanes == 1)


def _postfix(e: Expr, text: str) -> str:
    return text if e.kind in ("name", "index") else f"({text})"


def _literal(value: float, type: Type) -> str:
    if type.is_float:
        return f"{np.float32(value)!s}f"
    if type.element == "u32":
        return f"{int(value):#x}u" if value > 32 else f"{value}u"
    return str(value)
