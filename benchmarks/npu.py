"""The NPU's simulated speed on a model's shape, and how long its compiler takes."""

import math
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import lmcast
from benchmarks.report import print_table
from lmcast.compiler.options import read_options
from lmcast.compiler.pipeline import compile_bundle
from lmcast.compiler.planning import plan_model
from lmcast.devices.npu.backend import Backend
from lmcast.devices.npu.statistics import statistics
from lmcast.formats import Stored
from lmcast.runtime.own_text import sample
from lmcast.sources import open_outline

CHIPS = ("small", "large")
SPLIT = {"device": "npu", "split": "layers", "context": 2048, "chunk": 128, "batch": 1}


def rooflines(config: Path) -> None:
    rows = []
    for chip in CHIPS:
        planned = plan_model(
            open_outline(config), read_options({"device": f"npu:{chip}", "batch": 1})
        )
        for segment in planned.arrangement.segments.values():
            compilation = Backend(chip).compilation(segment)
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
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        count = len(list(lmcast.compile(config, folder, stop_after="schedule", **SPLIT).glob("*/")))
        print(
            f"{count} pieces tiled, allocated and scheduled in {time.perf_counter() - start:.0f} s"
        )
    if with_weights:
        tensors = _random_tensors(config)
        checkpoint = replace(open_outline(config), open_tensors=lambda: tensors)
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            compile_bundle(checkpoint, Path(folder), read_options(SPLIT), False, sample)
            print(f"With random weights and check files: {time.perf_counter() - start:.0f} s")


def _random_tensors(path: Path) -> dict[str, Stored]:
    """Each is a window on one pool of random numbers, so that none takes memory or time."""
    import torch
    import transformers

    from tests.checkpoints import model_class

    config = transformers.AutoConfig.from_pretrained(path)
    with torch.device("meta"):
        model = model_class(config).from_config(config)
    pool = np.random.default_rng(0).standard_normal(1 << 24, np.float32) * np.float32(0.02)

    def stored(shape: tuple[int, ...], first: int) -> Stored:
        rows = sliding_window_view(pool[first:], math.prod(shape[1:]))[: shape[0]]
        return Stored(shape, lambda picked: rows[picked].reshape(-1, *shape[1:]))

    return {n: stored(tuple(p.shape), i) for i, (n, p) in enumerate(model.named_parameters())}
