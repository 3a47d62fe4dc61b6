"""Starts each contender as a worker process that stays loaded, and sends it requests."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import peers
from benchmarks.checkpoints import Model, checkpoint

LMCAST, LLAMA, LLAMA_FLASH, ORT = "lmcast", "llama.cpp", "llama.cpp-flash", "ort-genai"
OPENVINO, IK, IK_REPACKED = "openvino-genai", "ik_llama.cpp", "ik_llama.cpp-rtr"
CONTENDERS = (LMCAST, LLAMA, LLAMA_FLASH, IK, IK_REPACKED, OPENVINO, ORT)
GGUF_TYPES = {"int4": "Q4_0", "int8": "Q8_0", "f16": "F16"}


@dataclass(frozen=True)
class Settings:
    """The command line's options, which are the same for all contenders."""

    contenders: tuple[str, ...]
    threads: int
    target: str
    repetitions: int
    ik_folder: Path | None = None  # that of ik_llama.cpp's programs, which runs only if it is given


class Worker:
    """A running contender, to which requests are sent as `workers.protocol` describes."""

    def __init__(self, name: str, process: subprocess.Popen[str]) -> None:
        self.name = name
        self._process = process
        loaded = self._receive()
        self.version: str = loaded["version"]
        self.size: int = loaded["size"]

    def ask(self, **request: object) -> Any:
        """Send a request, and wait until the worker has answered it and is idle again."""
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._receive()

    def _receive(self) -> Any:
        assert self._process.stdout
        line = self._process.stdout.readline()
        if not line:
            sys.exit(f"{self.name} ended with status {self._process.wait()}; see its output above.")
        return json.loads(line)


@contextmanager
def start(
    name: str, model: Model, quant: str, context: int, settings: Settings, **changes: object
) -> Iterator[Worker]:
    """Load one contender, setting it up first if need be. `changes` go to its worker.

    If `quant` is one of llama.cpp's types, lmcast compiles llama.cpp's own file.
    """
    target = settings.target
    with tempfile.TemporaryDirectory(prefix="lmcast-benchmark-") as scratch:
        options: dict[str, object] = {"threads": settings.threads}
        if name == LMCAST:
            python, module, path = Path(sys.executable), "lmcast_worker", checkpoint(model)
            options |= {"bundle": f"{scratch}/bundle", "context": context}
            options |= {"quant": quant, "target": target}
            if quant.isupper():
                path, options["quant"] = peers.gguf_file(model, quant, target), None
        elif name == ORT:
            python, module, path = peers.ort_python(), "ort_worker", peers.ort_folder(model)
        else:
            python, module, more = _gguf_worker(name, context, settings)
            weights = GGUF_TYPES.get(quant, quant)
            path = changes.get("path") or peers.gguf_file(model, weights, target)
            options |= more

        with spawned(name, python, module, options | {"path": str(path)} | changes) as worker:
            yield worker


@contextmanager
def spawned(name: str, python: Path, module: str, options: dict[str, object]) -> Iterator[Worker]:
    """Run one of the modules in `benchmarks.workers` for the duration of the block."""
    with subprocess.Popen(
        [python, "-m", f"benchmarks.workers.{module}", json.dumps(options)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=peers.ROOT,
        env=peers.ENVIRONMENT,
        text=True,
    ) as process:
        try:
            yield Worker(name, process)
        finally:
            process.terminate()


def _gguf_worker(
    name: str, context: int, settings: Settings
) -> tuple[Path, str, dict[str, object]]:
    """Return the interpreter, the module and the options of a peer that reads GGUF files."""
    if name == OPENVINO:
        return peers.openvino_python(), "openvino_worker", {}
    if name in (IK, IK_REPACKED):
        options = {"folder": str(settings.ik_folder), "repack": name == IK_REPACKED}
        return Path(sys.executable), "ik_worker", options | {"context": context}
    python = peers.llama_python(settings.target)
    return python, "llama_worker", {"context": context, "flash": name == LLAMA_FLASH}


def _can_run(name: str, model: Model, quant: str, settings: Settings) -> bool:
    """Return whether a contender takes these weights, and can be held to the chosen target."""
    if name in (IK, IK_REPACKED):
        return settings.ik_folder is not None
    weights = {ORT: ["int4"], OPENVINO: ["int4", "int8", "Q4_0", "Q4_K_M"]}
    is_native = peers.is_native(settings.target)
    return name not in weights or (quant in weights[name] and is_native and model.is_plain)


@contextmanager
def start_all(model: Model, quant: str, context: int, settings: Settings) -> Iterator[list[Worker]]:
    """Load those of the chosen contenders that can run this model."""
    names = [name for name in settings.contenders if _can_run(name, model, quant, settings)]
    with ExitStack() as stack:
        yield [stack.enter_context(start(name, model, quant, context, settings)) for name in names]
