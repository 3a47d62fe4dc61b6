"""Finds the source that a bundle was compiled from, on this machine.

A manifest holds only the source's name, since a path would tell others about the machine. The paths
are noted in the user's cache, under the digests of the model's weights.
"""

import contextlib
import os
from pathlib import Path

import msgspec

from lmcast.bundle.manifest import TEMPLATE_FILE, TOKENIZER_FILE, DeviceEntry, Manifest
from lmcast.bundle.read import Bundle, looks_like_bundle
from lmcast.bundle.record import Record
from lmcast.cache import key_of
from lmcast.files import cache_folder, private_cache_folder

_NOTES = "sources"


class Origin(Record, frozen=True):
    """What a bundle was compiled from, as it would be given to `lmcast compile`."""

    source: str
    mmproj: str | None = None
    device: str | None = None
    base: str | None = None
    adapters: dict[str, str] = msgspec.field(default_factory=dict)  # each unmerged one's path

    def device_of(self, entry: DeviceEntry) -> str:
        """Return the bundle's `--device`, with the whole path if its argument names a file.

        The manifest records only that file's name.
        """
        name, _, argument = (self.device or "").partition(":")
        is_same = (name, Path(argument).name) == (entry.name, entry.argument)
        return f"{name}:{argument}" if is_same and Path(argument).is_file() else entry.spec


class _Note(msgspec.Struct, frozen=True):
    """What the cache records about one compile."""

    origin: Origin
    texts: list[str]  # the checksums of the bundle's tokenizer and template


def remember(bundle: Path, manifest: Manifest, origin: Origin) -> None:
    """Note a new bundle's origin in the user's cache. A failure to do so is ignored."""
    with contextlib.suppress(OSError, UnicodeError):  # without a note, verify asks for --source
        (notes := private_cache_folder(_NOTES) / _model_key(manifest)).mkdir(exist_ok=True)
        note = _Note(origin, _text_checksums(manifest))
        (notes / _note_name(bundle)).write_bytes(msgspec.json.encode(note))


def find_origin(bundle: Bundle, given: str | None) -> Origin | None:
    """Return a bundle's origin, or None if its source cannot be found.

    The source is the `given` one, or a Hugging Face id, or else the first that exists of the noted
    paths, the source's name beside the bundle, and that name in the current folder.
    """
    source, noted = bundle.manifest.source, _noted(bundle)
    known = next(iter(noted), Origin(source.name))
    if given or source.revision:
        found = given or source.name
    else:
        places = [Path(origin.source) for origin in noted]
        places += [folder / source.name for folder in (bundle.folder.absolute().parent, Path.cwd())]
        sources = (path for path in places if path.exists() and not looks_like_bundle(path))
        if not (found := str(next(sources, ""))):
            return None
    if not source.mmproj:
        return known.changed(source=found, mmproj=None)
    beside = (
        Path(found, source.mmproj) if Path(found).is_dir() else Path(found).parent / source.mmproj
    )
    towers = [*(Path(origin.mmproj) for origin in noted if origin.mmproj), beside]
    tower = next((str(path) for path in towers if path.exists()), None)
    return known.changed(source=found, mmproj=tower)


def _noted(bundle: Bundle) -> list[Origin]:
    """Return the bundle's noted origin or, if it has moved, those of all with the same weights.

    Those of bundles with the same tokenizer come first.
    """
    folder, notes = cache_folder() / _NOTES / _model_key(bundle.manifest), []
    exact = folder / _note_name(bundle.folder)
    with contextlib.suppress(OSError):
        for path in [exact] if exact.exists() else sorted(folder.iterdir()):
            with contextlib.suppress(msgspec.DecodeError):
                notes.append(msgspec.json.decode(path.read_bytes(), type=_Note))
    texts = _text_checksums(bundle.manifest)
    return [note.origin for note in sorted(notes, key=lambda note: note.texts != texts)]


def _model_key(manifest: Manifest) -> str:
    return key_of(manifest.source.digests)


def _text_checksums(manifest: Manifest) -> list[str]:
    names = TOKENIZER_FILE, TEMPLATE_FILE
    return [file.xxh3 for name, file in manifest.files.items() if name in names]


def _note_name(bundle: Path) -> str:
    return key_of(os.fspath(bundle.resolve()))
