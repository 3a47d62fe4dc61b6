"""Sets up the peers: their virtual environments, and their files for each model."""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.cache import cached
from benchmarks.checkpoints import Model, checkpoint
from benchmarks.gguf_writer import write_gguf
from benchmarks.machine import cpu_flags, cpu_key
from benchmarks.mmproj_writer import write_mmproj
from lmcast.export.gguf import export_gguf

LLAMA_CPP = "0.3.38"
ORT_GENAI = "0.18.0"
OPENVINO_GENAI = "2026.4.1.0"
IK_PROGRAMS = ("llama-bench", "llama-batched-bench")
ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

_NUMPY = "numpy==2.4.6"
_ORT_PACKAGES = [f"onnxruntime-genai=={ORT_GENAI}", "onnxruntime==1.32.0"]
_ORT_BUILDER_PACKAGES = ["onnx==1.24.0", "onnx-ir==1.2.0", "torch==2.13.0", "transformers==5.27.1"]
_AVX2_ONLY = "-DGGML_NATIVE=OFF -DGGML_AVX512=OFF " + " ".join(
    f"-DGGML_{extension}=ON" for extension in ["SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C"]
)
# GCC 12 takes llama.cpp's stores to its AMX tile configuration for dead ones. Without them, the
# first tile instruction is illegal.
_KEEP_TILE_CONFIGURATION = "-fno-tree-dse -fno-dse"


def is_native(target: str) -> bool:
    """Return whether `target` uses all of this CPU's vector instructions."""
    return target == "native" or not cpu_flags() & {"avx512f", "avx_vnni"}


def llama_python(target: str) -> Path:
    """Return a Python interpreter that has llama.cpp, built on this CPU for `target`."""
    build, options = ("native", "-DGGML_NATIVE=ON") if is_native(target) else ("avx2", _AVX2_ONLY)
    name = f"{cpu_key()}/llama-cpp-{LLAMA_CPP}-{build}"

    def build_wheel(folder: Path) -> None:
        # pip's own cache would hand back a wheel built for another CPU or with other options.
        pip = ["-m", "pip", "wheel", "--no-cache-dir", "--no-deps", "--no-binary=llama-cpp-python"]
        source = f"llama-cpp-python=={LLAMA_CPP}"
        flags = {"CMAKE_ARGS": options, "CXXFLAGS": _KEEP_TILE_CONFIGURATION}
        _run(_environment("pip"), *pip, "--wheel-dir", folder, source, **flags)

    (wheel,) = cached(f"{name}-wheel", build_wheel).glob("*.whl")
    return _environment(name, str(wheel), _NUMPY)


def ort_python() -> Path:
    """Return a Python interpreter with ONNX Runtime GenAI, which picks kernels at run time."""
    return _environment(f"ort-genai-{ORT_GENAI}", *_ORT_PACKAGES, *_ORT_BUILDER_PACKAGES, _NUMPY)


def openvino_python() -> Path:
    """Return a Python interpreter with OpenVINO GenAI, and without its telemetry."""
    packages = f"openvino-genai=={OPENVINO_GENAI}", _NUMPY
    return _environment(f"openvino-{OPENVINO_GENAI}", *packages, without="openvino-telemetry")


def gguf_file(model: Model, weights: str, target: str, importance: Path | None = None) -> Path:
    """Return the model's GGUF file in F16, or in another type as llama.cpp quantises it.

    That of any other model than a Llama is lmcast's export, so it serves only to measure speed.
    """

    def build(path: Path) -> None:
        if not model.is_plain:
            export_gguf(str(checkpoint(model)), path, weights, {}, show=False, inexact=True)
        elif weights == "F16":
            write_gguf(checkpoint(model), path)
        else:
            source, guide = gguf_file(model, "F16", target), [importance] if importance else []
            quantise = "-m", "benchmarks.workers.quantize"
            _run(llama_python(target), *quantise, source, path, weights, *guide)

    name = f"{weights}-{importance.name}" if importance else weights
    return cached(f"models/{model.name}/{name}.gguf", build)


def mmproj_file(model: Model) -> Path:
    """Return the model's vision tower and connector, as llama.cpp's f16 projector file."""
    name = f"models/{model.name}/mmproj-F16.gguf"
    return cached(name, lambda path: write_mmproj(checkpoint(model), path))


def ort_folder(model: Model) -> Path:
    """Return the model from ONNX Runtime GenAI's builder: int4 weights, int8 activations."""

    def build(folder: Path) -> None:
        builder = ["-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu"]
        paths = ["-i", checkpoint(model), "-o", folder, "-c", folder.parent / "scratch"]
        # Without `prune_lm_head`, prefill would compute logits for every row; nobody else does.
        options = ["accuracy_level=4", "prune_lm_head=true", "hf_token=false"]
        _run(ort_python(), *builder, *map(str, paths), "--extra_options", *options)

    return cached(f"models/{model.name}/ort-genai-{ORT_GENAI}-int4", build)


def _environment(name: str, *packages: str, without: str = "") -> Path:
    """Return the interpreter of a cached virtual environment that has these packages.

    The cache moves the environment into place, which breaks its scripts, so use `python -m`.
    """

    def build(folder: Path) -> None:
        _run(sys.executable, "-m", "venv", folder)
        if packages:
            _run(folder / "bin/python", "-m", "pip", "install", *packages)
        if without:
            _run(folder / "bin/python", "-m", "pip", "uninstall", "--yes", without)

    return cached(name, build) / "bin/python"


def _run(*command: str | Path, **variables: str) -> None:
    """Run a set-up step, and show its output only if it fails."""
    step = subprocess.run(
        command, cwd=ROOT, env=ENVIRONMENT | variables, capture_output=True, text=True, check=False
    )
    if step.returncode:
        sys.exit(f"{step.stdout}{step.stderr}\nSet-up failed at: {' '.join(map(str, command))}")
