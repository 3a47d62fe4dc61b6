"""Lays out a bundle's state and scratch for the context, KV pool and batch chosen at load time.

The kernels do not depend on those sizes. Each block table is compiled wide enough for the longest
context, which costs four bytes for each block, and a shorter context uses only its first entries.
"""

from collections.abc import Mapping
from typing import NamedTuple

from lmcast.bundle.manifest import KernelLaunch, Manifest, ProgramEntry, StateEntry, TensorEntry

# A cache line, so that threads which write different tensors never share one.
ALIGNMENT = 64

# The resume points that have room of their own: a system prompt's, and one conversation's. Others
# use the room of idle slots.
_SPARE_POINTS = 2


class Sizes(NamedTuple):
    """The sizes that decide how much state a loaded model has."""

    context: int  # the positions in the longest sequence
    kv_tokens: int  # the positions in the pool of pages, over all sequences
    batch: int  # the sequences that can run at once
    resume_points: bool = False  # whether there is room for them beside a full batch


class StateShape(NamedTuple):
    """What decides the number of blocks of one kind of state, apart from the `Sizes`."""

    kind: str
    block_size: int
    window: int | None
    table_width: int

    @classmethod
    def of(cls, manifest: Manifest, state: StateEntry) -> "StateShape":
        width = manifest.tensors[state.table].shape[1]
        return cls(state.kind, state.block_size, state.window, width)

    def is_pooled(self, context: int) -> bool:
        """Return whether all sequences share its blocks as pages, in place of each having a ring.

        A sliding window that is no shorter than the context never slides, so it gets pages too.
        """
        return self.kind == "pages" or (self.kind == "window" and context <= (self.window or 0))

    @property
    def least_positions(self) -> int:
        """The positions that a sequence needs, however short the context is."""
        by_kind = {"images": self.table_width * self.block_size, "convolution": self.window or 0}
        return by_kind.get(self.kind, 0)

    @property
    def most_blocks(self) -> int:
        """The blocks that a sequence needs, however long the context is."""
        return 1 if self.kind == "recurrent" else self.table_width

    def table_entries(self, context: int) -> int:
        """Return how much of its row of the table a sequence uses."""
        return self.table_width if self.kind == "recurrent" else self.slot_blocks(context)

    def point_blocks(self, sizes: Sizes) -> int:
        """Return the number of blocks that are there for resume points alone."""
        if not sizes.resume_points or self.is_pooled(sizes.context):
            return 0
        if self.kind == "recurrent":  # a step may read one block and write another, in every slot
            return sizes.batch + _SPARE_POINTS
        return _SPARE_POINTS * -(-((self.window or 1) - 1) // self.block_size)

    def slot_blocks(self, context: int) -> int:
        """Return the most blocks that one sequence holds, if it has no resume point."""
        positions = max(context, self.least_positions)
        return min(self.most_blocks, -(-positions // self.block_size))

    def blocks(self, sizes: Sizes) -> int:
        """Return the number of its blocks, over all sequences."""
        if self.is_pooled(sizes.context):
            return -(-sizes.kv_tokens // self.block_size)
        return sizes.batch * self.slot_blocks(sizes.context) + self.point_blocks(sizes)


def aligned(size: int) -> int:
    """Round a number of bytes up to whole cache lines."""
    return size + -size % ALIGNMENT


def state_tensors(manifest: Manifest) -> dict[str, StateEntry]:
    """Return the kind of each state tensor on the CPU, in the order of the library's offsets."""
    return _state_among(manifest, manifest.tensors)


def resized(manifest: Manifest, sizes: Sizes) -> Manifest:
    """Return the manifest that a compile for other sizes would give, but for its programs' rows."""
    blocks = {state.table: StateShape.of(manifest, state).blocks(sizes) for state in manifest.state}

    def laid_out(old: Mapping[str, TensorEntry]) -> tuple[dict[str, TensorEntry], int]:
        tensors, end = dict(old), 0
        for name, state in _state_among(manifest, old).items():
            tensor, count = old[name], blocks[state.table]
            size = tensor.size // state.blocks * count
            tensors[name] = tensor.changed(offset=end, size=size, shape=[count, *tensor.shape[1:]])
            end += aligned(size)
        return tensors, end

    if device := manifest.device:
        tensors, end = laid_out(device.tensors)
        device = device.changed(tensors=tensors, buffers=device.buffers | {"state": end})
    tensors, end = laid_out(manifest.tensors)
    programs = [_with_partials(manifest, program, sizes.context) for program in manifest.programs]
    return manifest.changed(
        settings=manifest.settings.changed(**sizes._asdict()),
        state=[state.changed(blocks=blocks[state.table]) for state in manifest.state],
        tensors=tensors,
        programs=programs,
        device=device,
        buffers=manifest.buffers | {"state": end, "scratch": max(p.scratch for p in programs)},
    )


def _state_among(manifest: Manifest, tensors: Mapping[str, TensorEntry]) -> dict[str, StateEntry]:
    """Return the kind of each of these tensors that is state, in the order of their offsets."""
    kinds = {name: state for state in manifest.state for name in state.tensors if name in tensors}
    return {name: kinds[name] for name in sorted(kinds, key=lambda name: tensors[name].offset)}


def _with_partials(manifest: Manifest, program: ProgramEntry, context: int) -> ProgramEntry:
    """Return a program with room for attention's partial results, which end its scratch."""
    changed = {
        launch.arguments[-1]: program.tensors[launch.arguments[-1]].changed(size=size, shape=[size])
        for launch in manifest.launches[program.launches]
        if isinstance(launch, KernelLaunch) and launch.partials
        if (size := launch.partials.size(program.rows, context))
    }
    ends = (aligned(tensor.offset + tensor.size) for tensor in changed.values())
    scratch = max(ends, default=program.scratch)
    return program.changed(scratch=scratch, tensors=program.tensors | changed)
