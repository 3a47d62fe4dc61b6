"""Runs the float model on some text, from which `--size` and `--calibrate` learn what matters.

The text is cut into *windows*, which are sequences of at most 512 tokens. The model runs on them in
NumPy, one layer at a time. Each layer's results go into a journal on disk, from which an
interrupted run resumes.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from lmcast.cache import TUNING, compiler_digest, key_of, note_use
from lmcast.files import private_cache_folder
from lmcast.formats import Array, Grouped, WeightFormat
from lmcast.formats.arithmetic import UNSTATED, Arithmetic
from lmcast.progress import Workers
from lmcast.quantise.calibration.journal import Journal, open_journal
from lmcast.quantise.calibration.layers import Calibrated, calibrate
from lmcast.quantise.calibration.sensitivity import measure_costs
from lmcast.quantise.calibration.stages import TextRun, stages_of
from lmcast.quantise.calibration.text import Text
from lmcast.quantise.weight_formats import Costs
from lmcast.sources import Checkpoint


@dataclass(frozen=True)
class Tuner:
    """Measures and calibrates the matrices of one checkpoint, on one text."""

    checkpoint: Checkpoint
    text: Text
    journal: Journal
    workers: Workers

    def costs(self, formats: list[Grouped], calibrated: bool) -> Costs:
        """Estimate the KL divergence that each format would add in each matrix.

        `calibrated` says whether the matrices will be rounded with error feedback.
        """
        # A third of the windows ranks the matrices well enough.
        key = key_of("costs", [format.name for format in formats], calibrated)
        windows = self._windows()
        sample = windows[:: -(-len(windows) // 8)]
        return measure_costs(self._run(key, sample), formats, calibrated)

    @contextlib.contextmanager
    def calibrated(
        self,
        formats: Mapping[str, WeightFormat],
        arithmetic: Arithmetic = UNSTATED,
    ) -> Iterator[Calibrated]:
        """Yield the constants that calibration changes, and any scales that a device needs.

        They stay on disk until the `with` block has succeeded.
        """
        names = {name: format.name for name, format in formats.items()}
        key = key_of("rounding", names, arithmetic.activations)
        yield calibrate(self._run(key, self._windows()), formats, arithmetic)
        self.journal.drop(key)

    def _windows(self) -> list[Array]:
        return self.text.windows(self.journal, self.workers)

    def _run(self, key: str, windows: list[Array]) -> TextRun:
        stages = stages_of(self.checkpoint, max(map(len, windows)))
        return TextRun(stages, windows, self.journal.inside(key), self.workers)


@contextlib.contextmanager
def open_tuner(checkpoint: Checkpoint, text: Text, workers: Workers) -> Iterator[Tuner]:
    """Yield a tuner whose journal is in the cache, where it finds what earlier runs have left."""
    key = key_of(checkpoint.name, checkpoint.fingerprint, text.digest, compiler_digest())
    note_use(folder := private_cache_folder(TUNING) / key, checkpoint.name)
    with open_journal(folder) as journal:
        yield Tuner(checkpoint, text, journal, workers)
