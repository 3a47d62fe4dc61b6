"""`Runner`, the loaded bundle on which `Model`, the server and the command line are built."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from lmcast.bundle.configs import own_sampling
from lmcast.bundle.fitting import NO_SIZES, DeviceRoom, SizeOptions, fit
from lmcast.bundle.manifest import DeviceEntry, Manifest, state_identity
from lmcast.bundle.read import Bundle, open_bundle
from lmcast.errors import Unsuited, UsageError
from lmcast.formats import Array
from lmcast.ir.entry_points import Entry, OutputName
from lmcast.native import host
from lmcast.native.session import choose_code
from lmcast.runtime import pooling
from lmcast.runtime.decoding import Decoder
from lmcast.runtime.draft_head import HeadDrafter
from lmcast.runtime.engine import Drafter, Engine, Request
from lmcast.runtime.executors.opening import Opening, open_executor
from lmcast.runtime.profile import Profile, ProfiledEngine
from lmcast.runtime.prompts import EncodedPrompt, Prompt, Prompts, require_task
from lmcast.runtime.requests import Generation, Piece, Scoring
from lmcast.runtime.sampling import Sampling
from lmcast.runtime.speculation import Budgeted, DraftModel, PromptLookup
from lmcast.runtime.texts import EncodedText
from lmcast.trace import NO_TRACE
from lmcast.units import in_units

if TYPE_CHECKING:
    from lmcast.runtime.grammars import Constraint, Grammars

MOST_THREADS = 1024

OnWait: TypeAlias = Callable[[Generation], None]

# Decoding from memory-mapped weights is slower. By this step it has lost about as much time as it
# takes to copy them into memory.
_UNMAP_AT_STEP = 64


@dataclass(frozen=True)
class Loading:
    """The options that are chosen when a bundle is loaded. None means the default."""

    threads: int | None = None
    image_max_tokens: int | None = None
    cache_tokens: int | None = None  # by default, one context
    lookup: bool | None = False  # None uses it on the CPU, for as long as it saves time
    draft: Path | None = None
    map_weights: bool = False  # for this and the next two, see `Opening`
    device: str | None = None
    target: str | None = None
    profile: bool = False
    sizes: SizeOptions = NO_SIZES
    mmap: bool = False  # whether the weights stay mapped, so that processes share one copy
    mtp: bool = False  # whether the model's own head for multi-token prediction drafts
    for_strangers: bool = False  # whether a request's grammar is first tried in a child process

    def __post_init__(self) -> None:
        def require(name: str, least: int, most: int | None = None) -> None:
            value = getattr(self, name)
            if value is not None and not (
                isinstance(value, int) and least <= value <= (most or value)
            ):
                limits = f"from {least} to {most}" if most else f"{least} or more"
                raise UsageError(f"{name} must be {limits}, not {value!r}")

        require("threads", 1, MOST_THREADS)
        require("image_max_tokens", 1)
        require("cache_tokens", 0)
        if sum(map(bool, (self.lookup, self.draft, self.mtp))) > 1:
            raise UsageError("speculate by only one of prompt lookup, a draft model and --mtp")


DEFAULT_LOADING = Loading()


def _no_draft_head(manifest: Manifest) -> UsageError:
    """Return the error for `--mtp` on a bundle that has no draft head."""
    if not manifest.runs_alone or manifest.settings.split:
        return UsageError("--mtp does not go with --device, --shards or --split; leave one out")
    return UsageError(
        f"{manifest.source.name} has no head for multi-token prediction, or one of that head's "
        "tensors is missing or has a wrong shape; leave --mtp out"
    )


def device_room(bundle: Bundle, spec: str | None) -> DeviceRoom | None:
    """Return what a bundle's device offers, if the bundle's sizes can depend on that."""
    if not ((entry := bundle.manifest.device) and bundle.manifest.settings.load_limits):
        return None
    from lmcast.devices.registry import device_errors, find_device  # it imports the IR

    with device_errors(entry.name, "find its hardware"):
        device = find_device(spec or entry.spec)
        total, largest = device.memory(), device.largest_tensor()
        return None if total is None else DeviceRoom(total, largest, device.shares_memory())


def _require_room(device: DeviceEntry | None, room: DeviceRoom | None) -> None:
    """Raise Unsuited if a device's buffers do not fit it, even at the least sizes."""
    if device and room and (needed := sum(device.buffers.values())) > room.total:
        from lmcast.devices.registry import out_of_memory

        detail = f"it needs {in_units(needed)}, and has {in_units(room.total)}"
        raise out_of_memory(device.name, detail, Unsuited)


class Runner:
    """A loaded bundle. It encodes prompts, turns them into requests, and steps the engine.

    `part(name)` times a block for the profile, and does nothing if there is no profile.
    """

    def __init__(self, folder: Path, loading: Loading = DEFAULT_LOADING) -> None:
        self.profile = Profile() if loading.profile else None
        self.part: Callable[[str], AbstractContextManager[object]] = (
            self.profile.part if self.profile else contextlib.nullcontext
        )
        with self.part("load"):
            self._load(folder, loading)

    def _load(self, folder: Path, loading: Loading) -> None:
        bundle, free = open_bundle(folder), host.free_memory()
        if loading.mtp and Entry.DRAFT not in bundle.manifest.entry_points:
            raise _no_draft_head(bundle.manifest)
        if bundle.manifest.settings.load_limits:
            choose_code(bundle, loading.target)  # the library vouches for the limits
        if loading.draft:  # the two models divide the memory in proportion to their sizes
            own, other = (
                sum(b.manifest.buffers.values()) for b in (bundle, open_bundle(loading.draft))
            )
            free = free * own // (own + other)
        room = device_room(bundle, loading.device)
        fitted = fit(bundle.manifest, loading.sizes, free, str(folder), room)
        _require_room(fitted.manifest.device, room)
        bundle = replace(bundle, manifest=fitted.manifest)
        self.folder, self.manifest, self.device = folder, bundle.manifest, loading.device
        self.identity = state_identity(bundle.identity)
        self._for_strangers = loading.for_strangers
        self._stays_mapped = loading.mmap or fitted.maps_weights
        maps_weights = loading.map_weights or self._stays_mapped
        opening = Opening(loading.threads, maps_weights, loading.device, loading.target)
        opened = open_executor(bundle, opening, self.profile.load if self.profile else NO_TRACE)
        self.local, self.ranks = opened.local, opened.ranks
        self.threads = self.local.session.threads
        for note in (*fitted.notes, *self._mapping_notes(loading.mmap, free)):
            warnings.warn(note, stacklevel=1)
        self.tokenizer, self.own_sampling = bundle.tokenizer(), own_sampling(bundle)
        self.local.session.finish_checks()
        drafter = self._drafter(loading)
        cache_tokens = (
            self.manifest.settings.context if loading.cache_tokens is None else loading.cache_tokens
        )
        self.engine = (
            ProfiledEngine(opened, cache_tokens, drafter, self.profile)
            if self.profile
            else Engine(opened.executor, cache_tokens, drafter)
        )
        self.images = None
        if self.manifest.images:
            from lmcast.runtime.images import ImageEncoder  # a text model never imports Pillow

            self.images = ImageEncoder(
                self.manifest, self.engine.run_tower, loading.image_max_tokens
            )
        self.prompts = Prompts(self.manifest, self.tokenizer, self.images)

    def _mapping_notes(self, is_asked: bool, free: int) -> Iterator[str]:
        """Yield what the user should know if the weights are, or should be, left mapped."""
        weights, is_mapped = (
            in_units(self.manifest.buffers["weights"]),
            self.local.session.is_mapped,
        )
        if is_asked and not is_mapped:
            yield (
                "the weights are copied in spite of --mmap: a process maps only one model, and no "
                "bundle that has a device or shards, or is from lmcast 0.1.0"
            )
        elif self._stays_mapped and not is_asked:
            outcome = (
                "so they are read from their file as they are needed, which is slower"
                if is_mapped
                else "and they cannot be left in their file, so memory may run out"
            )
            free_memory = in_units(free)
            yield f"the weights take {weights} and only {free_memory} of memory is free, {outcome}"

    @property
    def hardware(self) -> str | None:
        """A description of the hardware behind the bundle's device, or None if it has no device."""
        return self.local.device.hardware if self.local.device else None

    @cached_property
    def grammars(self) -> Grammars:
        """The compiler of grammars for structured output, which is made on first use."""
        from lmcast.runtime.grammars import Grammars

        if self.tokenizer is None:
            raise UsageError("structured output needs a tokenizer, and this model has none")
        return Grammars(self.tokenizer, self.manifest, self._for_strangers)

    def encode(
        self, prompt: Prompt | EncodedPrompt, adapter: str | None = None, salt: bytes = b""
    ) -> EncodedPrompt:
        """Encode a prompt that must fit the context."""
        context = self.manifest.settings.context
        with self.part("reading the prompt"):
            return self.prompts.encode(prompt, context, adapter, salt)

    def prepare(self, prompt: Prompt | EncodedPrompt) -> EncodedPrompt:
        """Encode a prompt, and run its images through the tower."""
        encoded = self.encode(prompt)
        for image in encoded.images:
            assert self.images
            with self.part("preparing images"):
                self.images.encode(image, encoded.adapter, encoded.salt)
        return encoded

    def logits(self, prompt: Prompt | EncodedPrompt) -> Array:
        """Return the logits after each of a prompt's tokens, as [tokens, vocabulary]."""
        return self._scored(prompt, OutputName.LOGITS)

    def layers(self, prompt: Prompt | EncodedPrompt) -> Array:
        """Return the embedding and each layer's result, as [1 + layers, tokens, width]."""
        return self._scored(prompt, OutputName.HIDDEN)

    def pooled(self, texts: Iterable[EncodedText], adapter: str | None = None) -> Iterator[Array]:
        """Yield the vector or the score of each text, in their order."""
        return pooling.results(self.engine, texts, self.prompts.adapter(adapter))

    def constraint(self, prompt: EncodedPrompt, sampling: Sampling) -> Constraint | None:
        """Return the grammar for an answer that has a format or tools, or else None."""
        if not (sampling.has_format or (prompt.form and prompt.form.notations)):
            return None
        with self.part("compiling a grammar"):
            return self.grammars.constraint(prompt.form, sampling)

    def generation(
        self,
        prompt: Prompt | EncodedPrompt,
        sampling: Sampling,
        constraint: Constraint | None = None,
    ) -> Generation:
        """Return a request to continue a prompt, which has not been added to the engine yet.

        Several requests for one prompt may be given its `constraint`, to compile it only once.
        """
        if sampling.stop and self.tokenizer is None:
            raise UsageError("stop strings need a tokenizer, and this model has none")
        self.prompts.require_ids(sampling.logit_bias)
        encoded = self.encode(prompt)
        constraint = constraint or self.constraint(encoded, sampling)
        tokenizer = self.tokenizer
        decoder = Decoder(tokenizer, encoded.tokens, encoded.form, sampling) if tokenizer else None
        return Generation(self.engine, self.prepare(encoded), sampling, decoder, constraint)

    def finish(self, requests: Sequence[Request]) -> None:
        """Step the engine until all the requests are done."""
        with self.running(requests):
            for request in requests:
                while not request.done:
                    self.engine.step()

    def pieces(
        self, generation: Generation, on_wait: OnWait | None = None
    ) -> Generator[Piece, None, None]:
        """Run a request, and yield its pieces. Closing the generator cancels the request.

        `on_wait` is called after each step that gives no piece, as those of a long prompt do.
        """
        with self.running([generation]):
            steps = 0
            while not generation.done or generation.pieces:
                if generation.pieces:
                    yield generation.pieces.popleft()
                elif (steps := steps + 1) == _UNMAP_AT_STEP:
                    self.unmap_weights()
                elif self.engine.step() and on_wait and not generation.pieces:
                    on_wait(generation)
        if generation.error:
            raise generation.error

    def unmap_weights(self) -> None:
        """Copy the weights into memory if they were mapped only for a quick start."""
        if not self._stays_mapped:
            with self.engine.paused():
                self.local.session.unmap_weights()

    def _scored(self, prompt: Prompt | EncodedPrompt, output: OutputName) -> Array:
        scoring = Scoring(self.engine, self.prepare(prompt), output)
        self.finish([scoring])
        if scoring.error:
            raise scoring.error
        return scoring.values

    @contextlib.contextmanager
    def running(self, requests: Sequence[Request]) -> Iterator[None]:
        """Keep requests in the engine within a block, and cancel any that are left at its end."""
        try:
            for request in requests:
                self.engine.add(request)
            yield
        finally:
            for request in requests:
                self.engine.remove(request)

    def _drafter(self, loading: Loading) -> Drafter | None:
        if self.manifest.pooling:
            return None
        if loading.mtp:
            return HeadDrafter(self.local, lambda *arguments: self.engine.executor.run(*arguments))
        if loading.draft is None and loading.lookup is None:
            # On a device, a row's logits may depend on the other rows, and so would an answer.
            is_plain = not (self.manifest.device or self.manifest.shard or self.profile)
            return Budgeted(PromptLookup()) if is_plain else None
        if loading.draft is None:
            return PromptLookup() if loading.lookup else None
        with self.part("loading the draft"):
            sizes, main = NO_SIZES, self.manifest.settings
            if limits := (own := open_bundle(loading.draft).manifest.settings).load_limits:
                context = min(main.context, limits.longest_context)
                sizes = SizeOptions(context, main.kv_tokens, None, min(main.batch, own.batch))
            options = Loading(loading.threads, cache_tokens=loading.cache_tokens, sizes=sizes)
            draft = Runner(loading.draft, options)
        require_task(draft.manifest, "generate")
        tokenizer, draft_tokenizer = self.tokenizer, draft.tokenizer
        if tokenizer and draft_tokenizer and not tokenizer.shares_tokens_with(draft_tokenizer):
            raise UsageError(
                f"the draft model {draft.manifest.source.name} has other tokens than "
                f"{self.manifest.source.name}; take a smaller model of the same family"
            )
        return DraftModel(draft.engine, self.manifest.vocabulary)
