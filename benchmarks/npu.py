"""Measures the NPU's simulated speed on a model's shape, and how long its compiler takes."""

import tempfile
import time
from pathlib import Path

import lmcast
from benchmarks.report import print_table
from benchmarks.shapes import random_checkpoint
from lmcast.compiler.inputs import Inputs
from lmcast.compiler.options import read_options
from lmcast.compiler.pipeline import compile_bundle
from lmcast.compiler.planning import plan_model
from lmcast.devices.npu.backend import Backend
from lmcast.devices.npu.chip import read_chip
from lmcast.devices.npu.encode import encode
from lmcast.devices.npu.statistics import statistics
from lmcast.families.opening import open_outline
from lmcast.runtime.calibration_text import sample

CHIPS = ("small", "large")
SPLIT = {"device": "npu", "split": "layers", "context": 2048, "chunk": 128, "batch": 1}


def rooflines(config: Path) -> None:
    """Print each chip's simulated speed, its share of the roofline, and the estimate's error."""
    rows = []
    for chip in CHIPS:
        planned = plan_model(
            open_outline(config), read_options({"device": f"npu:{chip}", "batch": 1})
        )
        for segment in planned.arrangement.segments.values():
            compilation = Backend(read_chip(chip), encode).compilation(segment)
            scheduled, count = compilation.scheduled(), segment.capacity.rows
            for depth in (0, 2048):
                found = statistics(compilation, *scheduled, depth)
                limit = max(found["roofline_cycles"], key=found["roofline_cycles"].get)
                speed, share = (
                    f"{count / found['seconds']:,.1f}",
                    f"{found['share_of_roofline']:.0%}",
                )
                error = f"{found['estimated_cycles'] / found['cycles'] - 1:+.1%}"
                rows.append([chip, str(count), str(depth), speed, f"{share} of {limit}", error])
    print_table(["Chip", "Rows", "Depth", "Simulated tokens/s", "Roofline", "Estimate"], rows)


def compile_times(config: Path, with_weights: bool) -> None:
    """Print how long a split model takes to schedule and, `with_weights`, to compile."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        count = len(list(lmcast.compile(config, folder, stop_after="schedule", **SPLIT).glob("*/")))
        print(
            f"{count} pieces tiled, allocated and scheduled in {time.perf_counter() - start:.0f} s"
        )
    if with_weights:
        inputs = Inputs(random_checkpoint(config), {})
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            compile_bundle(inputs, Path(folder), read_options(SPLIT), False, sample)
            print(f"With random weights and check files: {time.perf_counter() - start:.0f} s")
