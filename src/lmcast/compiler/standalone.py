"""Writes what a library needs to run one sequence without Python.

That is the `Standalone` of `native/c/model.h`. Its numbers are compiled into the library. Its
arrays, and all text, go to `native.bin`.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from lmcast.bundle.manifest import (
    BUFFERS,
    HEADER_FILE,
    NATIVE_FILE,
    STATE_KINDS,
    WEIGHTS_FILE,
    Manifest,
    checksums,
    identity_of,
    state_identity,
)
from lmcast.bundle.sizes import Sizes, StateShape, resized, state_tensors
from lmcast.compiler.native_data import Data
from lmcast.compiler.standalone_device import Described, DeviceTables, ProfileLines
from lmcast.compiler.standalone_text import TextTables
from lmcast.formats import F32, Array
from lmcast.images import read_tiler
from lmcast.images.tiler import Layout, Tiler, with_attention_inputs
from lmcast.ir.entry_points import Entry, InputName, OutputName
from lmcast.ir.recurrent import first_slot
from lmcast.native.checksum import checked_file
from lmcast.native.library import Numbers, native_files
from lmcast.text.tokenizer import Tokenizer


def write_standalone(
    manifest: Manifest, tokenizer: Tokenizer | None, described: Described, folder: Path
) -> dict[str, Numbers]:
    """Write `native.bin` and `lmcast.h` beside the weights, and return `Standalone`'s fields.

    The manifest must list the weights among its files, and `described` has the segments of any
    device. A bundle that needs Python gets neither file.
    """
    layout = checksums(manifest.plain())[0]
    always = {"layout": layout, "runs_from_c": manifest.runs_from_c}
    if not manifest.runs_from_c:
        return {**always}
    data, tensors, graphs = Data(), manifest.tensors, [p.graph for p in manifest.programs]
    token_bytes = [
        tokenizer.bytes_of(id) if tokenizer else b"" for id in range(manifest.vocabulary)
    ]
    fields: dict[str, Numbers] = {
        **always,
        **_sizes(manifest, data),
        **_pooling(manifest),
        **TextTables(manifest, tokenizer, data).fields(),
        "identity": state_identity(identity_of(layout, manifest.files)),
        "loses_state": manifest.has_resume_points,
        "adapter_count": len(manifest.settings.lora),
        "long_rope_length": manifest.long_rope_length or 0,
        "window": manifest.window or 0,
        "end_tokens": data.add(np.array(manifest.end_tokens, np.int32)),
        "suppressed_tokens": data.add(np.array(manifest.suppressed_tokens, np.int32)),
        "token_starts": data.add(np.cumsum([0, *map(len, token_bytes)], dtype=np.int32)),
        "token_bytes": data.add(b"".join(token_bytes)),
        "first_programs": [graphs.index(entry) if entry in graphs else -1 for entry in Entry],
        "most_rows": [max((p.rows for p in manifest.programs_of(e)), default=0) for e in Entry],
        "inputs": [[_offset(manifest, entry, name) for name in InputName] for entry in Entry],
    }
    fixed = {s.table: first_slot(s.kind, tensors[s.table].shape[1]) for s in manifest.state}
    if manifest.encoder:
        table = manifest.entry_points[Entry.STEP].inputs[InputName.TABLE]
        fixed[table] = np.arange(tensors[table].shape[1])
    if manifest.images:
        numbers, columns = _image(manifest, data)
        fields, fixed = fields | numbers, fixed | columns
    fields["fills"] = data.add(np.array(list(_fills(manifest, fixed, data)), np.int64))
    lines = ProfileLines()
    if manifest.device:
        fields |= DeviceTables(manifest, manifest.device, described, data, lines).fields(folder)
    fields |= lines.fields(manifest, data)

    (folder / NATIVE_FILE).write_bytes(data)
    (folder / HEADER_FILE).write_bytes(native_files()[HEADER_FILE].encode())
    files = {"data_file": NATIVE_FILE, "weights_file": WEIGHTS_FILE}
    return fields | {field: checked_file(folder / name) for field, name in files.items()}


def _pooling(manifest: Manifest) -> dict[str, Numbers]:
    if not (encoder := manifest.encoder):
        return {"pools": bool(manifest.pooling)}
    assert manifest.pooling
    return {
        "pools": True,
        "is_encoder": True,
        "radius": -1 if encoder.radius is None else encoder.radius,
        "padding_token": -1 if encoder.padding_token is None else encoder.padding_token,
        "picks_first": manifest.pooling.mode in ("cls", None),
    }


def _longest_context(manifest: Manifest) -> int:
    limits = manifest.settings.load_limits
    return limits.longest_context if limits else manifest.settings.context


def _sizes(manifest: Manifest, data: Data) -> dict[str, Numbers]:
    """Return the fields from which the library chooses its context and lays out its state.

    Its scratch is that of the longest context, since it takes up memory only where it is touched.
    """
    limits, longest = manifest.settings.load_limits, _longest_context(manifest)
    buffers = (resized(manifest, Sizes(longest, longest, 1)) if limits else manifest).buffers
    tensors = []
    for name, state in state_tensors(manifest).items():
        shape, size = StateShape.of(manifest, state), manifest.tensors[name].size
        blocks = size // state.blocks, shape.block_size, shape.least_positions, shape.most_blocks
        tensors.append((*blocks, STATE_KINDS.index(state.kind), state.window or 0))
    own = min(limits.own_context, limits.kv_tokens or longest) if limits else longest
    return {
        "sizes": [buffers[name] * (name != "state") for name in BUFFERS],
        "state_tensors": data.add(np.array(tensors, np.int64)),
        "longest_context": longest,
        "default_context": (limits and limits.context) or own,
        "is_context_given": not limits or bool(limits.context),
        "memory": (limits and limits.memory) or 0,
    }


def _offset(manifest: Manifest, entry: Entry, name: InputName) -> int:
    """Return where an input lies in the buffer of inputs, or −1 if the model has none."""
    point = manifest.entry_points.get(entry)
    return manifest.tensors[point.inputs[name]].offset if point and name in point.inputs else -1


def _image(manifest: Manifest, data: Data) -> tuple[dict[str, Numbers], dict[str, Array]]:
    """Return `Standalone`'s fields for images, and the tower's inputs that never change.

    The tiler runs on a tile whose values are their own indices. The result tells the library where
    each pixel goes, so it needs to know no family.
    """
    images, tower = manifest.images, manifest.entry_points[Entry.TOWER]
    assert images
    tiler = read_tiler(images.tiler)
    layout = _one_tile(tiler)
    width, height = layout.tile
    indices = np.arange(1, 1 + height * width * 3, dtype=np.int32).reshape(height, width, 3)
    (run,) = map(with_attention_inputs, tiler.runs_of([indices], layout))
    levels = tiler.pixels(Image.frombytes("L", (256, 1), bytes(range(256))).convert("RGB"))
    settings, uses_cross_attention = manifest.settings, images.attention == "cross"
    numbers: dict[str, Numbers] = {
        "width": manifest.given_width,
        "columns": layout.columns,
        "tower_results": manifest.tensors[tower.outputs[OutputName.RESULTS]].offset,
        "image_width": width,
        "image_height": height,
        "patches": len(run[InputName.PIXELS]),
        "placeholder": images.placeholder,
        "filler": images.filler,
        "results": layout.tokens,
        "empty_results": layout.empty,
        "most_images": settings.images
        if uses_cross_attention
        else _longest_context(manifest) // layout.tokens,
        "is_bidirectional": images.attention == "bidirectional",
        "levels": data.add(levels),
        "picks": data.add(run.pop(InputName.PIXELS).astype(np.int32)),
    }
    run[InputName.TABLE] = np.arange(manifest.tensors[tower.inputs[InputName.TABLE]].shape[1])
    return numbers, {tower.inputs[name]: values for name, values in run.items()}


def _one_tile(tiler: Tiler) -> Layout:
    """Return the most detailed layout of a single tile that a square image can get."""
    layouts = (layout for side in (1, 4096) for layout in tiler.layouts((side, side)))
    single = (layout for layout in layouts if layout.grid == (1, 1))
    return max(single, key=lambda layout: layout.tokens)


def _fills(
    manifest: Manifest, columns: Mapping[str, Array], data: Data
) -> Iterable[tuple[int, int, int]]:
    """Add the values of inputs that never change to the data, and yield a C `Fill` for each."""
    for name, values in columns.items():
        tensor = manifest.tensors[name]
        yield tensor.offset, *data.add(values.astype("f4" if tensor.format == F32.name else "i4"))
