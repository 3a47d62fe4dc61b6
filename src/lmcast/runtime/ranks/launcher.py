"""The surroundings in which MPI starts ranks on this host."""

import contextlib
import os
import shlex
import shutil
import signal
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TypeVar

from lmcast.errors import DeviceError
from lmcast.files import cache_folder

Started = TypeVar("Started")

# Seconds, for the ranks to start Python and meet. They load their weights later.
_PATIENCE = 120

_DETACH = "import os, sys; os.setsid(); os.execv(sys.argv[1], sys.argv[1:])"


def prefer_shared_memory() -> None:
    """Before MPI starts. Of the wheel's transports, only UCX finds it between spawned processes."""
    libraries = Path(sysconfig.get_path("data"), "lib")
    if any(libraries.glob("mpich/**/libucp*")):
        os.environ.setdefault("MPIR_CVAR_CH4_NETMOD", "ucx")
        os.environ.setdefault("UCX_NET_DEVICES", "lo")


def supervised(start: Callable[[list[str]], Started], command: Sequence[str]) -> Started:
    """`start` spawns a command with MPI, which would wait for ever for a rank that died early."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
        (listed := Path(folder, "processes")).touch()
        note = f"echo $$ >>{shlex.quote(str(listed))}"
        started, deadline = Future[Started](), time.monotonic() + _PATIENCE

        def run() -> None:
            try:
                started.set_result(start(["/bin/sh", "-c", f'{note}; exec "$@"', "sh", *command]))
            except Exception as cause:
                started.set_exception(cause)

        with _detached_mpiexec(Path(folder), note):
            threading.Thread(target=run, daemon=True).start()
            try:
                while not wait([started], 0.1).done:
                    processes = map(int, listed.read_text().split())
                    if not all(map(is_alive, processes)) or time.monotonic() > deadline:
                        raise DeviceError("a rank ended or hung while it was starting")
                return started.result()
            except BaseException:
                end(map(int, listed.read_text().split()))
                raise


@contextlib.contextmanager
def _detached_mpiexec(folder: Path, first: str) -> Iterator[None]:
    """MPICH runs the first `mpiexec` on the path, and that kills its process group if a rank dies.

    So it gets a session of its own, which also keeps it away from the terminal and from Ctrl-C.
    """
    before = os.environ.get("PATH", "")
    found = shutil.which("mpiexec", path=os.pathsep.join([sysconfig.get_path("scripts"), before]))
    command = shlex.join([sys.executable, "-I", "-S", "-c", _DETACH, found or "mpiexec"])
    script = folder / "mpiexec"
    script.write_text(f'#!/bin/sh\n{first}; exec {command} "$@" </dev/null >/dev/null\n')
    script.chmod(0o700)
    os.environ["PATH"] = os.pathsep.join([str(folder), before]) if found else before
    try:
        yield
    finally:
        os.environ["PATH"] = before


def end(processes: Iterable[int]) -> None:
    for process in filter(is_alive, processes):
        with contextlib.suppress(OSError):
            os.kill(process, signal.SIGKILL)


def is_alive(process: int) -> bool:
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return False
    with contextlib.suppress(OSError):  # its parent may be slow to collect it
        return Path(f"/proc/{process}/stat").read_bytes().rpartition(b") ")[2][:1] != b"Z"
    return True


def end_with(process: int) -> None:
    """End this process when another does, whatever call it is then waiting in."""

    def watch() -> None:
        while is_alive(process):
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
