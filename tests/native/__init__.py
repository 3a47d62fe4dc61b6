"""Builds C programs, and runs them here or under QEMU."""

import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

import pytest

from lmcast.native import library
from lmcast.native.toolchain import find_toolchain

EXAMPLE = Path(__file__).parents[2] / "examples" / "generate.c"
HEADERS = Path(library.__file__).with_name("c")

# The oldest kind of CPU for each target.
_CPUS = {
    "x86-64": "Nehalem",
    "aarch64": "cortex-a53",
    "neon": "cortex-a76",
    "neon-i8mm": "max,sve=off",
}
_ARM_ROOT = Path("/usr/aarch64-linux-gnu")


def require(is_there, what):
    if not is_there:
        assert "CI" not in os.environ, f"{what} is missing"
        pytest.skip(f"{what} is missing")


def qemu(target):
    if target == "x86-64":
        require(shutil.which("qemu-x86_64"), "qemu-user")
        # NumPy's BLAS would take that variable's word for the CPU.
        return ["qemu-x86_64", "-U", "OPENBLAS_CORETYPE", "-cpu", _CPUS[target]]
    require(shutil.which("qemu-aarch64") and _ARM_ROOT.exists(), "qemu-user or libc6-arm64-cross")
    return ["qemu-aarch64", "-L", _ARM_ROOT, "-cpu", _CPUS[target]]


@cache
def executable(source, machine=None, compiler=None):
    toolchain = find_toolchain(machine)
    toolchain.cache.folder.mkdir(parents=True, exist_ok=True)
    path = Path(tempfile.mkdtemp(dir=toolchain.cache.folder), source.stem)
    arguments = ["-O1", "-I", HEADERS, source, "-o", path, "-ldl"]
    subprocess.run([*(compiler or toolchain.command), *arguments], check=True)
    return path


def device_library(source, folder):
    """Build the C source of a device into a library in a folder, and return its path."""
    (folder / "chip.c").write_text(source)
    arguments = "-O2", "-shared", "-fPIC", "-I", HEADERS, "chip.c", "-o", "libchip.so", "-lm"
    subprocess.run([*find_toolchain().command, *arguments], cwd=folder, check=True)
    return folder / "libchip.so"


def unoptimised():
    """Build kernels unoptimised within the block, in half the time and with the same bits."""
    flags = *library._FLAGS, "-O0", "-fno-sanitize=all", "-Dalways_inline=noinline"
    return mock.patch.object(library, "_FLAGS", flags)
