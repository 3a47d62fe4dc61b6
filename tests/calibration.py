"""Calibrates a tiny checkpoint, for the tests of several families."""

import numpy as np

from lmcast.compiler.lowering import Tuning, lower
from lmcast.compiler.options import Options
from lmcast.families.opening import open_source
from lmcast.progress import Workers
from lmcast.quantise.calibration import open_tuner
from lmcast.quantise.calibration.text import FileText
from lmcast.quantise.weight_formats import size_candidates
from tests.checkpoints import reference_logits
from tests.graphs import interpreted_logits


def checked_calibration(folder):
    """Check that calibration lowers int4's error, and return the graph and each format's cost."""
    source, options = open_source(folder), Options(quant="int4", activations="float", batch=1)
    ids = [(np.random.default_rng(seed).zipf(1.5, 64) % 256).tolist() for seed in range(9)]
    plain, expected = lower(source, options), reference_logits(folder, ids[-1])
    with open_tuner(source, FileText(ids[:-1]), Workers(2)) as tuner:
        costs = tuner.costs(size_candidates(32), calibrated=False)
        with tuner.calibrated(plain.formats) as (values, *_):
            graphs = plain.graphs["step"], lower(source, options, Tuning({}, values)).graphs["step"]
            before, after = (abs(interpreted_logits(g, ids[-1]) - expected).mean() for g in graphs)
    assert after < before
    return graphs[0], costs
