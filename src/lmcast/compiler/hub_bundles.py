"""Remembers which cached bundle a name on the hub gave, so that it runs without its download."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from lmcast.cache import BUNDLES, key_of
from lmcast.files import cache_folder, private_cache_folder
from lmcast.sources.hub_names import HubName

_FOLDER = "hub"


class Known(msgspec.Struct, frozen=True):
    """The bundle that was last built for a name and some options."""

    entry: str  # the name of its folder in the cache
    source: str  # the checkpoint's name
    commit: str | None
    builder: str  # a key of the compiler and the hardware

    @property
    def folder(self) -> Path:
        return cache_folder() / BUNDLES / Path(self.entry).name


@dataclass(frozen=True)
class HubRequest:
    """A name on the hub, with all that the user has said about how to compile it."""

    name: HubName
    options: object

    def known(self) -> Known | None:
        """Return what was last noted for this request, if its bundle is still there."""
        with contextlib.suppress(OSError, msgspec.DecodeError):
            data = (cache_folder() / _FOLDER / self._key).read_bytes()
            if (known := msgspec.json.decode(data, type=Known)).folder.exists():
                return known
        return None

    def note(self, known: Known) -> None:
        with contextlib.suppress(OSError):  # the cache may be read-only
            (private_cache_folder(_FOLDER) / self._key).write_bytes(msgspec.json.encode(known))

    @property
    def _key(self) -> str:
        return key_of(self.name, self.options)
