"""Exports each program of a split model as an ONNX file with static shapes.

Beside each go sample inputs, the interpreter's outputs for them, and a JSON file that says which of
the model's tensors its inputs and outputs stand for.
"""

import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from lmcast.compiler.arrange import Part
from lmcast.compiler.describe import TensorNames
from lmcast.compiler.device_files import write_weights
from lmcast.compiler.planning import Planned
from lmcast.devices.addresses import read_pool
from lmcast.devices.layout import lay_out
from lmcast.devices.onnx import Onnx
from lmcast.devices.onnx.builder import locate
from lmcast.devices.onnx.feeds import Feed
from lmcast.devices.onnx.pools import PoolTranslator
from lmcast.formats import Array
from lmcast.ir.interpreter import evaluate
from lmcast.ir.paged import CacheWrite, StateOp, storage, window_of
from lmcast.ir.rounding import Rounding
from lmcast.ir.samples import real_step, sample_state, sample_step
from lmcast.ir.segment import Segment, is_persistent, name_of
from lmcast.ir.tensor import Tensor
from lmcast.outputs.folder import Draft
from lmcast.progress import Workers

# Protocol Buffers hold 2 GiB at most. Larger weights go in a file beside the graph.
_MAX_INLINE_BYTES = 1 << 30


class _StatelessTranslator(PoolTranslator):
    """A translator that leaves the state to the caller.

    The graph takes the positions that it reads as an input, and gives its new rows as an output.
    """

    def __init__(self, segment: Segment, device: Onnx) -> None:
        super().__init__(segment, device)
        self.reads: dict[str, Feed] = {}  # the feed that locates each input of state
        self.writes: dict[str, Tensor] = {}  # the new rows behind each output of state

    def write(self, tensor: Tensor) -> str:
        if not is_persistent(tensor):
            return super().write(tensor)
        b, x = self.builder, CacheWrite.operands(tensor).x
        self.writes[name := f"{name_of(storage(tensor))}.new"] = x
        b.output(name, b("Identity", self.values[x]), "f4", self.shape(x))
        return self.values[x]

    def gather(self, cache: Tensor, feed: Feed, length: int | str) -> str:
        return self.heads_first(self._state_input(cache, feed, length))

    def history(self, tensor: Tensor) -> list[str]:
        b, (state,), taps = self.builder, StateOp.states(tensor), window_of(tensor)
        assert taps
        earlier = [self._state_input(state, self.feed("history", tensor), taps - 1)] * (taps > 1)
        rows = b("Reshape", b("Concat", *earlier, self.values[state], axis=0), [-1, tensor.width])
        return [b.slice(rows, tap, tap + self.segment.capacity.rows, 0) for tap in range(taps)]

    def _state_input(self, state: Tensor, feed: Feed, length: int | str) -> str:
        self.reads[name := name_of(storage(state))] = feed
        return self.builder.input(name, "f4", [length, state.dim(1), state.dim(3)])


def write_split_programs(
    planned: Planned, parts: Sequence[Part], folder: Draft, workers: Workers
) -> None:
    """Write the ONNX file, the reference values and the JSON file of each program."""
    device, names = planned.lowered.device, TensorNames(planned.plan)
    assert isinstance(device, Onnx)
    for part in workers.track("Writing programs", parts):
        (segment,) = planned.arrangement.segments_of(part)
        translator = _StatelessTranslator(replace(segment, int8_activations=False), device)
        model, layout = translator.model(part.name), lay_out(device, part.regions, ())
        with tempfile.TemporaryDirectory(prefix=".lmcast-", dir=folder.path) as drafts:
            weights = Path(drafts, f"{part.name}.onnx.data")
            write_weights(layout, weights, replace(workers, show=False))
            locate(model, weights.name, {n: e.offset for n, e in layout.entry.tensors.items()})
            if layout.sizes["weights"] <= _MAX_INLINE_BYTES:
                onnx.load_external_data_for_model(model, drafts)
            else:
                weights.replace(folder.file(weights.name))
        folder.file(f"{part.name}.onnx").write_bytes(model.SerializeToString())

        inputs, outputs = _reference(translator, planned.lowered.settings.context, device)
        used_inputs = {value.name: inputs[value.name] for value in model.graph.input}
        for kind, arrays in {"inputs": used_inputs, "outputs": outputs}.items():
            np.savez(folder.file(f"{part.name}.{kind}.npz"), allow_pickle=False, **arrays)
        uses = [
            {key: use[key] for key in (*used_inputs, *outputs)}
            for use in _uses(planned, part, names, used_inputs)
        ]
        folder.file(f"{part.name}.json").write_text(json.dumps(uses, indent=1))


def _reference(
    translator: _StatelessTranslator, context: int, device: Onnx
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return a program's sample inputs, and the interpreter's outputs for them."""
    segment, rows = translator.segment, translator.segment.capacity.rows
    inputs, state = (
        real_step(segment, segment.capacity.wanted) if segment.sample else _random(segment, context)
    )
    given = dict(inputs)
    for feed in translator.feeds.values():
        given |= feed.arrays(inputs, rows)
    for name, feed in translator.reads.items():
        indices = given[feed.indices_name]
        # A convolution's input is the history of its first row. The later rows' is in the step.
        given[name] = _read(state[name], indices if indices.ndim == 1 else indices[0, :-1])
    rounding = Rounding(device.arithmetic, set(segment.ops))
    values = evaluate(segment.graph.tensors, segment.graph.leaves(inputs | state), rounding)
    return given, {name: values[t] for name, t in (segment.outputs | translator.writes).items()}


def _random(segment: Segment, context: int) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return random inputs for the end of a sequence, and the state before them."""
    random, rows = np.random.default_rng(0), segment.capacity.rows
    end = min(segment.length or rows + 40 * bool(segment.state), context)
    run = range(max(0, end - rows), max(rows, end)) if segment.state else range(rows)
    inputs = sample_step(segment.graph, [(0, run)], segment.capacity.wanted, random)
    return inputs, sample_state(segment.graph, inputs, random)


def _read(state: Array, indices: Array) -> Array:
    """Return the state at some pool indices, with zeros for the spare ones."""
    is_spare = indices >= len(state) * state.shape[2]
    return np.where(is_spare[:, None, None], np.float32(0), read_pool(state, indices * ~is_spare))


def _uses(
    planned: Planned, part: Part, names: TensorNames, inputs: Iterable[str]
) -> Iterator[dict[str, str]]:
    """Yield, for each time that a program runs in a step, the tensor behind each of its names."""
    (segment,), offloads = planned.arrangement.segments_of(part), planned.arrangement.offloads
    routine = next(r for r in planned.arrangement.routines if part.regions[0] in r.regions)
    for offload in (offloads[region] for region in routine.regions):
        if str(offload.fitting(part.shape)) == str(segment):
            cut, masks = offload.cut, {name: "mask" for name in inputs if name.endswith(".mask")}
            state = {
                local_name + end: name
                for local_name, name in cut.state.items()
                for end in ("", ".new")
            }
            yield (
                {local_name: names(t) for local_name, t in {**cut.inputs, **cut.outputs}.items()}
                | state
                | masks
            )
