"""Finds the checkpoint that a bundle was compiled from, and tells whether it has changed."""

from dataclasses import dataclass
from pathlib import Path

from lmcast.bundle.manifest import Source
from lmcast.bundle.origin import Origin, find_origin
from lmcast.bundle.read import Bundle
from lmcast.errors import SourceError
from lmcast.families.merging import merged
from lmcast.families.opening import open_source
from lmcast.files import expanded
from lmcast.sources import Checkpoint
from lmcast.sources.lora import open_adapter


@dataclass(frozen=True)
class Sought:
    """What the user has said about a bundle's source, and which adapter is to be checked."""

    source: str | None = None
    base: str | None = None
    adapter: str | None = None
    adapter_path: str | None = None


def find_source(bundle: Bundle, sought: Sought) -> Origin:
    """Return where a bundle's source is, with the adapter that is sought, or raise SourceError."""
    if not (origin := find_origin(bundle, sought.source)):
        raise SourceError(
            f"the bundle's source, {bundle.manifest.source.name}, is not found; say where it is "
            "with --source, or check only the bundle's files with --against checksums"
        )
    origin = origin.changed(base=sought.base or origin.base)
    if not (name := sought.adapter):
        return origin.changed(adapters={})
    if (
        not (path := sought.adapter_path or origin.adapters.get(name))
        or not expanded(path).exists()
    ):
        raise SourceError(
            f"the adapter {name} is not found; say where it is with --adapter {name}=PATH"
        )
    return origin.changed(adapters={name: path})


def open_origin(origin: Origin, source: Source) -> Checkpoint:
    """Open a bundle's source, at the recorded revision if it still has the recorded name."""
    revision = source.revision if origin.source == source.name else None
    mmproj = Path(origin.mmproj) if origin.mmproj else None
    return open_source(origin.source, mmproj, origin.base, revision=revision)


def with_adapters(checkpoint: Checkpoint, origin: Origin) -> Checkpoint:
    """Return a source with the origin's adapter merged into it, if it has one."""
    for name, path in origin.adapters.items():
        checkpoint = merged(checkpoint, open_adapter(name, expanded(path)), name)
    return checkpoint


def source_difference(source: Source, checkpoint: Checkpoint) -> str | None:
    """Describe the first recorded file that a checkpoint lacks, or return None if it has all.

    Files are compared by their digests, so a renamed file still counts.
    """
    present = set(checkpoint.digests.values())
    for name in (name for name, digest in source.digests.items() if digest not in present):
        return f"{checkpoint.name} does not hold the {name} that the bundle was compiled from"
    return None
