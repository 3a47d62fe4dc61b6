"""Writes a bundle's weights and their index, or links a file that holds those weights already."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import msgspec

from lmcast.bundle.index import INDEX_FILE, Index, WeightsFile
from lmcast.bundle.manifest import CPU_LAYOUT_DEVICES, DEVICE_WEIGHTS, WEIGHTS_FILE, File, Source
from lmcast.compiler.planning import Planned
from lmcast.files import write_at
from lmcast.ir.leaves import Constant
from lmcast.ir.segment import name_of
from lmcast.outputs.links import link
from lmcast.plan.launches import Place, Plan
from lmcast.plan.slabs import Slab, slabs_of
from lmcast.progress import Workers
from lmcast.sources.quantised import PackedFile, Quantised

# The files that were linked into a bundle, by their names there.
Linked = Mapping[str, PackedFile]


def link_weights(
    planned: Planned, quantised: Quantised | None, folder: Path
) -> tuple[Planned, Linked]:
    """Link the files of weights that a plan can use as they are, and move its constants to match.

    The CPU loads all of its file, so that may hold nothing else. A device reads only its own
    ranges, so its file may, but no more than it reads: a copy of the bundle would carry it all.
    """
    linked: dict[str, PackedFile] = {}
    if not quantised or planned.others:
        return planned, linked
    if planned.lowered.contents.adapters != quantised.index.contents.adapters:
        return planned, linked

    def linked_offsets(name: str, least: int, most: int) -> Mapping[str, int] | None:
        needed = _offsets(planned)[name].keys()
        for file in quantised.files:
            fits = (
                needed and needed <= file.entry.offsets.keys() and least <= file.entry.size <= most
            )
            if fits and link(file.path, file.descriptor, folder / name):
                linked[name] = file
                return file.entry.offsets
        return None

    size = planned.plan.sizes["weights"]
    if offsets := linked_offsets(WEIGHTS_FILE, size, size):
        planned = replace(planned, plan=moved(planned.plan, offsets))
    layout = planned.layout
    if (
        layout
        and layout.device.name in CPU_LAYOUT_DEVICES
        and (offsets := linked_offsets(DEVICE_WEIGHTS, 0, 2 * layout.sizes["weights"]))
    ):
        entries = {
            t: layout.tensors[t].changed(offset=offsets[name_of(t)]) for t in layout.constants
        }
        planned = replace(planned, layout=replace(layout, tensors={**layout.tensors, **entries}))
    return planned, linked


def write_weights(planned: Plan, path: Path, workers: Workers) -> None:
    """Write the CPU's constants, and round those that are not yet in their formats."""
    constants = ((t, place) for t, place in planned.places.items() if isinstance(t.op, Constant))
    slabs = [slab for tensor, place in constants for slab in slabs_of(tensor, place.offset)]
    with path.open("xb") as file:
        file.truncate(planned.sizes["weights"])

        def write(slab: Slab) -> None:
            write_at(file.fileno(), slab.encode().data, slab.offset)

        workers.map("Packing weights", write, slabs)


def has_index(planned: Planned) -> bool:
    """Return whether a plan's files hold every constant whole and in panels, to be read back."""
    device = planned.lowered.device
    return planned.lowered.settings.shards == 1 and (
        not device or device.name in CPU_LAYOUT_DEVICES
    )


def write_index(
    planned: Planned,
    source: Source,
    options: Mapping[str, object],
    files: Mapping[str, File],
    linked: Linked,
    folder: Path,
) -> None:
    """Write the index of the weights in a folder. `files` has their sizes and checksums."""
    entries = {
        name: linked[name].entry
        if name in linked
        else WeightsFile(size=files[name].size, xxh3=files[name].xxh3, offsets=offsets)
        for name, offsets in _offsets(planned).items()
    }
    index = Index(
        source=source, contents=planned.lowered.contents, files=entries, options=dict(options)
    )
    (folder / INDEX_FILE).write_bytes(msgspec.json.encode(index, order="deterministic") + b"\n")


def _offsets(planned: Planned) -> dict[str, dict[str, int]]:
    """Return each constant's offset by its name, for each of a plan's files of weights."""
    places = planned.plan.places.items()
    found = {WEIGHTS_FILE: {name_of(t): p.offset for t, p in places if isinstance(t.op, Constant)}}
    if layout := planned.layout:
        found[DEVICE_WEIGHTS] = {name_of(t): layout.tensors[t].offset for t in layout.constants}
    return found


def moved(plan: Plan, offsets: Mapping[str, int]) -> Plan:
    """Return a plan whose constants lie at the given offsets, by their names."""
    moves = {
        place: Place(place.buffer, offsets[name_of(tensor)])
        for tensor, place in plan.places.items()
        if isinstance(tensor.op, Constant)
    }
    programs = [
        replace(program, places=[[moves.get(p, p) for p in launch] for launch in program.places])
        for program in plan.programs
    ]
    places = {tensor: moves.get(place, place) for tensor, place in plan.places.items()}
    return replace(plan, places=places, programs=programs)
