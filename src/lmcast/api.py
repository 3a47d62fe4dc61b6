"""The public functions `compile` and `load`. They import the compiler only when they need it."""

import os
import warnings
from collections.abc import Mapping, Set
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from lmcast.bundle.fitting import NO_SIZES, SizeOptions, fit
from lmcast.bundle.fixed import listed, needs_rebuild, with_auto_implied
from lmcast.bundle.index import has_index
from lmcast.bundle.manifest import AUTO, NATIVE, Manifest
from lmcast.bundle.read import Bundle, DamagedBundle, looks_like_bundle, open_bundle
from lmcast.errors import Unsuited
from lmcast.files import expanded
from lmcast.runtime.calibration_text import sample
from lmcast.runtime.model import Model
from lmcast.runtime.runner import Loading, Runner

if TYPE_CHECKING:
    from lmcast.compiler.implicit import Failure


def compile(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    progress: bool = False,
    force: bool = False,
    **options: object,
) -> Path:
    """Compile a model into the bundle folder `output`, and return that folder's path.

    `source` is a Hugging Face id, a checkpoint folder, a GGUF file or an ONNX folder. It may be a
    PEFT adapter, which is merged into its base model. The bundle appears whole or not at all. It
    replaces an existing bundle, but never any other folder.

    `source` may also be a bundle, which is rebuilt with no checkpoint. It keeps its weights, and
    every option that is not given. `lora` adds adapters, and any other option that would change the
    weights is refused.

    - `options` are those of `lmcast compile`, with `_` for `-` and `jobs` for `-j`, such as
      `quant="int4"` or `context=2048`.
    - `progress` shows each stage on standard error.
    - `force` applies with `only` or `stop_after`, which write loose files and no bundle. It lets
      those replace files that have been edited.

    Raises SourceError if the source cannot be read or is not supported, and UsageError for a bad
    option. Both are kinds of LmcastError.
    """
    from lmcast.bundle.write import check_bundle_destination
    from lmcast.compiler.inputs import Inputs
    from lmcast.compiler.options import read_options
    from lmcast.compiler.parts import COMPILE
    from lmcast.compiler.pipeline import compile_bundle
    from lmcast.compiler.rebuild import rebuild_inputs, rebuild_options
    from lmcast.families.opening import open_outline, open_source

    bundle = _as_bundle(source)
    chosen = rebuild_options(bundle, options) if bundle else read_options(options)
    destination = expanded(output)
    if chosen.makes_bundle:
        check_bundle_destination(destination, chosen.recipe)
    if bundle:
        inputs = rebuild_inputs(bundle, chosen)
    elif chosen.stop_after not in (None, COMPILE):  # the early stages need no weights
        inputs = Inputs.of(open_outline(_name(source), chosen.mmproj, chosen.base), chosen)
    else:
        inputs = Inputs.of(open_source(_name(source), chosen.mmproj, chosen.base), chosen)
    compile_bundle(inputs, destination, chosen, progress, sample, force)
    return destination


def load(
    model: str | os.PathLike[str],
    *,
    threads: int | None = None,
    image_max_tokens: int | None = None,
    cache_tokens: int | None = None,
    lookup: bool | None = None,
    draft: str | os.PathLike[str] | None = None,
    mtp: bool = False,
    mmap: bool = False,
    progress: bool = False,
    **options: object,
) -> Model:
    """Load a bundle, and return it as a `Model`.

    `model` may also be any source that `compile` takes. That is compiled with `options` into the
    user's cache on first use. A bundle is rebuilt into the cache if `options` such as `kv` or
    `device` differ from its own, and refuses those that would change its weights. The sizes need no
    compile:

    - `context` is the longest sequence, such as 8192 or "32k", and 0 is the model's own.
    - `kv_tokens` is how many tokens the KV cache holds over all sequences, `batch` how many
      sequences run at once, and `memory` a budget for the whole model, such as "4GB". Sizes that
      were given neither here nor at compile time are as large as the free memory allows.
    - `mmap` leaves the weights mapped from their file, so that processes share one copy.
    - `threads` is the number of CPU threads. By default there is one for each physical
      performance core that the process may use.
    - `image_max_tokens` has each image tiled more coarsely, until it takes at most that many tokens
      or has its coarsest tiling.
    - `cache_tokens` is how many tokens of finished sequences the prefix cache may keep. The default
      is one context, and 0 turns the cache off.
    - `lookup` turns speculative decoding by prompt lookup on or off. By default it is used on the
      CPU, for as long as it saves time. Or else `draft` names a smaller model with the same tokens,
      which proposes the draft tokens, or `mtp` has the model's own head for multi-token prediction
      do so. None of them changes an answer.
    - `progress` shows the stages of a compile, if one is needed, on standard error.

    Raises BundleError if the bundle is damaged or was built for another machine, DeviceError if its
    device fails, and UsageError for a bad option.
    """
    loading = Loading(threads, image_max_tokens, cache_tokens, lookup, mmap=mmap, mtp=mtp)
    return Model(open_runner(model, loading, progress, options, draft))


def open_runner(
    model: str | os.PathLike[str],
    loading: Loading,
    progress: bool,
    options: Mapping[str, object],
    draft: str | os.PathLike[str] | None = None,
) -> Runner:
    """Return the `Runner` for a bundle or a source.

    A damaged cached bundle is compiled again. Any bundle that does not suit this GPU is rebuilt.
    """

    def start(failures: Set["Failure"]) -> Runner:
        folder = bundle_folder(model, options, progress, failures)
        damage = failures & {"damaged"}
        draft_folder = None if draft is None else bundle_folder(draft, {}, progress, damage)
        device = None if options.get("device") in (None, "", AUTO) else str(options["device"])
        # With a bundle, a single `target` picks one of those that it holds.
        targets = listed(options.get("target"))
        picks_target = folder == expanded(model) and len(targets) == 1 and targets != [NATIVE]
        target = str(targets[0]) if picks_target else None
        # A source that was compiled to fixed sizes has already been given these.
        is_sized = (
            folder != expanded(model) and not open_bundle(folder).manifest.settings.load_limits
        )
        sizes = NO_SIZES if is_sized else SizeOptions.read(options)
        chosen = replace(loading, draft=draft_folder, device=device, target=target, sizes=sizes)
        return Runner(folder, chosen)

    failures: set[Failure] = set()
    while True:
        try:
            return start(failures)
        except (DamagedBundle, Unsuited) as error:
            failure: Failure = "unsuited" if isinstance(error, Unsuited) else "damaged"
            bundle = _as_bundle(model) if failure == "unsuited" else None
            if failure in failures or (bundle and not has_index(bundle)):
                raise
            failures.add(failure)


def bundle_folder(
    model: str | os.PathLike[str],
    options: Mapping[str, object],
    progress: bool,
    failures: Set["Failure"] = frozenset(),
) -> Path:
    """Return the folder of a bundle, or of the cached one that a source or other options give."""
    bundle = _as_bundle(model)
    if bundle and "unsuited" not in failures and _serves_as_it_is(bundle, options):
        return bundle.folder

    from lmcast.compiler.implicit import cached_bundle, cached_rebuild

    if bundle:
        return cached_rebuild(bundle, options, progress, sample, failures)
    return cached_bundle(_name(model), options, progress, sample, failures)


def _serves_as_it_is(bundle: Bundle, options: Mapping[str, object]) -> bool:
    """Return whether a bundle agrees with some options, and with the device that `auto` takes."""
    options = options if bundle.manifest.device else with_auto_implied(options)
    if options.get("device") != AUTO:
        return not needs_rebuild(bundle, options)
    if has_index(bundle):
        from lmcast.devices.auto import best_device

        device = best_device()
    else:
        device = bundle.manifest.settings.device
        message = f"--device auto takes {device}, because {bundle.folder} cannot be rebuilt"
        warnings.warn(message, stacklevel=1)
    return not needs_rebuild(bundle, {**options, "device": device})


def manifest_of(model: str | os.PathLike[str], options: Mapping[str, object]) -> Manifest:
    """Return a bundle's manifest, or the one that a compile with these options would give."""
    bundle = _as_bundle(model)
    if bundle and _serves_as_it_is(bundle, options):
        manifest, sizes = bundle.manifest, SizeOptions.read(options)
        if sizes == NO_SIZES:
            return manifest
        if sizes.context is None and not (sizes.memory or sizes.kv_tokens):
            sizes = replace(sizes, context=manifest.settings.context)
        return fit(manifest, sizes, None, str(bundle.folder)).manifest

    from lmcast.compiler.budget import plan_within_memory
    from lmcast.compiler.describe import describe
    from lmcast.compiler.options import read_options
    from lmcast.compiler.rebuild import rebuild_inputs, rebuild_options
    from lmcast.families.opening import open_outline

    chosen = rebuild_options(bundle, options) if bundle else read_options(options)
    checkpoint = (
        rebuild_inputs(bundle, chosen).checkpoint
        if bundle
        else open_outline(_name(model), chosen.mmproj, chosen.base)
    )
    chosen.require_whole()
    if chosen.size:
        message = "a plan spreads --size evenly; compile measures where the bytes help most"
        warnings.warn(message, stacklevel=1)
    return describe(checkpoint, plan_within_memory(checkpoint, chosen))


def _as_bundle(model: str | os.PathLike[str]) -> Bundle | None:
    """Open a model if it is a bundle, or return None if it is a source."""
    return open_bundle(folder) if looks_like_bundle(folder := expanded(model)) else None


def _name(source: str | os.PathLike[str]) -> str | Path:
    """Return a source as a Path, or unchanged if it is a string, which may be a hub id."""
    return source if isinstance(source, str) else Path(source)
