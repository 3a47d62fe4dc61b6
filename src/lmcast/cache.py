"""A cache on disk for build results, such as object files, keyed by a hash of their inputs."""

import contextlib
import hashlib
import json
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lmcast.files import cache_folder, path_in_errors, private_cache_folder

# The cache's folders in which each entry belongs to one model.
MODEL_FOLDERS = BUNDLES, WEIGHTS, TUNING = "bundles", "weights", "tuning"
_USES = "uses"

_DIGEST_BYTES = hashlib.sha256().digest_size


def key_of(*parts: object) -> str:
    """Return a cache key for some JSON values, which must include all that decides the result."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def entry_name(model: str, key: str) -> str:
    """Return the name of a model's folder in the cache, by which a user can tell it from others."""
    label = re.sub(r"[^\w.-]", "_", Path(model).name)[:64]
    return f"{label}-{key[:16]}"


def use_record(entry: Path) -> Path:
    """Return the file that names the model of an entry in the cache, and dates its last use."""
    return cache_folder() / _USES / f"{entry.parent.name}-{entry.name}"


def note_use(entry: Path, model: str) -> None:
    """Record that an entry in one of the `MODEL_FOLDERS` is a model's, and is being used now."""
    with contextlib.suppress(OSError):  # the cache may be read-only
        private_cache_folder(_USES)
        use_record(entry).write_text(model, "utf-8", "replace")


def compiler_digest() -> str:
    """Return a digest of lmcast's Python and C source, which changes whenever the code does."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*")):
        if path.suffix in (".py", ".c", ".h"):
            digest.update(path.read_bytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class BuildCache:
    """A folder of cached results, which several processes may share.

    An entry is written atomically and begins with the digest of its content, so a damaged entry is
    only a cache miss.
    """

    folder: Path

    def fetch(self, key: str, build: Callable[[], bytes]) -> bytes:
        """Return the entry for a key. On a miss, call `build` and store its result."""
        path = self.folder / key
        try:
            entry = path.read_bytes()
        except FileNotFoundError:
            entry = b""
        if hashlib.sha256(entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
            return entry[_DIGEST_BYTES:]
        content = build()
        self.folder.mkdir(parents=True, exist_ok=True)
        with (
            path_in_errors(self.folder),
            tempfile.TemporaryDirectory(dir=self.folder, prefix=".") as temporary_folder,
        ):
            temporary_file = Path(temporary_folder, key)
            temporary_file.write_bytes(hashlib.sha256(content).digest() + content)
            temporary_file.replace(path)
        return content
