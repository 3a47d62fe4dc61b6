"""Times the scoring of choices that share a long prompt, with the prefix cache and without."""

import statistics
import tempfile
import time

import numpy as np

import lmcast
from benchmarks.checkpoints import SMOL_135M
from benchmarks.report import print_table
from lmcast.native import host
from tests.serving import serving

SHARED, CHOICES, CHOICE_TOKENS = 500, 4, 4


def compare_scoring(threads: int, repetitions: int) -> None:
    """Send a server the requests that lm-evaluation-harness does, for one question at a time."""
    rng, seconds = np.random.default_rng(0), {True: [], False: []}
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(lmcast.compile(SMOL_135M.repository, folder), "-t", threads) as server,
    ):
        for _ in range(repetitions + 1):
            for is_cached, times in seconds.items():
                shared = rng.integers(100, 40_000, SHARED).tolist()
                endings = rng.integers(100, 40_000, (CHOICES, CHOICE_TOKENS)).tolist()
                start = time.perf_counter()
                for ending in endings:
                    body = {"prompt": shared + ending, "cache_prompt": is_cached}
                    body |= {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
                    status, text = server.fetch("/v1/completions", body)
                    assert status == 200, text
                times.append(time.perf_counter() - start)
    cached, cold = (statistics.median(times[1:]) for times in seconds.values())
    print(f"{host.name()}, {threads} threads, {SHARED} shared tokens and {CHOICES} choices")
    row = [f"{cold:.2f}", f"{cached:.2f}", f"{cold / cached:.1f}×"]
    print_table(["Without the cache, s", "With it, s", "Ratio"], [row])
