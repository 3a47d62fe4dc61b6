"""Measures the CPU's peak bandwidth and arithmetic, and derives the fastest possible run."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from functools import cache
from pathlib import Path

from benchmarks.checkpoints import Model, checkpoint
from benchmarks.machine import cpu_flags
from benchmarks.timing import Run
from lmcast.api import manifest_of
from lmcast.bundle.manifest import Manifest, Work


@dataclass(frozen=True)
class Limits:
    """Bytes read a second from each kind of page, and multiply-accumulates a second by type."""

    huge_pages: float
    small_pages: float
    f32: float
    int8: float

    def __str__(self) -> str:
        return (
            f"reads {self.huge_pages / 1e9:.1f} GB/s from huge pages and "
            f"{self.small_pages / 1e9:.1f} from small ones; "
            f"peaks at {self.f32 / 1e9:.0f} GMAC/s in f32 and {self.int8 / 1e9:.0f} in int8"
        )


def probe(threads: int, target: str, earlier: Limits | None = None) -> Limits | None:
    """Build and run `probe.c`, unless this CPU lacks the AVX2 that it needs.

    On a shared host a probe can read a quarter too low, so any higher figure in `earlier` is kept.
    """
    if "avx2" not in cpu_flags():
        return None
    with _program(target) as program:
        limits = Limits(**json.loads(subprocess.check_output([program, str(threads)])))
    return Limits(*map(max, astuple(limits), astuple(earlier or limits)))


@contextmanager
def bandwidth_gauge(threads: int) -> Iterator[Callable[[], float]]:
    """Yield a function that measures the current memory bandwidth, in bytes a second.

    A virtual machine's bandwidth can change by half within seconds, as the host moves its cores on
    and off one link to memory. So a speed can be compared only with a reading taken at that time.
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with (
        _program("native") as program,
        subprocess.Popen([program, str(threads), "stay"], **pipes) as process,
    ):

        def read() -> float:
            process.stdin.write(b"\n")
            return float(process.stdout.readline())

        yield read


@contextmanager
def _program(target: str) -> Iterator[Path]:
    march = "-march=native" if target == "native" else "-march=x86_64_v3"
    with tempfile.TemporaryDirectory() as scratch:
        source, program = Path(__file__).with_name("probe.c"), Path(scratch, "probe")
        compiler = [sys.executable, "-m", "ziglang", "cc", "-O2", march, "-pthread"]
        subprocess.run([*compiler, source, "-o", program], check=True)
        yield program


def bytes_a_token(model: Model, size: int, run: Run) -> float:
    """Return what one sequence's decode must read for a token: the active weights and the state.

    `size` is the bytes of all the weights, in whichever formats they have.
    """
    manifest, work = _planned(model)
    active = sum(part.weight_bytes for part in work) / manifest.buffers["weights"]
    position = sum(part.position_bytes for part in work)
    recurrent = sum(part.sequence_bytes for part in work)
    return size * active + recurrent + position * (run.prompt + run.tokens / 2)


def ceiling(limits: Limits, model: Model, run: Run, phase: str) -> float:
    """Return the most tokens a second that arithmetic allows in prefill or in a batch.

    The matmuls run at the int8 peak, and then attention at the f32 peak.
    """
    manifest, work = _planned(model)
    head = manifest.vocabulary * manifest.width
    body = sum(part.row_macs for part in work) - head
    mean_depth = (run.prompt + 1) / 2 if phase == "prefill" else run.prompt + run.tokens / 2
    matmuls = body + (head / run.prompt if phase == "prefill" else head)
    attention = sum(part.position_macs for part in work) * mean_depth
    return float(1 / (matmuls / limits.int8 + attention / limits.f32))


@cache
def _planned(model: Model) -> tuple[Manifest, list[Work]]:
    """Return the plan of a model in int4, and the work of each launch in one of its steps."""
    manifest = manifest_of(checkpoint(model) / "config.json", {"quant": "int4"})
    launches = manifest.launches[manifest.programs[0].launches]
    return manifest, [part for launch in launches for part in launch.work]
