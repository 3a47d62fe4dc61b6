"""Measures each family, vision tower and format at full width, as a share of the CPU's limits."""

import json
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
from PIL import Image

from benchmarks.contenders import Settings
from benchmarks.limits import Limits, bandwidth_gauge, probe
from benchmarks.report import describe, figure, print_table
from benchmarks.shapes import compile_for_timing, with_layers
from lmcast.api import manifest_of
from lmcast.ir.entry_points import Entry
from lmcast.reports.profile.totals import Totals
from lmcast.runtime.prompts import EncodedPrompt
from lmcast.runtime.runner import Loading, Runner
from lmcast.runtime.sampling import Sampling

# In every family, this many layers include each kind of layer, so no fewer are run.
_FEWEST_LAYERS = 6
_PROMPT, _STEPS, _PAIRS = 128, 8, 15


def compare_families(
    configs: Sequence[Path], formats: Sequence[str], size: int, settings: Settings, ops: bool
) -> None:
    """Print a row for each config and format, with layers dropped to fit `size` bytes."""
    warnings.simplefilter("ignore")
    rows, limits = [], probe(settings.threads, "native")
    for config in configs:
        for format in formats:
            with tempfile.TemporaryDirectory() as folder:
                (recipe := Path(folder, "recipe.toml")).write_text(f'[formats]\n"*" = "{format}"')
                options = {"quant": "int4"} if format == "int4" else {"recipe": recipe}
                options |= {"context": 1024, "batch": 1, "images": 1, "target": settings.target}
                with with_layers(config, count := _layers_that_fit(config, size, options)) as cut:
                    bundle = compile_for_timing(cut, Path(folder, "bundle"), **options)
                limits = probe(settings.threads, "native", earlier=limits)
                assert limits
                shares = _shares(bundle, settings, limits, ops)
                rows.append([config.stem, format, str(count), *shares])
                print(*rows[-1], flush=True)
    print(f"\n{describe(settings)}. Shares of the limits. At best, this CPU {limits}.")
    print_table(["Shape", "Format", "Layers", "GB/s", "Decode", "Prefill", "Tower"], rows)


def _layers_that_fit(config: Path, size: int, options: dict[str, object]) -> int:
    content = json.loads(config.read_text())
    whole = content.get("text_config", content)["num_hidden_layers"]
    weights = manifest_of(config, options | {"images": 0}).sizes["weights"]
    return max(min(whole, whole * size // weights), _FEWEST_LAYERS)


def _shares(bundle: Path, settings: Settings, limits: Limits, ops: bool) -> list[str]:
    """Return a row's cells: decode's GB/s, and the shares for decode, prefill and the tower."""
    # The prefix cache has room for one prompt, so later ones take no fresh pages.
    runner = Runner(bundle, Loading(settings.threads, cache_tokens=_PROMPT + 32))
    manifest = runner.manifest
    work = {
        p.graph: [w for launch in manifest.launches[p.launches] for w in launch.work]
        for p in manifest.programs
    }
    read = sum(
        w.weight_bytes + w.sequence_bytes + w.position_bytes * min(_PROMPT, w.window or _PROMPT)
        for w in work[Entry.STEP]
    )
    macs = sum(w.row_macs * (_PROMPT if w.rows == "rows" else 1) for w in work[Entry.STEP])

    def stream(runner: Runner, seed: int, length: int = _PROMPT) -> tuple[float, float]:
        ids, start = np.random.default_rng(seed).integers(1000, size=length), perf_counter()
        prompt = EncodedPrompt(ids.tolist())  # unchecked, since a random id may be a placeholder
        generation = runner.generation(prompt, Sampling(max_tokens=_STEPS, ignore_eos=True))
        times = [perf_counter() for _ in runner.pieces(generation)]
        return times[0] - start, float(np.median(np.diff(times)))

    times = [stream(runner, seed)[0] for seed in range(3 + settings.repetitions)][3:]
    is_integer = any(format.startswith(("int", "nl", "iq")) for format in manifest.matrix_formats)
    prefill = macs / median(times) / (limits.int8 if is_integer else limits.f32)
    with bandwidth_gauge(settings.threads) as gauge:  # the prefix cache has this prompt
        pairs = [(gauge(), read / stream(runner, 0, _PROMPT + 1)[1]) for _ in range(_PAIRS)]
    speed, decode = median(b for _, b in pairs), median(b / a for a, b in pairs)
    del runner

    profiled, tower = Runner(bundle, Loading(settings.threads, 256, profile=True)), None
    stream(profiled, 0)
    if profiled.images:
        profiled.images.encode(profiled.images.open(Image.new("RGB", (512, 512), "teal")))
    assert profiled.profile
    phases = Totals(profiled.profile, manifest).phases
    if "tower" in phases:
        # Attention multiplies floats, and all else integers.
        ideal_seconds = sum(
            total.macs / (limits.f32 if "attention" in label else limits.int8)
            for (_, label, _), total in phases["tower"].items()
        )
        tower = ideal_seconds / sum(total.seconds for total in phases["tower"].values())
    for phase, totals in phases.items() if ops else ():
        for (_, label, _), t in sorted(totals.items(), key=lambda item: -item[1].seconds)[:7]:
            rates = f"{t.bytes / t.seconds / 1e9:6.1f} GB/s {t.macs / t.seconds / 1e9:6.1f} GMAC/s"
            print(f"  {phase:<8}{t.seconds * 1e3:9.1f} ms {rates}  {label}")
    return [f"{speed / 1e9:.1f}", *(figure(share, "{:.0%}") for share in (decode, prefill, tower))]
