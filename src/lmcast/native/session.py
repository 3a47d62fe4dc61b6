"""A bundle loaded on the CPU: its buffers, its library and its threads. See `c/session.h`."""

import ctypes
import weakref
from collections.abc import Callable
from ctypes import c_char_p, c_double, c_int32, c_int64, c_uint64, c_void_p
from functools import cache, partial
from typing import Any

from lmcast.bundle.manifest import ABI, BUFFERS, WEIGHTS_FILE, Library
from lmcast.bundle.read import Bundle, DamagedBundle
from lmcast.bundle.sizes import state_tensors
from lmcast.errors import BundleError
from lmcast.formats import F32, I32, Array
from lmcast.native import host
from lmcast.native.loader import load_library
from lmcast.native.mapping import MappedWeights
from lmcast.native.memory import allocate, prefer_huge_pages

_SIGNATURES: dict[str, tuple[Any, Any]] = {
    "layout": (c_uint64, []),
    "move_weights": (None, [c_void_p, c_void_p]),
    "open": (c_void_p, [c_char_p, c_void_p, c_int32]),
    "close": (None, [c_void_p]),
    "run": (c_int32, None),  # a handle and ints need no converters, which are slow
    "time": (None, [c_void_p, c_void_p]),
    "sample": (c_int32, [c_void_p, c_int32, c_double, c_int32, *[c_double] * 3]),
}


class Session:
    """A bundle's library with its buffers and its threads. It may not be used after `close`."""

    def __init__(
        self, bundle: Bundle, threads: int, map_weights: bool = False, target: str | None = None
    ) -> None:
        """Load the code for `target`, or by default for the best target that this CPU runs."""
        self.manifest = bundle.manifest
        self._library, chosen = choose_code(bundle, target)
        self.target = chosen.target
        sizes = self.manifest.buffers
        maps = map_weights and chosen.guards_weights and sizes["weights"] > 0
        self._mapped = MappedWeights.open(bundle, self._library) if maps else None
        self._buffers = {name: allocate(sizes[name], name, not self._mapped) for name in BUFFERS}
        if self._mapped:
            self._buffers["weights"] = self._mapped.array
        else:
            bundle.read_into(WEIGHTS_FILE, self._buffers["weights"].data)

        addresses = (c_void_p * len(BUFFERS))(*(b.ctypes.data for b in self._buffers.values()))
        self._handle = c_void_p(
            self._library.lmcast_session_open(self.target.encode(), addresses, threads)
        )
        if not self._handle:
            raise BundleError(f"cannot start {threads} threads; ask for fewer")
        self._close = weakref.finalize(self, self._library.lmcast_session_close, self._handle)
        self._close.atexit = False  # a daemon thread may still be inside a step
        if self.manifest.settings.load_limits:
            offsets = [self.manifest.tensors[name].offset for name in state_tensors(self.manifest)]
            self._state_offsets = (c_int64 * len(offsets))(*offsets)
            self._library.lmcast_session_place_state(self._handle, self._state_offsets)
        self._run = partial(self._library.lmcast_session_run, self._handle)
        self.sample: Callable[[int, float, int, float, float, float], int] = partial(
            self._library.lmcast_session_sample, self._handle
        )
        self.threads = threads

    @property
    def is_mapped(self) -> bool:
        """Whether the weights are mapped from their file, and not copied into memory."""
        return self._mapped is not None

    def finish_checks(self) -> None:
        """Wait for the checksum of mapped weights. Call this before the first run."""
        if self._mapped:
            self._mapped.finish_checksum()

    def run(self, program: int, first: int, end: int, rows: int, wanted: int) -> None:
        """Run a program's kernels from launch `first` up to `end`, in one native call."""
        if self._run(program, rows, wanted, first, end):
            raise ValueError(
                f"program {program} does not take {rows} rows, {wanted} of them wanted"
            )
        if self._mapped:
            self._mapped.require_unchanged()

    def unmap_weights(self) -> None:
        """Copy mapped weights to huge pages, which takes about as long as eight decode steps."""
        if self._mapped:
            weights = self._mapped.copy()
            self._library.lmcast_session_move_weights(self._handle, weights.ctypes.data)
            self._mapped.close()
            self._buffers["weights"], self._mapped = weights, None
            prefer_huge_pages(self._buffers["state"])

    def close(self) -> None:
        """Stop the library's threads, and free each buffer of which nobody holds a view."""
        self._close()
        self._buffers.clear()
        if self._mapped:
            self._mapped.close()

    def view(self, name: str, program: int = 0) -> Array:
        """Return an input, an output or one of a program's scratch tensors, without a copy."""
        tensor = self.manifest.tensors.get(name) or self.manifest.programs[program].tensors[name]
        dtype = {F32.name: F32, I32.name: I32}[tensor.format].dtype
        start = self._buffers[tensor.buffer][tensor.offset :]
        return start[: tensor.size].view(dtype).reshape(tensor.shape)

    def bytes_of(self, name: str) -> Array:
        """Return the bytes of a tensor that is not in scratch, without a copy."""
        tensor = self.manifest.tensors[name]
        return self._buffers[tensor.buffer][tensor.offset :][: tensor.size]

    def time_into(self, seconds: Array | None) -> None:
        """Add each launch's time to a float64 array from now on, or stop if given None.

        The caller must keep the array alive.
        """
        self._library.lmcast_session_time(
            self._handle, None if seconds is None else seconds.ctypes.data
        )


def lacking(library: ctypes.CDLL, target: str) -> str:
    """Return the feature that keeps this process from running one of a library's targets, or "".

    The library also asks the system for any registers that need permission, as AMX's do.
    """
    function = library.lmcast_session_lacking
    function.restype = c_char_p
    return bytes(function(target.encode(errors="replace")) or b"").decode()


def choose_code(bundle: Bundle, only: str | None) -> tuple[ctypes.CDLL, Library]:
    """Return this machine's library and its best target that can run here, or else `only`."""
    here, reasons = (host.machine(), host.system()), []
    load = cache(partial(_load, bundle))
    for entry in (
        library for library in bundle.manifest.libraries if only in (None, library.target)
    ):
        if (entry.machine, entry.system) != here:
            reasons.append(f"{entry.machine} on {entry.system}, and this is {' on '.join(here)}")
        elif missing := lacking(load(entry.file), entry.target):
            reasons.append(f"{entry.target}, and this CPU lacks {missing}")
        else:
            return load(entry.file), entry
    raise BundleError(
        f"{bundle.folder} was built for {'; '.join(dict.fromkeys(reasons))}. "
        "Compile it on this machine, or with another --target"
    )


def _load(bundle: Bundle, file: str) -> ctypes.CDLL:
    """Load one of a bundle's libraries, and check that it matches the manifest."""
    code = bundle.read(file)  # damaged code must never reach the loader
    try:
        library = load_library(bundle.folder.absolute() / file, code)
    except OSError as cause:
        raise BundleError(f"cannot load the bundle's library: {cause}") from cause
    if (found := library.lmcast_abi()) != ABI:
        raise BundleError(f"{bundle.folder} has ABI {found}, not {ABI}; upgrade lmcast")
    for name, (result, parameters) in _SIGNATURES.items():
        function = getattr(library, f"lmcast_session_{name}")
        function.restype, function.argtypes = result, parameters
    if library.lmcast_session_layout() != bundle.layout:
        raise DamagedBundle(bundle.folder, f"its manifest is not the one that {file} was built for")
    return library
