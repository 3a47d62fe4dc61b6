"""Assembles the C files of a bundle's library: kernels, tables of launches, and the runtime."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum
from functools import cache, partial
from importlib import resources
from itertools import accumulate
from typing import TypeAlias

from lmcast.bundle.manifest import HEADER_FILE, STATE_KINDS
from lmcast.chat.thoughts import Phase
from lmcast.ir.entry_points import Entry, InputName
from lmcast.ir.tensor import Rows
from lmcast.kernels.cpu.targets import InstructionTable
from lmcast.native.text.slots import Slot, Trim
from lmcast.native.text.tables import Option, StepKind
from lmcast.native.toolchain import Unit
from lmcast.plan.launches import Code, KernelLaunch, Launch, Place, Plan

# The value of a C field: an integer, or a nested initialiser of them.
Numbers: TypeAlias = int | Sequence["Numbers"]

# Multiplies and adds are not contracted, so that a kernel rounds exactly as its source says.
_FLAGS = (
    "-O2",
    "-std=gnu11",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fwrapv",
)


def kernel_unit(code: Code, table: InstructionTable) -> Unit:
    """Return a kernel's C file, with the flags for its instruction set."""
    return Unit(code.name, code.source, _FLAGS + table.flags, {})


def kernel_units(plan: Plan) -> list[Unit]:
    return [kernel_unit(code, plan.table) for code in plan.kernels]


@cache
def native_files() -> Mapping[str, str]:
    """Return the text of each file of the C runtime, by name."""
    folder = sorted((resources.files("lmcast.native") / "c").iterdir(), key=lambda file: file.name)
    return {file.name: file.read_text() for file in folder} | {"names.h": _names_header()}


def _names_header() -> str:
    """Return the enums that Python and C share, such as ENTRY_STEP and INPUT_TOKENS."""
    enums: dict[str, type[Enum]] = {"ENTRY": Entry, "INPUT": InputName, "STEP": StepKind}
    enums |= {"OPTION": Option, "SLOT": Slot, "TRIM": Trim, "PHASE": Phase}
    lines = [f"enum {{ {', '.join(f'STATE_{kind.upper()}' for kind in STATE_KINDS)} }};"]
    for prefix, enum in enums.items():
        names = (m.name + f" = {m.value}" * isinstance(m.value, int) for m in enum)
        members = ", ".join(f"{prefix}_{name}" for name in (*names, "COUNT"))
        name = "AnswerPhase" if enum is Phase else enum.__name__  # a kernel has phases too
        lines.append(f"typedef enum {{ {members} }} {name};")
    return "\n".join([*lines, ""])


def runtime_unit(name: str, source: str | None = None, is_hidden: bool = True) -> Unit:
    """Return one of the C runtime's files, or else a `source` that may include its headers."""
    texts = native_files()
    headers = {file: text for file, text in texts.items() if file.endswith(".h")}
    flags = *_FLAGS, *["-fvisibility=hidden"] * is_hidden
    return Unit(name, source or texts[f"{name}.c"], flags, headers)


def chat_unit() -> Unit:
    """Return the program that `--executable` builds."""
    source = (resources.files("lmcast.native") / "chat.c").read_text()
    return Unit("chat", source, _FLAGS, {HEADER_FILE: native_files()[HEADER_FILE]})


def runtime_units(plans: Sequence[Plan], standalone: Mapping[str, Numbers]) -> list[Unit]:
    """Return the C runtime's files, and a generated one with the bundle's tables.

    `plans` has a plan for each target of one architecture, best first. These files are compiled for
    the baseline, so they run on any CPU of that architecture.
    """
    fields = {name: _numbers(value) for name, value in standalone.items()}
    lines = ['#include "model.h"', "", *_program(plans), *_struct("Standalone", fields)]
    names = (file.removesuffix(".c") for file in native_files() if file.endswith(".c"))
    return [*map(runtime_unit, names), runtime_unit("program", "\n".join(lines))]


def _program(plans: Sequence[Plan]) -> Iterator[str]:
    """Yield the C that defines the `compiled` of `c/program.h`.

    It holds only numbers and generated names, and no text from the checkpoint.
    """
    plan, targets = plans[0], []
    # Programs that differ only in capacity share their launches, so one stands for them all.
    distinct = {program.launches: program for program in plan.programs}.values()
    counts = [list(map(len, program.places)) for program in distinct]
    # For each launch, the index of its first tensor among its program's, and how many it has.
    runs = [pair for row in counts for pair in zip(accumulate([0, *row]), row, strict=False)]
    yield f'_Static_assert({max(map(max, counts))} <= MAX_TENSORS, "too many tensors a launch");'
    for index, target_plan in enumerate(plans):
        for code in target_plan.kernels:
            pairs = code.phases
            yield from (f"Count {count};\nTask {task};" for count, task in pairs)
            yield from _array("Phase", code.name, (f"{{{count}, {task}}}" for count, task in pairs))
        launches = map(partial(_launch, target_plan), target_plan.launches, runs)
        yield from _array("Launch", f"launches_{index}", launches)
        features = (*(f'"{name}"' for name in target_plan.table.features), "0")
        yield from _array("char *const", f"features_{index}", features)
        workspace = max((code.workspace for code in target_plan.kernels), default=0)
        targets.append(
            f'{{"{target_plan.table.name}", features_{index}, launches_{index}, {workspace}}}'
        )
    yield from _array("Target", "targets", [*targets, "{0}"])

    state = [place for place in plan.places.values() if place.buffer == "state"]
    indexed = {place: Place("state", index) for index, place in enumerate(state)}
    yield from _array("int64_t", "state_offsets", [*(str(place.offset) for place in state), "0"])
    for program in plan.programs:
        rows = (", ".join(_place(indexed.get(p, p)) for p in row) for row in program.places if row)
        yield from _array("Place", program.name, rows)
    programs = (
        f"{{{p.capacity.rows}, {p.capacity.wanted}, {p.launches.start}, {len(p.launches)}, "
        f"{p.name}}}"
        for p in plan.programs
    )
    yield from _array("Program", "programs", programs)
    fields = {
        "targets": "targets",
        "programs": "programs",
        "program_count": len(plan.programs),
        "vocabulary": plan.vocabulary,
        "logit_rows": plan.shapes[plan.result][0],
        "logits": _place(plan.places[plan.result]),
        "state_offsets": "state_offsets",
    }
    yield from _struct("Compiled", fields)


def _launch(plan: Plan, launch: Launch, places: tuple[int, int]) -> str:
    """Return a C `Launch`. One that is not a kernel has no phases, and the library skips it."""
    if not isinstance(launch, KernelLaunch):
        return "{0}"
    code, is_wanted = launch.code, launch.rows is Rows.WANTED
    fields = code.name, len(code.phases), *places, int(is_wanted), _streams(plan, launch)
    return f"{{{', '.join(map(str, fields))}}}"


def _streams(plan: Plan, launch: KernelLaunch) -> str:
    """Return the C array of the matrices that a launch reads, which waiting threads prefetch."""
    if not launch.code.streams:
        return "0"
    tensors = launch.arguments
    entries = (
        (plan.places[tensors[s.argument]].offset, s.task_bytes, s.tasks.start, s.tasks.stop)
        for s in launch.code.streams
    )
    return f"(const Stream[]){{{', '.join(map(_numbers, entries))}, {{0}}}}"


def _place(place: Place) -> str:
    return f"{{LMCAST_{place.buffer.upper()}, {place.offset}}}"


def _numbers(value: Numbers) -> str:
    if isinstance(value, int):
        return f"{value:d}" + "u" * (value >= 1 << 63)
    return f"{{{', '.join(map(_numbers, value))}}}"


def _struct(type: str, fields: Mapping[str, object]) -> list[str]:
    lines = (f"    .{name} = {value}," for name, value in fields.items())
    return [f"const {type} {type.lower()} = {{", *lines, "};", ""]


def _array(type: str, name: str, entries: Iterable[str]) -> list[str]:
    return [f"static const {type} {name}[] = {{", *(f"    {entry}," for entry in entries), "};", ""]
