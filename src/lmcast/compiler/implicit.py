"""Builds bundles in the user's cache, for commands that are given a source or other options."""

import contextlib
import shutil
from collections.abc import Callable, Mapping, Set
from functools import partial
from pathlib import Path
from typing import Literal, TypeAlias

from lmcast.bundle.fitting import SIZE_OPTIONS, SizeOptions
from lmcast.bundle.manifest import CPU
from lmcast.bundle.read import Bundle, open_bundle
from lmcast.cache import BUNDLES, compiler_digest, entry_name, key_of, note_use
from lmcast.compiler.dividing import division
from lmcast.compiler.hub_bundles import HubRequest, Known
from lmcast.compiler.inputs import Inputs, adapter_files, paths_of
from lmcast.compiler.options import Options, read_options
from lmcast.compiler.pipeline import compile_bundle
from lmcast.compiler.rebuild import rebuild_inputs, rebuild_options
from lmcast.compiler.weights_cache import with_cached_weights
from lmcast.devices.registry import device_errors, find_device, identity_of
from lmcast.errors import BundleError, Unreachable, UsageError
from lmcast.families import own_context, read_config
from lmcast.families.opening import open_source
from lmcast.files import cache_folder, read_text
from lmcast.native import host
from lmcast.outputs.privacy import restrict
from lmcast.quantise.calibration.text import Sampler
from lmcast.sources import Checkpoint
from lmcast.sources.file import SourceFile
from lmcast.sources.hub_names import hub_name

# Why a bundle could not be loaded: its files, or that it does not suit the device's hardware.
Failure: TypeAlias = Literal["damaged", "unsuited"]


def cached_bundle(
    source: str | Path,
    given: Mapping[str, object],
    show: bool,
    sample: Sampler,
    failures: Set[Failure] = frozenset(),
) -> Path:
    """Return the cached bundle for a source and options, and build it if there is none.

    The key covers the source's present files, this compiler and this CPU's instruction set. The
    weights are cached apart, under a key that outlasts most changes to this one. `failures` say
    what was wrong with the bundles that earlier such calls gave.

    For a name on the hub, the last bundle is taken without opening its source if the commit is the
    same, or if the hub cannot be reached.
    """
    options = read_options(given)
    machine = _machine_key(options)
    build = partial(_from_source, source, given, machine, show, sample, failures)
    if not (name := hub_name(source)):
        return build()[0]
    from lmcast.sources.hub import HubFolder  # the hub's client is slow to import

    request = HubRequest(name, _asked_for(options))
    known, builder = None if failures else request.known(), key_of(machine)
    try:
        # A model on a device may be divided anew, an adapter's `--base` may have changed, and a
        # size beyond a bundle's limits needs a build.
        is_settled = options.device == CPU and not options.base
        if not (known and known.builder == builder and is_settled) or (
            not _takes_sizes(known.folder, given) or known.commit != HubFolder(name).revision
        ):
            folder, checkpoint = build()
            request.note(Known(folder.name, checkpoint.name, checkpoint.revision, builder))
            return folder
    except Unreachable:
        if not known:
            raise
    note_use(known.folder, known.source)
    return known.folder


def _asked_for(options: Options) -> object:
    """Return the options that shape a bundle, with the content of the files that they name."""
    sizes = set(SIZE_OPTIONS) if options.is_resizable else set()
    paths = (path for path in (options.calibrate, options.mmproj) if isinstance(path, Path))
    adapters = adapter_files(options).values()
    files = [*map(SourceFile.at, paths), *(file for files in adapters for file in files)]
    plain = options.model_dump(mode="json", exclude={"jobs", "recipe", *sizes})
    return plain, list(options.formats), [file.digest for file in files]


def _takes_sizes(folder: Path, given: Mapping[str, object]) -> bool:
    """Return whether a cached bundle is the one that the given context and batch would build."""
    try:
        settings = open_bundle(folder).manifest.settings
    except BundleError:
        return False
    if not (limits := settings.load_limits):
        return True
    wanted = _without_load_sizes(read_options, given, limits.own_context)
    return (wanted.context, wanted.batch) == (limits.context, settings.batch)


def _from_source(
    source: str | Path,
    given: Mapping[str, object],
    machine: object,
    show: bool,
    sample: Sampler,
    failures: Set[Failure],
) -> tuple[Path, Checkpoint]:
    """Open a source, and return its cached bundle, which is built if there is none."""
    options = asked = read_options(given)
    checkpoint = open_source(source, options.mmproj, options.base)
    config = read_config(checkpoint)  # a refusal comes before the weights are read for their digest
    if options.is_resizable:
        options = _without_load_sizes(read_options, given, own_context(checkpoint, config))
    text = isinstance(options.calibrate, Path) and read_text(options.calibrate, UsageError)
    inputs = Inputs.of(checkpoint, options)
    model = checkpoint.name, inputs.fingerprint, list(options.formats), text
    finished = partial(with_cached_weights, inputs, options, show, sample)
    build = partial(compile_bundle, show=show, sample=sample)
    folder = _built(checkpoint.name, (model, machine), finished, options, asked, failures, build)
    with contextlib.suppress(OSError):  # the cache may be another user's
        # The source may have been made private since. Only the cache shares these weights.
        for path in (folder, *folder.glob("*.bin")):
            restrict(path, inputs.local_paths)
    return folder, checkpoint


def cached_rebuild(
    bundle: Bundle,
    given: Mapping[str, object],
    show: bool,
    sample: Sampler,
    failures: Set[Failure] = frozenset(),
) -> Path:
    """Return the cached bundle that has a bundle's weights and other options, or build it."""
    given = {**given, "os": given.get("os") or host.system()}
    if bundle.manifest.device and not given.get("device"):
        given["device"] = bundle.manifest.device.spec  # without what was meant for another machine
    options = asked = rebuild_options(bundle, given)
    limits = bundle.manifest.settings.load_limits
    # A pool that the bundle's own options limit must be planned together with the given sizes.
    if options.is_resizable and limits and not (limits.memory or limits.kv_tokens):
        options = _without_load_sizes(partial(rebuild_options, bundle), given, limits.own_context)
    machine, path = _machine_key(options), str(bundle.folder.resolve())
    checksums = [file.xxh3 for file in bundle.manifest.files.values()]
    adapters = [file for files in adapter_files(options).values() for file in files]
    model = path, bundle.manifest.source.plain(), checksums, [file.digest for file in adapters]
    build = partial(compile_bundle, show=show, sample=sample)
    folder = _built(
        path,
        (model, machine),
        partial(rebuild_inputs, bundle, options),
        options,
        asked,
        failures,
        build,
    )
    with contextlib.suppress(OSError):
        restrict(folder, [*bundle.local_paths, *paths_of(adapters)])
    return folder


def _built(
    name: str,
    key: object,
    open_inputs: Callable[[], Inputs],
    options: Options,
    asked: Options,
    failures: Set[Failure],
    build: Callable[[Inputs, Path, Options], None],
) -> Path:
    """Return the cache's folder for a bundle, after building the bundle if it is not there.

    A GPU's free memory is no part of the key. The bundle that has all of the model on the GPU is
    tried first, and one that is divided to fit the `asked` sizes has its division in its key.
    """

    def folder_for(options: Options) -> Path:
        plain = options.model_dump(mode="json", exclude={"jobs", "target", "recipe"})
        return cache_folder() / BUNDLES / entry_name(name, key_of(key, plain))

    if (folder := folder_for(options)).exists() and not failures:
        note_use(folder, name)
        return folder
    inputs = open_inputs()
    options = options.divided(division(inputs.checkpoint, asked))
    folder = folder_for(options)
    if "damaged" in failures:
        shutil.rmtree(folder, ignore_errors=True)
    if not folder.exists():
        build(inputs, folder, options)
    note_use(folder, name)
    return folder


def _without_load_sizes(
    read: Callable[[Mapping[str, object]], Options], given: Mapping[str, object], own: int
) -> Options:
    """Read the given options, but leave to the loader each size that it can apply itself.

    `own` is the model's own context.
    """
    base = read({name: value for name, value in given.items() if name not in SIZE_OPTIONS})
    sizes, raised = SizeOptions.read(given), dict[str, int]()
    if sizes.context and sizes.context > max(own, base.context or 0):
        raised["context"] = sizes.context
    if sizes.batch and sizes.batch > base.batch:
        raised["batch"] = sizes.batch
    return base.model_copy(update=raised)


def _machine_key(options: Options) -> object:
    """Return what identifies the compiler and the hardware. Raise UsageError if it cannot run."""
    options.require_whole()
    if host.system() not in options.systems:
        raise UsageError(f"this is {host.system()}; another --os goes with `lmcast compile`")
    if all(host.missing_features(table.machine, table.features) for table in options.tables):
        named = " or ".join(options.target)
        raise UsageError(f"this CPU cannot run {named}; that --target goes with `lmcast compile`")
    identity = None
    if options.device != CPU:
        with device_errors((device := find_device(options.device)).name, "find its hardware"):
            device.hardware()
        identity = identity_of(device)
    tables = [table.identity for table in options.tables]
    return tables, host.machine(), options.systems, identity, compiler_digest()
