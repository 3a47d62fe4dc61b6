"""The C files of a bundle's library: its kernels, its tables of launches, and the fixed runtime."""

from collections.abc import Iterable
from importlib import resources

from lmcast.devices.cpu.plan import Code, Launch, Place, Plan
from lmcast.devices.cpu.toolchain import Unit
from lmcast.ir.tensor import Rows
from lmcast.kernels.tables import Table

# No contraction, because a kernel's rounding must be what its generator wrote.
_FLAGS = (
    "-O2",
    "-std=gnu11",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fwrapv",
)


def kernel_unit(code: Code, table: Table) -> Unit:
    return Unit(code.name, code.source, _flags(table), {})


def units(plan: Plan) -> list[Unit]:
    folder = resources.files("lmcast.devices.cpu") / "native"
    texts = {file.name: file.read_text() for file in sorted(folder.iterdir(), key=lambda f: f.name)}
    headers = {name: text for name, text in texts.items() if name.endswith(".h")}
    sources = {name[:-2]: text for name, text in texts.items() if name.endswith(".c")}
    sources["program"] = _program_source(plan)
    fixed = [Unit(name, source, _flags(plan.table), headers) for name, source in sources.items()]
    return [kernel_unit(code, plan.table) for code in plan.kernels] + fixed


def _flags(table: Table) -> tuple[str, ...]:
    return _FLAGS + tuple(f"-m{feature}" for feature in table.features)


def _program_source(plan: Plan) -> str:
    """The `model` of `native/program.h`. It holds only numbers and generated names."""
    lines = ['#include "lmcast.h"', '#include "program.h"', ""]
    for code in plan.kernels:
        pairs = [(phase.count.name, phase.task.name) for phase in code.kernel.phases]
        lines += [f"Count {count};\nTask {task};" for count, task in pairs]
        lines += _array("Phase", code.name, (f"{{{count}, {task}}}" for count, task in pairs))

    one_each = {program.launches: program for program in plan.programs}.values()
    counts = [len(places) for program in one_each for places in program.places]
    lines.append(f'_Static_assert({max(counts)} <= MAX_TENSORS, "a launch has too many tensors");')
    lines += _array("Launch", "launches", map(_launch, plan.launches, counts))
    for program in plan.programs:
        rows = (", ".join(map(_place, places)) for places in program.places if places)
        lines += _array("Place", program.name, rows)
    programs = (
        f"{{{p.capacity.rows}, {p.capacity.wanted}, launches + {p.launches.start}, "
        f"{len(p.launches)}, {p.name}}}"
        for p in plan.programs
    )
    lines += _array("Program", "programs", programs)

    fields = {
        "launches": "launches",
        "programs": "programs",
        "program_count": len(plan.programs),
        "workspace": max((code.kernel.workspace for code in plan.kernels), default=0),
        "vocabulary": plan.logits.width,
        "logit_rows": plan.shapes[plan.logits][0],
        "logits": _place(plan.places[plan.logits]),
    }
    lines += ["const Model model = {", *(f"    .{k} = {v}," for k, v in fields.items()), "};", ""]
    return "\n".join(lines)


def _launch(launch: Launch, tensors: int) -> str:
    """Another device's has no phases."""
    name, phases = (launch.code.name, len(launch.code.kernel.phases)) if launch.code else (0, 0)
    return f"{{{name}, {phases}, {tensors}, {launch.rows is Rows.WANTED:d}}}"


def _place(place: Place) -> str:
    return f"{{LMCAST_{place.buffer.upper()}, {place.offset}}}"


def _array(type: str, name: str, entries: Iterable[str]) -> list[str]:
    return [f"static const {type} {name}[] = {{", *(f"    {entry}," for entry in entries), "};", ""]
