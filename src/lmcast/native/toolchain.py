"""Builds C files into a shared library, with the `ziglang` wheel's Clang or with `$CC`."""

import ctypes
import errno
import importlib.metadata
import os
import shlex
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lmcast.cache import BuildCache, key_of
from lmcast.errors import LmcastError
from lmcast.files import cache_folder, path_in_errors
from lmcast.native import host
from lmcast.progress import Workers

# Each system as Zig names it. Linking against an old glibc lets a bundle load on old systems too.
_SYSTEMS = {"linux": "linux-gnu.2.17", "macos": "macos.13.0", "windows": "windows-gnu"}

# With -Bsymbolic, the libraries of two bundles in one process keep their own symbols.
_LINKING = {
    "linux": ("-Wl,-Bsymbolic", "-Wl,-soname,{}", "-lm", "-lpthread", "-ldl"),
    "macos": ("-Wl,-install_name,@rpath/{}",),
    "windows": (),
}

_PROGRAM_LINKING = {"linux": ("-Wl,-rpath,$ORIGIN", "-ldl"), "macos": ("-Wl,-rpath,@loader_path",)}

_SUFFIXES = {"linux": ".so", "macos": ".dylib", "windows": ".dll"}


@dataclass(frozen=True)
class Unit:
    """One C file to compile, with everything else that decides its object code."""

    name: str
    source: str
    flags: tuple[str, ...]
    headers: Mapping[str, str]


@dataclass(frozen=True)
class Toolchain:
    """A C compiler for one architecture and system, with a cache of what it has built."""

    command: tuple[str, ...]
    identity: str
    cache: BuildCache
    machine: str
    system: str

    def name(self, units: Sequence[Unit]) -> str:
        """Return the file name of the library that these units make.

        It holds a hash of the code, because a process never loads the same path twice.
        """
        key = key_of([self._key(unit) for unit in units], _LINKING[self.system])
        return f"{self.machine}-{self.system}-{key[:12]}{_SUFFIXES[self.system]}"

    def library_name(self, stem: str) -> str:
        """Return the file that a linker looks for when it is given `-l` and this name."""
        return "lib" * (self.system != "windows") + stem + _SUFFIXES[self.system]

    def build(self, units: Sequence[Unit], workers: Workers, name: str | None = None) -> bytes:
        """Compile and link the units, and return the shared library's bytes.

        A program that links to it will look for a file of that `name`.
        """
        objects, hashed = self.objects(units, workers), self.name(units)
        name = name or hashed
        files = {f"{unit.name}.o": content for unit, content in zip(units, objects, strict=True)}
        arguments = ["-shared", "-O2", *files, *(f.format(name) for f in _LINKING[self.system])]
        return self.cache.fetch(
            key_of(hashed, arguments), lambda: self._run(files, arguments, name)
        )

    def program(self, unit: Unit, library_name: str, library: bytes) -> bytes:
        """Return a program that links to a library, which it will find in its own folder."""
        files = {f"{unit.name}.o": self._object(unit), library_name: library}
        return self._run(files, ["-O2", *files, *_PROGRAM_LINKING[self.system]], unit.name)

    def load(self, units: Sequence[Unit], workers: Workers) -> ctypes.CDLL:
        """Build the units into a library, and load it into this process."""
        with tempfile.TemporaryDirectory(prefix="lmcast-") as folder:
            (path := Path(folder, self.name(units))).write_bytes(self.build(units, workers))
            return ctypes.CDLL(str(path))

    def objects(self, units: Sequence[Unit], workers: Workers) -> list[bytes]:
        """Return each unit's object code. Each is cached at once, so a killed build resumes."""
        return workers.map("Compiling kernels", self._object, units)

    def _key(self, unit: Unit) -> str:
        return key_of(self.identity, unit.name, unit.source, unit.flags, unit.headers)

    def _object(self, unit: Unit) -> bytes:
        texts = {**unit.headers, f"{unit.name}.c": unit.source}
        files = {name: text.encode() for name, text in texts.items()}
        arguments = ["-c", "-fPIC", "-g0", *unit.flags, f"{unit.name}.c"]
        return self.cache.fetch(self._key(unit), lambda: self._run(files, arguments, "unit.o"))

    def _run(self, files: Mapping[str, bytes], arguments: Sequence[str], output: str) -> bytes:
        """Run the compiler on some files in a temporary folder, and return what it writes."""
        with tempfile.TemporaryDirectory(prefix="lmcast-") as folder, path_in_errors(Path(folder)):
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            shared = os.environ.get("ZIG_GLOBAL_CACHE_DIR") or str(self.cache.folder.parent / "zig")
            result = subprocess.run(
                [*self.command, *arguments, "-o", output],
                cwd=folder,
                env={**os.environ, "ZIG_GLOBAL_CACHE_DIR": shared, "ZIG_LOCAL_CACHE_DIR": folder},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                check=False,
            )
            if result.returncode == 0:
                return Path(folder, output).read_bytes()
        if "nospaceleft" in result.stderr.lower().replace(" ", ""):
            raise OSError(
                errno.ENOSPC, os.strerror(errno.ENOSPC), f"{shared} or {Path(folder).parent}"
            )
        lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
        reason = next((line for line in lines if "error" in line), lines[-1])
        raise LmcastError(f"the C compiler ({Path(self.command[0]).name}) failed: {reason}")


def find_toolchain(machine: str | None = None, system: str | None = None) -> Toolchain:
    """Return the toolchain for an architecture and a system, by default this machine's.

    `$CC` is used only when building for this machine.
    """
    cache = BuildCache(cache_folder() / "kernels")
    machine, system = machine or host.machine(), system or host.system()
    is_here = (machine, system) == (host.machine(), host.system())
    if is_here and (chosen := os.environ.get("CC", "").strip()):
        try:
            command = tuple(shlex.split(chosen))
            version = subprocess.run(
                [*command, "--version"], capture_output=True, check=True
            ).stdout
        except (OSError, ValueError, subprocess.CalledProcessError) as cause:
            raise LmcastError(
                f"cannot run the C compiler that $CC names ({chosen}); "
                "unset CC to use the built-in one"
            ) from cause
        return Toolchain(command, f"{chosen} {machine} {version!r}", cache, machine, system)

    wheel = importlib.metadata.distribution("ziglang")
    flags = "cc", "-target", f"{machine}-{_SYSTEMS[system]}", "-mcpu=baseline", "-s"
    command = (str(wheel.locate_file("ziglang/zig")), *flags)
    return Toolchain(command, f"ziglang {wheel.version} {flags}", cache, machine, system)
