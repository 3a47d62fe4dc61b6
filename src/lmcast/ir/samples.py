"""Random but valid inputs for a region, with which to compare a kernel and the interpreter."""

import numpy as np

from lmcast.formats import Array, Paged
from lmcast.ir.graph import Region
from lmcast.ir.leaves import Constant
from lmcast.ir.ops import Adapt, Angles, Choose, Embed, Gather
from lmcast.ir.paged import Attention, reach
from lmcast.ir.tensor import Tensor

# Sequences run at most this far past a window: several blocks and spans, and still quick to
# interpret. They never fill a window that is wider than `_WIDEST`.
_LONGEST = 640
_WIDEST = 2048


def sample_inputs(region: Region, rows: int, random: np.random.Generator) -> dict[Tensor, Array]:
    """A value for each input that is not a constant."""
    values: dict[Tensor, Array] = {}
    if paged := [t for t in region.tensors if any(isinstance(x.format, Paged) for x in t.inputs)]:
        values |= _sequences(paged, rows, random)
    for tensor in region.tensors:
        if isinstance(tensor.op, Gather):
            count = tensor.inputs[0].dim(0) if isinstance(tensor.op, Embed) else rows
            shape = (rows, *map(tensor.inputs[1].dim, range(1, len(tensor.inputs[1].shape))))
            values[tensor.inputs[1]] = random.integers(count, size=shape, dtype=np.int32)
            values[tensor.inputs[1]][-1] = count - 1
        elif isinstance(tensor.op, Choose):
            count = len(tensor.inputs) - 1
            values[tensor.inputs[0]] = random.integers(count, size=rows, dtype=np.int32)
        elif isinstance(tensor.op, Adapt):
            values[tensor.inputs[2]] = random.integers(
                tensor.op.count + 1, size=rows, dtype=np.int32
            )
        elif isinstance(tensor.op, Angles) and tensor.inputs[0] not in values:
            values[tensor.inputs[0]] = random.integers(1 << 17, size=rows, dtype=np.int32)
    for x in region.inputs:
        if x not in values and not isinstance(x.op, Constant):
            drawn = 2 * random.standard_normal((rows, x.width), np.float32)
            values[x] = x.format.round(drawn).reshape(rows, *map(x.dim, range(1, len(x.shape))))
    return values


def _sequences(paged: list[Tensor], rows: int, random: np.random.Generator) -> dict[Tensor, Array]:
    """Runs of rows from a few sequences, on shuffled blocks. Cells that no row reads hold NaN."""
    caches = dict.fromkeys(x for t in paged for x in t.inputs if isinstance(x.format, Paged))
    *_, positions, slots, tables = paged[0].inputs
    cells, back = next(iter(caches)).dim(2), reach(paged[0])
    capacity = tables.width * cells
    if back is None or back > min(capacity, _WIDEST):
        back = longest = most_rows = min(capacity, _LONGEST)
    else:
        longest, most_rows = back + _LONGEST, capacity - back + 1
    blocks = min(tables.width, -(-longest // cells))

    runs: list[range] = []
    while left := rows - sum(map(len, runs)):
        count = min(left, most_rows, int(random.integers(1, rows + 1)))
        # One run in four opens its sequence.
        start = int(random.integers(longest - count + 1)) if random.integers(4) else 0
        runs.append(range(start, start + count))
    table = np.full((len(runs), tables.width), np.iinfo(np.int32).max, np.int32)
    shuffled = random.permutation(len(runs) * blocks).reshape(len(runs), blocks)
    used = np.zeros((shuffled.size, cells), bool)
    for slot, run in enumerate(runs):
        count = min(blocks, -(-run.stop // cells))
        table[slot, :count] = shuffled[slot, :count]
        entry, cell = np.divmod(np.arange(max(0, run.start + 1 - back), run.stop), cells)
        used[shuffled[slot, entry % blocks], cell] = True

    values = {
        positions: np.concatenate(runs, dtype=np.int32),
        slots: np.repeat(np.arange(len(runs), dtype=np.int32), [len(run) for run in runs]),
        tables: table,
    }
    if isinstance(paged[0].op, Attention):
        for firsts in paged[0].inputs[3:-3]:  # some rows see nothing
            skipped = random.integers(-back // 4, back, size=rows, dtype=np.int32)
            values[firsts] = np.maximum(0, values[positions] + 1 - np.maximum(0, skipped))
    for cache in caches:
        values[cache] = np.full((len(used), *map(cache.dim, (1, 2, 3))), np.nan, np.float32)
        drawn = random.standard_normal((used.sum(), cache.dim(1), cache.dim(3)), np.float32)
        values[cache].swapaxes(1, 2)[used] = cache.format.round(drawn)
    return values
