"""Gives a device's segments the values that a real prompt brings about, for `--sample-prompt`."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from lmcast.compiler.arrange import Offload
from lmcast.compiler.planning import Planned
from lmcast.errors import UsageError
from lmcast.formats import I32, Array
from lmcast.ir.entry_points import Entry, InputName
from lmcast.ir.filler import Conditioning, StepFiller
from lmcast.ir.graph import Graph
from lmcast.ir.interpreter import empty_state, evaluate
from lmcast.ir.leaves import BlockTable, Input
from lmcast.ir.memory import shape_of
from lmcast.ir.recurrent import first_slot
from lmcast.ir.segment import Cut, Sample
from lmcast.ir.tensor import Capacity, Rows, Tensor
from lmcast.sources import Checkpoint


def check_sample_prompt(checkpoint: Checkpoint, planned: Planned, prompt: str | None) -> None:
    """Raise UsageError if a sample prompt is given and cannot be used."""
    if prompt is None:
        return
    if not planned.lowered.device:
        raise UsageError("--sample-prompt is for a device's programs; give --device too")
    if planned.others:
        raise UsageError("--sample-prompt does not go with --shards; leave one out")
    if (count := len(_encoded(checkpoint, prompt))) > (chunk := planned.lowered.settings.chunk):
        raise UsageError(
            f"--sample-prompt has {count} tokens and must fit one --chunk, which is {chunk}"
        )


def with_samples(checkpoint: Checkpoint, planned: Planned, prompt: str | None) -> Planned:
    """Return a plan in which each of the step's segments has a sample, if there is a prompt.

    The interpreter runs one step of the prompt, which is repeated to fill the largest program. A
    smaller program gets the rows that end with the prompt's last token.
    """
    if prompt is None:
        return planned
    step, ids = planned.lowered.graphs[Entry.STEP], _encoded(checkpoint, prompt)
    rows, state = planned.lowered.capacities[Entry.STEP][-1].rows, empty_state(step)
    values = evaluate(
        step.tensors, step.leaves(state | _inputs(step, np.resize(ids, rows).tolist()))
    )
    filled = {name: pool[: -(-rows // pool.shape[2])] for name, pool in state.items()}

    def sampled(offload: Offload) -> Offload:
        if offload.cut.ops[0] not in values:  # it is a tower's
            return offload
        kept = {own: filled[name] for own, name in offload.cut.state.items()}
        segments = {
            shape: replace(
                s, sample=Sample(_rows_of(offload.cut, values, s.capacity, len(ids)), kept)
            )
            for shape, s in offload.segments.items()
        }
        return replace(offload, segments=segments)

    offloads = {region: sampled(x) for region, x in planned.arrangement.offloads.items()}
    return replace(planned, arrangement=replace(planned.arrangement, offloads=offloads))


def _encoded(checkpoint: Checkpoint, prompt: str) -> list[int]:
    """Return a prompt's tokens, as a user's message if the model has a chat template."""
    if not (tokenizer := checkpoint.tokenizer):
        raise UsageError(f"{checkpoint.name} has no tokenizer, so it cannot read --sample-prompt")
    if template := tokenizer.template:
        prompt = template.render([{"role": "user", "content": prompt}], takes_parts=True)
    if not (ids := tokenizer.encode(prompt, add_special=not template)):
        raise UsageError("--sample-prompt has no tokens")
    return ids


def _inputs(step: Graph, ids: list[int]) -> dict[str, Array]:
    """Return the inputs of a step that starts a sequence, with every row wanted."""
    inputs, window = dict[str, Array](), None
    for tensor in step.tensors:
        if isinstance(op := tensor.op, Input):
            dtype = np.int32 if tensor.format == I32 else np.float32
            inputs[op.name] = np.zeros(shape_of(tensor, len(ids)), dtype)
        if isinstance(op, BlockTable):
            inputs[op.name][0] = first_slot(op.kind, tensor.width)
            window = op.window if op.kind == "window" else window
    StepFiller(inputs, window).add(ids, 0, 0, 0, False, Conditioning())
    return inputs


def _rows_of(
    cut: Cut, values: Mapping[Tensor, Array], capacity: Capacity, length: int
) -> dict[str, Array]:
    """Return a segment's inputs for as many rows as it takes, up to row `length` if it can."""
    stop, found = max(length, capacity.rows), {}
    for name, tensor in cut.inputs.items():
        found[name] = (
            values[tensor][stop - capacity.of(tensor) : stop] if tensor.rows else values[tensor]
        )
        if name == InputName.WANTED and tensor.rows is Rows.WANTED:  # it counts from the first row
            found[name] = found[name] - np.int32(stop - capacity.rows)
    return found
