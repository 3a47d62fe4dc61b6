"""Fits a model into `--memory` by sizing its KV pool, or says which options would fit."""

import math
import warnings
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

from lmcast.bundle.advice import Changes, DoesNotFit, Remedy
from lmcast.bundle.sizes import StateShape, aligned
from lmcast.compiler.dividing import division
from lmcast.compiler.lowering import UNTUNED, Tuning
from lmcast.compiler.options import Options
from lmcast.compiler.planning import Planned, plan_model
from lmcast.ir.entry_points import Entry
from lmcast.ir.leaves import BlockTable
from lmcast.ir.memory import size_of
from lmcast.ir.paged import BLOCK_SIZE, table_of, writes_state
from lmcast.sources import Checkpoint
from lmcast.units import in_units

# A refusal suggests no shorter context than this, since it would be of little use.
_SHORTEST_CONTEXT = 256


def plan_within_memory(
    checkpoint: Checkpoint, options: Options, tuning: Tuning = UNTUNED
) -> Planned:
    """Plan a model, and raise DoesNotFit if it cannot fit `--memory`.

    Unless `--kv-tokens` is given, the KV pool shrinks to the memory that the rest leaves. If that
    is not enough, the room for resume points goes. What does not fit a GPU stays on the CPU.
    """
    if not options.is_divided:
        options = options.divided(division(checkpoint, options, tuning))
    if options.memory is None:
        return plan_model(checkpoint, options, tuning)
    for tried in (options, options.without_resume_points()):
        planned = plan_model(checkpoint, tried, tuning)
        if fitted := _with_smaller_pool(checkpoint, tried, tuning, planned):
            return fitted
    with warnings.catch_warnings(action="ignore"):
        raise _refusal(checkpoint, tried, planned, options.memory)


def _with_smaller_pool(
    checkpoint: Checkpoint, options: Options, tuning: Tuning, planned: Planned
) -> Planned | None:
    """Return the plan with the largest KV pool that fits `--memory`, or None if none does."""
    assert options.memory is not None
    if planned.total <= options.memory:
        return planned
    fitted, context = planned, planned.lowered.settings.context
    while options.kv_tokens is None and (block := _block_bytes(fitted.largest)):
        excess = math.ceil((fitted.total - options.memory) / block) * BLOCK_SIZE
        if (tokens := fitted.lowered.settings.kv_tokens - excess) < context:
            break
        fitted = plan_model(checkpoint, options.model_copy(update={"kv_tokens": tokens}), tuning)
        if fitted.total <= options.memory:  # otherwise alignment ate part of the saving
            # The loader fits the pool to --memory again, so it must not take this one as given.
            given = planned.lowered.settings.load_limits
            settings = fitted.lowered.settings.changed(load_limits=given)
            return replace(fitted, lowered=replace(fitted.lowered, settings=settings))
    return None


def _block_bytes(planned: Planned) -> float:
    """Return the most bytes that one block of the KV pool takes, over all layers."""
    writes = filter(writes_state, planned.plan.graphs[Entry.STEP].tensors)
    tables = ((write, table_of(write).op) for write in writes)
    pages = [
        (write, t)
        for write, t in tables
        if isinstance(t, BlockTable)
        if StateShape(t.kind, t.block_size, t.window, 0).is_pooled(planned.lowered.settings.context)
    ]
    return sum(aligned(size_of(w) // w.dim(0)) * min(1, w.dim(0) / t.blocks) for w, t in pages)


def _refusal(checkpoint: Checkpoint, options: Options, planned: Planned, memory: int) -> DoesNotFit:
    """Return the error for a model that does not fit, with options under which it would."""
    context = planned.lowered.settings.context

    @cache
    def least(changes: Changes) -> Planned:
        """Plan the model with some options changed, and a KV pool for just one sequence."""
        changed = options.model_copy(update={"context": context, **dict(changes)})
        return plan_model(checkpoint, changed.model_copy(update={"kv_tokens": changed.context}))

    def shortened(changes: Changes) -> Iterator[Changes]:
        """Yield the changes together with each shorter context that is a power of two."""
        length = 1 << (context - 1).bit_length()
        while (length := length // 2) >= _SHORTEST_CONTEXT:
            yield (*changes, ("context", length))

    def first_fit(ways: list[Changes]) -> list[Changes]:
        """Return the first of `ways` that fits, as a list of one or none.

        It bisects, so each way must need less memory than the one before.
        """
        return ways[bisect_left(ways, True, key=lambda way: least(way).total <= memory) :][:1]

    def without_needless(changes: Changes) -> Changes:
        """Return changes that fit, less each one that they would also fit without."""
        for change in reversed(changes):
            fewer = tuple(other for other in changes if other != change)
            changes = fewer if least(fewer).total <= memory else changes
        return changes

    needed = planned if options.kv_tokens else least(())
    sizes = needed.largest.sizes
    reason = (
        f"the model does not fit --memory {in_units(memory)}: it needs {in_units(needed.total)}, "
        f"with {in_units(sizes['weights'])} of weights and {in_units(sizes['state'])} of KV cache"
    )
    if least(()).total <= memory:
        return DoesNotFit(f"{reason}. It would fit without --kv-tokens")

    savings = tuple(_savings(planned).items())
    growing = [savings[:count] for count in range(len(savings) + 1)]
    ways = list(map(without_needless, first_fit(growing)))
    ways += [(saving,) for saving in savings if least((saving,)).total <= memory]
    ways += first_fit(list(shortened(())))
    last_resorts = [savings, *shortened(savings)]
    if not (ways := ways or list(map(without_needless, first_fit(last_resorts)))):
        smallest = Remedy(last_resorts[-1], least(last_resorts[-1]).total)
        return DoesNotFit(
            f"{reason}. No options fit: even with {smallest.flags or 'these options'} it needs "
            f"{in_units(smallest.total)}"
        )
    remedies = tuple(Remedy(way, least(way).total) for way in dict.fromkeys(ways))
    return DoesNotFit(reason, remedies, "no --kv-tokens, and " if options.kv_tokens else "")


def _savings(planned: Planned) -> Mapping[str, object]:
    """Return the options that would save memory, starting with the most harmless."""
    settings = planned.lowered.settings
    smallest = {
        "batch": 1,
        "chunk": min(settings.chunk, 32),
        "kv": "int8",
        "quant": "int4",
        "group": 128,
    }
    if planned.lowered.images:
        smallest["images"] = int(planned.lowered.images.attention == "cross")
    return {name: value for name, value in smallest.items() if getattr(settings, name) != value}
