"""The fixtures that all tests share: tiny checkpoints, their bundles and the command line."""

import ctypes.util
import os
import shutil
import subprocess
import sys
import tomllib
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import lmcast
from lmcast.devices.registry import find_device
from tests.chat.templates import FAMILIES as TEMPLATES
from tests.checkpoints import write_llama
from tests.cuda_on_cpu import imitated_gpu
from tests.families import write_family
from tests.native import unoptimised
from tests.pooling import write_pooler
from tests.reciting import RECITED, write_reciter
from tests.vision import ALL_VISION, write_vision

# Use one thread, because each pytest worker has one core. Also, on Intel CPUs, if two threads share
# PyTorch's first sine or cosine, a race in MKL can leave one's results right to only four digits.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

_HAS_NVIDIA_DRIVER = bool(ctypes.util.find_library("cuda"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Give all tests one kernel cache, so that they never touch the user's."""
    with pytest.MonkeyPatch.context() as patch:
        base = tmp_path_factory.getbasetemp()
        folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
        patch.setenv("LMCAST_CACHE", str(folder))
        patch.setenv("ZIG_GLOBAL_CACHE_DIR", os.getenv("ZIG_GLOBAL_CACHE_DIR", str(folder / "zig")))
        patch.setenv("POCL_CACHE_DIR", str(folder / "pocl"))
        patch.setenv("MESA_SHADER_CACHE_DIR", str(folder / "mesa"))
        patch.setenv("PYOPENCL_NO_CACHE", "1")
        # PoCL's vectoriser takes longer than tiny models do. A few tests turn it on again.
        patch.setenv("POCL_WORK_GROUP_METHOD", "loops")
        if "LMCAST_TESTS_KEEP_CC" not in os.environ:
            patch.delenv("CC", raising=False)
        yield folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A checkpoint with biases and an untied head. Tests must not change it."""
    return write_llama(tmp_path_factory.mktemp("tiny"), attention_bias=True, mlp_bias=True)


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """A function from a case in `FAMILIES` or `VISION` to its checkpoint. Do not change it."""
    return cache(
        lambda case: (write_vision if case in ALL_VISION else write_family)(
            tmp_path_factory.mktemp(case), case
        )
    )


@pytest.fixture(scope="session")
def pooler(tmp_path_factory):
    """A function from a case in `tests.pooling` to its checkpoint. Do not change it."""
    return cache(lambda case: write_pooler(tmp_path_factory.mktemp(case), case))


@pytest.fixture(scope="session")
def pooling(pooler, tmp_path_factory):
    """A function from a case in `tests.pooling` to its bundle. Do not change it."""

    @cache
    def bundle(case, quant="f32", **options):
        with unoptimised():
            return lmcast.compile(
                pooler(case), tmp_path_factory.mktemp(case), quant=quant, **options
            )

    return bundle


@pytest.fixture(scope="session")
def built(family, tmp_path_factory):
    """A function from a case in `FAMILIES` or `VISION` to its bundle. Do not change it."""

    @cache
    def bundle(case, quant="int4", **options):
        folder = tmp_path_factory.mktemp(case)
        with nullcontext() if quant == "f32" else unoptimised():
            return lmcast.compile(family(case), folder, quant=quant, **options)

    return bundle


@pytest.fixture
def checkpoint(tiny, tmp_path):
    """A copy of `tiny` that a test may change."""
    return shutil.copytree(tiny, tmp_path / "checkpoint")


@pytest.fixture(scope="session")
def compiled(tiny, tmp_path_factory):
    """A function from compile options to a bundle of `tiny`, built once. Do not change it."""

    @cache
    def bundle(quant="int4", **options):
        return lmcast.compile(tiny, tmp_path_factory.mktemp("bundle"), quant=quant, **options)

    return bundle


@pytest.fixture(scope="session")
def reciter(tmp_path_factory):
    """A bundle that thinks, says a few words and calls two tools, and then reports the result."""
    family, folder = TEMPLATES["json"], tmp_path_factory.mktemp("reciter")
    special = "<|im_start|>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"
    write_reciter(folder / "source", family.template, RECITED, special, family.tokens)
    return lmcast.compile(folder / "source", folder / "bundle", quant="f32")


@pytest.fixture
def bundle(compiled, tmp_path):
    """A copy of the default bundle that a test may change."""
    return shutil.copytree(compiled(), tmp_path / "bundle")


@pytest.fixture
def model(compiled):
    """The default bundle, loaded."""
    with lmcast.load(compiled(), threads=2) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def cli():
    """A function that runs `lmcast` in a new process, and returns the completed process."""

    def run(*arguments, input="", env=None, **keywords):
        command = [sys.executable, "-m", "lmcast", *map(str, arguments)]
        keywords.setdefault("stdout", subprocess.PIPE)
        return subprocess.run(
            command,
            input=input,
            env={**os.environ, **(env or {})},
            stderr=subprocess.PIPE,
            encoding="utf-8",
            timeout=300,
            **keywords,
        )

    return run


@pytest.fixture(scope="session", autouse=True)
def plugins(tmp_path_factory):
    """Register the example plug-in and the tests' devices, as if they were installed."""
    root, site = Path(__file__).parents[1], tmp_path_factory.mktemp("site")
    example = root / "examples" / "toy-device"
    points = tomllib.loads((example / "pyproject.toml").read_text())["project"]["entry-points"]
    test_devices = {
        n.lower(): f"tests.plugins:{n}" for n in ("Some", "Wrong", "Blind", "Failing", "Counted")
    }
    test_devices |= {
        n.lower(): f"tests.vendors:{n}" for n in ("Fused", "Rounder", "Linked", "Acme")
    }
    test_devices["faulty"] = "tests.faulty:Faulty"
    named = points["lmcast.devices"] | test_devices | {"broken": "a_missing_sdk:Device"}
    (folder := site / "devices-1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: devices\nVersion: 1\n")
    lines = (f"{name} = {value}\n" for name, value in named.items())
    (folder / "entry_points.txt").write_text("[lmcast.devices]\n" + "".join(lines))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        patch.setenv("PYTHONPATH", os.pathsep.join(map(str, [site, example, root])), os.pathsep)
        yield


@pytest.fixture(scope="session")
def opencl():
    """The name of the OpenCL device. Without one, the test is skipped, or fails in CI."""
    return _ready("opencl")


@pytest.fixture(scope="session")
def webgpu():
    """The name of the WebGPU device, as with `opencl`."""
    return _ready("webgpu")


@pytest.fixture
def imitation(tmp_path_factory):
    """A stand-in for NVIDIA's driver, with one GPU. A real driver would take its place."""
    if _HAS_NVIDIA_DRIVER or sys.platform != "linux":
        pytest.skip("the stand-in for NVIDIA's driver needs Linux, and no real driver")
    with imitated_gpu(tmp_path_factory.getbasetemp() / "cuda-on-cpu") as gpu:
        yield gpu


@pytest.fixture
def cuda(request):
    """The name of the CUDA device, which has a real GPU if there is one, and else the stand-in."""
    if not _HAS_NVIDIA_DRIVER:
        request.getfixturevalue("imitation")
    return _ready("cuda")


@pytest.fixture(params=["cuda", "webgpu", "opencl"])
def gpu(request):
    """The name of each GPU device in turn."""
    return request.getfixturevalue(request.param)


def _ready(name):
    try:
        find_device(name).hardware()
    except lmcast.LmcastError as error:
        assert "CI" not in os.environ, error
        pytest.skip(str(error))
    return name
