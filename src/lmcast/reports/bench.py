"""Measures prefill and decode speed as a user gets them: through a stream, with sampling."""

import statistics
import time
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from lmcast.errors import UsageError
from lmcast.native import host
from lmcast.runtime.prompts import EncodedPrompt
from lmcast.runtime.runner import Runner
from lmcast.runtime.sampling import Sampling
from lmcast.runtime.texts import EncodedText


@dataclass(frozen=True)
class Speed:
    """The median, the slowest and the fastest speed of one test, in tokens a second."""

    tokens: int
    tokens_per_second: float
    slowest: float
    fastest: float


@dataclass(frozen=True)
class ImageTime:
    """The median, the slowest and the fastest time from an image file to the tower's results."""

    file: str
    tiling: str
    tokens: int
    seconds: float
    slowest: float
    fastest: float


@dataclass(frozen=True)
class Benchmark:
    """The results of `lmcast bench`, with what they were measured on."""

    cpu: str
    target: str
    device: str | None
    quant: str
    threads: int
    depth: int
    prefill: Speed | None
    decode: Speed | None
    images: list[ImageTime]
    adapter: str | None


def bench(
    runner: Runner,
    prompt: int,
    new: int,
    depth: int,
    repetitions: int,
    images: Iterable[str] = (),
    adapter: str | None = None,
) -> Benchmark:
    """Time the prefill of `prompt` tokens, the decoding of `new` tokens, and each image.

    Prefill and decode both start with `depth` tokens in the cache, as in `llama-bench`.
    """
    manifest, chosen = runner.manifest, runner.prompts.adapter(adapter)
    image_times = [_time_image(runner, path, repetitions, chosen) for path in images]
    if not (prompt or new or image_times):
        raise UsageError("there is nothing to measure: -p and -n are both 0")
    if manifest.pooling:
        return _bench_texts(runner, prompt, depth, repetitions, adapter)
    if (needed := depth + max(prompt, new)) > manifest.settings.context:
        raise UsageError(
            f"this benchmark needs a context of {needed} tokens, and the model has "
            f"{manifest.settings.context}; lower -p, -n or -d, or give a larger --context"
        )
    random = np.random.default_rng(0)
    prefix: list[int] = random.integers(manifest.vocabulary, size=depth).tolist()

    def seconds(fed: int, drawn: int) -> float:
        new = random.integers(manifest.vocabulary, size=fed).tolist()
        sampling = Sampling(max_tokens=drawn + bool(depth), ignore_eos=True)
        # It is not checked, since a random id may be a placeholder.
        prompt = EncodedPrompt(prefix or new, adapter=chosen)
        pieces = runner.pieces(generation := runner.generation(prompt, sampling))
        if depth:  # untimed; the new tokens then take the place of the one that was drawn
            next(pieces)
            generation.sequence.tokens[depth:] = new
        start = time.perf_counter()
        for _ in pieces:
            pass
        return time.perf_counter() - start

    def speed(count: int, fed: int, drawn: int) -> Speed | None:
        if not count:
            return None
        rates = [count / seconds(fed, drawn) for _ in range(repetitions)]
        return Speed(count, statistics.median(rates), min(rates), max(rates))

    seconds(max(1, prompt), 1)  # a warm-up, which touches the memory
    return _results(
        runner, depth, speed(prompt, prompt, 1), speed(new, 1, new), image_times, adapter
    )


def _results(
    runner: Runner,
    depth: int,
    prefill: Speed | None,
    decode: Speed | None,
    images: list[ImageTime],
    adapter: str | None,
) -> Benchmark:
    machine = host.name(), runner.local.session.target, runner.hardware
    quant = runner.manifest.settings.quant
    return Benchmark(*machine, quant, runner.threads, depth, prefill, decode, images, adapter)


def _bench_texts(
    runner: Runner, tokens: int, depth: int, repetitions: int, adapter: str | None
) -> Benchmark:
    """Time a model that pools, on so many tokens in as few texts as its context allows."""
    if depth or not tokens:
        raise UsageError("this model only prefills; give -p above 0, and leave -d out")
    manifest, random, rates = runner.manifest, np.random.default_rng(0), []
    for _ in range(1 + repetitions):  # the first is a warm-up
        ids, size = random.integers(manifest.vocabulary, size=tokens), manifest.settings.context
        texts = [EncodedText(ids[first : first + size]) for first in range(0, tokens, size)]
        start = time.perf_counter()
        list(runner.pooled(texts, adapter))
        rates.append(tokens / (time.perf_counter() - start))
    prefill = Speed(tokens, statistics.median(rates[1:]), min(rates[1:]), max(rates[1:]))
    return _results(runner, 0, prefill, None, [], adapter)


def _time_image(runner: Runner, path: str, repetitions: int, adapter: int) -> ImageTime:
    times = []
    for _ in range(repetitions):
        image = runner.prompts.open_image(path)
        assert runner.images
        runner.images.forget()
        runner.images.encode(image, adapter)
        times.append(image.seconds)
    layout = image.layout
    return ImageTime(
        path, str(layout), layout.tokens, statistics.median(times), max(times), min(times)
    )
