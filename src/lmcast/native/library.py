"""Assembles the C files of a bundle's library: kernels, tables of launches, and the runtime."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from importlib import resources
from itertools import accumulate
from typing import TypeAlias

from lmcast.ir.entry_points import Entry, InputName
from lmcast.ir.tensor import Rows
from lmcast.kernels.cpu.targets import InstructionTable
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


def native_files() -> dict[str, str]:
    """Return the text of each file of the C runtime, by name."""
    folder = sorted((resources.files("lmcast.native") / "c").iterdir(), key=lambda file: file.name)
    return {file.name: file.read_text() for file in folder} | {"names.h": _names_header()}


def _names_header() -> str:
    """Return the enums of `ir.entry_points` as C, such as ENTRY_STEP and INPUT_TOKENS."""
    lines = []
    for prefix, names in {"ENTRY": Entry, "INPUT": InputName}.items():
        members = ", ".join(f"{prefix}_{name}" for name in (*names.__members__, "COUNT"))
        lines.append(f"typedef enum {{ {members} }} {names.__name__};\n")
    return "".join(lines)


def runtime_units(plans: Sequence[Plan], standalone: Mapping[str, Numbers]) -> list[Unit]:
    """Return the C runtime's files, and a generated one with the bundle's tables.

    `plans` has a plan for each target of one architecture, best first. These files are compiled for
    the baseline, so they run on any CPU of that architecture.
    """
    texts = native_files()
    headers = {name: text for name, text in texts.items() if name.endswith(".h")}
    sources = {name[:-2]: text for name, text in texts.items() if name.endswith(".c")}
    fields = {name: _numbers(value) for name, value in standalone.items()}
    lines = ['#include "model.h"', "", *_program(plans), *_struct("Standalone", fields)]
    sources["program"] = "\n".join(lines)
    return [
        Unit(name, source, (*_FLAGS, "-fvisibility=hidden"), headers)
        for name, source in sources.items()
    ]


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
