"""The benchmarks' command line. Run `python -m benchmarks` from the repository's root."""

import sys
from collections.abc import Sequence
from enum import StrEnum
from fnmatch import fnmatch
from json import loads
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from benchmarks.checkpoints import SMOL_135M, SMOL_360M
from benchmarks.contenders import CONTENDERS, LMCAST, Settings
from benchmarks.image import IMAGE_CONTENDERS, compare_image
from benchmarks.peers import IK_PROGRAMS
from benchmarks.sharing import compare_sharing
from benchmarks.speed import QUICK_ROWS, ROWS, compare_speed

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


class Target(StrEnum):
    """The instruction sets that both lmcast and llama.cpp can be limited to."""

    NATIVE = "native"
    AVX2 = "avx2"


def _writable(path: Path | None) -> Path | None:
    """Refuse a bad output path now, rather than after minutes of measuring."""
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise typer.BadParameter(f"{path} must be a file in a folder that exists.")
    return path


def _with_ik_programs(folder: Path | None) -> Path | None:
    if folder and not all((folder / name).is_file() for name in IK_PROGRAMS):
        raise typer.BadParameter(f"{folder} must have the programs {' and '.join(IK_PROGRAMS)}.")
    return folder and folder.absolute()


def _pick(patterns: str, names: Sequence[str]) -> tuple[str, ...]:
    """Return the names that match any of the comma-separated patterns."""
    picked: set[str] = set()
    for pattern in patterns.split(","):
        matches = {name for name in names if fnmatch(name, pattern.strip().lower())}
        if not matches:
            raise typer.BadParameter(f"{pattern!r} matches none of {', '.join(names)}.")
        picked |= matches
    return tuple(name for name in names if name in picked)


ROW_NAMES = [row.name for row in ROWS]
Only = Annotated[
    str, Option(help=f"The runtimes to measure, as comma-separated globs: {', '.join(CONTENDERS)}.")
]
Threads = Annotated[int, Option("--threads", "-t", min=1, help="The threads for each runtime.")]
Repetitions = Annotated[int, Option(min=3, help="How many timed runs each median is taken over.")]
TargetOption = Annotated[
    Target,
    Option(
        help="avx2 limits lmcast and llama.cpp to AVX2. On a wider CPU it skips the peers that "
        "cannot be limited."
    ),
]
IkFolder = Annotated[
    Path | None,
    Option(
        "--ik",
        envvar="IK_LLAMA_BIN",
        metavar="FOLDER",
        help="The folder of ik_llama.cpp's programs, which you have built for this CPU.",
        callback=_with_ik_programs,
    ),
]


@app.callback(invoke_without_command=True)
def speed(
    context: typer.Context,
    quick: Annotated[
        bool, Option("--quick", help="Time only the 360M model's int4 prefill and decode.")
    ] = False,
    rows: Annotated[
        str, Option(help=f"The rows to measure, as comma-separated globs: {', '.join(ROW_NAMES)}.")
    ] = "*",
    json: Annotated[
        Path | None, Option(help="Also write the results to this JSON file.", callback=_writable)
    ] = None,
    only: Only = "*",
    threads: Threads = 2,
    target: TargetOption = Target.NATIVE,
    repetitions: Repetitions = 3,
    ik: IkFolder = None,
) -> None:
    """Time lmcast beside its peers. Run nothing else meanwhile.

    The peers are llama.cpp, OpenVINO GenAI, ONNX Runtime GenAI and, with --ik, ik_llama.cpp. The
    first run sets up the first three and their models, in lmcast's cache folder ($LMCAST_CACHE).
    lmcast compiles afresh each time, and runs without prompt lookup. The runtimes take turns on
    random prompts, after one warm-up. Each figure is a median. Prefill ends at the first new token.
    The peers that read GGUF run Q4_0 or Q8_0. In a row that is named after one of llama.cpp's
    types, lmcast compiles that same file.

    The ratio is to the fastest peer. For one sequence's decode, the limit is the bandwidth that is
    probed just after each run. For prefill and batches, it is the probed arithmetic peaks.
    """
    if context.invoked_subcommand:
        if sys.argv[1] != context.invoked_subcommand:
            raise typer.BadParameter(f"Put the options after '{context.invoked_subcommand}'.")
        return
    table = QUICK_ROWS if quick else ROWS
    names = _pick(rows, [row.name for row in table])
    settings = Settings(_pick(only, CONTENDERS), threads, target.value, repetitions, ik)
    compare_speed([row for row in table if row.name in names], settings, json)


@app.command()
def quality(
    text: Annotated[
        Path, Option(exists=True, dir_okay=False, help="A text of at least 2048 tokens.")
    ],
    only: Only = "*",
    threads: Threads = 2,
    target: TargetOption = Target.NATIVE,
) -> None:
    """Compare the quality and size of lmcast's weights and llama.cpp's.

    The figure is the mean KL divergence from the float32 model in transformers, over every
    position of the text's first four 512-token windows.
    """
    from benchmarks.quality import compare_quality  # PyTorch takes seconds to import.

    settings = Settings(_pick(only, CONTENDERS), threads, target.value, repetitions=1)
    compare_quality(text.read_text(encoding="utf-8"), settings)


@app.command()
def sizes(
    text: Annotated[
        Path, Option(exists=True, dir_okay=False, help="A prose text of at least 6144 tokens.")
    ],
    models: Annotated[
        str, Option(help="The SmolLM2 sizes to measure, comma-separated: 135m, 360m.")
    ] = "*",
    plot: Annotated[Path | None, Option(help="Also draw an SVG here.", callback=_writable)] = None,
    threads: Threads = 2,
    target: TargetOption = Target.NATIVE,
    repetitions: Repetitions = 5,
) -> None:
    """Compare --calibrate --size with llama.cpp's types, each with an importance matrix.

    The KL is taken as by the quality command, on the text and on Python's argparse module. lmcast
    calibrates on what the model writes, and llama.cpp on the next eight windows of both texts.
    """
    from benchmarks.sizes import compare_sizes  # PyTorch takes seconds to import.

    known = {model.name.lower(): model for model in (SMOL_135M, SMOL_360M)}
    chosen = [known[name] for name in _pick(models, list(known))]
    settings = Settings(CONTENDERS, threads, target.value, repetitions)
    compare_sizes(text.read_text(encoding="utf-8"), chosen, settings, plot)


@app.command()
def depth(
    plot: Annotated[Path | None, Option(help="Also draw an SVG here.", callback=_writable)] = None,
    at: Annotated[
        list[int] | None,
        Option(min=0, max=8000, metavar="N", help="Time this depth instead. May be repeated."),
    ] = None,
    only: Only = "*",
    threads: Threads = 2,
    target: TargetOption = Target.NATIVE,
    repetitions: Repetitions = 3,
    ik: IkFolder = None,
) -> None:
    """Time decode at depths of 0, 512, 1024, 2048 and 4096 tokens.

    The model is SmolLM2-360M in int4. A depth is the number of tokens already in the KV cache. At
    each depth, a peer's figure is that of its faster setting.
    """
    from benchmarks.depth import compare_depths  # Only this command needs matplotlib.

    settings = Settings(_pick(only, CONTENDERS), threads, target.value, repetitions, ik)
    compare_depths(sorted(set(at or [0, 512, 1024, 2048, 4096])), settings, plot)


@app.command()
def image(
    photo: Annotated[
        Path, Option("--image", exists=True, dir_okay=False, help="The photo, as JPEG or PNG.")
    ],
    only: Annotated[
        str,
        Option(
            help="The runtimes to measure, as comma-separated globs: "
            f"{', '.join(IMAGE_CONTENDERS)}."
        ),
    ] = "*",
    threads: Threads = 2,
    target: TargetOption = Target.NATIVE,
    repetitions: Repetitions = 3,
) -> None:
    """Time whole processes that describe a photo with SmolVLM-256M.

    Each one starts, loads the model, encodes every tile of the photo and picks 20 tokens greedily.
    lmcast runs a bundle compiled beforehand with its defaults. llama.cpp runs Q8_0 and the f16
    projector, with and without flash attention in both. The ratio is to the faster of the two.
    """
    settings = Settings(_pick(only, IMAGE_CONTENDERS), threads, target.value, repetitions)
    compare_image(photo.absolute(), settings)


@app.command()
def embedding(
    text: Annotated[
        Path, Option(exists=True, dir_okay=False, help="A prose text to cut the passages from.")
    ],
    threads: Threads = 2,
    repetitions: Repetitions = 5,
) -> None:
    """Time all-MiniLM-L6-v2 on 1,000 passages, beside llama.cpp's Q8_0 and ONNX Runtime's int8.

    The times include tokenizing. Each peer runs with several settings, and its best counts. The
    cosines are to the float32 model in sentence-transformers.
    """
    from benchmarks.embedding import compare_embedding  # PyTorch takes seconds to import.

    settings = Settings((LMCAST,), threads, Target.NATIVE.value, repetitions)
    compare_embedding(text.read_text(encoding="utf-8"), settings)


@app.command()
def sharing(
    threads: Threads = 2, target: TargetOption = Target.NATIVE, repetitions: Repetitions = 3
) -> None:
    """Time lmcast alone, then in two processes at once.

    Where one process's threads already fill the cores, a fair share is 50%.
    """
    compare_sharing(Settings((LMCAST,), threads, target.value, repetitions))


@app.command()
def overhead(
    threads: Threads = 2, target: TargetOption = Target.NATIVE, repetitions: Repetitions = 5
) -> None:
    """Time the part of lmcast's decode step that is Python."""
    from benchmarks.overhead import compare_overhead  # The other commands run lmcast in workers.

    compare_overhead(Settings((LMCAST,), threads, target.value, repetitions))


@app.command()
def startup(threads: Threads = 2, target: TargetOption = Target.NATIVE) -> None:
    """Time `lmcast run` from the start of its process to the first token."""
    from benchmarks.startup import run

    run(Settings((LMCAST,), threads, target.value, 1))


@app.command()
def shards(
    threads: Threads = 2, target: TargetOption = Target.NATIVE, repetitions: Repetitions = 5
) -> None:
    """Time N ranks with one thread each, beside one rank with N threads."""
    from benchmarks.shards import compare_shards

    compare_shards(Settings((LMCAST,), threads, target.value, repetitions))


@app.command()
def families(
    configs: Annotated[list[Path], Argument(exists=True, dir_okay=False)],
    formats: Annotated[
        list[str] | None,
        Option("--format", help="A weight format. May be repeated. Default: int4."),
    ] = None,
    size: Annotated[int, Option(help="Drop layers until the weights fit in this many bytes.")] = 4
    * 10**9,
    ops: Annotated[bool, Option("--ops", help="List the slowest ops too.")] = False,
    threads: Threads = 2,
    repetitions: Repetitions = 3,
) -> None:
    """Time each config's shape with random weights, beside this CPU's limits."""
    from benchmarks.families import compare_families

    settings = Settings((LMCAST,), threads, Target.NATIVE.value, repetitions)
    compare_families(configs, formats or ["int4"], size, settings, ops)


@app.command()
def scaling(threads: Threads = 2) -> None:
    """Time how lmcast scales to ten times the prompt, the requests and the layers."""
    from benchmarks.scaling import compare_scales

    compare_scales(Settings((LMCAST,), threads, Target.NATIVE.value, 3))


@app.command()
def serving(
    threads: Threads = 2, target: TargetOption = Target.NATIVE, repetitions: Repetitions = 5
) -> None:
    """Time eight streams over HTTP beside generate_batch, and a cached 2,000-token prefix."""
    from benchmarks.serving import compare_serving  # Only these commands need the serve extra.

    compare_serving(Settings((LMCAST,), threads, target.value, repetitions))


@app.command()
def scoring(threads: Threads = 2, repetitions: Repetitions = 7) -> None:
    """Time a server's scoring of four choices that share 500 tokens, with its cache and without."""
    from benchmarks.scoring import compare_scoring

    compare_scoring(threads, repetitions)


@app.command()
def edge() -> None:
    """Time the C tokenizer on prose and on repeated characters, and weigh four C handles."""
    from benchmarks.edge import measure_handles, time_tokenizers

    time_tokenizers()
    measure_handles()


@app.command()
def load(
    minutes: Annotated[float, Option(min=0.5)] = 10,
    threads: Threads = 2,
    target: TargetOption = Target.NATIVE,
) -> None:
    """Keep a server overloaded on every API, with hang-ups, malformed bodies and oversized ones.

    It fails on any 5xx but a 503, on a block that is still held at the end, and if memory grows.
    """
    from benchmarks.load import run_load

    run_load(minutes, Settings((LMCAST,), threads, target.value, repetitions=1))


@app.command()
def fuzz(minutes: Annotated[float, Option(min=0.1)] = 10, seed: int = 0) -> None:
    """Send mutated bodies to every route of a server with four tiny models and 2 GiB of memory.

    It fails on a crash, on any 5xx but a 503, and if /health ever takes half a second.
    It needs Linux.
    """
    from benchmarks.fuzz import run_fuzz

    run_fuzz(minutes, seed)


@app.command()
def speculation(
    quant: Annotated[str, Option(help="The weight format of both models.")] = "int4",
    threads: Threads = 2,
    target: TargetOption = Target.NATIVE,
    repetitions: Repetitions = 3,
) -> None:
    """Time SmolLM2-360M alone, with prompt lookup, and with SmolLM2-135M as its draft model."""
    from benchmarks.speculation import compare_speculation

    compare_speculation(quant, Settings((LMCAST,), threads, target.value, repetitions))


@app.command()
def gpu(
    devices: Annotated[
        list[str] | None,
        Option("--device", help="A GPU device. May be repeated. Default: each that has a GPU."),
    ] = None,
    checks: Annotated[bool, Option(help="Whether to run the checks before the timings.")] = True,
    layers: Annotated[int, Option(min=0, help="The layers to time, or 0 for no timings.")] = 32,
    prompt: Annotated[int, Option(min=1, help="The tokens of the prefill.")] = 2048,
    repetitions: Repetitions = 3,
) -> None:
    """Check and time this machine's GPUs, on random weights and with no download.

    The checks are the conformance cases, and four small models against the interpreter. The timings
    are of Llama 3.1 8B's shape in int4, beside the GPU's bandwidth and, with CUDA, beside PyTorch.
    """
    from benchmarks.gpu import ready_gpus, run

    if not (devices := devices or ready_gpus()):
        sys.exit("No GPU is ready. To try an imitation of one, name its --device.")
    if not run(devices, checks, layers, prompt, repetitions):
        sys.exit("A check has failed.")


@app.command()
def wheels(
    folder: Annotated[Path, Argument(file_okay=False, help="Where to put the wheels.")],
    installed: Annotated[
        Path | None,
        Option(exists=True, dir_okay=False, help="That machine's `pip list --format=json`."),
    ] = None,
    python: Annotated[str, Option(help="That machine's version of Python.")] = "3.12",
    machine: Annotated[str, Option(help="That machine's architecture.")] = "x86_64",
) -> None:
    """Download the wheels that an offline Linux machine lacks for the gpu command."""
    from benchmarks.gpu.wheels import pack_wheels

    listed = loads(installed.read_bytes()) if installed else []
    pack_wheels(folder, {entry["name"]: entry["version"] for entry in listed}, python, machine)


@app.command()
def npu(
    config: Annotated[Path, Option(exists=True, dir_okay=False, help="A model's config.json.")],
    pieces: Annotated[
        bool, Option("--pieces", help="Time compiling with --split layers instead.")
    ] = False,
    weights: Annotated[
        bool, Option("--weights", help="Like --pieces, and also time a compile with weights.")
    ] = False,
) -> None:
    """Simulate decode and prefill on the small and the large NPU, beside their rooflines."""
    from benchmarks.npu import compile_times, rooflines

    compile_times(config, weights) if pieces or weights else rooflines(config)


if __name__ == "__main__":
    app(prog_name="python -m benchmarks")
