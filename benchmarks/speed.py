"""Builds the main table: lmcast's ratio to the fastest peer, and its share of the CPU's limit."""

import json
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.checkpoints import (
    GRANITE_MOE,
    RANDOM_HYBRID,
    RANDOM_MOE,
    SMOL_1_7B,
    SMOL_360M,
    Model,
)
from benchmarks.contenders import LMCAST, Settings, start_all
from benchmarks.limits import Limits, bandwidth_gauge, bytes_a_token, ceiling, probe
from benchmarks.machine import cpu_flags, cpu_name
from benchmarks.report import describe, figure, print_table
from benchmarks.timing import NEW_TOKENS, READABLE, SHORT_PROMPT, Run, Speeds, context_for, race


@dataclass(frozen=True)
class Row:
    """One phase of one run, and the ratio to the fastest peer that lmcast aims for."""

    name: str
    model: Model
    quant: str
    run: Run
    phase: str
    target: float
    target_with_amx: float | None = None

    @property
    def is_bound_by_memory(self) -> bool:
        return self.phase == "decode" and self.run.sequences == 1


@dataclass(frozen=True)
class Result:
    """A row's tokens a second by contender, with lmcast's ratio and share of the limit."""

    row: Row
    speeds: dict[str, float]
    ratio: float | None
    share_of_limit: float | None


PREFILL = Run(prompt=512, tokens=1)
DECODE = Run(SHORT_PROMPT, NEW_TOKENS)
DEEP = Run(4096, 32)
BATCH = Run(SHORT_PROMPT, 48, sequences=8)


def _int4_rows(model: Model) -> list[Row]:
    name = f"{model.name.lower()}-int4"
    return [
        Row(f"{name}-prefill-512", model, "int4", PREFILL, "prefill", 1.7, 1.9),
        Row(f"{name}-decode", model, "int4", DECODE, "decode", 1.35),
        Row(f"{name}-batch-8", model, "int4", BATCH, "decode", 2.0, 2.4),
    ]


def _expert_rows(model: Model) -> list[Row]:
    name = f"{model.name.lower()}-experts"
    return [
        Row(f"{name}-prefill-512", model, "int4", PREFILL, "prefill", 1.7),
        Row(f"{name}-decode", model, "int4", DECODE, "decode", 1.4),
        Row(f"{name}-batch-8", model, "int4", BATCH, "decode", 1.3),
    ]


ROWS = (
    *_int4_rows(SMOL_360M),
    Row("360m-int4-prefill-4096", SMOL_360M, "int4", DEEP, "prefill", 1.7, 1.5),
    Row("360m-int4-decode-at-4096", SMOL_360M, "int4", DEEP, "decode", 1.35),
    *_int4_rows(SMOL_1_7B),
    *_expert_rows(GRANITE_MOE),
    *_expert_rows(RANDOM_MOE),
    Row("qwen3.5-recurrent-prefill-512", RANDOM_HYBRID, "int4", PREFILL, "prefill", 2.2),
    Row("qwen3.5-recurrent-decode", RANDOM_HYBRID, "int4", DECODE, "decode", 1.4),
    Row("qwen3.5-recurrent-batch-8", RANDOM_HYBRID, "int4", BATCH, "decode", 2.0),
    Row("360m-int8-prefill-512", SMOL_360M, "int8", PREFILL, "prefill", 1.5),
    Row("360m-int8-decode", SMOL_360M, "int8", DECODE, "decode", 1.2),
    *(
        Row(f"{model.name}-{type}-{name}".lower(), model, type, run, name.split("-")[0], 1.0)
        for model, type in [(SMOL_360M, "Q4_0"), (SMOL_360M, "Q4_K_M"), (SMOL_1_7B, "Q4_K_M")]
        for name, run in {"prefill-512": PREFILL, "decode": DECODE}.items()
    ),
)
QUICK_ROWS = ROWS[:2]

# One sequence's decode also meets its target if it reads at this share of the bandwidth.
ENOUGH_FOR_A_LLAMA, ENOUGH_FOR_OTHERS = 0.9, 0.8


def compare_speed(rows: Sequence[Row], settings: Settings, json_file: Path | None) -> None:
    """Measure the rows, loading each model once, and print the table."""
    limits = probe(settings.threads, settings.target)
    measured: list[tuple[Row, dict[str, Speeds], int]] = []
    versions: set[str] = set()
    for model, quant in dict.fromkeys((row.model, row.quant) for row in rows):
        group = [row for row in rows if (row.model, row.quant) == (model, quant)]
        runs = dict.fromkeys(row.run for row in group)
        with (
            start_all(model, quant, context_for(runs), settings) as workers,
            bandwidth_gauge(settings.threads) if limits else nullcontext() as gauge,
        ):
            versions |= {worker.version for worker in workers}
            size = sum(worker.size for worker in workers if worker.name == LMCAST)
            races = {run: race(workers, run, settings.repetitions, gauge) for run in runs}
        measured += [(row, races[row.run], size) for row in group]
        limits = probe(settings.threads, settings.target, earlier=limits)
    results = [_result(row, medians, size, limits) for row, medians, size in measured]

    print(f"\n{describe(settings)}. Tokens a second, medians of {settings.repetitions}.\n")
    for line in [*sorted(versions), *([f"This CPU {limits}."] if limits else [])]:
        print(f"- {line}")
    names = [name for name in settings.contenders if any(name in r.speeds for r in results)]
    header = ["Row", *names, "Ratio", "Target", "Share of limit"]
    print_table(header, [_cells(result, names, settings) for result in results])
    if json_file:
        record = {"cpu": cpu_name(), "threads": settings.threads, "target": settings.target}
        record |= {"versions": sorted(versions), "limits": limits, "results": results}
        json_file.write_text(json.dumps(record, default=asdict, indent=2) + "\n")


def _result(row: Row, medians: dict[str, Speeds], size: int, limits: Limits | None) -> Result:
    speeds = {name: phases[row.phase] for name, phases in medians.items()}
    ours, share = speeds.get(LMCAST), None
    theirs = [speed for name, speed in speeds.items() if name != LMCAST]
    if ours and limits and row.is_bound_by_memory:
        share = bytes_a_token(row.model, size, row.run) / medians[LMCAST][READABLE]
    elif ours and limits:
        share = ours / ceiling(limits, row.model, row.run, row.phase)
    return Result(row, speeds, ours / max(theirs) if ours and theirs else None, share)


def _cells(result: Result, names: Sequence[str], settings: Settings) -> list[str]:
    row, has_amx = result.row, settings.target == "native" and "amx_int8" in cpu_flags()
    target = (has_amx and row.target_with_amx) or row.target
    enough = ENOUGH_FOR_A_LLAMA if row.model.is_plain else ENOUGH_FOR_OTHERS
    is_at_limit = row.is_bound_by_memory and (result.share_of_limit or 0) >= enough
    missed = result.ratio is not None and result.ratio < target and not is_at_limit
    return [
        row.name,
        *(figure(result.speeds.get(name)) for name in names),
        figure(result.ratio, "{:.2f}x"),
        f"{target}x" + (" (missed)" if missed else ""),
        figure(result.share_of_limit, "{:.0%}"),
    ]
