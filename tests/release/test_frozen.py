"""Bundles that the releases compiled, with each kind of state, tower, device and sharding."""

import json
import shutil
import zipfile
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import lmcast
from lmcast.bundle.read import open_bundle
from lmcast.bundle.v1.devices import translate_programs
from lmcast.checks import npu
from tests.checkpoints import random_ids, relative_error
from tests.marks import slow
from tests.native.calls import Native
from tests.release.freeze import CASES, FIRST_CASES, SAVED, logits_of

# The bundle's own kernels give the same bits on every CPU. These devices bring their own code,
# which may round an activation or a cached key the other way.
TOLERANCES = {"onnx": 2e-2, "opencl": 2e-2, "webgpu": 2e-2, "cuda": 2e-2}


def unpacked(version, tmp_path_factory):
    folder, archive = tmp_path_factory.mktemp("frozen"), f"frozen-{version}.tar.xz"
    shutil.unpack_archive(Path(__file__).with_name(archive), folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    return unpacked(1, tmp_path_factory)


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    return unpacked(2, tmp_path_factory)


# Building these for an imitated GPU takes a minute or more.
_SLOW = "cuda", "webgpu"


@pytest.mark.parametrize("name", _SLOW)
def test_a_gpu_bundle_is_whole_and_has_a_plan(cli, second, name):
    open_bundle(second / name).check_all()
    assert name in cli("plan", second / name).stdout


@pytest.mark.parametrize(
    ("fixture", "name"),
    [
        *product(["frozen"], FIRST_CASES),
        *(slow("second", name) if name in _SLOW else ("second", name) for name in CASES),
    ],
)
def test_it_opens_whole_and_gives_its_recorded_logits(fixture, name, request):
    if (device := CASES[name][1].get("device")) in ("opencl", "webgpu", "cuda"):
        request.getfixturevalue(device)
    frozen = request.getfixturevalue(fixture)
    open_bundle(frozen / name).check_all()
    found = logits_of(frozen / name, frozen / "image.png")
    with np.load(frozen / f"{name}.npz") as recorded:
        assert found.keys() == recorded.keys()
        for prompt, logits in found.items():
            assert relative_error(logits, recorded[prompt]) <= TOLERANCES.get(device, 1e-5), prompt


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_state_gives_the_recorded_logits_from_c_and_loads_in_python(second, name):
    native, path, ids = Native(second / name), second / f"{name}.state", random_ids(150)
    assert native.call("load_state", bytes(path)) == native.feed(ids[60:]) == 0
    with np.load(second / f"{name}.npz") as recorded:
        assert relative_error(native.step(), recorded["long"][-1]) <= 1e-5
    assert lmcast.load(second / name).load_state(path) == ids[:60]


@pytest.mark.parametrize("name", ["opencl", "onnx", "onnx-split", "npu", "npu-split"])
def test_plan_shows_a_device_bundle(cli, frozen, name, tmp_path):
    result = cli("plan", frozen / name, "--html", tmp_path / "plan.html")
    assert result.returncode == 0 and CASES[name][1]["device"] in result.stdout, result.stderr
    has_timelines = "The timeline of" in (tmp_path / "plan.html").read_text()
    assert has_timelines == name.startswith("npu")


@pytest.mark.parametrize("name", ["npu", "npu-split"])
def test_the_npu_commands_read_a_bundle(cli, frozen, name):
    programs = list(open_bundle(frozen / name).manifest.device_programs)
    results = json.loads(cli("npu", "check", frozen / name, "--json").stdout)
    assert [result["name"] for result in results] == programs
    assert all(result["passed"] and result["statistics"]["cycles"] for result in results)
    listing = cli("npu", "disasm", frozen / name).stdout
    assert all(f"; {program}\n" in listing for program in programs)
    assert all(word in listing for word in ("; region 2: model.", "multiply", "repeat"))


def stored_programs(bundle):
    """Return a bundle's device programs as they are stored, with no translation."""
    archive = zipfile.Path(bundle.folder / "device.zip")
    return {p.name: {f.name: f.read_bytes() for f in p.iterdir()} for p in archive.iterdir()}


def test_the_npu_commands_read_loose_programs(frozen, tmp_path):
    """The files are laid out as `compile --only step_1` wrote them."""
    bundle = open_bundle(frozen / "npu")
    (folder := tmp_path / "step_1").mkdir()
    for name, content in stored_programs(bundle)[bundle.manifest.device_programs["step_1"]].items():
        (folder / f"0.{name}").write_bytes(content)
    shutil.copy(bundle.folder / "device.bin", folder)
    (folder / "device.json").write_text(json.dumps(bundle.manifest.device.plain()))
    assert [(result.name, result.passed) for result in npu.check(tmp_path, "*")] == [
        ("step_1.0", True)
    ]
    assert any("multiply" in line for line in npu.listing(tmp_path, "step_1"))


def test_a_plugins_files_are_not_translated_even_if_they_look_like_a_built_in_devices(frozen):
    bundle = open_bundle(frozen / "onnx")
    programs, manifest = stored_programs(bundle), bundle.manifest
    plugin = manifest.changed(device=manifest.device.changed(name="toy"))
    assert translate_programs(plugin, programs) == programs
    assert translate_programs(manifest, programs) != programs
