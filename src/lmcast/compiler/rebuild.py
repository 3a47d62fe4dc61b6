"""Reads the inputs and the options for building a bundle from another, with no checkpoint."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from lmcast.bundle.configs import MODEL_CONFIG, read_config_file
from lmcast.bundle.fitting import SizeOptions
from lmcast.bundle.index import Index, read_index
from lmcast.bundle.manifest import KEPT
from lmcast.bundle.origin import Origin, find_origin
from lmcast.bundle.read import Bundle
from lmcast.compiler.inputs import Inputs
from lmcast.compiler.options import Options, options_as_given, read_options
from lmcast.errors import UsageError
from lmcast.families import has_tower
from lmcast.sources.bundle import bundle_checkpoint

# The options that decide the weights. `images` does too, by whether it is 0.
WEIGHT_OPTIONS = ("quant", "group", "calibrate", "size", "recipe", "formats", "mmproj", "base")

# The options that add adapters, which then stay with the weights.
_ADAPTER_OPTIONS = ("lora", "lora_base")

# The options that say how one compile runs, and that no later one inherits.
_RUN_OPTIONS = ("only", "stop_after", "sample_prompt", "jobs")


def build_options(options: Options) -> dict[str, object]:
    """Return the options that decide only the programs, without those at their defaults."""
    left_out = {*WEIGHT_OPTIONS, *_ADAPTER_OPTIONS, *_RUN_OPTIONS}
    return options.model_dump(mode="json", exclude=left_out, exclude_defaults=True)


def rebuild_inputs(bundle: Bundle, options: Options) -> Inputs:
    """Return a bundle, with any adapters that are to be added, as the inputs of a compile."""
    origin = find_origin(bundle, None) or Origin(bundle.manifest.source.name)
    return replace(Inputs.of(bundle_checkpoint(bundle), options), origin=origin)


def rebuild_options(bundle: Bundle, given: Mapping[str, object]) -> Options:
    """Return the given options, with the bundle's own for those that are not given.

    Raises UsageError if one would change the weights, or if the bundle cannot be rebuilt.
    """
    index = read_index(bundle)
    chosen = _checked_options(bundle, index, given)
    inherited = _inherited(bundle, index, SizeOptions.read(chosen))
    options = read_options(inherited | _fixed_options(index) | chosen)
    if bool(options.images) != bool(bundle.manifest.settings.images) and _has_tower(bundle):
        raise _refusal(bundle.folder, index, f"--images {options.images}")
    return options


def export_options(bundle: Bundle, given: Mapping[str, object]) -> Options:
    """Return the given options, with those of the bundle's own that shape its results.

    Raises UsageError if one would change the weights, or if the bundle cannot be rebuilt.
    """
    index, settings = read_index(bundle), bundle.manifest.settings
    options = options_as_given(chosen := _checked_options(bundle, index, given))
    if "images" in chosen and options.images and not settings.images and _has_tower(bundle):
        raise _refusal(bundle.folder, index, f"--images {options.images}")
    own = {name: getattr(settings, name) for name in ("activations", "images", "tower_tokens")}
    values = (
        own | _fixed_options(index) | {name: getattr(options, name) for name in chosen.keys() & own}
    )
    # They do not count as given, since an export warns of given options that it ignores.
    return Options.model_construct(
        options.model_fields_set - {"quant", "group"}, **dict(options) | values
    )


def _checked_options(
    bundle: Bundle, index: Index, given: Mapping[str, object]
) -> dict[str, object]:
    """Return the options that have a value. Raise UsageError if one would change the weights."""
    fixed = _fixed_options(index)
    chosen = {name: value for name, value in given.items() if value is not None}
    for name in (name for name in WEIGHT_OPTIONS if name in chosen):
        if name not in fixed or chosen[name] != fixed[name]:
            raise _refusal(bundle.folder, index, f"--{name.replace('_', '-')}")
    return chosen


def _has_tower(bundle: Bundle) -> bool:
    return has_tower(read_config_file(bundle, MODEL_CONFIG))


def _inherited(bundle: Bundle, index: Index, given: SizeOptions) -> dict[str, object]:
    """Return the bundle's own options, without the sizes that conflict with the given ones."""
    own, limits = SizeOptions.read(index.options), bundle.manifest.settings.load_limits
    context = limits.own_context if limits and given.context == 0 else given.context
    conflicts = {
        "memory": given.kv_tokens,
        "kv_tokens": given.memory or (context or 0) > (own.kv_tokens or 0),
        "context": given.kv_tokens and given.kv_tokens < bundle.manifest.settings.context,
    }
    return {name: value for name, value in index.options.items() if not conflicts.get(name)}


def _fixed_options(index: Index) -> dict[str, object]:
    """Return the options that the weights were made with, and that a user may repeat."""
    quant = index.contents.quant
    return {"group": index.contents.settings["group"]} | ({} if quant == KEPT else {"quant": quant})


def _refusal(folder: Path, index: Index, flag: str) -> UsageError:
    return UsageError(
        f"{folder} is quantised already, and {flag} would change its weights; "
        f"leave it out, or give it with the bundle's source, {index.source.name}"
    )
