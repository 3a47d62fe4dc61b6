"""Times the C tokenizer on its worst texts, and measures what further C handles cost."""

import statistics
import tempfile
import time
from pathlib import Path

import psutil

import lmcast
from benchmarks.checkpoints import SMOL_135M
from benchmarks.report import print_table
from lmcast.bundle.read import open_bundle
from lmcast.bundle.sizes import state_tensors
from lmcast.native import host
from lmcast.native.text.check import NativeTokenizer
from lmcast.native.text.tokenizer import tokenizer_tables
from tests.native.calls import Native
from tests.native.test_tokenizer import REAL, real

MEGABYTE, HANDLES, CONTEXT = 10**6, 4, 512
_PROSE = "\n".join(path.read_text() for path in sorted(Path(__file__).parents[1].glob("docs/*.md")))


def time_tokenizers() -> None:
    """Print the median of three runs on each text. The prose is lmcast's manual, repeated."""
    prose = (_PROSE.encode() * 200)[: 10 * MEGABYTE].decode(errors="ignore")
    texts, rows = (prose, "a" * MEGABYTE, " " * MEGABYTE), []
    for name in REAL:
        tokenizer = NativeTokenizer(tokenizer_tables(real(name)))
        medians = (statistics.median(_seconds(tokenizer, t) for _ in range(3)) for t in texts)
        rows.append([name, *(f"{median:.2f}" for median in medians)])
    print(f"{host.name()}, one thread, seconds")
    print_table(["Tokenizer", "10 MB of prose", "1 MB of one letter", "1 MB of spaces"], rows)


def _seconds(tokenizer: NativeTokenizer, text: str) -> float:
    start = time.perf_counter()
    tokenizer.encode(text)
    return time.perf_counter() - start


def measure_handles() -> None:
    """Print how the resident memory grows with each handle, once that has filled its context."""
    with tempfile.TemporaryDirectory() as folder:
        bundle = lmcast.compile(SMOL_135M.repository, folder, context=CONTEXT, batch=1)
        manifest, process = open_bundle(bundle).manifest, psutil.Process()
        cache = sum(manifest.tensors[name].size for name in state_tensors(manifest))
        start, handles, sizes = process.memory_info().rss, [], []
        for count in range(1, HANDLES + 1):
            handles.append(handle := Native(bundle))
            handle.feed([100] * CONTEXT)
            handle.step()
            sizes.append(process.memory_info().rss - start - count * cache)
    row = [
        *(f"{size / MEGABYTE:.0f}" for size in (sizes[0], sizes[-1])),
        f"{sizes[-1] / sizes[0]:.2f}×",
    ]
    print(f"SmolLM2-135M in {manifest.weights_label}, MB without the caches")
    print_table(["One handle", f"{HANDLES} handles", "Ratio"], [row])
