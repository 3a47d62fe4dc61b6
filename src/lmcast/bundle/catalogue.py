"""Lists the models in lmcast's cache, and removes them."""

import contextlib
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lmcast.bundle.index import INDEX_FILE
from lmcast.bundle.manifest import RECIPE_FILE, WEIGHTS_FILE
from lmcast.bundle.read import read_manifest
from lmcast.bundle.write import foreign_file
from lmcast.cache import BUNDLES, MODEL_FOLDERS, TUNING, use_record
from lmcast.errors import BundleError, UsageError
from lmcast.files import cache_folder, expanded, writing

# The files that lmcast writes into a folder of weights. A journal has a lock, and else folders.
_OWN_FILES = {WEIGHTS_FILE, INDEX_FILE, f"{INDEX_FILE}.xxh3", RECIPE_FILE, "lock"}


@dataclass(frozen=True)
class CachedModel:
    """All that the cache holds for one source: bundles, weights and results of calibration."""

    name: str  # a Hugging Face id, or the path of a source or of a bundle that was rebuilt
    folders: list[Path]
    last_use: float

    @property
    def size(self) -> int:
        """The bytes that removing it would free."""
        return size_of(self.folders)


def cached_models() -> list[CachedModel]:
    """Return the cache's models, with the one that was used last first."""
    uses: dict[str, dict[Path, float]] = {}
    for folder, name, time in _entries():
        uses.setdefault(name, {})[folder] = time
    models = (CachedModel(name, list(times), max(times.values())) for name, times in uses.items())
    return sorted(models, key=lambda model: -model.last_use)


def find_model(name: str, models: Sequence[CachedModel]) -> CachedModel:
    """Return the model that a name or a path stands for. It may lack its owner, folder or tag."""
    path = expanded(name)
    exact = name, str(path.absolute()), str(path.resolve())
    if "@" in name and not path.exists() and not any(model.name in exact for model in models):
        raise UsageError(f"rm removes all revisions of a model together; leave out the @ in {name}")
    found = [model for model in models if model.name == name]
    found = found or [model for model in models if model.name in exact]
    if not (found or path.exists()):
        found = [model for model in models if _short(name) in _short_names(model.name)]
    if len(found) > 1:
        raise UsageError(f"{name} may mean {' or '.join(m.name for m in found)}; give one of them")
    if not found:
        raise UsageError(
            f"the cache has no model {name}, and lmcast removes nothing outside its cache; "
            "`lmcast list` shows what it has"
        )
    return found[0]


def remove(model: CachedModel) -> None:
    """Delete a model's folders, unless somebody has put another file into one of them."""
    for folder in model.folders:
        if foreign := _foreign_file(folder):
            raise UsageError(f"{foreign} was not made by lmcast, and would be lost; move it away")
    for folder in model.folders:
        # It is moved first, so that an interruption leaves no half of it under its name.
        with writing(folder):
            aside = Path(tempfile.mkdtemp(dir=folder.parent, prefix=".removed-"))
            folder.rename(aside / folder.name)
            shutil.rmtree(aside)
            use_record(folder).unlink(missing_ok=True)


def _foreign_file(folder: Path) -> Path | None:
    if folder.parent.name == BUNDLES:
        return foreign_file(folder)
    paths = (p for p in folder.iterdir() if not (folder.parent.name == TUNING and p.is_dir()))
    return min((p for p in paths if p.name not in _OWN_FILES and p.name[0] != "."), default=None)


def size_of(folders: Iterable[Path]) -> int:
    """Return the bytes of the files that are in some folders, and linked from nowhere else."""
    files = [path.lstat() for folder in folders for path in folder.rglob("*") if path.is_file()]
    links = Counter(file.st_ino for file in files)
    return sum({f.st_ino: f.st_size for f in files if links[f.st_ino] >= f.st_nlink}.values())


def _entries() -> Iterator[tuple[Path, str, float]]:
    """Yield each folder that lmcast has made for a model, with that model's name and last use."""
    for kind in MODEL_FOLDERS:
        for folder in sorted((cache_folder() / kind).glob("*")):
            if folder.is_symlink() or not re.search(r"[0-9a-f]{16}$", folder.name):
                continue
            with contextlib.suppress(OSError, BundleError, LookupError, TypeError):
                if (record := use_record(folder)).exists():
                    yield folder, record.read_text("utf-8", "replace"), record.stat().st_mtime
                else:  # an earlier release kept no records, but a bundle names its source
                    manifest = read_manifest(folder)
                    if manifest["version"] == 1:
                        yield folder, str(manifest["source"]["name"]), folder.stat().st_mtime


def _short(name: str) -> str:
    return re.sub(r"^hf\.co/", "", name).lower()


def _short_names(name: str) -> set[str]:
    names = {_short(name), _short(name).partition(":")[0]}
    return names | {Path(name).name for name in names}
