"""Prepares the models that are named on the command line, and divides the memory among them.

Whatever must be downloaded or compiled is so now. No request can cause that.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from lmcast import api
from lmcast.bundle.fitting import NO_SIZES, DeviceRoom, Fitted, SizeOptions, fit, usable
from lmcast.bundle.manifest import AUTO
from lmcast.bundle.read import Bundle, looks_like_bundle, open_bundle
from lmcast.errors import UsageError
from lmcast.files import expanded
from lmcast.native import host
from lmcast.runtime.runner import Loading, Runner, device_room
from lmcast.server.models import Models, ServedModel


def only_model(runner: Runner, given: str, alias: str | None = None) -> Models:
    """Return the registry of a server with one model, which is loaded and stays so."""
    bundle = replace(open_bundle(runner.folder), manifest=runner.manifest)
    return Models([ServedModel(_names(given, bundle, alias), bundle, None, runner)])


def several_models(
    given: Sequence[str], aliases: Sequence[str], loading: Loading, options: Mapping[str, object]
) -> Models:
    """Return the registry of a server with several models, none of which is loaded yet.

    Each has the context that it would have alone, and a KV cache for one such sequence. If that
    leaves memory over when all are loaded, their caches grow by equal shares of it.
    """
    free, asked = host.free_memory(), SizeOptions.read(options)
    plans = [_Plan(name, options, asked, free) for name in given]
    devices = [plan.room.total for plan in plans if plan.room and not asked.memory]
    budget = min([asked.memory or int(usable(free)), *devices])
    share = max(0, budget - sum(plan.least for plan in plans)) // len(plans)
    models = []
    for index, plan in enumerate(plans):
        sizes = plan.sizes_with(share)
        bundle = replace(plan.bundle, manifest=plan.fitted(sizes).manifest)
        chosen = {name: options.get(name) for name in ("device", "target")} | asdict(sizes)
        load = partial(api.open_runner, bundle.folder, loading, False, chosen)
        alias = aliases[index] if aliases else _folder_name(plan.given)
        models.append(ServedModel(_names(plan.given, bundle, alias), bundle, load))
    return Models(models, budget)


class _Plan:
    """One of several models, with the most bytes that it can use and the `least` that it needs."""

    def __init__(
        self, given: str, options: Mapping[str, object], asked: SizeOptions, free: int
    ) -> None:
        self.given, self._free = given, free
        self.bundle = open_bundle(api.bundle_folder(given, options, progress=True))
        if self.bundle.manifest.shard:
            raise UsageError(f"{given} has shards, so it must be a server's only model")
        device = options.get("device")
        self.room: DeviceRoom | None = device_room(
            self.bundle, None if device in (None, "", AUTO) else str(device)
        )
        self._is_fixed = not (limits := self.bundle.manifest.settings.load_limits)
        if limits and asked.context:  # it is for all the models, so one may have less
            asked = replace(asked, context=min(asked.context, limits.longest_context))
        # A source that was compiled to fixed sizes has already been given those that are asked for.
        is_sized = self._is_fixed and self.bundle.folder != expanded(given)
        alone = self.fitted(NO_SIZES if is_sized else asked)
        for note in alone.notes:
            warnings.warn(f"for {given}, {note}", stacklevel=1)
        settings = alone.manifest.settings
        self._sizes = SizeOptions(settings.context, asked.kv_tokens, None, settings.batch)
        self._most = self.least = _bytes(alone)
        if not (self._is_fixed or asked.kv_tokens):
            single = self.fitted(replace(self._sizes, kv_tokens=settings.context))
            self.least = min(self._most, _bytes(single))

    def fitted(self, sizes: SizeOptions) -> Fitted:
        return fit(self.bundle.manifest, sizes, self._free, self.given, self.room)

    def sizes_with(self, share: int) -> SizeOptions:
        """Return the sizes at which the model is loaded, if it gets some bytes beyond its least."""
        memory = min(self._most, self.least + share)
        return NO_SIZES if self._is_fixed else replace(self._sizes, memory=memory)


def _bytes(fitted: Fitted) -> int:
    return sum(fitted.manifest.sizes.values())


def _folder_name(given: str) -> str | None:
    """Return the name of a bundle's folder, since several bundles may have one source."""
    return expanded(given).absolute().name if looks_like_bundle(expanded(given)) else None


def _names(given: str, bundle: Bundle, alias: str | None) -> tuple[str, ...]:
    """Return the names that select a model. The first is the one that is listed."""
    source = Path(bundle.manifest.source.name)
    listed = alias or (source.name if source.is_absolute() else source.as_posix())
    return listed, source.as_posix(), source.name, given, Path(given).name
