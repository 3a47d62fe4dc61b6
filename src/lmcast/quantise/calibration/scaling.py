"""Activation-aware scales, after AWQ (Lin et al., 2023).

A column that matters more is multiplied up before rounding, so that its steps are finer. Whatever
makes that input is divided by as much, so the model stays the same and no op is added.
"""

from collections.abc import Iterable

import numpy as np

from lmcast.formats import Array
from lmcast.formats.levels import inverse
from lmcast.quantise.rescaling import MOST_GAIN


def column_gains(matrices: Iterable[Array], importance: Array) -> Array:
    """Return the factor for each column of some matrices that share an input.

    The exponents are those that measured best. Larger ones let a few columns set the steps of
    their groups.
    """
    squares = np.zeros_like(importance)
    for matrix in matrices:  # every row has its own steps, so each counts alike
        squares += np.einsum("r,rc,rc->c", inverse(np.vecdot(matrix, matrix)), matrix, matrix)
    logs = np.log(importance) / 8 - np.log(np.maximum(squares, 1e-20)) * (3 / 8)
    return np.asarray(np.exp(logs - np.median(logs)).clip(1 / MOST_GAIN, MOST_GAIN), np.float32)


def smoothing(matrices: Iterable[Array], peaks: Array) -> Array:
    """Return the gains, in quarters of an octave, that even out the `peaks` of an input's columns.

    It follows SmoothQuant (Xiao et al., 2022), for an input that has only one scale. The exponents
    are those that measured best.
    """
    weights = np.max([np.abs(matrix).max(axis=0) for matrix in matrices], axis=0)
    logs = 0.7 * np.log2(np.maximum(peaks, 1e-20)) - 0.3 * np.log2(np.maximum(weights, 1e-20))
    return np.asarray(np.rint(4 * (logs - np.median(logs)).clip(-4, 8)), int)
