"""Keeps matrices' codes on disk as they are rounded, so that they need not be rounded again."""

import tempfile
import threading
import weakref
from collections.abc import Iterator

import numpy as np

from lmcast.files import save_array
from lmcast.formats import Array, Coded, Grouped, Plain, Stored
from lmcast.ir.leaves import Constant
from lmcast.ir.tensor import Tensor


class Spool:
    """A temporary file of quantised matrices. Packing writes it, and check files read it."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(prefix="lmcast-"), threading.Lock()  # noqa: SIM115
        self._kept: dict[tuple[Stored, Grouped], Stored] = {}
        weakref.finalize(self, self._file.close)

    def encoded(self, matrix: Tensor) -> Iterator[Array | Coded]:
        """Yield a matrix in its format, slab by slab, and keep the codes."""
        op, format, slabs = matrix.op, matrix.format, list[Stored]()
        assert isinstance(op, Constant) and isinstance(format, Plain | Grouped)
        for rows in op.stored.slabs():
            yield (slab := op.stored.encoded(rows, format, op.name))
            if isinstance(slab, Coded):
                slabs.append(self._keep(slab))
        if isinstance(format, Grouped):
            self._kept[op.stored, format] = Stored.joined(slabs)

    def stored(self, constant: Tensor) -> Stored:
        """Return a constant's values from the kept codes if there are any, else from the source."""
        assert isinstance(constant.op, Constant)
        source, format = constant.op.stored, constant.format
        return self._kept.get((source, format), source) if isinstance(format, Grouped) else source

    def _keep(self, slab: Coded) -> Stored:
        shape, format, names = slab.codes.shape, slab.format, list(slab.fields)
        with self._lock:
            start = self._file.seek(0, 2)
            for array in (slab.codes, *slab.fields.values()):
                save_array(self._file, array)

        def fetch(rows: slice) -> Coded:
            with self._lock:
                self._file.seek(start)
                codes, *fields = (np.load(self._file) for _ in range(1 + len(names)))
            return Coded(format, codes, dict(zip(names, fields, strict=True)))[rows]

        return Stored(shape, fetch, format)
