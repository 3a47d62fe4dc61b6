"""The worker that runs ik_llama.cpp, through its own two benchmark programs.

They choose their own prompts and sample nothing. Each request starts a process, which loads the
model and warms up before the part that is timed.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.workers.protocol import serve

# A longer prompt is not run twice, since warming up changes too little of its time.
LONGEST_WARM_UP = 512


class IkLlamaCpp:
    """A GGUF file, and the folder of the programs that time it. `repack` is their `-rtr`."""

    def __init__(self, path: str, threads: int, context: int, folder: str, repack: bool) -> None:
        self._folder, self._context, self._repack = Path(folder).resolve(), context, repack
        self._options = ["-m", Path(path).resolve(), "-t", threads]
        self.version = f"ik_llama.cpp {self._bench('-p', 1, '-n', 0, '-r', 1)[0]['build_commit']}"
        self.size = Path(path).stat().st_size

    def run(self, prompts: list[list[int]], tokens: int) -> tuple[float, float]:
        """Time prompts of the same number and length as these."""
        length, steps = len(prompts[0]), tokens - 1
        if len(prompts) > 1:
            return self._time_batch(len(prompts), length, steps)
        repetitions = 1 + (length <= LONGEST_WARM_UP)
        (prefill,) = self._bench("-p", length, "-n", 0, "-r", repetitions)
        decode = self._bench("-p", 0, "-n", 0, "-gp", f"{length},{steps}", "-r", 1) if steps else []
        return _last_seconds(prefill), sum(map(_last_seconds, decode))

    def _time_batch(self, sequences: int, length: int, steps: int) -> tuple[float, float]:
        sizes = ["-npl", sequences, "-npp", length, "-ntg", f"1,{steps}"]  # the first warms up
        options = [*sizes, "-c", sequences * self._context, *["-rtr"] * self._repack]
        finished = self._run("llama-batched-bench", *options)
        lines = (finished.stdout + finished.stderr).splitlines()
        header, *_, last = (
            [cell.strip() for cell in line.split("|")] for line in lines if line.startswith("|")
        )
        row = dict(zip(header, last, strict=True))
        return float(row["T_PP s"]), float(row["T_TG s"])

    def _bench(self, *options: object) -> list[dict[str, list[int]]]:
        finished = self._run("llama-bench", *options, "-rtr", int(self._repack), "-o", "json")
        return list(json.loads(finished.stdout[finished.stdout.index("[\n") :]))

    def _run(self, program: str, *options: object) -> subprocess.CompletedProcess[str]:
        command = list(map(str, [self._folder / program, *self._options, *options]))
        with tempfile.TemporaryDirectory() as folder:  # for the log that it writes
            finished = subprocess.run(command, capture_output=True, text=True, cwd=folder)
        if finished.returncode:
            sys.exit(f"{finished.stderr}\n{program} ended with status {finished.returncode}.")
        return finished


def _last_seconds(test: dict[str, list[int]]) -> float:
    return test["samples_ns"][-1] / 1e9


if __name__ == "__main__":
    serve(IkLlamaCpp)
