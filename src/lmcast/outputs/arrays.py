"""Writes a matrix as a `.npy` file, row by row, and overwrites only what lmcast wrote.

The format has no place for a seal that every reader would skip, so the checksum of each file that
has been written is noted in the cache.
"""

import contextlib
import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from lmcast.errors import UsageError
from lmcast.files import cache_folder, writing
from lmcast.outputs.drafts import drafting, sync
from lmcast.outputs.privacy import restrict
from lmcast.outputs.sealed import check_destination


def check_array_destination(path: Path, force: bool, inputs: Iterable[Path]) -> None:
    """Raise UsageError unless a matrix that is made from the `inputs` may be written to `path`."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise UsageError(f"{path} is not a regular file; give the name of one")
    check_destination(path, force or (path.is_file() and _note_for(path).exists()), inputs)


def write_rows(
    path: Path,
    shape: tuple[int, int],
    rows: Iterable[NDArray[np.float32]],
    force: bool,
    inputs: Sequence[Path],
) -> None:
    """Write float32 rows. The file takes its place only once it is whole."""
    target, count = path.resolve(), 0
    with writing(path), drafting(target.parent) as folder:
        with (draft := folder / target.name).open("wb") as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            for row in rows:
                file.write(row.astype("<f4").tobytes())
                count += 1
        if count != shape[0]:
            raise UsageError("the texts changed while they were read; run the command again")
        restrict(draft, inputs, target)
        sync(draft)
        check_array_destination(target, force, inputs)
        with contextlib.suppress(OSError):  # without a cache, the next run needs --force
            (note := _note_for(draft)).parent.mkdir(parents=True, exist_ok=True)
            note.touch()
        draft.replace(target)


def _note_for(path: Path) -> Path:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, xxhash.xxh3_128)
    return cache_folder() / "written" / digest.hexdigest()
