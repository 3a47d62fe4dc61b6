"""Cuts parts out of constants. A part rounds to exactly the values that it has in the whole."""

import math
from dataclasses import replace

import numpy as np

from lmcast.formats import Array, Coded, Format, Grouped, Stored
from lmcast.formats.activations import BLOCK
from lmcast.ir.leaves import Constant, constant_of
from lmcast.ir.tensor import Tensor, Type


def unit_of(format: Format) -> int:
    """Return how many columns a format rounds together. A part must start at a multiple of it."""
    return math.lcm(BLOCK, *(f.every for f in format.fields)) if isinstance(format, Grouped) else 1


def rows_of(tensor: Tensor, rows: Array, label: str) -> Tensor:
    """Return some rows of a constant matrix, or some values of a vector, as `name[label]`."""
    op = constant_of(tensor)
    return _changed(op, f"{op.name}[{label}]", op.stored.picked(rows))


def columns_of(tensor: Tensor, columns: range) -> Tensor:
    """Return a range of a constant matrix's columns, which must start at a multiple of its unit."""
    op, format = constant_of(tensor), tensor.format
    stored, start, stop = op.stored, columns.start, columns.stop
    name, shape = f"{op.name}[:,{start}:{stop}]", (tensor.dim(0), len(columns))
    if not isinstance(format, Grouped):
        return _changed(op, name, stored.changed(lambda values: values[:, start:stop], *shape))
    # The last group is rounded whole, and only then cut.
    end = min(tensor.width, stop + -stop % unit_of(format))
    groups = stored.changed(lambda values: values[:, start:end], shape[0], end - start)

    def fetch(rows: slice) -> Coded:
        needs_whole_rows = stored.format == format or format.per_channel
        source, first = (stored, start) if needs_whole_rows else (groups, 0)
        coded = source.encoded(rows, format, op.name)
        assert isinstance(coded, Coded)
        last = first + len(columns)
        fields = {
            f.name: coded.fields[f.name][:, first // f.every : -(-last // f.every)]
            for f in format.fields
        }
        return Coded(format, np.ascontiguousarray(coded.codes[:, first:last]), fields)

    return _changed(op, name, Stored(shape, fetch, format))


def _changed(op: Constant, name: str, stored: Stored) -> Tensor:
    return replace(op, name=name, type=Type(stored.shape, op.type.format), stored=stored)()
