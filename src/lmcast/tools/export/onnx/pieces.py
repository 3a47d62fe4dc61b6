"""Each piece of a split model as an ONNX file with static shapes, beside its reference values."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from lmcast.compiler.arrange import Part
from lmcast.compiler.describe import TensorNames
from lmcast.compiler.device_files import write_weights
from lmcast.compiler.planning import Planned
from lmcast.compiler.progress import Workers
from lmcast.devices.layout import lay_out
from lmcast.devices.onnx.addresses import SPARE_CELLS
from lmcast.devices.onnx.builder import locate
from lmcast.devices.onnx.pools import Pools
from lmcast.formats import Array
from lmcast.ir.interpreter import evaluate
from lmcast.ir.paged import storage
from lmcast.ir.samples import sample_state, sample_step
from lmcast.ir.segment import Segment, lasts, name_of
from lmcast.ir.tensor import Tensor

# Protocol Buffers hold 2 GiB at most. Larger weights go in a file beside the graph.
_MOST_INLINE = 1 << 30


class _Stateless(Pools):
    """The caller keeps the state. A piece takes the part that it reads, and gives its new rows."""

    def __init__(self, segment: Segment) -> None:
        super().__init__(segment)
        self.reads: dict[str, tuple[Tensor, str]] = {}  # by input: the state, and its addressing
        self.writes: dict[str, Tensor] = {}  # by output: the rows

    def write(self, tensor: Tensor, x: str) -> str:
        if not lasts(tensor):
            return super().write(tensor, x)
        self.writes[name := f"{name_of(storage(tensor))}.new"] = tensor.inputs[1]
        self.b.output(name, self.b("Identity", x), "f4", self.shape(tensor.inputs[1]))
        return x

    def seen(self, cache: Tensor, addressing: str, length: int | str) -> str:
        return self.by_head(self._taken(cache, addressing, length))

    def _taken(self, cache: Tensor, addressing: str, length: int | str) -> str:
        self.reads[name := name_of(storage(cache))] = storage(cache), addressing
        return self.b.input(name, "f4", [length, cache.dim(1), cache.dim(3)])

    def history(self, tensor: Tensor) -> list[str]:
        b, cache, taps = self.b, tensor.inputs[0], len(tensor.inputs) - 4
        earlier = [self._taken(cache, self.addressing("history", tensor), taps - 1)] * (taps > 1)
        rows = b("Reshape", b("Concat", *earlier, self.values[cache], axis=0), [-1, tensor.width])
        return [self.columns(rows, tap, tap + self.segment.capacity.rows, 0) for tap in range(taps)]


def write_pieces(planned: Planned, parts: Sequence[Part], folder: Path, workers: Workers) -> None:
    device, index = planned.lowered.device, {}
    assert device
    for part in workers.each("Writing pieces", parts):
        (segment,) = planned.arrangement.segments_of(part)
        translator = _Stateless(replace(segment, int8_activations=False))
        model, layout = translator.model(part.name), lay_out(device, part.regions, ())
        with tempfile.TemporaryDirectory(prefix=".lmcast-", dir=folder) as drafts:
            weights = Path(drafts, f"{part.name}.onnx.data")
            write_weights(layout, weights, replace(workers, show=False))
            locate(model, weights.name, {n: e.offset for n, e in layout.entry.tensors.items()})
            if layout.sizes["weights"] <= _MOST_INLINE:
                onnx.load_external_data_for_model(model, drafts)
            else:
                weights.replace(folder / weights.name)
        (folder / f"{part.name}.onnx").write_bytes(model.SerializeToString())

        inputs, outputs = _reference(translator, planned.lowered.settings.context)
        taken = {each.name: inputs[each.name] for each in model.graph.input}
        for kind, arrays in {"inputs": taken, "outputs": outputs}.items():
            np.savez(folder / f"{part.name}.{kind}.npz", allow_pickle=False, **arrays)

    for part in planned.arrangement.parts.values():
        index[part.name] = _wiring(planned, part)
    (folder / "pieces.json").write_text(json.dumps(index, indent=1))


def _reference(piece: _Stateless, context: int) -> tuple[dict[str, Array], dict[str, Array]]:
    """Random rows at the end of a sequence with random state, and what the interpreter gives."""
    segment, random = piece.segment, np.random.default_rng(0)
    rows, wanted = segment.capacity.rows, segment.capacity.wanted
    end = min(segment.length or rows + 40 * bool(segment.state), context)
    run = range(max(0, end - rows), max(rows, end)) if segment.state else range(rows)
    inputs = sample_step(segment.graph, [(0, run)], wanted, random)
    state = sample_state(segment.graph, inputs, random)

    given = dict(inputs)
    for addressing, (name, _) in piece.addressings.items():
        given |= {f"{name}.{k}": v for k, v in addressing.inputs(inputs, rows).items()}
    for name, (_, own) in piece.reads.items():
        cells = given[f"{own}.cells"]
        given[name] = _pool(state[name])[cells if cells.ndim == 1 else cells[0, :-1]]
    values = evaluate(segment.graph.tensors, segment.graph.leaves(inputs | state))
    return given, {name: values[t] for name, t in (segment.outputs | piece.writes).items()}


def _pool(state: Array) -> Array:
    cells = state.swapaxes(1, 2).reshape(-1, state.shape[1], state.shape[3])
    return np.pad(cells, [(0, SPARE_CELLS), (0, 0), (0, 0)])


def _wiring(planned: Planned, part: Part) -> Mapping[str, object]:
    """For each time that a piece runs, the model's tensor behind each of its names."""
    names, offloads = TensorNames(planned.plan), planned.arrangement.offloads
    (segment,) = planned.arrangement.segments_of(part)
    routine = next(r for r in planned.arrangement.routines if part.regions[0] in r.regions)
    uses = [
        offloads[region].cut
        for region in routine.regions
        if str(offloads[region].fitting(part.shape)) == str(segment)
    ]
    return {
        "rows": part.shape.capacity.rows,
        "length": part.shape.length,
        "uses": [
            {name: names(tensor) for name, tensor in {**cut.inputs, **cut.outputs}.items()}
            | dict(cut.state)
            for cut in uses
        ],
    }
