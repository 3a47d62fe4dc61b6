"""Devices in C, behind lmcast_device.h, from Python and from a C program."""

import ctypes
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import lmcast
from lmcast.checks.conformance import conform, sample_formats
from lmcast.checks.origin import Sought
from lmcast.checks.verify_device import verify_device
from lmcast.devices.library import abi
from lmcast.native.toolchain import find_toolchain
from lmcast.runtime.runner import Runner
from tests.checkpoints import random_ids, relative_error
from tests.graphs import planned
from tests.native import EXAMPLE, HEADERS, device_library, executable
from tests.native.calls import Native

CHIP = (Path(__file__).parents[2] / "examples/c-device/chip.c").read_text()
OPTIONS = {"batch": 1, "chunk": 24, "context": 256}

# Each variant of the example replaces one piece of its text.
VARIANTS = {
    "example": ("", ""),
    "newer": (".version = LMCAST_DEVICE_VERSION", ".version = 99"),
    "unexported": ("*lmcast_device_table(", "*another_name("),
    "incomplete": (".run = run,", ""),
    "another": ('"example"', '"another"'),
    "unplugged": ("(void)options;", 'if (options) return "no board is plugged in";'),
    "full": ("    Chip *chip = device;\n", '    Chip *chip = device;\nif (size) return "no room";'),
    "stuck": (
        "    Program *program = loaded;\n    for",
        'static int calls; if (++calls == 5) return "the queue is stuck";\n'
        "Program *program = loaded; for",
    ),
    "fused": (
        '.name = "example",',
        '.name = "example", .patterns = patterns,',
        "static const lmcast_device_info *describe",
        'static const char *const patterns[] = {"gate", "mul(silu(a), b)", NULL};\n'
        "static const lmcast_device_info *describe",
        "return kernel_for(kernel->ops) ?",
        'return kernel->ops->kernel_ops == 2 && !strcmp(kernel->ops->kernel, "gate") ?',
    ),
}


@pytest.fixture(scope="module")
def chip(tmp_path_factory):
    """A function from one of the `VARIANTS` to its library."""

    @cache
    def library(variant="example"):
        source, folder, edits = CHIP, tmp_path_factory.mktemp(variant), VARIANTS[variant]
        for old, new in zip(edits[::2], edits[1::2], strict=True):
            assert old in source
            source = source.replace(old, new)
        return device_library(source, folder)

    return library


@pytest.fixture(scope="module")
def on_chip(built, chip):
    """A function from a family to its bundle for the example."""
    return lambda case: built(case, "int4", device=f"plugin:{chip()}", **OPTIONS)


def generated(bundle, *flags):
    command = [executable(EXAMPLE), *flags, bundle, "12", *map(str, random_ids(30))]
    return subprocess.run(command, capture_output=True)


def test_python_and_c_agree_on_every_struct(tmp_path):
    names = (
        "tensor",
        "attribute",
        "op",
        "segment",
        "call",
        "device_info",
        "device_options",
        "device",
    )
    structs = (
        abi.CTensor,
        abi.CAttribute,
        abi.COp,
        abi.CSegment,
        abi.CCall,
        abi.CInfo,
        abi.COptions,
        abi.CTable,
    )
    facts = [f"LMCAST_DEVICE_VERSION == {abi.VERSION}"]
    for name, struct in zip(names, structs, strict=True):
        facts.append(f"sizeof(lmcast_{name}) == {ctypes.sizeof(struct)}")
        for field, _ in struct._fields_:
            facts.append(f"offsetof(lmcast_{name}, {field}) == {getattr(struct, field).offset}")
    lines = (f'_Static_assert({fact}, "");\n' for fact in facts)
    (tmp_path / "abi.c").write_text(
        f'#include <stddef.h>\n#include "lmcast_device.h"\n{"".join(lines)}'
    )
    command = [*find_toolchain().command, "-c", "-I", HEADERS, "abi.c"]
    assert subprocess.run(command, cwd=tmp_path).returncode == 0


def test_the_example_passes_both_checks(chip, on_chip):
    outcomes = list(conform(f"plugin:{chip()}", sample_formats()))
    assert not any(outcome.failed for outcome in outcomes), outcomes
    assert {o.name for o in outcomes if o.passed} == {"add", "mul", "silu", "rms_norm", "matmul"}
    report = verify_device(Runner(on_chip("qwen2")), None, Sought(), None, ())
    assert report.passed and report.ops > 25 and report.kl < 1e-6


@pytest.mark.parametrize("case", ["qwen2", "llama"])
def test_a_c_program_answers_as_the_cpu_does_and_says_what_ran_where(
    family, tiny, chip, tmp_path, case
):
    source, bundles = tiny if case == "llama" else family(case), []
    (recipe := tmp_path / "recipe.toml").write_text('[formats]\n"*" = "int4g32"')
    for device in ("cpu", f"plugin:{chip()}"):
        options = {"device": device, "recipe": recipe, "activations": "float", **OPTIONS}
        bundles.append(lmcast.compile(source, tmp_path / device[:3], **options))
    expected, found = (generated(bundle, "--profile") for bundle in bundles)
    assert found.returncode == 0 and found.stdout == expected.stdout and len(found.stdout) > 6
    where = set(re.findall(r"calls +(\w+) +(\S+)", found.stderr.decode()))
    assert {op for device, op in where if device == "plugin"} == {
        *("add", "mul", "silu", "rms_norm", "matmul", "copy")
    }
    assert ("cpu", "attention") in where and b"plugin" not in expected.stderr


def test_c_and_python_give_the_same_logits_and_python_has_the_profile_too(cli, on_chip, tmp_path):
    bundle, ids = on_chip("qwen2"), random_ids(30)
    (native := Native(bundle)).feed(ids)
    with lmcast.load(bundle) as model:
        assert np.array_equal(native.step(), model.logits(ids)[-1])
    native.call("close")
    profile = cli("run", bundle, "-p", "Hi", "-n", 3, "--profile", cwd=tmp_path).stderr
    assert set(re.findall(r"%.* plugin +(\w+)$", profile, re.M)) >= {"matmul", "rms_norm", "silu"}


def test_a_library_claims_fused_kernels(chip, family):
    device = f"plugin:{chip('fused')}"
    places = planned(family("qwen2"), device=device).placement("step")
    assert {place.op for place in places if place.device == "plugin"} == {"silu", "mul"}
    (outcome,) = (o for o in conform(device, sample_formats()) if o.passed or o.failed)
    assert outcome.name == "gate" and not outcome.failed


@pytest.mark.parametrize(
    ("variant", "status", "message"),
    [
        ("newer", -11, "is for version 99 of lmcast_device.h"),
        ("unexported", -11, "is no device"),
        ("incomplete", -11, "the table of .* function"),
        ("another", -11, "the bundle is for the device example"),
        ("unplugged", -12, "failed to open: no board is plugged in"),
        ("full", -12, "failed to allocate memory: no room"),
    ],
)
def test_a_library_that_cannot_serve_gives_a_status(chip, on_chip, variant, status, message):
    bundle, library = on_chip("qwen2"), chip(variant)
    assert Native(bundle, device=bytes(library)).status == status
    result = generated(bundle, "--device", library)
    assert result.returncode == 1 and re.search(message, result.stderr.decode())
    with pytest.raises(lmcast.DeviceError, match=message):
        lmcast.load(bundle, device=f"plugin:{library}")


def test_a_bundle_for_the_cpu_takes_no_library(chip, compiled):
    assert Native(compiled(), device=bytes(chip())).status == -11


def test_a_step_that_fails_can_be_tried_again(chip, on_chip):
    good, stuck = Native(on_chip("qwen2")), Native(on_chip("qwen2"), device=bytes(chip("stuck")))
    for native in (good, stuck):
        native.feed(random_ids(30))
    assert stuck.call("step") == -12 and not stuck.call("logits")
    assert np.array_equal(stuck.step(), good.step())


def test_a_bundle_runs_its_own_checked_copy_of_the_library(chip, on_chip, tmp_path, monkeypatch):
    bundle = shutil.copytree(on_chip("qwen2"), tmp_path / "bundle")
    shutil.copy(chip("unplugged"), tmp_path)
    monkeypatch.chdir(tmp_path)
    lmcast.load(bundle).close()
    assert Native(bundle, device=bytes(tmp_path / "missing.so")).status == -10
    with pytest.raises(lmcast.UsageError, match=r"there is no device library .*missing\.so"):
        lmcast.load(bundle, device="plugin:missing.so")
    for name in ("device.bin", next(bundle.glob("device_*.so")).name):
        content = (bundle / name).read_bytes()
        (bundle / name).write_bytes(content[::-1])
        assert Native(bundle).status == -4
        with pytest.raises(lmcast.BundleError, match="does not match its checksum"):
            lmcast.load(bundle)
        (bundle / name).write_bytes(content)


@pytest.mark.parametrize(
    ("case", "split"), [("lfm2-vl", None), ("lfm2-vl", "layers"), ("gemma4-causal", "layers")]
)
def test_the_npu_simulator_runs_from_c(built, case, split):
    bundle = built(case, device="npu:small", split=split, batch=2, chunk=24, context=256)
    native, ids = Native(bundle), random_ids(75)
    with lmcast.load(bundle) as model:
        expected = model.logits(ids)
    for start, stop in ((0, 70), (70, 71), (71, 75)):
        native.feed(ids[start:stop])
        assert relative_error(native.step(), expected[stop - 1]) < 2e-3
    if case == "lfm2-vl":
        size = native.info.width, native.info.height
        assert native.call("feed_pixels", bytes(range(256)) * (size[0] * size[1]), *size) == 0
        assert np.isfinite(native.step()).all()
    native.call("close")
