"""A folder of loose files that lmcast writes, such as an export. It holds one build at a time."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from lmcast.errors import UsageError
from lmcast.files import checksum_of
from lmcast.outputs.drafts import DRAFTS, drafting, sync
from lmcast.outputs.privacy import restrict

# Its first line names the build. Each other line has one of that build's files and its checksum.
_LIST = ".lmcast-files"

_REMEDY = "choose another folder, or write over it with --force"


class OutputFolder:
    """More of the same build is added to it, and another build replaces the last one's files."""

    def __init__(self, path: Path, build: str, force: bool, inputs: Sequence[Path]) -> None:
        self._path, self._build, self._force, self._inputs = path, build, force, inputs
        if path.exists() and not path.is_dir():
            raise UsageError(f"{path} is a file, so it is left alone; give the name of a folder")
        if path.exists() and any(path.samefile(p if p.is_dir() else p.parent) for p in inputs):
            raise UsageError(f"{path} holds the source, so it is left alone; choose another")
        names = [each.name for each in path.glob("*") if not each.name.startswith(DRAFTS)]
        if names and _LIST not in names and not force:
            raise UsageError(f"{path} holds something else, so it is left alone; {_REMEDY}")
        last, self._listed = _read_list(path / _LIST)
        self._outdated = list(self._listed) if last != build else []
        for name in self._outdated:
            self.require_replaceable(name)

    @contextlib.contextmanager
    def writing(self) -> Iterator["Draft"]:
        """The folder changes only once the whole block has succeeded."""
        with drafting(self._path if self._path.exists() else self._path.parent) as path:
            yield (draft := Draft(path, self))
            self._publish(draft)

    def require_replaceable(self, name: str) -> None:
        path = self._path / name
        if path.exists() and not (self._force or self._is_own(name)):
            raise UsageError(
                f"{path} was edited or not written by lmcast, so it is left alone; {_REMEDY}"
            )

    def _is_own(self, name: str) -> bool:
        path = self._path / name
        return name in self._listed and path.is_file() and checksum_of(path) == self._listed[name]

    def _publish(self, draft: "Draft") -> None:
        listed = {name: sum for name, sum in self._listed.items() if name not in self._outdated}
        for name in draft.names:
            self.require_replaceable(name)
            listed[name] = checksum_of(draft.path / name)
            sync(draft.path / name)
        lines = [self._build, *(f"{name}\t{sum}" for name, sum in listed.items())]
        (draft.path / _LIST).write_text("\n".join(lines) + "\n", encoding="utf-8")
        replaced = [p for name in self._listed if (p := self._path / name).exists()]
        restrict(draft.path, [*self._inputs, *replaced])
        # The first release listed no checksums, so its files were let go by `force` alone.
        owned = (n for n in self._outdated if self._is_own(n) or not self._listed[n])
        unneeded = [n for n in owned if n not in draft.names and (self._path / n).is_file()]

        if not self._path.exists():
            draft.path.rename(self._path)
            return
        for name in (*draft.names, _LIST):
            (self._path / name).parent.mkdir(exist_ok=True)
            (draft.path / name).replace(self._path / name)
        for path in (self._path / name for name in unneeded):
            path.unlink()
            with contextlib.suppress(OSError):  # it holds more
                path.parent.rmdir()


class Draft:
    """The files of a build, while they are being written."""

    def __init__(self, path: Path, folder: OutputFolder) -> None:
        self.path, self.names, self._folder = path, list[str](), folder

    def file(self, name: str) -> Path:
        """Where to write one."""
        if name not in self.names:
            self._folder.require_replaceable(name)
            self.names.append(name)
        (self.path / name).parent.mkdir(exist_ok=True)
        return self.path / name


def _read_list(path: Path) -> tuple[str, dict[str, str]]:
    """The last build, and the checksums of its files."""
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    build, *lines = text.splitlines() or [""]
    entries = (line.partition("\t") for line in lines)
    inside = ((name, sum) for name, _, sum in entries if ".." not in name and name[:1] != "/")
    return build, {name: sum for name, sum in inside if name}
