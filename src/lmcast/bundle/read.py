"""Opening a bundle. Nothing is used before its checksum has matched."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from pydantic import ValidationError

from lmcast.bundle import manifest as layout
from lmcast.bundle.manifest import FORMAT, MANIFEST_FILE, VERSION, Manifest
from lmcast.errors import BundleError, explain
from lmcast.files import read_json, refuse_lfs_pointer
from lmcast.text.template import ChatTemplate
from lmcast.text.tokenizer import Tokenizer

# Small enough that a piece is still in cache when it is summed.
_PIECE = 1 << 20


class DamagedBundle(BundleError):
    def __init__(self, folder: Path, cause: str) -> None:
        super().__init__(f"the bundle {folder} is damaged: {cause}. Copy or compile it again")


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    def read(self, name: str) -> bytes:
        content = bytearray(self.manifest.files[name].size)
        self.read_into(name, memoryview(content))
        return bytes(content)

    def read_into(self, name: str, target: memoryview) -> None:
        self._read(name, (target[at : at + _PIECE] for at in range(0, len(target), _PIECE)))

    def check(self, name: str) -> None:
        """For a file that others will read."""
        room = memoryview(bytearray(_PIECE))
        self._read(name, (room for _ in range(0, self.manifest.files[name].size, _PIECE)))

    def _read(self, name: str, pieces: Iterable[memoryview]) -> None:
        digest = xxhash.xxh3_64()
        try:
            with (self.folder / name).open("rb") as file:
                for piece in pieces:
                    digest.update(piece[: file.readinto(piece)])
        except OSError as cause:
            raise BundleError(f"cannot read {self.folder / name}: {cause.strerror}") from cause
        if digest.hexdigest() != self.manifest.files[name].xxh3:
            raise DamagedBundle(self.folder, f"{name} does not match its checksum")

    def tokenizer(self) -> Tokenizer | None:
        files, special_tokens = self.manifest.files, self.manifest.special_tokens
        if layout.TOKENIZER_FILE not in files:
            return None
        template = None
        if layout.TEMPLATE_FILE in files:
            template = ChatTemplate(self.read(layout.TEMPLATE_FILE).decode(), special_tokens)
        return Tokenizer(self.read(layout.TOKENIZER_FILE).decode(), special_tokens, template)


def open_bundle(folder: Path) -> Bundle:
    content = read_manifest(folder)
    if content.get("version") != VERSION:
        raise BundleError(
            f"{folder} is a bundle of format version {content.get('version')}, and this lmcast "
            f"reads version {VERSION}; upgrade lmcast, or compile the bundle again"
        )
    try:
        manifest = Manifest.model_validate(content)
    except ValidationError as cause:
        raise DamagedBundle(folder, f"in {MANIFEST_FILE}, {explain(cause)}") from cause
    if content.get("xxh3") != layout.checksum(content):
        raise DamagedBundle(folder, f"{MANIFEST_FILE} does not match its checksum")
    for name, entry in manifest.files.items():
        if name == layout.RECIPE_FILE:  # the user's to edit
            continue
        if not (path := folder / name).is_file():
            raise DamagedBundle(folder, f"{name} is missing")
        if (size := path.stat().st_size) != entry.size:
            with path.open("rb") as file:
                refuse_lfs_pointer(path, file.read(64), BundleError)
            raise DamagedBundle(folder, f"{name} has {size:,} bytes, not {entry.size:,}")
    return Bundle(folder, manifest)


def read_manifest(folder: Path) -> dict[str, Any]:
    """The manifest as plain JSON, checked only to be lmcast's."""
    if not (folder / MANIFEST_FILE).is_file():
        raise DamagedBundle(folder, f"{MANIFEST_FILE} is missing")
    try:
        content = read_json(folder / MANIFEST_FILE, BundleError)
    except BundleError as cause:
        raise DamagedBundle(folder, str(cause)) from cause
    if content.get("format") != FORMAT:
        raise BundleError(f"{folder} is not a bundle: its {MANIFEST_FILE} is not lmcast's")
    return content


def looks_like_bundle(path: Path) -> bool:
    """Whether a path is meant as a bundle, sound or not, and not as a checkpoint."""
    try:
        has_part = any((path / name).exists() for name in (MANIFEST_FILE, layout.WEIGHTS_FILE))
        return has_part and not (path / "config.json").exists()
    except OSError:
        return False
