"""Compiles CUDA kernels into cubins with NVRTC, which needs neither a GPU nor its driver.

A program holds cubins and their source, and no PTX, which a driver refuses if it is newer than
itself.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from lmcast.cache import BuildCache, key_of
from lmcast.devices.protocol import Files
from lmcast.errors import DeviceError, needing_extra
from lmcast.files import private_cache_folder
from lmcast.native import host

PACKAGES = "cuda-bindings nvidia-cuda-nvrtc"

# The oldest architecture that CUDA 13 compiles for, which is Turing.
OLDEST = 75

# A bundle holds cubins for these if it names none, and is compiled where there is no GPU.
DEFAULT_ARCHITECTURES = 75, 86, 90


def with_cubins(files: Files, architectures: Iterable[int]) -> Files:
    """Return a program's files, with a cubin for each of its kernels and architectures."""
    sources = [name for name in files if name.endswith(".cu")]
    return dict(files) | {
        _name(source, architecture): cubin
        for architecture in architectures
        for source, cubin in zip(sources, cubins_for(architecture, sources, files), strict=True)
    }


def cubins_for(architecture: int, sources: Sequence[str], files: Files) -> list[bytes]:
    """Return for each source file a cubin that runs on a GPU. Those that are missing are compiled.

    A cubin also runs on later architectures of the same major version.
    """

    def cubin(source: str) -> bytes:
        names = (_name(source, n) for n in range(architecture, architecture // 10 * 10 - 1, -1))
        stored = next((files[name] for name in names if name in files), None)
        return stored or _cached(files[source], architecture)

    with ThreadPoolExecutor(host.default_threads()) as pool:
        return list(pool.map(cubin, sources))


def compile_cubin(source: bytes, architecture: int) -> tuple[bytes, str]:
    """Return a kernel's cubin, and the assembler's report on its registers."""
    nvrtc, options = _nvrtc(), [f"--gpu-architecture=sm_{architecture}".encode(), b"-Xptxas=-v"]
    _, program = nvrtc.nvrtcCreateProgram(source, b"kernel.cu", 0, [], [])

    def result(size: Callable[..., Any], get: Callable[..., Any]) -> bytes:
        get(program, content := bytearray(size(program)[1]))
        return bytes(content)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = result(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(
            errors="replace"
        )
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"{status.name}: {log}")
        return result(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compiler_version() -> list[int]:
    """Return NVRTC's major and minor version."""
    return list(_nvrtc().nvrtcVersion()[1:])


def require_supported(architecture: int) -> None:
    """Raise DeviceError unless NVRTC can compile for an architecture."""
    _, supported = _nvrtc().nvrtcGetSupportedArchs()
    if architecture not in supported:
        remedy = (
            "upgrade nvidia-cuda-nvrtc" if architecture > max(supported) else "use --device webgpu"
        )
        raise DeviceError(
            f"the device cuda cannot compile for sm_{architecture}, but only for "
            f"{', '.join(f'sm_{n}' for n in supported)}; for another GPU, {remedy}"
        )


@cache
def _nvrtc() -> Any:
    with needing_extra("cuda", PACKAGES, "compiling for the device cuda"):
        from cuda.bindings import nvrtc

        try:
            nvrtc.nvrtcVersion()
        except RuntimeError as cause:  # the bindings load the library at their first call
            raise ImportError(name="nvidia-cuda-nvrtc") from cause
    return nvrtc


def _name(source: str, architecture: int) -> str:
    return f"{source.removesuffix('.cu')}.sm_{architecture}.cubin"


def _cached(source: bytes, architecture: int) -> bytes:
    require_supported(architecture)
    key = key_of(source.decode(), architecture, compiler_version())
    built = BuildCache(private_cache_folder("cubins"))
    return built.fetch(key, lambda: compile_cubin(source, architecture)[0])
