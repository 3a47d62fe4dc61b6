"""Where a bundle's source is on this machine.

A manifest holds only its name, since a path would tell others about the machine. The paths are
noted in the user's cache, under the digests of the model's weights.
"""

import contextlib
import os
from pathlib import Path

import msgspec

from lmcast.bundle.manifest import TEMPLATE_FILE, TOKENIZER_FILE, DeviceEntry, Manifest
from lmcast.bundle.read import Bundle, looks_like_bundle
from lmcast.cache import key_of
from lmcast.files import cache_folder, private_cache_folder

_NOTES = "sources"


class Origin(msgspec.Struct, frozen=True):
    """What a bundle was compiled from, as it would be given to `lmcast compile`."""

    source: str
    mmproj: str | None = None
    device: str | None = None

    def device_of(self, entry: DeviceEntry) -> str:
        """The bundle's device, with the whole path of a file whose name alone it records."""
        name, _, argument = (self.device or "").partition(":")
        is_same = (name, Path(argument).name) == (entry.name, entry.argument)
        return f"{name}:{argument}" if is_same and Path(argument).is_file() else entry.spelling


class _Note(msgspec.Struct, frozen=True):
    origin: Origin
    texts: list[str]  # the checksums of the bundle's tokenizer and template


def remember(bundle: Path, manifest: Manifest, origin: Origin) -> None:
    with contextlib.suppress(OSError, UnicodeError):  # without a note, verify asks for --source
        (notes := private_cache_folder(_NOTES) / _model_key(manifest)).mkdir(exist_ok=True)
        note = _Note(origin, _text_checksums(manifest))
        (notes / _note_name(bundle)).write_bytes(msgspec.json.encode(note))


def find_origin(bundle: Bundle, given: str | None) -> Origin | None:
    """With the `given` source, or else the first that exists of the places where it may be."""
    source, noted = bundle.manifest.source, _noted(bundle)
    device = next((origin.device for origin in noted), None)
    if given or source.revision:
        found = given or source.name
    else:
        places = [Path(each.source) for each in noted]
        places += [folder / source.name for folder in (bundle.folder.absolute().parent, Path.cwd())]
        sources = (path for path in places if path.exists() and not looks_like_bundle(path))
        if not (found := str(next(sources, ""))):
            return None
    if not source.mmproj:
        return Origin(found, None, device)
    beside = (
        Path(found, source.mmproj) if Path(found).is_dir() else Path(found).parent / source.mmproj
    )
    towers = [*(Path(each.mmproj) for each in noted if each.mmproj), beside]
    return Origin(found, next((str(path) for path in towers if path.exists()), None), device)


def _noted(bundle: Bundle) -> list[Origin]:
    """The bundle's own note or, if it has moved, those of all bundles of the same weights.

    Those with the same tokenizer come first.
    """
    folder, notes = cache_folder() / _NOTES / _model_key(bundle.manifest), []
    own = folder / _note_name(bundle.folder)
    with contextlib.suppress(OSError):
        for path in [own] if own.exists() else sorted(folder.iterdir()):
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
