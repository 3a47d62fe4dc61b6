"""Translates the files that the built-in devices stored in format 1, which had no version.

The results are version 2 of each device's files. ONNX graphs and NPU binaries run as they are, and
OpenCL kernels get another opening. The structs here declare the parts that have changed since.
"""

import contextlib
import io
import zipfile
from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec

from lmcast.bundle.manifest import Manifest

_Files = dict[str, bytes]

# What a malformed file raises. It is then left as it is, for its device to refuse.
_MALFORMED = KeyError, ValueError, msgspec.DecodeError, zipfile.BadZipFile

# An input's name, followed by the names of the inputs that select from it.
_Column = Annotated[list[str], msgspec.Meta(min_length=1)]


class _Addressing(msgspec.Struct):
    # Perhaps the first positions, and then the positions, the slots and the block table.
    columns: Annotated[list[_Column], msgspec.Meta(min_length=3, max_length=4)]
    cells: int
    reach: int | None


class _Feed(msgspec.Struct):
    kind: Literal["write", "history", "attention", "own_rows"]
    addressing: _Addressing
    pool: int
    length: int | None
    written: list[str]


class _OnnxInputs(msgspec.Struct):
    feeds: list[tuple[str, str, _Feed]]  # with each one's name and axis


class _Listing(msgspec.Struct):
    kind: Literal["pick", "write", "history", "attention"]
    source: str | _Addressing
    rows: int
    first: int
    step: int


class _NpuManifest(msgspec.Struct):
    lists: list[_Listing]


class _Launch(msgspec.Struct):
    kernel: str
    groups: int
    axis: str
    rows: tuple[int, int, int]  # the fewest, the most, and those of one work-group
    arguments: list[int | tuple[Literal["state", "weights"], str]]
    ops: list[int]


class _Launches(msgspec.Struct):
    group: int
    places: dict[str, int]
    launches: list[_Launch]


def translate_programs(manifest: Manifest, programs: dict[str, _Files]) -> dict[str, _Files]:
    """Return a bundle's device programs as its device reads them today.

    Those of a later format are returned as they are, and so are a plug-in's.
    """
    if manifest.version != 1 or not manifest.device or manifest.device.name not in _TRANSLATORS:
        return programs
    translate = _TRANSLATORS[manifest.device.name]
    return {name: _translated(files, translate) for name, files in programs.items()}


def translate_loose_npu_program(files: _Files) -> _Files:
    """Return an NPU program from `--only` or `--stop-after` as the device reads it today.

    No bundle says which release wrote such a program, but the old ones have no version.
    """
    with contextlib.suppress(*_MALFORMED):
        if "version" not in msgspec.json.decode(files["manifest.json"], type=dict):
            return _translated(files, _npu)
    return files


def _translated(files: _Files, translate: Callable[[_Files], _Files]) -> _Files:
    try:
        return files | translate(files)
    except _MALFORMED:
        return files


def _onnx(files: _Files) -> _Files:
    """Translate an ONNX program's `inputs.json`. The graph's inputs keep their old names."""
    content = msgspec.json.decode(files["inputs.json"], type=dict)
    feeds = [
        {
            "kind": "transient_attention" if feed.kind == "own_rows" else feed.kind,
            "axis": axis,
            "indices_name": f"{name}.cells",
            "mask_name": f"{name}.mask",
            "addressing": _addressing(feed.addressing),
            "pool_size": feed.pool,
            "length": feed.length,
            "key_positions": _index_input(feed.written) if feed.written else None,
        }
        for name, axis, feed in msgspec.convert(content, _OnnxInputs).feeds
    ]
    return {"inputs.json": msgspec.json.encode(content | {"version": 2, "feeds": feeds})}


def _npu(files: _Files) -> _Files:
    content = msgspec.json.decode(files["manifest.json"], type=dict)
    lists = list(map(_index_list, msgspec.convert(content, _NpuManifest).lists))
    changed = {"manifest.json": msgspec.json.encode(content | {"version": 2, "lists": lists})}
    if "check.npz" in files:
        changed["check.npz"] = _check_file(files["check.npz"])
    return changed


def _index_list(listing: _Listing) -> dict[str, Any]:
    source = listing.source
    return {
        "kind": "select" if listing.kind == "pick" else listing.kind,
        "source": source if isinstance(source, str) else _addressing(source),
        "rows": listing.rows,
        "first_row": listing.first,
        "step": listing.step,
    }


def _check_file(content: bytes) -> bytes:
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(result, "w") as new:
        for name in old.namelist():
            is_state = name.startswith(("before.cells.", "after.cells."))
            new.writestr(name.replace("cells", "indices", 1) if is_state else name, old.read(name))
    return result.getvalue()


def _opencl(files: _Files) -> _Files:
    old = msgspec.json.decode(files["launches.json"], type=_Launches)
    content = {
        "version": 2,
        "limits": {"group_size": old.group},
        "scratch": old.places,
        "columns": {},
        "tables": {},
        "indices_size": 8,
        "vectors": {},
        "launches": [_launch(launch, old.group) for launch in old.launches],
    }
    source = files["kernels.cl"].decode()
    for launch in {launch.kernel: launch for launch in old.launches}.values():
        source = _with_counts_in_a_buffer(source, launch)
    return {"launches.json": msgspec.json.encode(content), "kernels.cl": source.encode()}


def _with_counts_in_a_buffer(source: str, launch: _Launch) -> str:
    """Change how an OpenCL kernel finds its rows, and leave the rest of it as it is.

    It took the count of rows as an argument, and was launched on a grid of exactly that height. Now
    it reads the count from a buffer, and has a grid of one dimension that may be too long.
    """
    opening = f"void {launch.kernel}(int count, "
    before, kernel = source.split(opening)
    parameters, body = kernel.split("{\n", 1)
    start = (
        "    int count = counts[axis];\n"
        f"    if (get_group_id(0) / {launch.groups} * {launch.rows[2]} >= count) return;\n"
    )
    body = body.replace("get_group_id(0)", f"(get_group_id(0) % {launch.groups})", 1)
    body = body.replace("get_group_id(1)", f"(get_group_id(0) / {launch.groups})", 1)
    opening = f"void {launch.kernel}(__global const int *counts, uint axis, "
    return f"{before}{opening}{parameters}{{\n{start}{body}"


def _launch(launch: _Launch, group_size: int) -> dict[str, Any]:
    min_rows, max_rows, rows_per_group = launch.rows
    first = {"buffer": "indices"}, int(launch.axis == "wanted"), {"buffer": "scratch", "number": 0}
    return {
        "kernel": launch.kernel,
        "file": "kernels.cl",
        "group_size": group_size,
        "groups": launch.groups,
        "axis": launch.axis,
        "min_rows": min_rows,
        "max_rows": max_rows,
        "rows_per_group": rows_per_group,
        "arguments": [*first, *map(_argument, launch.arguments)],
        "ops": launch.ops,
    }


def _argument(argument: int | tuple[str, str]) -> int | dict[str, Any]:
    if isinstance(argument, int):
        return argument
    buffer, name = argument
    return {"buffer": buffer, "name": name}


def _addressing(old: _Addressing) -> dict[str, Any]:
    *firsts, positions, slots, tables = map(_index_input, old.columns)
    return {
        "firsts": firsts[0] if firsts else None,
        "positions": positions,
        "slots": slots,
        "tables": tables,
        "block_size": old.cells,
        "window": old.reach,
    }


def _index_input(column: list[str]) -> dict[str, Any]:
    name, *selected_by = column
    return {"name": name, "selected_by": selected_by}


_TRANSLATORS = {"onnx": _onnx, "npu": _npu, "opencl": _opencl}
