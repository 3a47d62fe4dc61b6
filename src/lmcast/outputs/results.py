"""A file of results in JSON Lines, which grows as they come and survives a kill."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from lmcast.errors import UsageError
from lmcast.files import writing
from lmcast.outputs.drafts import drafting, sync
from lmcast.outputs.privacy import restrict


class Results:
    """The results so far, each a line by its `id`. They all begin with one prefix.

    A result with an `error` is not kept from an earlier run, so its row is tried again.
    """

    def __init__(self, path: Path, ids: Sequence[str], prefix: str, source: Path) -> None:
        self._path, self._ids, self._source = path, ids, source
        self._start = f'{{"id":"{prefix}'.encode()
        self.lines: dict[str, bytes] = {}

    @contextlib.contextmanager
    def opened(self, force: bool) -> Iterator[None]:
        """Take the file over for the block, and then put its results in the order of the ids.

        Raise UsageError if it holds anything but results for these ids, unless `force` drops that.
        """
        path = self._path
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a regular file; give the name of one")
        if path.exists() and path.samefile(self._source):
            raise UsageError(f"{path} is the file of requests itself; choose another name")
        lock = filelock.FileLock(path.with_name(f".{path.name}.lock"), timeout=0)
        try:
            with writing(path):
                lock.acquire()
        except filelock.Timeout:
            raise UsageError(f"another batch is writing to {path}; wait for it to end") from None
        try:
            with writing(path):
                self._read(force)
                self._rewrite()
            yield
            with writing(path):
                self._rewrite()
        finally:
            Path(lock.lock_file).unlink(missing_ok=True)
            lock.release()

    def add(self, result: Mapping[str, Any]) -> None:
        self.lines[result["id"]] = line = f"{json.dumps(result, separators=(',', ':'))}\n".encode()
        with writing(self._path), self._path.open("ab") as file:
            file.write(line)

    def _read(self, force: bool) -> None:
        *lines, last = (self._path.read_bytes() if self._path.exists() else b"").split(b"\n")
        if not self._start.startswith(last[: len(self._start)]):  # else a kill has cut it short
            lines.append(last)
        wanted = set(self._ids)
        for number, line in enumerate(lines, 1):
            result = _parsed(line) if line.startswith(self._start) else {}
            if result.get("id") in wanted and not result.get("error"):
                self.lines[result["id"]] = line + b"\n"
            elif line.strip() and not (force or result.get("error")):
                raise UsageError(
                    f"line {number} of {self._path} is not a result of these requests, with this "
                    "model and these options, so the file is left alone; choose another name, or "
                    "drop such lines with --force"
                )

    def _rewrite(self) -> None:
        target = self._path.resolve()
        with drafting(target.parent) as folder:
            draft = folder / target.name
            draft.write_bytes(b"".join(self.lines.get(id, b"") for id in self._ids))
            restrict(draft, [self._source], target)
            sync(draft)
            draft.replace(target)


def _parsed(line: bytes) -> dict[str, Any]:
    try:
        result: dict[str, Any] = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return result
