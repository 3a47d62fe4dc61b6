"""`compile` and `load`. The compiler is imported only when it is needed."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from lmcast.bundle.manifest import CPU, NATIVE, Manifest, spelt_device
from lmcast.bundle.read import DamagedBundle, looks_like_bundle, open_bundle
from lmcast.errors import UsageError
from lmcast.runtime.model import Model
from lmcast.runtime.own_text import sample
from lmcast.runtime.runner import Loading, Runner
from lmcast.units import in_units, read_size

if TYPE_CHECKING:
    from lmcast.sources import Checkpoint

# A manifest does not say what these were.
_SOURCE_OPTIONS = ("calibrate", "size", "recipe", "mmproj", "lora", "on_cpu", "only", "stop_after")


def compile(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    progress: bool = False,
    **options: object,
) -> Path:
    """Compile a Hugging Face id, a folder or a GGUF file into the bundle folder `output`.

    The options are those of `lmcast compile`, with `_` for `-`, and `jobs` for `-j`.
    """
    from lmcast.bundle.write import check_destination
    from lmcast.compiler.options import read_options
    from lmcast.compiler.parts import COMPILE
    from lmcast.compiler.pipeline import compile_bundle
    from lmcast.sources import open_outline

    chosen, destination = read_options(options), Path(output).expanduser()
    if chosen.makes_bundle:
        check_destination(destination, chosen.recipe)
    if chosen.stop_after not in (None, COMPILE):  # the early stages need no weights
        checkpoint = open_outline(_name(source), chosen.mmproj)
    else:
        checkpoint = checkpoint_of(source, chosen.mmproj)
    compile_bundle(checkpoint, destination, chosen, progress, sample)
    return destination


def load(
    model: str | os.PathLike[str],
    *,
    threads: int | None = None,
    image_max_tokens: int | None = None,
    cache_tokens: int | None = None,
    lookup: bool = False,
    draft: str | os.PathLike[str] | None = None,
    progress: bool = False,
    **options: object,
) -> Model:
    """Load a bundle. A source is compiled with `options` into the user's cache on first use.

    With `image_max_tokens`, pictures are tiled more coarsely until they take at most that many.
    `cache_tokens` of finished sequences are kept for prompts that begin alike; by default one
    context. `lookup`, or a `draft` model, turns speculative decoding on.
    """
    loading = Loading(threads, image_max_tokens, cache_tokens, lookup)
    return Model(open_runner(model, loading, progress, options, draft))


def open_runner(
    model: str | os.PathLike[str],
    loading: Loading,
    progress: bool,
    options: Mapping[str, object],
    draft: str | os.PathLike[str] | None = None,
) -> Runner:
    def start(rebuild: bool) -> Runner:
        own = _bundle_of(model, options, progress, rebuild)
        small = None if draft is None else _bundle_of(draft, {}, progress, rebuild)
        device, targets = options.get("device"), _listed(options.get("target"))
        is_pick = own == Path(model).expanduser() and len(targets) == 1 and targets != [NATIVE]
        chosen = str(device) if device else None, str(targets[0]) if is_pick else None
        return Runner(own, replace(loading, draft=small, device=chosen[0], target=chosen[1]))

    try:
        return start(rebuild=False)
    except DamagedBundle:
        return start(rebuild=True)


def _bundle_of(
    model: str | os.PathLike[str], options: Mapping[str, object], progress: bool, rebuild: bool
) -> Path:
    if looks_like_bundle(folder := Path(model).expanduser()):
        _check_options(folder, options)
        return folder

    from lmcast.compiler.implicit import cached_bundle
    from lmcast.compiler.options import read_options

    return cached_bundle(_name(model), read_options(options), progress, sample, rebuild)


def manifest_of(model: str | os.PathLike[str], options: Mapping[str, object]) -> Manifest:
    """A bundle's manifest, or the one that compiling a source or its config would give."""
    if looks_like_bundle(folder := Path(model).expanduser()):
        _check_options(folder, options)
        return open_bundle(folder).manifest

    from lmcast.compiler.budget import plan_within_memory
    from lmcast.compiler.describe import describe
    from lmcast.compiler.options import read_options
    from lmcast.sources import open_outline

    chosen = read_options(options)
    checkpoint = open_outline(_name(model), chosen.mmproj)
    if not chosen.makes_bundle:
        raise UsageError("--only and --stop-after go with `lmcast compile`; a plan is of the whole")
    if chosen.size:
        message = "a plan spreads --size evenly; compile measures where the bytes help most"
        warnings.warn(message, stacklevel=1)
    return describe(checkpoint, plan_within_memory(checkpoint, chosen))


def checkpoint_of(source: str | os.PathLike[str], mmproj: Path | None) -> "Checkpoint":
    from lmcast.sources import open_source

    if looks_like_bundle(Path(source).expanduser()):
        raise UsageError(f"{source} is a bundle already; give the checkpoint that it came from")
    return open_source(_name(source), mmproj)


def _name(source: str | os.PathLike[str]) -> str | Path:
    """Only a string can be a Hugging Face id."""
    return source if isinstance(source, str) else Path(source)


def _listed(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _check_options(folder: Path, options: Mapping[str, object]) -> None:
    """A bundle's options are fixed, so one that is given must agree with it."""
    if given := {
        name: value for name, value in options.items() if value is not None and name != "jobs"
    }:
        manifest = open_bundle(folder).manifest
        fixed = manifest.settings.plain()
        held = {"target": manifest.targets, "os": [each.system for each in manifest.libraries]}
        if "memory" in given:
            _check_budget(folder, sum(manifest.largest_sizes.values()), given.pop("memory"))
        if "device" in given:  # its argument may change, as from one GPU to another
            given["device"] = spelt_device(str(given["device"]).partition(":")[0])
            fixed["device"] = manifest.device.name if manifest.device else CPU
        for name, value in given.items():
            if name in _SOURCE_OPTIONS:
                raise UsageError(f"{folder} is compiled already; {name} goes with its source")
            if name not in fixed | held:
                raise UsageError(f"bad compile option: {name} is not known")
            own = held.get(name, [fixed.get(name)])
            for each in (
                v for v in _listed(value) if v not in own and (name, v) != ("target", NATIVE)
            ):
                raise UsageError(
                    f"{folder} was compiled with {name} {', '.join(map(str, own))}; "
                    f"for {each}, compile it again"
                )


def _check_budget(folder: Path, total: int, budget: object) -> None:
    try:
        fits = total <= read_size(budget)
    except ValueError as cause:
        raise UsageError(f"bad compile option: memory is {budget!r} ({cause})") from cause
    if not fits:
        raise UsageError(
            f"{folder} needs {in_units(total)}, which is more than {budget}; "
            "compile it again with --memory"
        )
