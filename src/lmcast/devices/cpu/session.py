"""A bundle loaded on the CPU: its buffers, its library and its threads. See `native/lmcast.h`."""

import ctypes
import weakref
from collections.abc import Callable
from ctypes import c_double, c_int32, c_void_p
from functools import partial
from typing import Any

import numpy as np

from lmcast.bundle.manifest import ABI, BUFFERS, WEIGHTS_FILE, Library
from lmcast.bundle.read import Bundle
from lmcast.devices.cpu import host
from lmcast.devices.cpu.memory import allocate
from lmcast.devices.trace import Trace
from lmcast.errors import BundleError
from lmcast.formats import F32, I32, Array

EVERY_LAUNCH = 2**31 - 1

_SIGNATURES: dict[str, tuple[Any, Any]] = {
    "lmcast_open": (c_void_p, [c_void_p, c_int32]),
    "lmcast_close": (None, [c_void_p]),
    "lmcast_run_part": (c_int32, None),  # a handle and ints need no converters, which are slow
    "lmcast_time": (None, [c_void_p, c_void_p]),
    "lmcast_sample": (c_int32, [c_void_p, c_int32, c_double, c_int32, *[c_double] * 3]),
}


class Session:
    """`run` and `sample` are the library's own functions. Neither may be called after `close`."""

    def __init__(self, bundle: Bundle, threads: int, map_weights: bool = False) -> None:
        self.manifest = bundle.manifest
        self.target = _choose_library(bundle)
        self._library = _load(bundle, self.target)
        self._buffers = {name: allocate(self.manifest.buffers[name], name) for name in BUFFERS}
        if map_weights:  # slower, and unchecked: only for a bundle that this process has written
            self._buffers["weights"] = np.memmap(bundle.folder / WEIGHTS_FILE, np.uint8, "r")
        else:
            bundle.read_into(WEIGHTS_FILE, self._buffers["weights"].data)

        addresses = (c_void_p * len(BUFFERS))(*(b.ctypes.data for b in self._buffers.values()))
        self._handle = c_void_p(self._library.lmcast_open(addresses, threads))
        if not self._handle:
            raise BundleError(f"cannot start {threads} threads; ask for fewer")
        self._close = weakref.finalize(self, self._library.lmcast_close, self._handle)
        self._close.atexit = False  # a daemon thread may still be inside a step
        self.run: Callable[..., int] = partial(self._library.lmcast_run_part, self._handle)
        self.sample = partial(self._library.lmcast_sample, self._handle)
        self.is_open = True
        self.hardware: str | None = None  # of another device
        self.keeps_layers = False  # whether a device must hand over each layer's result

    def close(self) -> None:
        self.is_open = False
        self._close()

    def take_traces(self) -> list[tuple[int, Trace]]:
        """Of a device's calls since the last time, each with the index of its launch."""
        return []

    def flush_traces(self) -> None:
        """Have a device complete them."""

    def view(self, name: str, program: int = 0) -> Array:
        """An input, an output, or one of a program's scratch tensors, in place."""
        tensor = self.manifest.tensors.get(name) or self.manifest.programs[program].tensors[name]
        dtype = {F32.name: F32, I32.name: I32}[tensor.format].dtype
        start = self._buffers[tensor.buffer][tensor.offset :]
        return start[: tensor.size].view(dtype).reshape(tensor.shape)

    def time_into(self, seconds: Array | None) -> None:
        """Add each launch's time to a float64 array, which the caller keeps alive, until None."""
        self._library.lmcast_time(self._handle, None if seconds is None else seconds.ctypes.data)


def _choose_library(bundle: Bundle) -> Library:
    reasons = []
    for library in bundle.manifest.libraries:
        if not (missing := host.lacking(library.machine, library.features)):
            return library
        reasons.append(f"{library.target}, and this CPU lacks {', '.join(missing)}")
    raise BundleError(
        f"{bundle.folder} was built for {'; '.join(reasons)}. "
        "Compile it on this machine, or with another --target"
    )


def _load(bundle: Bundle, target: Library) -> ctypes.CDLL:
    bundle.read(target.file)  # damaged code must never reach the loader
    try:
        library = ctypes.CDLL(str(bundle.folder.absolute() / target.file))
    except OSError as cause:
        raise BundleError(f"cannot load the bundle's library: {cause}") from cause
    if (found := library.lmcast_abi()) != ABI:
        raise BundleError(f"{bundle.folder} has ABI {found}, not {ABI}; upgrade lmcast")
    for name, (result, parameters) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library
