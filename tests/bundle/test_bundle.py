import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import lmcast
from lmcast import BundleError, UsageError
from lmcast.bundle import write
from lmcast.bundle.manifest import checksum
from tests.checkpoints import editing_json

FILES = ["manifest.json", "weights.bin", "*.so", "tokenizer.json", "chat_template.jinja"]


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


def test_instructions_that_the_cpu_lacks_give_a_message(bundle):
    with editing_json(bundle / "manifest.json") as manifest:
        manifest["libraries"][0]["features"].append("teleport")
        manifest["xxh3"] = checksum(manifest)
    with pytest.raises(BundleError, match="this CPU lacks teleport"):
        lmcast.load(bundle)


def test_a_moved_bundle_runs_without_its_source_a_compiler_or_the_cache(
    checkpoint, model, tmp_path
):
    moved = lmcast.compile(checkpoint, tmp_path / "out", quant="int4").rename(tmp_path / "ü $(x) '")
    shutil.rmtree(checkpoint)
    script = """
import sys, lmcast, lmcast.cli
print(lmcast.load(sys.argv[1]).generate("abc", max_tokens=5).tokens)
banned = [f"lmcast.{name}" for name in "sources models passes kernels compiler".split()]
assert not sys.modules.keys() & {*banned, "torch", "ziglang", "huggingface_hub", "ml_dtypes", "PIL"}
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
