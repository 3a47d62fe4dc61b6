"""Runs the CUDA device without a GPU, on a stand-in for NVIDIA's driver.

NVIDIA's own bindings call that stand-in, so lmcast's host code runs unchanged. In place of each
cubin, it runs the kernel's source as the CPU's compiler has built it with `shim.h`.
"""

import ctypes
import subprocess
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

from lmcast.devices.gpu import cubins

_HERE = Path(__file__).parent
_COMPILER = "g++", "-std=c++20", "-shared", "-fPIC", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"
_DEFAULTS = {"version": 13000, "architecture": 86, "gpus": 1, "memory": 4 << 30, "fault": 0}


class Imitation:
    """The stand-in's settings and counters, as attributes. `driver.cpp` lists them."""

    def __init__(self, library):
        self.__dict__["_library"] = library

    def __getattr__(self, name):
        return ctypes.c_long.in_dll(self._library, f"shim_{name}").value

    def __setattr__(self, name, value):
        ctypes.c_long.in_dll(self._library, f"shim_{name}").value = value


@contextmanager
def imitated_gpu(folder):
    """Give this process a GPU within a block. The stand-in stays loaded, but then has no GPU."""
    gpu, real_lookup = Imitation(_driver(Path(folder))), cubins.cubins_for
    for name, value in _DEFAULTS.items():
        setattr(gpu, name, value)

    def cubins_for(architecture, sources, files):
        for source in sources:
            _build_kernel(Path(folder), source.removesuffix(".cu"), files[source])
        return real_lookup(architecture, sources, files)

    try:
        with patch.object(cubins, "cubins_for", cubins_for):
            yield gpu
    finally:
        gpu.gpus = 0


@cache
def _driver(folder):
    folder.mkdir(parents=True, exist_ok=True)
    path, options = folder / "libcuda.so.1", ("-O1", "-Wl,-soname,libcuda.so.1")
    subprocess.run([*_COMPILER, *options, _HERE / "driver.cpp", "-o", path], check=True)
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    (ctypes.c_char * 4096).in_dll(library, "shim_folder").value = bytes(folder)
    return library


def _build_kernel(folder, name, source):
    if not (path := folder / f"{name}.so").exists():
        entry = f'extern "C" {{ Kernel shim_kernel = describe<{name}>({name}); }}'
        command = *_COMPILER, "-O1", "-include", _HERE / "shim.h", "-xc++", "-", "-o", path
        subprocess.run(command, input=source + entry.encode(), check=True)
