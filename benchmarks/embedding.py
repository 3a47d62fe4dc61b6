"""Times an embedder on passages of mixed lengths, beside llama.cpp and ONNX Runtime."""

import random
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer

from benchmarks import peers
from benchmarks.cache import cached
from benchmarks.contenders import LMCAST, Settings, spawned
from benchmarks.report import describe, print_table
from lmcast.families.opening import open_source
from tests.pooling import write_pooler_gguf

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# The same model, as Optimum exports it and ONNX Runtime quantises it.
ONNX_FILE = "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"
PASSAGES, LONGEST, MEAN_POOLING = 1000, 256, 1


def passages_of(text: str) -> list[str]:
    """Cut passages from a text. Their lengths are log-normal: 50 words at the median, 3 to 190."""
    words, rng, found = text.split(), random.Random(0), []
    if len(words) < 1000:
        sys.exit("The text must have at least 1,000 words.")
    for _ in range(PASSAGES):
        count = int(min(190, max(3, rng.lognormvariate(3.9, 0.7))))
        start = rng.randrange(len(words) - count)
        found.append(" ".join(words[start : start + count]))
    return found


def compare_embedding(text: str, settings: Settings) -> None:
    """Print each contender's median speed and its cosines, and lmcast's ratio to the fastest."""
    texts, contenders = passages_of(text), _contenders(settings)
    expected = SentenceTransformer(MODEL, device="cpu").encode(texts)
    seconds, cosines = {name: [] for name in contenders}, {}
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        path, workers = f"{scratch}/vectors.npy", []
        for name, (python, options) in contenders.items():
            options |= {"threads": settings.threads, "longest": LONGEST}
            workers.append(stack.enter_context(spawned(name, python, "embedders", options)))
            workers[-1].ask(texts=texts[:50], path=path)
        for _ in range(settings.repetitions):
            for worker in workers:
                seconds[worker.name].append(worker.ask(texts=texts, path=path))
                cosines[worker.name] = (np.load(path) * expected).sum(axis=1)
    speeds = {name: PASSAGES / median(times) for name, times in seconds.items()}
    print(describe(settings))
    rows = [
        [name, f"{speeds[name]:.0f}", f"{cosines[name].mean():.5f}", f"{cosines[name].min():.5f}"]
        for name in contenders
    ]
    print_table(["Runtime", "Passages a second", "Mean cosine", "Least cosine"], rows)
    best = max((name for name in speeds if name != LMCAST), key=speeds.__getitem__)
    print(f"\nlmcast is {speeds[LMCAST] / speeds[best]:.2f} times as fast as {best}.")


def _contenders(settings: Settings) -> dict[str, tuple[Path, dict[str, object]]]:
    """Return each contender's interpreter, and the options of its worker."""
    folder = open_source(MODEL).weight_files()[0].path.parent
    gguf = cached(
        "models/MiniLM/Q8_0.gguf",
        lambda path: write_pooler_gguf(folder, path, MEAN_POOLING, "Q8_0"),
    )
    here, llama = Path(sys.executable), peers.llama_python(settings.target)
    found = {LMCAST: (here, {"runtime": "lmcast", "path": MODEL})}
    for rows, flash in ((256, False), (256, True), (512, True)):
        options = {"runtime": "llama", "path": str(gguf), "rows": rows, "flash": flash}
        found[f"llama.cpp Q8_0, {rows} rows{', flash attention' * flash}"] = llama, options
    files = {"path": hf_hub_download(*ONNX_FILE), "tokenizer": str(folder / "tokenizer.json")}
    for batch in (2, 4, 8, 32):
        options = {"runtime": "ort", "batch": batch, **files}
        found[f"ONNX Runtime int8, batches of {batch}"] = here, options
    return found
