"""An output is readable only by those who can read all that it is made from, and replaces."""

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path


def restrict(output: Path, inputs: Iterable[Path], replaced: Path | None = None) -> None:
    """Takes permissions from a file, or a folder and all in it. It keeps `replaced`'s group."""
    own, limits = _tree(output), [path.stat() for path in inputs]
    if replaced and replaced.exists():
        limits += [path.stat() for path in _tree(replaced)]
        with contextlib.suppress(OSError):  # the user may not be in that group
            for path in own:
                os.chown(path, -1, replaced.stat().st_gid)
    mask = 0
    for status in limits:
        mask |= _denied(status, output.stat().st_gid)
    for path in own:
        if (mode := stat.S_IMODE(path.stat().st_mode)) & mask:
            path.chmod(mode & ~mask)


def _denied(status: os.stat_result, group: int) -> int:
    """The permission bits, in a file of this group, of those who cannot use the given file."""
    needed = stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else stat.S_IROTH
    if status.st_mode & needed:
        return 0
    is_shared = status.st_gid == group and status.st_mode & needed << 3
    return stat.S_IRWXO if is_shared else stat.S_IRWXO | stat.S_IRWXG


def _tree(root: Path) -> list[Path]:
    return [root, *(path for path in root.rglob("*") if not path.is_symlink())]
