"""Compiles a source into the user's cache, for commands that are given one in place of a bundle."""

import re
import shutil
from pathlib import Path

import xxhash

from lmcast.compiler.cache import key_of
from lmcast.compiler.options import Options
from lmcast.compiler.pipeline import compile_bundle
from lmcast.files import cache_folder
from lmcast.sources import open_source


def cached_bundle(source: str | Path, options: Options, show: bool, rebuild: bool = False) -> Path:
    """A bundle of this source's present files, from this compiler, for this CPU's instructions."""
    checkpoint = open_source(source)
    chosen = options.model_dump(exclude={"jobs", "target"})
    key = key_of(
        checkpoint.name, checkpoint.fingerprint, chosen, options.table.name, _compiler_digest()
    )
    label = re.sub(r"[^\w.-]", "_", Path(checkpoint.name).name)[:64]
    folder = cache_folder() / "bundles" / f"{label}-{key[:16]}"
    if rebuild:
        shutil.rmtree(folder, ignore_errors=True)
    if not folder.exists():
        compile_bundle(checkpoint, folder, options, show)
    return folder


def _compiler_digest() -> str:
    package = Path(__file__).parents[1]
    digest = xxhash.xxh3_64()
    for path in sorted(package.rglob("*")):
        if path.suffix in (".py", ".c", ".h"):
            digest.update(path.read_bytes())
    return digest.hexdigest()
