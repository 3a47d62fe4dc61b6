"""The surroundings in which MPI starts ranks on this host."""

import contextlib
import os
import shlex
import shutil
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from lmcast.files import cache_folder

_DETACH = "import os, sys; os.setsid(); os.execv(sys.argv[1], sys.argv[1:])"


def prefer_shared_memory() -> None:
    """Before MPI starts. Of the wheel's transports, only UCX finds it between spawned processes."""
    libraries = Path(sysconfig.get_path("data"), "lib")
    if any(libraries.glob("mpich/**/libucp*")):
        os.environ.setdefault("MPIR_CVAR_CH4_NETMOD", "ucx")
        os.environ.setdefault("UCX_NET_DEVICES", "lo")


@contextlib.contextmanager
def detached_mpiexec() -> Iterator[None]:
    """MPICH runs the first `mpiexec` on the path, and that kills its process group if a rank dies.

    So it gets a session of its own, which also keeps it away from the terminal and from Ctrl-C.
    """
    before = os.environ.get("PATH", "")
    found = shutil.which("mpiexec", path=os.pathsep.join([sysconfig.get_path("scripts"), before]))
    command = shlex.join([sys.executable, "-I", "-S", "-c", _DETACH, found or "mpiexec"])
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
        script = Path(folder, "mpiexec")
        script.write_text(f'#!/bin/sh\nexec {command} "$@" </dev/null >/dev/null\n')
        script.chmod(0o700)
        os.environ["PATH"] = os.pathsep.join([folder, before]) if found else before
        try:
            yield
        finally:
            os.environ["PATH"] = before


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
