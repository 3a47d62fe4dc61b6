"""A content-addressed store for object files and libraries."""

import hashlib
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lmcast.files import naming

_DIGEST = hashlib.sha256().digest_size


def key_of(*parts: object) -> str:
    """A name for everything that decides a result."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def compiler_digest() -> str:
    """It changes with any of lmcast's own code."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*")):
        if path.suffix in (".py", ".c", ".h"):
            digest.update(path.read_bytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class BuildCache:
    """An entry appears in one step and begins with its own digest, so a torn one is only a miss."""

    folder: Path

    def fetch(self, key: str, build: Callable[[], bytes]) -> bytes:
        path = self.folder / key
        try:
            entry = path.read_bytes()
        except FileNotFoundError:
            entry = b""
        if hashlib.sha256(entry[_DIGEST:]).digest() == entry[:_DIGEST]:
            return entry[_DIGEST:]
        content = build()
        self.folder.mkdir(parents=True, exist_ok=True)
        with (
            naming(self.folder),
            tempfile.TemporaryDirectory(dir=self.folder, prefix=".") as drafts,
        ):
            draft = Path(drafts, key)
            draft.write_bytes(hashlib.sha256(content).digest() + content)
            draft.replace(path)
        return content
