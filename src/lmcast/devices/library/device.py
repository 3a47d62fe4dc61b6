"""The device `plugin`, which is the C library that its argument names."""

import ctypes
import hashlib
from collections.abc import Iterable, Sequence
from itertools import count, takewhile
from pathlib import Path

import msgspec

from lmcast.devices.library import abi, tensors
from lmcast.devices.library.runtime import SEGMENT_FILE, LibraryRuntime, as_text
from lmcast.devices.library.segments import RunsFromC, SegmentInfo, can_describe, describe_segment
from lmcast.devices.protocol import Context, Files, Runtime
from lmcast.errors import DeviceError, UsageError
from lmcast.files import expanded
from lmcast.formats import Array
from lmcast.formats.arithmetic import Arithmetic
from lmcast.ir.graph import Region
from lmcast.ir.patterns import DeviceKernel
from lmcast.ir.segment import Segment, cut_out
from lmcast.ir.tensor import Capacity, Tensor
from lmcast.native import host
from lmcast.native.loader import load_library
from lmcast.native.toolchain import Toolchain


class LibraryDevice(RunsFromC):
    """A device in C. It has no compiler, so a segment's file only describes its ops."""

    compiles_without_hardware = True

    def __init__(self, argument: str = "") -> None:
        super().__init__(argument)
        if not argument:
            raise UsageError("the device plugin needs a C library, as in plugin:./libchip.so")
        if not (path := expanded(argument).absolute()).is_file():
            raise UsageError(f"there is no device library {path}")
        self._code = path.read_bytes()
        self._table = _table_of(path, self._code)
        info = self._table.describe().contents
        self._own_name = as_text(info.name)
        self._hardware = as_text(info.hardware) or self._own_name
        self.arithmetic = Arithmetic(
            as_text(info.weights).split(),
            as_text(info.activations) or "f32",
            as_text(info.cache) or None,
        )
        has_minimums = (getattr(format, "offset", "") == "m" for format in self.arithmetic.formats)
        if self.arithmetic.cache == "int8" or any(has_minimums):
            raise ValueError("lmcast_device.h has no int8 cache, and no weights with minimums")
        given = (info.patterns[index] for index in count()) if info.patterns else ()
        texts = list(map(as_text, takewhile(lambda text: text is not None, given)))
        if len(texts) % 2:
            raise ValueError("its patterns must be pairs of a name and a pattern, and then NULL")
        self.patterns = dict(zip(texts[::2], texts[1::2], strict=True))
        for name in (name for name in self.patterns if len(name.encode()) > abi.LONGEST_NAME):
            raise ValueError(
                f"the pattern {name!r:.80} has a name of over {abi.LONGEST_NAME} bytes"
            )
        self.tolerance, self.has_links = info.tolerance or self.tolerance, bool(info.has_links)

    @property
    def recorded_argument(self) -> str:
        return Path(self.argument).name

    def hardware(self) -> str:
        return self._hardware

    def refusal(self, op: Tensor) -> str | None:
        return self.fused_refusal(DeviceKernel(op.op.label, (op,)))

    def fused_refusal(self, kernel: DeviceKernel) -> str | None:
        if not all(map(can_describe, kernel.ops)):
            return "lmcast_device.h cannot describe it"
        cut = cut_out(Region(kernel.ops, (kernel.result,)), [kernel])
        info, _ = self.described(Segment(cut.graph, Capacity(1, 1), fused=cut.fused))
        return as_text(self._table.refusal(info.c_segment())) or None

    def pack(self, constant: Tensor) -> Iterable[Array]:
        return tensors.pack(constant)

    def size(self, leaf: Tensor) -> int:
        return tensors.size_of(leaf)

    def scratch(self, segment: Segment) -> int:
        return self.described(segment)[0].scratch

    def compile(self, segment: Segment) -> Files:
        return {SEGMENT_FILE: msgspec.json.encode(self.described(segment)[0])}

    def identity(self) -> str:
        return hashlib.sha256(self._code).hexdigest()

    def open(self, context: Context) -> Runtime:
        return LibraryRuntime(self._own_name, self._table, context)

    def library(self, toolchain: Toolchain, flags: Sequence[str]) -> bytes | None:
        is_here = (toolchain.machine, toolchain.system) == (host.machine(), host.system())
        return self._code if is_here else None

    def described(self, segment: Segment) -> tuple[SegmentInfo, bytes]:
        return describe_segment(self._own_name, segment), b""


def _table_of(path: Path, code: bytes) -> abi.CTable:
    """Load a library, and return its table. Raise DeviceError unless that is of this version."""
    library = load_library(path, code)
    if not hasattr(library, "lmcast_device_table"):
        raise DeviceError(f"{path} is no device: it does not export lmcast_device_table")
    library.lmcast_device_table.restype = ctypes.POINTER(abi.CTable)
    pointer = library.lmcast_device_table()
    if (version := pointer.contents.version if pointer else None) != abi.VERSION:
        raise DeviceError(
            f"{path} is for version {version} of lmcast_device.h, and this lmcast has version "
            f"{abi.VERSION}; build it with the header that `lmcast devices header` prints"
        )
    table: abi.CTable = pointer.contents
    for name, *_ in abi.CTable._fields_:
        if name != "times" and not getattr(table, name):
            raise DeviceError(f"the table of {path} has no function {name}")
    if not (table.describe() and table.describe().contents.name):
        raise DeviceError(f"{path} does not describe itself with a name")
    return table
