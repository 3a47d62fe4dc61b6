"""Bundles on disk: damage, reproducibility, moving them, and what a compile may replace."""

import json
import shutil
import subprocess
import sys
from random import Random

import numpy as np
import pytest

import lmcast
from lmcast import BundleError, UsageError
from lmcast.bundle import write
from lmcast.bundle.manifest import checksums
from lmcast.runtime.runner import Loading, Runner
from lmcast.runtime.sampling import Sampling
from tests.checkpoints import editing_json

FILES = ["manifest.json", "weights.bin", "*-*.so", "tokenizer.json", "chat_template.jinja"]


def flip(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize("pattern", FILES)
@pytest.mark.parametrize(
    "damage", [None, lambda data: data[: len(data) // 2], flip], ids=["gone", "cut", "flip"]
)
def test_any_damage_to_any_file_is_named(bundle, pattern, damage):
    (path,) = bundle.glob(pattern)
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(BundleError, match=f"damaged: .*{path.name}"):
        lmcast.load(bundle)


def test_an_edited_size_never_reaches_native_code(bundle):
    with editing_json(bundle / "manifest.json") as manifest:
        manifest["settings"]["context"] *= 2
    with pytest.raises(BundleError, match="checksum"):
        lmcast.load(bundle)


def test_a_manifest_that_an_editor_saved_again_still_loads(bundle):
    path = bundle / "manifest.json"
    text = json.dumps(json.loads(path.read_text()), indent=4, sort_keys=True)
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert lmcast.load(bundle).context == 640


def test_a_newer_format_asks_for_an_upgrade(bundle):
    with editing_json(bundle / "manifest.json") as manifest:
        manifest["version"] = 99
    with pytest.raises(BundleError, match=r"version 99.*upgrade lmcast"):
        lmcast.load(bundle)


def mutated(value, random):
    """Return the content with one value somewhere in it changed or taken out."""
    if isinstance(value, dict | list) and value and random.random() < 0.9:
        key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value = value.copy()
        if random.random() < 0.1:
            del value[key]
        else:
            value[key] = mutated(value[key], random)
        return value
    near = [value - 1, value + 1, value // 2] if isinstance(value, int) else []
    return random.choice([*near, 0, -1, 2**40, 10**30, 0.5, None, "", "../x", "\ud800", [], {}])


def test_a_mutated_manifest_is_refused_or_harmless_even_with_a_true_checksum(bundle):
    path, random, refused = bundle / "manifest.json", Random(0), 0
    original, expected = json.loads(path.read_text()), lmcast.load(bundle).logits([1, 2, 3])
    for _ in range(400):
        key = random.choice(list(original))
        content = original | {key: mutated(original[key], random)}
        path.write_text(json.dumps(content | {"xxh3": f"{checksums(content)[1]:016x}"}))
        try:
            with lmcast.load(bundle, threads=1) as model:
                assert np.array_equal(model.logits([1, 2, 3]), expected)
        except BundleError:
            refused += 1
    assert refused > 300


def test_verify_checks_every_file_without_the_source(cli, checkpoint, tmp_path):
    bundle = lmcast.compile(checkpoint, tmp_path / "out", quant="int4")
    shutil.rmtree(checkpoint)
    sound = cli("verify", bundle, "--against", "checksums")
    assert (sound.returncode, "checksums" in sound.stdout) == (0, True)
    (bundle / "native.bin").write_bytes((bundle / "native.bin").read_bytes()[::-1])
    damaged = cli("verify", bundle, "--against", "checksums")
    assert (damaged.returncode, "native.bin does not match" in damaged.stderr) == (1, True)


def test_equal_inputs_give_equal_bytes(cli, tiny, compiled, tmp_path):
    """The second compile is in another process, with other jobs and no kernel cached."""
    env = {"LMCAST_CACHE": str(tmp_path / "cache"), "PYTHONHASHSEED": "5"}
    cli("compile", tiny, "-o", tmp_path / "out", "--quant", "int4", "-j", 3, env=env)
    first, second = (
        {path.name: path.read_bytes() for path in folder.iterdir()}
        for folder in (compiled(), tmp_path / "out")
    )
    assert first == second


def test_mapped_weights_are_checked_and_unmapping_them_changes_no_answer(bundle, model):
    runner, options = (
        Runner(bundle, Loading(map_weights=True)),
        {"max_tokens": 99, "ignore_eos": True},
    )
    pieces = runner.pieces(runner.generation("abc", Sampling(**options)))
    assert [t for piece in pieces for t in piece.tokens] == model.generate("abc", **options).tokens
    with (bundle / "weights.bin").open("r+b") as file:
        file.write(b"damage")
    assert np.array_equal(runner.logits("abc"), model.logits("abc"))
    with pytest.raises(BundleError, match="checksum"):
        Runner(bundle, Loading(map_weights=True))


def test_a_moved_bundle_runs_without_its_source_a_compiler_or_the_cache(
    checkpoint, model, tmp_path
):
    moved = lmcast.compile(checkpoint, tmp_path / "out", quant="int4").rename(tmp_path / "ü $(x) '")
    shutil.rmtree(checkpoint)
    script = """
import sys, lmcast, lmcast.cli.run
print(lmcast.load(sys.argv[1]).generate("abc", max_tokens=5).tokens)
banned = [f"lmcast.{name}" for name in "sources models passes kernels compiler".split()]
assert not sys.modules.keys() & {*banned, "torch", "huggingface_hub", "pydantic", "PIL"}
"""
    environment = {"PATH": "", "LMCAST_CACHE": str(tmp_path / "unused")}
    printed = subprocess.check_output(
        [sys.executable, "-c", script, moved], env=environment, text=True
    )
    assert printed.strip() == str(model.generate("abc", max_tokens=5).tokens)
    assert not (tmp_path / "unused").exists()


@pytest.mark.parametrize("can_exchange", [True, False])
def test_compiling_again_replaces_a_bundle_and_leaves_a_loaded_model_alone(
    tiny, compiled, bundle, monkeypatch, can_exchange
):
    if not can_exchange:
        monkeypatch.setattr(write, "_exchange", lambda a, b: False)
    old = lmcast.load(bundle)
    before = old.logits("abc")
    lmcast.compile(tiny, bundle, quant="int8")
    assert np.array_equal(
        lmcast.load(bundle).logits("abc"), lmcast.load(compiled("int8")).logits("abc")
    )
    assert np.array_equal(old.logits("abc"), before)
    assert list(bundle.parent.iterdir()) == [bundle]


@pytest.mark.parametrize(
    "files",
    [
        {"thesis.tex": "x"},
        {"manifest.json": '{"name": "web app", "files": []}'},
        {"weights.bin": "mine"},
    ],
    ids=str,
)
def test_a_folder_that_is_not_a_bundle_is_never_replaced(tiny, tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match="not a bundle"):
        lmcast.compile(tiny, tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


def test_a_file_a_source_or_a_bundle_with_the_users_notes_is_never_replaced(checkpoint, bundle):
    (bundle / "notes.txt").write_text("mine")
    for output, cause in [
        (bundle, "notes.txt"),
        (bundle / "notes.txt", "is a file"),
        (checkpoint, "not a bundle"),
    ]:
        with pytest.raises(UsageError, match=cause):
            lmcast.compile(checkpoint, output)
    assert (bundle / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["weights.bin", "tokenizer.json"])
def test_a_bundle_that_has_lost_part_of_a_file_can_be_compiled_again(tiny, bundle, name):
    (bundle / name).write_bytes((bundle / name).read_bytes()[:100])
    with pytest.raises(BundleError, match=f"{name} has 100 bytes.*compile it again"):
        lmcast.load(bundle)
    assert lmcast.load(lmcast.compile(tiny, bundle, quant="int4")).context == 640


@pytest.mark.parametrize("length", [0, 9, 900])
def test_a_bundle_whose_manifest_is_cut_short_can_be_compiled_again(tiny, bundle, length):
    manifest = bundle / "manifest.json"
    manifest.write_bytes(manifest.read_bytes()[:length])
    with pytest.raises(BundleError, match="compile it again"):
        lmcast.load(bundle)
    (bundle / "notes.txt").write_text("Keep this.")
    with pytest.raises(UsageError, match=r"holds notes\.txt"):
        lmcast.compile(tiny, bundle, quant="int4")
    (bundle / "notes.txt").unlink()
    assert lmcast.load(lmcast.compile(tiny, bundle, quant="int4")).context == 640
