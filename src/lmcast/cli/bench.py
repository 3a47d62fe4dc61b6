"""The `lmcast bench` command, which measures a model's speed."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Option

from lmcast import api
from lmcast.cli import shared
from lmcast.cli.ranks import watch_ranks
from lmcast.reports import bench as tool
from lmcast.runtime.runner import Loading


@shared.with_compile_options
def bench(
    options: dict[str, object],
    model: shared.ModelArgument = None,
    model_option: shared.ModelOption = None,
    prompt: Annotated[
        int, Option("-p", "--n-prompt", min=0, help="How many prompt tokens to prefill.")
    ] = 512,
    new: Annotated[
        int, Option("-n", "--n-gen", "--n-predict", min=0, help="How many tokens to decode.")
    ] = 128,
    depth: Annotated[
        int, Option("-d", "--n-depth", min=0, help="How many tokens to put in the KV cache first.")
    ] = 0,
    repetitions: Annotated[
        int, Option("-r", "--repetitions", min=1, help="How many times to repeat each measurement.")
    ] = 3,
    image_files: shared.ImageFiles = None,
    image_max_tokens: shared.ImageMaxTokens = None,
    adapter: shared.Adapter = None,
    threads: shared.Threads = None,
    as_json: shared.Json = False,
) -> None:
    """Measure prefill and decode speed."""
    name = shared.chosen_model(model, model_option)
    loading = Loading(shared.none_if_minus_one(threads), image_max_tokens)
    runner = api.open_runner(name, loading, True, options)
    watch_ranks(runner)
    report = tool.bench(runner, prompt, new, depth, repetitions, image_files or (), adapter)
    if as_json:
        print(json.dumps(asdict(report)))
        return
    print(f"{report.cpu}, {report.target}, {report.quant}, {report.threads} threads, depth {depth}")
    if report.adapter:
        print(f"with the adapter {report.adapter}")
    if report.device:
        print(report.device)
    for phase, speed in (("prefill", report.prefill), ("decode", report.decode)):
        if speed:
            rate = f"{speed.tokens_per_second:9.1f} tokens/s"
            spread = f"{speed.slowest:.1f} to {speed.fastest:.1f}"
            print(f"{phase:<8}{speed.tokens:>6} tokens {rate} ({spread})")
    for image in report.images:
        spread = f"{image.fastest:.2f} to {image.slowest:.2f}"
        print(
            f"{'image':<8}{image.tokens:>6} tokens {image.seconds:9.2f} s ({spread}), {image.file}"
        )
