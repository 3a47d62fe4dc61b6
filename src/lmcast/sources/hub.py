"""Presents a repository on the Hugging Face hub, or on a mirror of it, as a folder.

The commit is settled first, by fetching `config.json` if there is one, and all other files come
from it. A mirror may be unable to list that commit's files, and then each is requested by name.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from lmcast.cache import key_of
from lmcast.errors import SourceError, Unreachable
from lmcast.files import cache_folder
from lmcast.sources import lora
from lmcast.sources.checkpoint import CONFIG_FILE
from lmcast.sources.file import SourceFile
from lmcast.sources.folder import Folder
from lmcast.sources.hub_names import HubName

_PARALLEL_DOWNLOADS = 8


class HubFolder(Folder):
    """A repository whose files are downloaded into the hub client's cache on first use."""

    def __init__(self, name: HubName, preferred: str | None = None) -> None:
        """Open the name's revision or else, if that is still served, the `preferred` commit."""
        revision = name.revision or preferred
        try:
            # Some mirrors serve only the main branch, which may be the commit that is wanted.
            path = _snapshot(name.repository, revision) if revision else None
            is_found, path = bool(path), path or _snapshot(name.repository, None)
        except Exception as cause:  # the client passes on its HTTP library's errors too
            raise _error(_why_not_opened(name.repository, cause), cause) from cause
        assert path
        if name.revision and not (is_found or path.name.startswith(name.revision)):
            raise SourceError(f"{name.repository} has no branch, tag or commit {name.revision}")
        super().__init__(path, name.repository, path.name)
        self._listing = _list_files(name.repository, path.name)

    @property
    def is_listed(self) -> bool:
        return self._listing is not None

    def tag_of(self, name: str) -> str:
        """Return a text that changes whenever a file's content does, without downloading it.

        That is its ETag, by which the client's cache names the file that a snapshot links to.
        """
        if (path := self.path / name).is_symlink():
            return path.readlink().name
        if path.exists():
            return self.file(name).digest
        for revision in (self.revision, "main"):
            try:
                found = hub.get_hf_file_metadata(hub.hf_hub_url(self.name, name, revision=revision))
            except Exception as cause:
                if _status(cause) == 404:
                    continue
                raise _error(_why_not_fetched(self.name, name, cause), cause) from cause
            if found.commit_hash != self.revision:
                raise SourceError(f"{self.name} changed while it was being fetched; try again")
            return str(found.etag or self.revision)
        raise SourceError(f"{self.name} should have {name}, but the hub does not serve it")

    def has(self, name: str) -> bool:
        return (
            self._ask_for(name, download=False) if self._listing is None else name in self._listing
        )

    def matching(self, pattern: str) -> list[str]:
        if self._listing is None:
            return super().matching(pattern)
        return sorted(name for name in self._listing if fnmatchcase(name, pattern))

    def file(self, name: str) -> SourceFile:
        if not self._ask_for(name, download=True):
            raise SourceError(f"{self.name} should have {name}, but the hub does not serve it")
        return super().file(name)

    def files(self, names: list[str]) -> list[SourceFile]:
        pool = ThreadPoolExecutor(_PARALLEL_DOWNLOADS)
        try:
            return list(pool.map(self.file, names))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _ask_for(self, name: str, download: bool) -> bool:
        """Return whether the repository has a file, and perhaps download it.

        Only a 404 means that the file is absent. Any other failure raises SourceError.
        """
        if (self.path / name).exists():
            return True
        known = hub.try_to_load_from_cache(self.name, name, revision=self.revision)
        if known is hub._CACHED_NO_EXIST and self._listing is None:
            return False
        # The client remembers the hub's own 404s but not a mirror's, so a marker file does.
        absence_marker = cache_folder() / "absent" / key_of(self.name, self.revision, name)
        for revision in (self.revision, "main"):  # some mirrors serve only the branch
            try:
                commit = _request(self.name, name, revision, download)
            except Exception as cause:
                if _status(cause) == 404:
                    continue
                if _status(cause) is None and absence_marker.exists():  # there is no network
                    return False
                raise _error(_why_not_fetched(self.name, name, cause), cause) from cause
            if commit != self.revision:
                raise SourceError(f"{self.name} changed while it was being fetched; try again")
            return True
        with contextlib.suppress(OSError):  # the cache may be read-only
            absence_marker.parent.mkdir(parents=True, exist_ok=True)
            absence_marker.touch()
        return False


def download_sizes() -> dict[str, int]:
    """Return the bytes that each model takes in the hub client's cache, by its repository."""
    try:
        repositories = hub.scan_cache_dir(hub.constants.HF_HUB_CACHE).repos
    except errors.CacheNotFound:
        return {}
    return {r.repo_id: r.size_on_disk for r in repositories if r.repo_type == "model"}


def _snapshot(repository: str, revision: str | None) -> Path | None:
    """Return the cache's folder for a revision, or None if one is given and the hub lacks it."""
    try:
        return _snapshot_with(CONFIG_FILE, repository, revision)
    except Exception as cause:
        if _status(cause) not in (None, 404):
            raise
        # A repository of an adapter, or of GGUF files, may have no config.
        for other in (partial(_snapshot_with, lora.CONFIG_FILE), _listed_snapshot):
            with contextlib.suppress(Exception):
                return other(repository, revision)
        if revision and _status(cause) == 404:
            return None
        raise


def _snapshot_with(name: str, repository: str, revision: str | None) -> Path:
    """Settle a revision's commit by fetching one small file."""
    path = hub.hf_hub_download(repository, name, revision=revision, tqdm_class=_SilentBar)
    return Path(path).parent


def _listed_snapshot(repository: str, revision: str | None) -> Path:
    """Settle a revision's commit, and keep its listing in the cache, which later serves offline."""
    return Path(
        hub.snapshot_download(
            repository, revision=revision, allow_patterns=[CONFIG_FILE], tqdm_class=_SilentBar
        )
    )


def _request(repository: str, name: str, revision: str | None, download: bool) -> str:
    """Request a file, and return the commit that the hub serves it from."""
    if not download:
        return hub.hf_hub_download(repository, name, revision=revision, dry_run=True).commit_hash
    bar = None if name.endswith((".safetensors", ".gguf")) else _SilentBar
    path = hub.hf_hub_download(repository, name, revision=revision, tqdm_class=bar)
    return Path(path).parents[name.count("/")].name


class _SilentBar(tqdm):
    """A progress bar that shows nothing."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **{**keywords, "disable": True})  # type: ignore[no-untyped-call]


def _list_files(repository: str, commit: str) -> frozenset[str] | None:
    """Return the names of a commit's files, or None if the hub cannot list them."""

    def cached() -> frozenset[str]:
        return frozenset(f.path for f in hub.get_cached_repo_tree(repository, revision=commit))

    try:
        try:
            return cached()
        except errors.CachedRepoTreeNotFoundError:
            _listed_snapshot(repository, commit)
            return cached()
    except Exception:  # whatever the cause, fetching by name will succeed or report it
        return None


def _status(error: BaseException | None) -> int | None:
    """Return the HTTP status behind an error, or None if the hub did not answer."""
    while error is not None and not isinstance(error, errors.HfHubHTTPError):
        error = error.__cause__
    return None if error is None else int(error.response.status_code)


def _error(message: str, cause: Exception) -> SourceError:
    """Return the error for a failed request. A hub that is down or busy is `Unreachable` too."""
    status = _status(cause) or 500
    return (Unreachable if status == 429 or status >= 500 else SourceError)(message)


def _why_not_opened(repository: str, cause: Exception) -> str:
    """Return the error message for a repository whose `config.json` could not be fetched."""
    if isinstance(cause, errors.RemoteEntryNotFoundError):
        return (
            f"{repository} has no {CONFIG_FILE}, so it is not a checkpoint; "
            "if it holds GGUF files, fetch one with `hf download` and give its path"
        )
    if isinstance(cause, errors.GatedRepoError):
        return _why_not_fetched(repository, CONFIG_FILE, cause)
    if _status(cause) in (401, 403, 404):
        return (
            f"there is no folder {repository}, and Hugging Face has no public model of that "
            "name; check the spelling, or if the model is private, run `hf auth login`"
        )
    return (
        f"there is no folder {repository}, and {_why_not_fetched(repository, CONFIG_FILE, cause)}"
    )


def _why_not_fetched(repository: str, name: str, cause: Exception) -> str:
    """Return the error message for a failed download, with its remedy."""
    if isinstance(cause, errors.GatedRepoError):
        return f"{repository} is gated; accept its terms on huggingface.co, and run `hf auth login`"
    if hub.is_offline_mode():
        reason = "it is not in the cache and HF_HUB_OFFLINE is set; unset it, or give a folder"
    elif (status := _status(cause)) == 429:
        reason = "the hub is limiting requests (429); wait, or run `hf auth login`, and try again"
    elif status in (401, 403):
        reason = f"the hub denies access ({status}); run `hf auth login` as a user with access"
    elif status:
        reason = f"the hub answered {status}; try again later"
    else:
        said = str(cause.__cause__ or cause).strip().partition("\n")[0]
        reason = f"{said}; check the network and the disk, and try again"
    return f"{name} of {repository} could not be fetched from Hugging Face: {reason}"
