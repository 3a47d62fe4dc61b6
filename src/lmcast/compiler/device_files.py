"""Writes a device's files in a bundle: its packed weights, and its compiled segments."""

import io
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from lmcast.bundle.manifest import DEVICE_PROGRAMS, DEVICE_WEIGHTS, File
from lmcast.cache import BuildCache, compiler_digest, key_of
from lmcast.devices.layout import Layout
from lmcast.devices.protocol import Device, Files
from lmcast.devices.registry import device_errors, identity_of
from lmcast.errors import DeviceError
from lmcast.files import private_cache_folder
from lmcast.ir.segment import Segment, name_of
from lmcast.progress import Workers


def write_device_files(
    layout: Layout,
    segments: Mapping[str, Segment],
    folder: Path,
    workers: Workers,
    linked: File | None,
) -> None:
    """Pack a device's weights and compile its segments, into a bundle's folder.

    Each segment's files go in a folder of its name. `linked` describes the device's file of weights
    if that is in the folder already.
    """
    if linked:
        digests = {
            name_of(t): f"{linked.xxh3}+{layout.tensors[t].offset}" for t in layout.constants
        }
    else:
        digests = write_weights(layout, folder / DEVICE_WEIGHTS, workers)
    compiled = compile_segments(layout.device, list(segments.values()), digests, workers)
    # Each program has an entry for its folder, since it may have no files.
    files = {
        f"{name}/{file}": content
        for name, program in zip(segments, compiled, strict=True)
        for file, content in {"": b"", **program}.items()
    }
    (folder / DEVICE_PROGRAMS).write_bytes(_archive(files))


def write_weights(layout: Layout, path: Path, workers: Workers) -> dict[str, str]:
    """Pack a device's constants into a file, and return a digest of each by its name."""
    with path.open("wb") as file:
        file.truncate(layout.sizes["weights"])
        title, constants = f"Packing for {layout.device.name}", layout.constants
        digests = workers.map(title, lambda tensor: layout.write(file.fileno(), tensor), constants)
    return dict(zip(map(name_of, constants), digests, strict=True))


def compile_segments(
    device: Device, segments: Sequence[Segment], digests: Mapping[str, str], workers: Workers
) -> list[Files]:
    """Return each segment's files, which are cached.

    A segment is compiled again only if its ops, its weights or the compiler have changed, or if
    it has a sample.
    """
    cache, built = BuildCache(private_cache_folder("segments")), []
    compiler = identity_of(device), compiler_digest()

    def build(segment: Segment) -> bytes:
        built.append(segment)
        with device_errors(device.name, "compile a segment"):
            return _archive(checked_files(device.name, device.compile(segment)))

    def fetch(segment: Segment) -> Files:
        key = key_of(compiler, str(segment), [digests[name] for name in segment.constants])
        content = build(segment) if segment.sample else cache.fetch(key, lambda: build(segment))
        with zipfile.ZipFile(io.BytesIO(content)) as opened:
            return {name: opened.read(name) for name in opened.namelist()}

    compiled = workers.map("Compiling segments", fetch, segments)
    workers.note(f"Segments: {len(built)} compiled, {len(segments) - len(built)} from the cache")
    return compiled


def checked_files(device: str, files: Files) -> Files:
    """Return a device's files, or raise DeviceError if a name is not a plain file name."""
    for name in (name for name in files if not re.fullmatch(r"\w[\w.-]*", name)):
        raise DeviceError(f"the device {device} made {name!r:.80}, which is not a plain file name")
    return files


def _archive(files: Files) -> bytes:
    """Return a zip archive of files. It has no dates, so that equal files give equal bytes."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, 1)
    return content.getvalue()
