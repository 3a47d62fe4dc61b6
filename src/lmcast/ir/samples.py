"""Random but valid inputs for a region, with which to compare a kernel and the interpreter."""

import numpy as np

from lmcast.formats import Array, Plain
from lmcast.ir.graph import Region
from lmcast.ir.leaves import Constant
from lmcast.ir.ops import Angles, Attention, CacheWrite, Embed, Gather
from lmcast.ir.tensor import Tensor

# Sequences reach at most this far: several blocks and spans, and still quick to interpret.
_LONGEST = 640


def sample_inputs(region: Region, rows: int, random: np.random.Generator) -> dict[Tensor, Array]:
    """A value for each input that is not a constant."""
    values: dict[Tensor, Array] = {}
    paged = [tensor for tensor in region.tensors if isinstance(tensor.op, Attention | CacheWrite)]
    if paged:
        values |= _sequences(paged, rows, random)
    for tensor in region.tensors:
        if isinstance(tensor.op, Gather):
            count = tensor.inputs[0].dim(0) if isinstance(tensor.op, Embed) else rows
            values[tensor.inputs[1]] = random.integers(count, size=rows, dtype=np.int32)
            values[tensor.inputs[1]][-1] = count - 1
        elif isinstance(tensor.op, Angles) and tensor.inputs[0] not in values:
            values[tensor.inputs[0]] = random.integers(1 << 17, size=rows, dtype=np.int32)
    for x in region.inputs:
        if x not in values and not isinstance(x.op, Constant):
            drawn = 2 * random.standard_normal((rows, x.width), np.float32)
            values[x] = x.format.round(drawn).reshape(rows, *map(x.dim, range(1, len(x.shape))))
    return values


def _sequences(paged: list[Tensor], rows: int, random: np.random.Generator) -> dict[Tensor, Array]:
    """Runs of rows from a few sequences, on shuffled blocks. Unused cache cells hold NaN."""
    caches = {}  # whether each is transposed
    for tensor in paged:
        if isinstance(tensor.op, CacheWrite):
            caches[tensor.inputs[0]] = tensor.op.transposed
        else:
            caches |= {tensor.inputs[1]: True, tensor.inputs[2]: False}
    cells = next(cache.dim(3 if transposed else 2) for cache, transposed in caches.items())
    *_, positions, slots, tables = paged[0].inputs
    blocks = min(tables.width, -(-_LONGEST // cells))

    runs: list[range] = []
    while left := rows - sum(map(len, runs)):
        count = min(left, blocks * cells, int(random.integers(1, rows + 1)))
        start = int(random.integers(blocks * cells - count + 1))
        runs.append(range(start, start + count))
    table = np.full((len(runs), tables.width), np.iinfo(np.int32).max, np.int32)
    shuffled = random.permutation(len(runs) * blocks).reshape(len(runs), blocks)
    used = np.zeros((shuffled.size, cells), bool)
    for slot, run in enumerate(runs):
        count = -(-run.stop // cells)
        table[slot, :count] = shuffled[slot, :count]
        used[shuffled[slot]] = (np.arange(blocks * cells) < run.stop).reshape(blocks, cells)

    values = {
        positions: np.concatenate(runs, dtype=np.int32),
        slots: np.repeat(np.arange(len(runs), dtype=np.int32), [len(run) for run in runs]),
        tables: table,
    }
    for cache, transposed in caches.items():
        assert isinstance(cache.format, Plain)
        drawn = random.standard_normal((len(used), *map(cache.dim, (1, 2, 3))), np.float32)
        mask = used[:, None, None, :] if transposed else used[:, None, :, None]
        values[cache] = cache.format.encode(np.where(mask, drawn, np.float32("nan")))
    return values
