"""A Jinja environment that limits a template's time and memory.

A chat template is a stranger's program. Jinja's own sandbox keeps it from reaching the system, but
lets it loop for ever and build strings of any size. So here every loop, call, filter and operator
reports to a `Budget`. The few that can make much from little are judged before they run.
"""

import functools
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence
from contextvars import ContextVar
from typing import Any

import jinja2
import jinja2.runtime
import jinja2.sandbox
import jinja2.utils
import jinja2.visitor
from jinja2 import nodes

from lmcast.errors import UsageError

# A template may take this many CPU seconds, and more for each message and each million characters.
_SECONDS, _SECONDS_PER_MESSAGE, _SECONDS_PER_MILLION = 1, 0.001, 1
# A value may have this many characters, and this many for each character of the template's input.
_SIZE, _GROWTH = 2_000_000, 8
# A text is written again by each macro that it passes through.
_REWRITES = 8
# All that a template makes may be this many times the largest value, and this many times its input
# for each message, since it may copy what it has so far at each one.
_MADE, _MADE_PER_MESSAGE = 12, 16
_LONGEST_NUMBER = 4096  # bits
_STEPS_PER_CHECK = 32  # reading the clock costs more than a step

# The filters and methods whose result grows with a number or a text among their arguments: by that
# much in all, or by that much for each part of their subject.
_PADDING = {"center", "ljust", "rjust", "zfill", "to_bytes", "batch", "slice"}
_REPEATING = {"indent", "expandtabs", "tojson", "translate", "wordwrap", "urlize", "join"}
# Those whose time may grow with the square of their subject, or with it times an argument.
_QUADRATIC = {"sum", "wordwrap", "striptags", "urlize"}
_SEARCHING = {"trim", "strip", "lstrip", "rstrip"}
_FORMATTING = {"%", "format", "format_map", "strftime_now"}


class OverBudget(UsageError):
    """The error for a template that has taken too much time or memory."""

    def __init__(self, limit: str) -> None:
        super().__init__(f"the chat template is at fault: it has gone past its limit of {limit}")


class Budget:
    """The time and the memory that one rendering may take, which grow with its input."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._largest = float("inf")
        given, messages = self.size(variables), len(variables.get("messages", ()))
        self._largest, self._written, self._steps = _SIZE + _GROWTH * given, 0, 0
        self._room = _MADE * self._largest + _MADE_PER_MESSAGE * messages * given
        self._made = 0
        self._seconds = (
            _SECONDS + _SECONDS_PER_MESSAGE * messages + _SECONDS_PER_MILLION * given / 1e6
        )
        self._end = time.thread_time() + self._seconds

    def step(self, count: int = 1) -> None:
        self._steps += count
        if self._steps >= _STEPS_PER_CHECK:
            self._steps = 0
            if time.thread_time() > self._end:
                raise OverBudget(f"{self._seconds:.1f} seconds")

    def size(self, value: object) -> int:
        """Return about how many characters a value prints as, or some number beyond the limit."""
        total, level = 0, [value]
        for _ in range(1000):  # a value may hold itself
            inner: list[object] = []
            for item in level:
                total += len(item) + 1 if isinstance(item, str | bytes) else 1
                if not isinstance(item, str):
                    inner += _members(item)
                if total + len(inner) > self._largest:
                    return total + len(inner)
            if not (level := inner):
                break
        return total

    def require(self, size: int) -> None:
        """Count the making of a value of some size, and raise OverBudget if that is too large."""
        if size > self._largest:
            raise OverBudget(f"{self._largest:,} characters")
        self.step(1 + size // 1024)

    def checked(self, value: Any) -> Any:
        """Return a value that has just been made, if it is within the limits."""
        if isinstance(value, int) and value.bit_length() > _LONGEST_NUMBER:
            raise OverBudget(f"{_LONGEST_NUMBER} bits in a number")
        if isinstance(value, Iterator) and not isinstance(value, jinja2.runtime.LoopContext):
            return self._items(value)
        self.require(self.size(value))
        self._made += len(value) if isinstance(value, str | bytes | list | tuple | dict) else 0
        if self._made > self._room:
            raise OverBudget(f"{self._room:,} characters in all")
        return value

    def written(self, value: object) -> object:
        self._written += (size := self.size(value))
        self.require(max(size, self._written // _REWRITES))
        return value

    def foresee(self, name: str, subject: Any, arguments: Sequence[Any]) -> None:
        """Raise OverBudget if an operator, a filter or a method would make too large a value."""
        numbers = [abs(x) for x in arguments if isinstance(x, int)]
        if name in _QUADRATIC or name in _SEARCHING:
            self.require(
                self.size(subject) * self.size(subject if name in _QUADRATIC else arguments) // 256
            )
        if name in ("*", "**", "round") and numbers and isinstance(subject, int | float):
            bits = max(numbers) * (int(subject).bit_length() - 1 if name == "**" else 4)
            if name != "*" and bits > _LONGEST_NUMBER:
                raise OverBudget(f"{_LONGEST_NUMBER} bits in a number")
        elif name == "*":
            count, item = (numbers[0], subject) if numbers else (subject, arguments[0])
            self.require(self.size(item) * count if isinstance(count, int) else 0)
        elif name in _PADDING:
            self.require(max(numbers, default=0) * self.size(arguments) // 2)
        elif name == "replace" and len(arguments) > 1:
            old, new = map(_as_text, arguments[:2])
            self.require(_as_text(subject).count(old) * len(new))
        elif name in _FORMATTING and isinstance(subject, str | bytes):
            text = _as_text(subject)
            widths = [int(digits[:20]) for digits in re.findall(r"[%{][^%{}\s]*?(\d+)", text)]
            if re.search(r"\*|\{[^}]*\{", text):  # a width may be among the arguments
                widths += (int(digits[:20]) for digits in re.findall(r"\d+", repr(arguments)))
            self.require(len(re.findall("[%{]", text)) * self.size(arguments) + sum(widths))
        elif name in _REPEATING:
            parts = len(subject) if name == "join" else self.size(subject)
            self.require(parts * max([*numbers, *map(self.size, arguments)], default=0))

    def _items(self, items: Iterator[object]) -> Iterator[object]:
        total = 0
        for item in items:
            self.require(total := total + self.size(item))
            yield item


def _members(value: object) -> Iterable[object]:
    if isinstance(value, jinja2.utils.Namespace):
        value = value._Namespace__attrs
    if isinstance(value, Mapping):
        return (*value.keys(), *value.values())
    return value if isinstance(value, list | tuple | set | range | MappingView) else ()  # type: ignore[return-value]


def _as_text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


BUDGET: ContextVar[Budget] = ContextVar("budget")


class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """An environment whose templates are compiled and rendered under the current `BUDGET`."""

    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(optimized=False, finalize=_finalized, **options)
        self.filters = {name: _metered(name, f) for name, f in {**self.filters, **filters}.items()}
        self.filters |= {"_checked": _checked, "_stepped": _stepped}
        self.tests = {name: _stepping(test) for name, test in self.tests.items()}
        del self.globals["lipsum"]

    def compiled(self, source: str) -> jinja2.Template:
        tree = _Metering().visit(self.parse(source))
        return self.from_string(tree.set_environment(self))

    def call_binop(
        self, context: jinja2.runtime.Context, operator: str, left: Any, right: Any
    ) -> Any:
        (budget := BUDGET.get()).foresee(operator, left, [right])
        return budget.checked(super().call_binop(context, operator, left, right))

    def call(
        self, context: jinja2.runtime.Context, called: Any, /, *given: Any, **named: Any
    ) -> Any:
        budget, name = BUDGET.get(), getattr(called, "__name__", "")
        subject = getattr(getattr(called, "__wrapped__", called), "__self__", None)
        if name == "join" and isinstance(subject, str | bytes) and given:
            given = (list(given[0]),)
            budget.foresee(name, given[0], [subject])
        elif isinstance(name, str):
            arguments = [*given, *(v for k, v in named.items() if not k.startswith("_"))]
            budget.foresee(name, given[0] if subject is None and given else subject, arguments)
        return budget.checked(super().call(context, called, *given, **named))

    @staticmethod
    def concat(parts: Iterable[str]) -> str:
        listed = list(parts)
        BUDGET.get().require(sum(map(len, listed)))
        return "".join(listed)


def _finalized(value: object) -> object:
    return BUDGET.get().written(value)


def _checked(value: object) -> object:
    return BUDGET.get().checked(value)


def _stepped(items: Iterable[object]) -> Iterator[object]:
    budget = BUDGET.get()
    for item in items:
        budget.step()
        yield item


def _stepping(test: Any) -> Callable[..., Any]:
    """Return a test that counts as a step, since a filter may apply it to each item of a list."""

    @functools.wraps(test)
    def counted(*given: Any, **named: Any) -> Any:
        BUDGET.get().step()
        return test(*given, **named)

    return counted


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skipped = hasattr(function, "jinja_pass_arg")  # Jinja then passes its context first

    @functools.wraps(function)
    def filter(*given: Any, **named: Any) -> Any:
        budget, (subject, *others) = BUDGET.get(), given[skipped:]
        subject = list(subject) if name == "join" else subject
        budget.foresee(name, subject, [*others, *named.values()])
        return budget.checked(function(*given[:skipped], subject, *others, **named))

    return filter


class _Metering(jinja2.visitor.NodeTransformer):
    """Adds a filter to each loop, and to each expression that builds a value with no hook."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _filtered(node.iter, "_stepped")
        return node

    def _visit_built(self, node: nodes.Expr) -> nodes.Node:
        self.generic_visit(node)
        return node if getattr(node, "ctx", "load") != "load" else _filtered(node, "_checked")

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        return (
            self._visit_built(node)
            if isinstance(node.arg, nodes.Slice)
            else self.generic_visit(node)
        )

    visit_Concat = visit_List = visit_Tuple = visit_Dict = _visit_built


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)
