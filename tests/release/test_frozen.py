"""Bundles that the first release compiled, with each kind of state, tower, device and sharding."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from lmcast.bundle.read import open_bundle
from tests.checkpoints import relative_error
from tests.release.freeze import CASES, logits_of

# The bundle's own kernels give the same bits on every CPU. These devices bring their own code,
# which may round an activation or a cached key the other way.
TOLERANCES = {"onnx": 2e-2, "opencl": 2e-2}


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    shutil.unpack_archive(Path(__file__).with_name("frozen-1.tar.xz"), folder, filter="data")
    return folder


@pytest.mark.parametrize("name", CASES)
def test_it_opens_whole_and_gives_its_recorded_logits(frozen, name, request):
    if (device := CASES[name][1].get("device")) == "opencl":
        request.getfixturevalue("opencl")
    open_bundle(frozen / name).check_all()
    found = logits_of(frozen / name, frozen / "image.png")
    with np.load(frozen / f"{name}.npz") as recorded:
        assert found.keys() == recorded.keys()
        for prompt, logits in found.items():
            assert relative_error(logits, recorded[prompt]) <= TOLERANCES.get(device, 1e-5), prompt
