"""A folder of loose files that lmcast writes, such as an export. It holds one build at a time."""

import contextlib
import json
from pathlib import Path

from lmcast.errors import UsageError

# Its first line names the build, and each other line one of that build's files.
_MARK = ".lmcast-files"


class OutputFolder:
    """More of the same build is added to it. Another build first removes the last one's files."""

    def __init__(self, path: Path, build: object) -> None:
        self.path, self._mark, name = path, path / _MARK, json.dumps(build, sort_keys=True)
        if path.exists() and not (
            self._mark.is_file() or (path.is_dir() and not any(path.iterdir()))
        ):
            raise UsageError(
                f"{path} exists and holds something else, so it is left alone; choose another"
            )
        path.mkdir(parents=True, exist_ok=True)
        last, *files = self._mark.read_text().splitlines() or [""] if self._mark.exists() else [""]
        self._own = set(files)
        if last != name:
            for file in (path / each for each in files if ".." not in each and each[:1] != "/"):
                file.unlink(missing_ok=True)
                with contextlib.suppress(OSError):
                    file.parent.rmdir()
            self._mark.write_text(f"{name}\n")
            self._own.clear()

    def file(self, name: str) -> Path:
        """Where to write one."""
        if name not in self._own:
            if (self.path / name).exists():
                raise UsageError(
                    f"{self.path / name} is not lmcast's, and would be lost; move it away"
                )
            with self._mark.open("a") as mark:
                print(name, file=mark)
            self._own.add(name)
        (self.path / name).parent.mkdir(exist_ok=True)
        return self.path / name
