"""Checks and times the GPUs of this machine, on random weights and with no download."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.gpu.bandwidth import read_bandwidth
from benchmarks.gpu.models import LLAMA_8B, SMALL, compile_random, parity_error
from benchmarks.report import figure, print_table
from lmcast.devices.registry import device_errors, find_device
from lmcast.errors import LmcastError
from lmcast.reports.bench import bench
from lmcast.reports.plan import Report
from lmcast.runtime.runner import Runner

NEW_TOKENS = 64

# A model's logits may be off by this share of their range.
_TOLERANCE = 1e-3


def ready_gpus() -> list[str]:
    """Return the devices that have a real GPU, and say why each of the others has none."""
    found = []
    for name in ("cuda", "webgpu", "opencl"):
        try:
            with device_errors(name, "find its hardware"):
                adapter = find_device(name).adapter
        except LmcastError as error:
            print(error, file=sys.stderr)
            continue
        if adapter.is_gpu:
            found.append(name)
        else:
            print(f"{name} has only {adapter.name}, which is no GPU", file=sys.stderr)
    return found


def check_gpus(devices: Sequence[str]) -> bool:
    """Run each device's conformance cases and parity checks, and return whether all pass.

    The cases run in processes of their own, all at once.
    """
    command = sys.executable, "-m", "lmcast", "devices", "check", "--quick", "--json"
    checks = {name: subprocess.Popen([*command, name], stdout=subprocess.PIPE) for name in devices}
    rows, passed = [], True
    for name in devices:
        for family, config in SMALL.items():
            try:
                error = parity_error(config, name)
                verdict = f"{'ok' if error < _TOLERANCE else 'FAILED'}, off by {error:.1e}"
            except LmcastError as cause:
                verdict = f"FAILED: {cause}"
            rows.append([name, f"{family} against the interpreter", verdict])
            passed &= verdict.startswith("ok")
    for name, check in checks.items():
        outcomes = json.loads(check.communicate()[0] or "[]")
        count = sum(len(outcome["passed"]) for outcome in outcomes)
        rows.append(
            [name, "conformance", "FAILED" if check.returncode else f"ok, {count} variants"]
        )
        rows += ([name, v, fault] for outcome in outcomes for v, fault in outcome["failed"].items())
        passed &= not check.returncode
    print_table(["Device", "Check", "Result"], rows)
    return passed


def time_gpus(
    devices: Sequence[str], prompt: int, repetitions: int, config: dict[str, Any] = LLAMA_8B
) -> None:
    """Time a model's shape in int4 on each device, and in PyTorch if that has CUDA."""
    rows = []
    for name in devices:
        with tempfile.TemporaryDirectory() as folder:
            sizes = {"context": max(prompt, NEW_TOKENS), "batch": 1, "chunk": min(prompt, 512)}
            bundle = compile_random(config, Path(folder), True, quant="int4", device=name, **sizes)
            runner = Runner(bundle)
            result = bench(runner, prompt, NEW_TOKENS, 0, repetitions)
            runner.engine.close()
        share = "; a part ran on the CPU" * ("cpu" in runner.manifest.programs[0].devices)
        decode, bandwidth = result.decode.tokens_per_second, read_bandwidth(name)
        read = decode * Report(runner.manifest, bandwidth).ceilings[0].bytes
        speeds = figure(result.prefill.tokens_per_second), figure(decode)
        label = f"lmcast {name}, {result.device}{share}"
        rows.append([label, *speeds, f"{read / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s"])
    print_table(_header(prompt), rows)
    if any(name.startswith("cuda") for name in devices):
        _time_pytorch(config, prompt, repetitions)


def _time_pytorch(config: dict[str, Any], prompt: int, repetitions: int) -> None:
    try:
        import torch
    except ImportError:
        print("PyTorch is not installed, so it is not timed", file=sys.stderr)
        return
    if not torch.cuda.is_available():
        print("PyTorch has no CUDA, so it is not timed", file=sys.stderr)
        return
    from benchmarks.gpu.pytorch import decode_speed, prefill_speed

    speeds = (
        prefill_speed(config, prompt, repetitions),
        decode_speed(config, NEW_TOKENS, repetitions),
    )
    label = f"PyTorch {torch.__version__}: bf16 prefill, and int4 decode as a CUDA graph"
    print_table(_header(prompt)[:3], [[label, *map(figure, speeds)]])


def _header(prompt: int) -> list[str]:
    return ["Tokens a second", f"Prefill {prompt}", "Decode", "Decode reads"]


def run(devices: Sequence[str], checks: bool, layers: int, prompt: int, repetitions: int) -> bool:
    """Check and then time some devices, and return whether the checks have passed."""
    start, passed = time.perf_counter(), not checks or check_gpus(devices)
    if layers:
        time_gpus(devices, prompt, repetitions, LLAMA_8B | {"num_hidden_layers": layers})
    print(f"\nThat took {time.perf_counter() - start:.0f} s.")
    return passed
