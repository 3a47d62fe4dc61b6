"""Chooses the context, the KV pool and the batch with which a bundle is loaded.

A value that is given at load time wins, and then one that was given at compile time. The rest is as
large as fits: the model's own context, and a pool that holds a whole batch of such sequences.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import cache

from lmcast.bundle.advice import DoesNotFit, Remedy
from lmcast.bundle.manifest import DeviceEntry, LoadLimits, Manifest
from lmcast.bundle.sizes import Sizes, StateShape, aligned, resized
from lmcast.errors import UsageError
from lmcast.formats import I8, Paged
from lmcast.units import in_units, read_count, read_size

# The pool, and a context that is cut to fit, are whole blocks of the KV cache.
_STEP = 32

# A context is not cut below this to fit the free memory, since it would be of little use. The
# weights stay mapped instead.
_LEAST_CONTEXT = 1024

# What is left of the free memory: these bytes for the tokenizer, the server and requests, and this
# share for other programs.
_RESERVED_BYTES, _RESERVED_SHARE = 256 << 20, 0.05

# The context is cut for resume points only if they take at most this share of the state's room.
_POINTS_SHARE = 0.25

# The most tokens in a pool. A block's number must fit 32 bits.
MOST_KV_TOKENS = (1 << 35) - 1


@dataclass(frozen=True)
class SizeOptions:
    """The sizes that a user asks for at load time. None means that one was not given."""

    context: int | None = None  # 0 stands for the model's own
    kv_tokens: int | None = None
    memory: int | None = None  # in bytes, for the weights and all the other buffers
    batch: int | None = None

    @classmethod
    def read(cls, options: Mapping[str, object]) -> "SizeOptions":
        """Take the sizes from among some options. Raise UsageError if one is malformed."""
        values = {}
        for name in (name for name in SIZE_OPTIONS if options.get(name) is not None):
            try:
                values[name] = (read_size if name == "memory" else read_count)(options[name])
                if name != "context" and not values[name]:
                    raise ValueError("expected more than 0")
                if name == "kv_tokens" and values[name] > MOST_KV_TOKENS:
                    raise ValueError(f"expected at most {MOST_KV_TOKENS}")
            except ValueError as cause:
                raise UsageError(f"bad option: {name} is {options[name]!r} ({cause})") from cause
        return cls(**values)


SIZE_OPTIONS = tuple(field.name for field in fields(SizeOptions))
NO_SIZES = SizeOptions()


@dataclass(frozen=True)
class DeviceRoom:
    """The memory that a device offers, in bytes."""

    total: int
    largest: int | None = None  # for one tensor of state
    is_shared: bool = True  # whether it may be a part of the host's memory

    def holds(self, device: DeviceEntry) -> bool:
        largest = max((tensor.size for tensor in device.tensors_in("state").values()), default=0)
        return sum(device.buffers.values()) <= self.total and largest <= (self.largest or largest)


@dataclass(frozen=True)
class Fitted:
    """A manifest at its chosen sizes, with what the user should be told about the choice."""

    manifest: Manifest
    maps_weights: bool = False  # whether the weights must stay mapped, since they do not fit
    notes: tuple[str, ...] = ()


def usable(free: int) -> float:
    """Return how many of the free bytes the models may take."""
    return free * (1 - _RESERVED_SHARE) - _RESERVED_BYTES


def fit(
    manifest: Manifest,
    asked: SizeOptions,
    free: int | None,
    name: str,
    device_room: DeviceRoom | None = None,
) -> Fitted:
    """Choose a bundle's sizes, given the bytes of memory that are `free`, or None for no limit.

    A device's buffers count against `device_room`, and against that memory too if it shares it.
    Raises UsageError, with the bundle's `name`, if it cannot have the sizes that are asked for.
    """
    room = math.inf if free is None else usable(free)
    if limits := manifest.settings.load_limits:
        return _Fitting(manifest, limits, asked, name, device_room).within(room, free or 0)
    _require_compiled_sizes(manifest, asked, name)
    maps_weights = manifest.buffers["weights"] > max(0, room)
    return Fitted(manifest, maps_weights)


class _Fitting:
    """The search for the sizes of one bundle, with the given values already checked."""

    def __init__(
        self,
        manifest: Manifest,
        limits: LoadLimits,
        asked: SizeOptions,
        name: str,
        device_room: DeviceRoom | None,
    ) -> None:
        self._name, self._weights, self._device_room = name, manifest.sizes["weights"], device_room
        self._is_apart = bool(device_room and not device_room.is_shared)
        self._device_weights = manifest.sizes["weights"] - manifest.buffers["weights"]
        self._shapes = [StateShape.of(manifest, state) for state in manifest.state]
        self._resized = cache(lambda sizes: resized(manifest, sizes))
        self._batch, self._has_points = asked.batch or manifest.settings.batch, False
        if self._batch > manifest.settings.batch:
            raise UsageError(
                f"{name} was compiled for a batch of at most {manifest.settings.batch}; "
                f"compile it with --batch {self._batch}"
            )

        # A value from the compile gives way to one from now that it conflicts with.
        context = limits.own_context if asked.context == 0 else asked.context
        self._memory = asked.memory or (None if asked.kv_tokens else limits.memory)
        self._must_fit = bool(asked.memory or (self._memory and not context))
        self._kv_tokens = asked.kv_tokens or (None if asked.memory else limits.kv_tokens)
        self._is_context_given = bool(context or (limits.context and not asked.memory))
        self._context = context or limits.context or limits.own_context
        if self._context > limits.longest_context:
            raise UsageError(
                f"{name} takes a context of at most {limits.longest_context} tokens; "
                f"to go past the model's own, compile it with --context {self._context}"
            )
        if self._kv_tokens and self._kv_tokens < self._context and self._has_pool(self._context):
            if context and asked.kv_tokens:
                raise UsageError(
                    f"--kv-tokens {asked.kv_tokens} cannot hold one sequence of --context "
                    f"{context}; raise the first, or lower the second"
                )
            self._context = self._kv_tokens = context or self._kv_tokens

    def within(self, room: float, free: int) -> Fitted:
        """Return the largest sizes that fit `--memory` or, without it, `room` bytes."""
        least = self._context if self._is_context_given else min(self._context, _LEAST_CONTEXT)
        shortest = min(self._context, _LEAST_CONTEXT)
        maps_weights = self._host_bytes(shortest, shortest) > room
        if maps_weights:  # the page cache then gets at least half of the room, for the weights
            room = self._weights - self._device_weights * self._is_apart + room / 2
        budget = self._memory or room
        if self._memory and self._must_fit and self._bytes(least, self._least_pool(least)) > budget:
            raise self._refusal(least, self._memory)

        notes, within = [], "--memory" if self._memory else "the memory that is free"
        limit = f"{within}, {in_units(self._memory or free)}"
        if lacking := self._choose_points(least, budget):
            if self._counted(self._context, self._least_pool(self._context)) + lacking <= budget:
                limit = "the device's memory"
            notes.append(
                f"resume points would take {in_units(lacking)}, too much of {limit}, so a chat's "
                "turn may compute its earlier turns again; lower --batch or --context"
            )
        context = _largest(
            least, self._context, lambda n: self._fits(n, self._least_pool(n), budget)
        )
        whole = self._batch * (context + -context % _STEP)
        kv_tokens = self._kv_tokens if self._has_pool(context) else whole
        kv_tokens = kv_tokens or _largest(context, whole, lambda n: self._fits(context, n, budget))

        if context < self._context:
            if self._counted(self._context, self._least_pool(self._context)) <= budget:
                limit = "the device's memory"
            notes.append(
                f"the context is {context} tokens, not {self._context}, so that the KV cache fits "
                f"{limit}; give --context or --memory to choose"
            )
        elif self._counted(context, kv_tokens) > budget and (self._memory or not maps_weights):
            notes.append(
                f"with a full KV cache the model needs {in_units(self._bytes(context, kv_tokens))}"
                f", which may not fit {limit}; lower --context or --kv-tokens, or give --kv int8"
            )
        return Fitted(self._at(context, kv_tokens), maps_weights, tuple(notes))

    def _choose_points(self, least: int, budget: float) -> int:
        """Decide whether resume points get room. Return their bytes if they do not, and else 0."""
        pool = self._least_pool(self._context)
        without, self._has_points = self._bytes(self._context, pool), True
        size = self._bytes(self._context, pool) - without
        spare = budget - self._weights
        if self._device_room and self._is_apart and not self._memory:
            spare = self._device_room.total - self._device_weights
        is_cheap = size <= spare * _POINTS_SHARE
        context = least if is_cheap else self._context
        self._has_points = not size or self._fits(context, self._least_pool(context), budget)
        return 0 if self._has_points else size

    def _at(self, context: int, kv_tokens: int) -> Manifest:
        return self._resized(Sizes(context, kv_tokens, self._batch, self._has_points))

    def _has_pool(self, context: int) -> bool:
        return any(shape.is_pooled(context) for shape in self._shapes)

    def _least_pool(self, context: int) -> int:
        return self._kv_tokens or context

    def _fits(self, context: int, kv_tokens: int, budget: float) -> bool:
        device = self._at(context, kv_tokens).device
        if device and self._device_room and not self._device_room.holds(device):
            return False
        return self._counted(context, kv_tokens) <= budget

    def _counted(self, context: int, kv_tokens: int) -> int:
        """Return the bytes that count against the budget. `--memory` is for the device's too."""
        return (self._bytes if self._memory else self._host_bytes)(context, kv_tokens)

    def _host_bytes(self, context: int, kv_tokens: int) -> int:
        manifest = self._at(context, kv_tokens)
        return sum((manifest.buffers if self._is_apart else manifest.sizes).values())

    def _bytes(self, context: int, kv_tokens: int) -> int:
        return sum(self._at(context, kv_tokens).sizes.values())

    def _refusal(self, context: int, memory: int) -> DoesNotFit:
        """Return the error for sizes that do not fit `--memory`, with options that would."""
        needed = in_units(self._bytes(context, self._least_pool(context)))
        reason = (
            f"{self._name} does not fit --memory {in_units(memory)}: it needs {needed} for a "
            f"context of {context}, with {in_units(self._weights)} of weights"
        )
        if self._kv_tokens and self._bytes(context, context) <= memory:
            return DoesNotFit(f"{reason}. It would fit without --kv-tokens")
        usual, alone = (self._resized(Sizes(context, context, n)) for n in (self._batch, 1))
        ways = [
            Remedy((("batch", 1),), sum(alone.sizes.values())),
            Remedy((("kv", "int8"),), _bytes_with_int8_cache(usual)),
            Remedy((("batch", 1), ("kv", "int8")), _bytes_with_int8_cache(alone)),
        ]
        longest = _largest(min(context, _STEP), context, lambda n: self._bytes(n, n) <= memory)
        shorter = Remedy((("context", longest),), self._bytes(longest, longest))
        first = [way for way in ways if way.total <= memory][:1]
        return DoesNotFit(reason, (*first, shorter) if shorter.total <= memory else tuple(first))


def _bytes_with_int8_cache(manifest: Manifest) -> int:
    """Return the bytes that a bundle would need if it were built again with `--kv int8`."""
    total = sum(manifest.sizes.values())
    kinds = (state for state in manifest.state if state.kind not in ("convolution", "recurrent"))
    caches = {name for state in kinds for name in state.tensors}
    for name, tensor in manifest.all_tensors:
        if name in caches:
            blocks, heads, block_size, head_size = tensor.shape
            smaller = blocks * heads * Paged(I8).tile_bytes(block_size, head_size)
            total += aligned(smaller) - aligned(tensor.size)
    return total


def _largest(least: int, most: int, fits: Callable[[int], bool]) -> int:
    """Return `most` if it fits, or else the largest multiple of `_STEP` that does, or `least`."""
    if least == most or fits(most):
        return most
    candidates = range(least + -least % _STEP, most, _STEP)
    count = bisect_right(candidates, False, key=lambda n: not fits(n))
    return candidates[count - 1] if count else least


def _require_compiled_sizes(manifest: Manifest, asked: SizeOptions, name: str) -> None:
    """Raise UsageError if a bundle whose sizes are fixed is asked for others."""
    settings = manifest.settings
    reasons = {
        "it has shards": manifest.shard,
        f"it runs on the device {settings.device}": manifest.device,
        "it is split into static programs": settings.split,
        f"it is from {manifest.producer}": True,
    }
    reason = next(text for text, holds in reasons.items() if holds)
    for option in ("context", "kv_tokens", "batch"):
        if (value := getattr(asked, option)) not in (None, compiled := getattr(settings, option)):
            raise UsageError(
                f"{name} was compiled with {option} {compiled}, and keeps its sizes because "
                f"{reason}; for {value}, compile it again"
            )
    if asked.memory and (total := sum(manifest.largest_sizes.values())) > asked.memory:
        raise DoesNotFit(
            f"{name} needs {in_units(total)}, which is more than {in_units(asked.memory)}, and "
            f"keeps its sizes because {reason}; compile it again with --memory"
        )
