"""Ten times the usual prompt, requests and layers, beside what the arithmetic needs."""

import multiprocessing
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path
from time import perf_counter

import numpy as np

import lmcast
from benchmarks.checkpoints import SMOL_135M, checkpoint, write_random
from benchmarks.contenders import Settings
from benchmarks.limits import probe
from benchmarks.report import describe, print_table
from lmcast.api import manifest_of
from lmcast.tools.plan import Report

_PROMPT, _REQUESTS, _LAYERS = 512, 16, 22
_NARROW = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8}


def compare_scales(settings: Settings) -> None:
    """Each measurement has a process of its own, whose peak memory counts."""
    source, limits, rows = checkpoint(SMOL_135M), probe(settings.threads, "native"), []
    assert limits

    def row(name: str, pairs: list[tuple[float, int]], time: float, memory: int | None) -> None:
        (short, less), (long, more) = pairs
        grown = [f"{n / 1e6:+.0f} MB" if n is not None else "" for n in (more - less, memory)]
        rows.append([name, f"{short:.2f} s", f"{long / short:.1f}×", f"{time:.1f}×", *grown])

    with tempfile.TemporaryDirectory() as folder:
        bundle = lmcast.compile(source, Path(folder, "usual"), quant="int4", context=8192)
        work = [
            w for each in Report(manifest_of(bundle, {}), 1).launches("step") for w in each.work
        ]

        def prefill(n: int) -> float:
            rows = sum(w.row_macs for w in work if w.rows == "rows") * n / limits.int8
            return rows + sum(w.position_macs for w in work) * n * n / 2 / limits.f32

        times = [_alone(_answer, bundle, n * _PROMPT, 1, 1, settings.threads) for n in (1, 10)]
        cache = 9 * _PROMPT * sum(w.position_bytes for w in work)
        row(f"A prompt of {_PROMPT}", times, prefill(10 * _PROMPT) / prefill(_PROMPT), cache)
        times = [_alone(_answer, bundle, 32, n * _REQUESTS, 32, settings.threads) for n in (1, 10)]
        row(f"{_REQUESTS} requests", times, 10, 0)

        compiles, prompts, answers, sizes, reads = [], [], [], [], []
        for count in (_LAYERS, _LAYERS, 10 * _LAYERS):  # the first fills the kernels' cache
            if not (deep := Path(folder, f"source-{count}")).exists():
                write_random(deep, num_hidden_layers=count, **_NARROW)
            compiles.append(_alone(_compile, deep, bundle := Path(folder, "deep")))
            prompts.append(_alone(_answer, bundle, _PROMPT, 1, 1, settings.threads))
            answers.append(_alone(_answer, bundle, 1, 1, 64, settings.threads))
            report = Report(manifest_of(bundle, {}), 1)
            sizes.append(
                report.memory["weights"] + report.ceilings[1].bytes - report.ceilings[0].bytes
            )
            reads.append(report.ceilings[0].bytes)
        row(f"{_LAYERS} layers: compiling", compiles[1:], sizes[2] / sizes[1], None)
        # Prefill skips most of the last layer.
        deeper, more = (10 * _LAYERS - 1) / (_LAYERS - 1), sizes[2] - sizes[1]
        row(f"{_LAYERS} layers: prefill", prompts[1:], deeper, more)
        row(f"{_LAYERS} layers: decode", answers[1:], reads[2] / reads[1], more)
    print(f"{describe(settings)}. SmolLM2-135M, or for the layers a Llama 512 wide, in int4.")
    print_table(["Usual", "Takes", "Ten times that", "Arithmetic", "Memory", "Arithmetic"], rows)


def _alone(work: Callable[..., float], *arguments: object) -> tuple[float, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, work, *arguments).result()


def _measured(work: Callable[..., float], *arguments: object) -> tuple[float, int]:
    """Mapped files do not count: the system takes their pages back as it needs them."""
    warnings.simplefilter("ignore")
    with ThreadPoolExecutor(1) as pool:
        seconds, peak = pool.submit(work, *arguments), 0
        while wait([seconds], 0.02).not_done:
            kilobytes = Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]
            peak = max(peak, int(kilobytes) * 1024)
    return seconds.result(), peak


def _answer(bundle: Path, length: int, count: int, tokens: int, threads: int) -> float:
    with lmcast.load(bundle, threads=threads, cache_tokens=0) as model:
        prompts, times = np.random.default_rng(0).integers(1000, size=(count, length)).tolist(), []
        for _ in range(5):
            start = perf_counter()
            model.generate_batch(prompts, max_tokens=tokens, ignore_eos=True)
            times.append(perf_counter() - start)
    return min(times)


def _compile(source: Path, bundle: Path) -> float:
    start = perf_counter()
    lmcast.compile(source, bundle, quant="int4", context=_PROMPT + 32, batch=1)
    return perf_counter() - start
