"""Models from the hub, by revision and by tag, and `pull`, `list` and `rm`."""

import json
import shutil

import pytest
from huggingface_hub import constants
from typer.testing import CliRunner

import lmcast
from lmcast import SourceError, UsageError
from lmcast.api import bundle_folder
from lmcast.cli import COMMANDS, application
from lmcast.compiler import implicit
from lmcast.export.gguf import export_gguf
from lmcast.families.opening import open_source
from lmcast.sources.gguf import repository
from tests.checkpoints import editing_json, editing_tensors
from tests.converted import write_blocky
from tests.hub import COMMIT, Hub, serving_hub

INT4 = {"quant": "int4"}  # whose kernels other tests have compiled
APP = application(COMMANDS)


@pytest.fixture
def cache(private_cache, tmp_path, monkeypatch):
    """An empty cache, but for the compiled kernels."""
    (folder := tmp_path / "cache").mkdir()
    (private_cache / "kernels").mkdir(parents=True, exist_ok=True)
    (folder / "kernels").symlink_to(private_cache / "kernels")
    monkeypatch.setenv("LMCAST_CACHE", str(folder))
    return folder


@pytest.fixture
def hub(checkpoint, cache, tmp_path):
    with serving_hub(Hub(checkpoint), tmp_path / "hub") as serving:
        yield serving


@pytest.fixture
def ggufs(hub, tmp_path):
    """The hub with a repository of GGUF files, of which the smallest is in parts."""
    (folder := tmp_path / "ggufs" / "Q4_0").mkdir(parents=True)
    write_blocky(folder / "tiny-Q4_0.gguf", ["Q4_0"], split_max_tensors=10)
    hub.folder = folder.parent
    for tag, type in {"Q4_K_M": "Q4_K", "UD-Q4_K_XL": "Q5_K", "BF16": "BF16", "f16": "F16"}.items():
        write_blocky(hub.folder / f"tiny-{tag}.gguf", [type])
    return hub


def command(*words):
    return CliRunner().invoke(APP, list(map(str, words)), catch_exceptions=False)


def listed():
    return {
        model["name"]: model for model in json.loads(command("list", "--json").stdout)["models"]
    }


def forbid_compiling(monkeypatch):
    monkeypatch.setattr(implicit, "compile_bundle", lambda *_, **__: pytest.fail("it compiled"))


def format_of(checkpoint):
    return checkpoint.tensors["lm_head.weight"].format.name


def test_a_revision_is_taken_as_it_is_named_and_never_replaced_by_main(hub):
    hub.branches["refs/pr/1"] = "c" * 40
    assert open_source("acme/tiny@refs/pr/1").revision == "c" * 40
    assert open_source(f"hf.co/acme/tiny@{COMMIT}").revision == COMMIT
    with pytest.raises(SourceError, match="has no branch, tag or commit v9"):
        open_source("acme/tiny@v9")


def test_only_a_commit_that_changes_the_model_compiles_it_again(hub, monkeypatch):
    first = bundle_folder("acme/tiny", INT4, False)
    (hub.folder / "README.md").write_text("Better words.")
    hub.commit = "b" * 40
    hub.asked.clear()
    with monkeypatch.context() as patch:
        forbid_compiling(patch)
        assert bundle_folder("acme/tiny", INT4, False) == first
    with editing_tensors(hub.folder) as tensors:
        tensors["model.norm.weight"] *= 2
    hub.commit = "c" * 40
    assert bundle_folder("acme/tiny", INT4, False) != first


@pytest.mark.parametrize("trouble", ["offline", "down", None])
def test_a_cached_bundle_runs_when_its_download_is_gone(hub, tmp_path, monkeypatch, trouble):
    first = bundle_folder("acme/tiny", INT4, False)
    shutil.rmtree(tmp_path / "hub")
    forbid_compiling(monkeypatch)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", trouble == "offline")
    hub.failures = {"config.json": (503, None)} if trouble == "down" else {}
    hub.lists = not trouble
    with lmcast.load("acme/tiny", context=64, **INT4) as model:
        assert (model._runner.folder, model.context) == (first, 64)
    assert not list((tmp_path / "hub").rglob("*.safetensors"))
    if trouble:
        with pytest.raises(SourceError, match="could not be fetched"):
            lmcast.load("acme/tiny", quant="int8")


@pytest.mark.parametrize(
    ("tag", "name", "format"),
    [
        ("q4_k_m", "Q4_K_M", "int4g32km"),
        ("Q4_K_XL", "Q4_K_XL", "int5g32km"),
        ("F16", "F16", "f16"),
        ("tiny-BF16.gguf", "BF16", "bf16"),
        ("Q4_0", "Q4_0", "int4g32"),
    ],
)
def test_a_tag_downloads_one_model_with_its_parts(ggufs, tmp_path, tag, name, format):
    found = open_source(f"acme/tiny:{tag}")
    assert (found.name, found.revision, format_of(found)) == (f"acme/tiny:{name}", COMMIT, format)
    assert len(list((tmp_path / "hub").rglob("*.gguf"))) == (3 if tag == "Q4_0" else 1)


@pytest.mark.parametrize("has_config", [False, True])
def test_with_no_tag_a_usual_file_is_taken_and_named(ggufs, tiny, has_config):
    if has_config:
        shutil.copy(tiny / "config.json", ggufs.folder)
    with pytest.warns(match="tiny-Q4_K_M.gguf is taken; for another, .*Q4_0, BF16"):
        assert open_source("acme/tiny").name == "acme/tiny:Q4_K_M"


def test_a_tag_that_names_no_file_lists_those_that_do(ggufs):
    with pytest.raises(SourceError, match="no GGUF file for the tag Q4_K; give one of: Q4_0, BF16"):
        open_source("acme/tiny:Q4_K")


def test_a_gguf_comes_with_one_tower_and_opens_offline(hub, family, tmp_path, monkeypatch):
    (folder := tmp_path / "seer").mkdir()
    export_gguf(str(family("idefics3")), folder / "seer-F16.gguf", "F16", {}, False, inexact=True)
    shutil.copy(folder / "mmproj-seer-F16.gguf", folder / "mmproj-seer-F32.gguf")
    hub.folder = folder
    online = open_source("acme/tiny:F16")
    assert "vision_config" in online.config and not list((tmp_path / "hub").rglob("*F32.gguf"))
    hub.commit = "b" * 40
    assert open_source("acme/tiny:F16").fingerprint == online.fingerprint
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_source("acme/tiny:F16").fingerprint == online.fingerprint


def test_what_is_pulled_is_listed_and_runs_without_compiling(hub, tiny, monkeypatch):
    assert listed() == {}
    for source in ("acme/tiny", tiny):
        assert "is ready" in command("pull", source, "--quant", "int4").stderr
    assert list(before := listed()) == [str(tiny), "acme/tiny"]
    forbid_compiling(monkeypatch)
    folder = bundle_folder("acme/tiny", INT4, False)
    assert list(after := listed()) == ["acme/tiny", str(tiny)]
    assert after["acme/tiny"]["last_used"] > before["acme/tiny"]["last_used"]
    held = sum(file.stat().st_size for file in folder.iterdir())
    assert held <= after["acme/tiny"]["size"] < held + (folder / "weights.bin").stat().st_size
    assert after["acme/tiny"]["download"] > 0 == after[str(tiny)]["download"]
    assert "acme/tiny" in command("list").stdout


def test_rm_deletes_only_what_lmcast_made_of_that_model(hub, cache, bundle, tmp_path):
    folder = bundle_folder("acme/tiny", INT4, False)
    for name in (hub.folder, bundle):
        bundle_folder(name, INT4 | {"kv": "int8"}, False)
    (cache / "bundles" / "mine").mkdir()
    for place in (folder, *(path for path in cache.glob("weights/tiny-*") if path.is_dir())):
        (place / "notes.txt").write_text("Keep this.")
        with pytest.raises(UsageError, match=r"notes\.txt was not made by lmcast"):
            command("rm", "acme/tiny")
        (place / "notes.txt").unlink()
    with pytest.raises(UsageError, match="leave out the @"):
        command("rm", "acme/tiny@typo")
    others = [hub.folder, bundle, tmp_path / "hub"]
    files = [sorted(other.rglob("*")) for other in others]

    assert "hf cache rm model/acme/tiny" in command("rm", "tiny").stderr
    assert listed().keys() == {str(hub.folder), str(bundle)}
    command("rm", hub.folder, bundle)
    assert [path.name for path in cache.glob("[bw]*/*")] == ["mine"]
    assert [sorted(other.rglob("*")) for other in others] == files
    for name in (bundle, "acme/tiny", "..", "mine"):
        with pytest.raises(UsageError, match="the cache has no model"):
            command("rm", name)


def test_a_bundle_that_an_earlier_release_cached_is_listed_and_removed(cache, bundle, tiny):
    shutil.copytree(bundle, mine := cache / "bundles" / "release-20261231113900aa")
    shutil.copytree(bundle, old := cache / "bundles" / "tiny-0123456789abcdef")
    with editing_json(old / "manifest.json") as manifest:
        manifest["version"] = 1
    assert list(listed()) == [tiny.name]
    command("rm", tiny.name)
    assert mine.exists() and not old.exists()


@pytest.mark.parametrize(
    ("types", "tag", "expected"),
    [
        ("IQ1_S Q3_K_M Q5_K_S Q4_1", None, "Q4_1"),
        ("BF16 Q5_K_S Q3_K_L", None, "Q5_K_S"),
        ("qat-q4_0-IQ2_M qat-q4_0-Q4_0", None, "qat-q4_0-Q4_0"),
        ("qat-q4_0-Q8_0 qat-q4_0-Q4_0", "Q4_0", "qat-q4_0-Q4_0"),
    ],
)
@pytest.mark.filterwarnings("ignore:a/b holds GGUF files")
def test_a_files_type_is_the_last_in_its_name_and_the_nearest_one_is_taken(types, tag, expected):
    files = [f"model-4b-{type}.gguf" for type in types.split()]
    assert repository._chosen("a/b", files, tag) == f"model-4b-{expected}.gguf"


def test_the_only_tower_of_a_repository_is_its_models():
    files = ["gemma-3-4b-it-q4_0.gguf", "mmproj-model-f16-4B.gguf"]
    assert repository._towers_for(files[0], files) == files[1:]
