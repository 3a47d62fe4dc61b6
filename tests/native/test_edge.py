"""Bundles on other CPUs and systems, and without Python."""

import ctypes
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import lmcast
from lmcast.bundle.read import open_bundle
from lmcast.compiler.options import Options
from lmcast.compiler.planning import plan_model
from lmcast.export.gguf import export_gguf
from lmcast.families.opening import open_source
from lmcast.native import host
from lmcast.native.library import kernel_units, runtime_units
from lmcast.native.toolchain import find_toolchain
from lmcast.progress import Workers
from tests.adapters import write_adapter
from tests.checkpoints import random_ids, reference_logits, relative_error, write_llama
from tests.families import SWITCH
from tests.native import EXAMPLE, executable, qemu, require
from tests.native.calls import Native, library_of
from tests.vision import VISION, asking, random_image

DRIVER = Path(__file__).with_name("driver.c")
IDS = random_ids(40)


def run(*command, **keywords):
    return subprocess.run(list(map(str, command)), capture_output=True, check=False, **keywords)


@pytest.mark.parametrize("case", ["gemma4-small", "lfm2", "phi3", "qwen3.5"])
def test_c_gives_pythons_logits_through_every_kind_of_state_and_longrope(built, case):
    bundle, ids = built(case, "f32", chunk=50), random_ids(200)
    native, model = Native(bundle), lmcast.load(bundle)
    for end in (3, SWITCH, SWITCH + 1, 199, 200):
        assert native.feed(ids[native.info.length : end]) == 0
        assert np.array_equal(native.step(), model.logits(ids[:end])[-1])
    assert (native.feed([1] * native.info.context), native.info.length) == (-7, 200)
    assert native.call("restart", 0) == native.feed(ids[5:9]) == 0
    assert np.array_equal(native.step(), model.logits(ids[5:9])[-1])


@pytest.mark.parametrize("case", VISION)
def test_c_gives_pythons_logits_from_pixels(built, case):
    native = Native(bundle := built(case, "f32", chunk=50))
    width, height, rows = native.info.width, native.info.height, native.info.image_length
    first = random_image(width, height)
    images = first, first.rotate(90), first.rotate(180)
    prompt = asking("Before ", images[0], " between ", *images[1:], " and after.")
    model = lmcast.load(bundle, image_max_tokens=None if case == "mllama" else rows)
    ids, placeholder = model.tokenize(prompt), open_bundle(bundle).manifest.images.placeholder
    if case == "idefics3":  # its processor would resize the images twice
        tiler = model._runner.images.tiler
        object.__setattr__(tiler, "resize", lambda image, *sizes: image)
    assert native.feed([1, placeholder]) == native.feed([-1]) < 0 == native.info.length
    for image in images:
        native.feed(ids[native.info.length : ids.index(placeholder, native.info.length)])
        assert native.call("feed_pixels", image.tobytes(), width, height) == 0
        native.step()
    native.feed(ids[native.info.length :])
    assert np.array_equal(native.step(), model.logits(prompt)[-1])


def test_c_picks_an_adapter(tiny, tmp_path):
    lora = {"a": write_adapter(tiny, tmp_path / "a")}
    native = Native(bundle := lmcast.compile(tiny, tmp_path / "out", quant="int4", lora=lora))
    for index, name in enumerate((None, "a")):
        assert (native.call("restart", index), native.feed(IDS)) == (0, 0)
        assert np.array_equal(native.step(), lmcast.load(bundle).logits(IDS, adapter=name)[-1])


@pytest.mark.parametrize("as_gguf", [False, True])
def test_a_suppressed_token_is_never_drawn(checkpoint, model, tmp_path, as_gguf):
    source = write_llama(tmp_path / "source") if as_gguf else checkpoint
    banned = list(range(150, 301)) + model.generate(IDS, max_tokens=1).tokens
    (source / "generation_config.json").write_text(json.dumps({"suppress_tokens": banned}))
    if as_gguf:
        (source,) = export_gguf(str(source), tmp_path / "source.gguf", "F32", {}, show=False)
    native = Native(bundle := lmcast.compile(source, tmp_path / "out", quant="int4"))
    with lmcast.load(bundle) as loaded:
        hot = loaded.generate(IDS, max_tokens=60, temperature=9, seed=0, ignore_eos=True).tokens
        best = next(id for id in np.argsort(-loaded.logits(IDS)[-1]) if id not in banned)
        assert loaded.generate(IDS, max_tokens=1).tokens == [best] and set(banned).isdisjoint(hot)
    native.feed(IDS)
    native.step()
    zero, one = ctypes.c_double(0), ctypes.c_double(1)
    assert native.call("sample", zero, 0, one, zero, zero) == best


def test_the_library_keeps_its_own_names_to_itself(compiled):
    assert not any(hasattr(Native(compiled()).library, name) for name in ("sample", "compiled"))


def test_c_refuses_damaged_weights_and_a_device(bundle, compiled):
    content = (bundle / "weights.bin").read_bytes()
    (bundle / "weights.bin").write_bytes(content[4096:] + content[:4096])
    assert (Native(bundle).status, Native(compiled(device="toy")).status) == (-4, -6)


@pytest.fixture
def portable(compiled):
    return compiled("f32", target=("x86-64", "avx2", "aarch64"))


@pytest.mark.parametrize(("target", "machine"), [("x86-64", "x86_64"), ("aarch64", "aarch64")])
def test_an_old_cpu_gets_its_baseline_and_the_right_logits(tiny, portable, target, machine):
    driver = executable(DRIVER, machine)
    result = run(*qemu(target), driver, library_of(portable, machine), portable, "logits", *IDS)
    assert result.stderr.decode().endswith(target)
    found = np.frombuffer(result.stdout, np.float32).reshape(20, -1)
    assert relative_error(found, reference_logits(tiny, IDS)[20:]) < 1e-4


def test_loading_takes_the_best_target_or_the_one_asked_for(portable):
    assert len(list(portable.glob("*.bin"))) == 2  # one copy of the weights, and native.bin
    best = "x86-64" if host.missing_features("x86_64", ["avx2"]) else "avx2"
    for asked, expected in ((None, best), ("x86-64", "x86-64")):
        assert lmcast.load(portable, target=asked)._runner.local.session.target == expected
    with pytest.raises(lmcast.BundleError, match="aarch64 on linux, and this is x86_64"):
        lmcast.load(portable, target="aarch64")


def test_an_old_cpu_refuses_newer_code_with_a_message(compiled):
    bundle = compiled(target="avx2")
    for command, message in (
        ([executable(EXAMPLE), bundle, 1, 1], b"this CPU lacks the bundle's instructions"),
        ([sys.executable, "-m", "lmcast", "run", bundle, "-p", "a"], b"this CPU lacks avx2"),
    ):
        result = run(*qemu("x86-64"), *command)
        assert (result.returncode, message in result.stderr) == (1, True)


def test_a_cached_bundle_is_not_reused_on_a_lesser_cpu(tiny, monkeypatch):
    first = lmcast.load(tiny, quant="f32")._runner
    monkeypatch.setattr(
        host, "missing_features", lambda m, features: [*features] or [m] * (m == "aarch64")
    )
    second = lmcast.load(tiny, quant="f32")._runner
    assert (second.folder != first.folder, second.local.session.target) == (True, "x86-64")


def test_the_library_links_for_macos_and_is_refused_here(compiled):
    bundle = compiled("f32", target="aarch64", os="macos")
    content = next(bundle.glob("*.dylib")).read_bytes()
    assert content.startswith(b"\xcf\xfa\xed\xfe") and b"feed_tokens" in content
    with pytest.raises(lmcast.BundleError, match="on macos"):
        lmcast.load(bundle)


def test_the_library_compiles_for_windows(tiny):
    """The first link for Windows builds its C library, which takes minutes."""
    plan = plan_model(open_source(tiny), Options(quant="f32", target=["avx2"])).plan
    units = [*kernel_units(plan)[:2], *runtime_units([plan], {})]
    objects = find_toolchain("x86_64", "windows").objects(units, Workers(2))
    assert {content[:2] for content in objects} == {b"\x64\x86"}


@pytest.mark.parametrize(
    ("sanitizers", "case", "calls"),
    [("address,undefined", "idefics3", 3000), ("thread", "qwen3", 600)],
)
def test_hostile_calls_give_errors_under_sanitizers(
    family, tmp_path, monkeypatch, sanitizers, case, calls
):
    require(shutil.which("gcc"), "gcc")
    compiler = "gcc", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"
    (script := tmp_path / "cc").write_text(f'#!/bin/sh\nexec {" ".join(compiler)} "$@" -O0\n')
    script.chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("CC", str(script))
        patch.setattr("lmcast.compiler.libraries.Libraries._check", lambda *_: None)
        patch.setattr("lmcast.compiler.standalone_text.check_tables", lambda *_: None)
        bundle = lmcast.compile(family(case), tmp_path / "out", quant="f32", chunk=20, context=300)
    # ThreadSanitizer needs its own addresses, which a kernel that randomises widely may take.
    driver = "setarch", "-R", executable(DRIVER, None, compiler)
    result = run(*driver, library_of(bundle), bundle, "mutate", calls)
    assert (result.returncode, result.stderr.decode()) == (0, "")
    assert calls / 5 < int(result.stdout) < calls * 4 / 5
