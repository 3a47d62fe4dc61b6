"""Fetching a checkpoint from the hub and from mirrors, including their failures."""

import json

import numpy as np
import pytest
from huggingface_hub import constants

from lmcast import SourceError
from lmcast.families.opening import open_source
from tests.checkpoints import TEMPLATE, editing_json, write_llama
from tests.hub import COMMIT, Hub, serving_hub

KINDS = {
    "the hub": {},
    "a mirror that cannot list": {"lists": False, "names_errors": False},
    "a mirror of main alone": {"lists": False, "names_errors": False, "serves_commits": False},
}


@pytest.fixture(params=KINDS)
def hub(request, checkpoint, tmp_path):
    with editing_json(checkpoint / "tokenizer_config.json") as config:
        (checkpoint / "chat_template.jinja").write_text(config.pop("chat_template"))
    with serving_hub(Hub(checkpoint, **KINDS[request.param]), tmp_path / "hub") as serving:
        yield serving


def assert_same_weights(found, folder):
    expected = open_source(folder).tensors
    assert found.tensors.keys() == expected.keys()
    assert all(np.array_equal(found.tensors[n].read(), expected[n].read()) for n in expected)


def test_a_repository_reads_like_its_folder_and_weights_are_fetched_only_when_used(hub):
    found = open_source("acme/tiny")
    assert (found.name, found.revision) == ("acme/tiny", COMMIT)
    assert found.tokenizer.template.source == TEMPLATE
    assert found.fingerprint
    assert not list((hub.folder.parent / "hub").rglob("*.safetensors"))
    assert_same_weights(found, hub.folder)


def test_shards_are_fetched(hub):
    (hub.folder / "model.safetensors").unlink()
    write_llama(hub.folder, shard_size="100KB")
    assert_same_weights(open_source("acme/tiny"), hub.folder)


@pytest.mark.parametrize("status", [403, 429, 500])
@pytest.mark.parametrize("name", ["chat_template.jinja", "generation_config.json"])
def test_a_file_that_could_not_be_fetched_is_not_taken_to_be_absent(hub, name, status):
    hub.failures[name] = status, None
    with pytest.raises(SourceError, match=f"{name} of acme/tiny could not be fetched.*{status}"):
        open_source("acme/tiny")
    hub.failures.clear()
    assert open_source("acme/tiny").tokenizer.template.source == TEMPLATE


def test_the_error_for_an_unknown_repository_suggests_spelling_and_logging_in(hub):
    with pytest.raises(SourceError, match=r"no public model.*spelling.*hf auth login"):
        open_source("acme/tinny")


def test_pickles_are_not_downloaded_and_the_error_says_to_convert_them(hub):
    (hub.folder / "model.safetensors").rename(hub.folder / "pytorch_model.bin")
    with pytest.raises(SourceError, match=r"pickles.*convert them to safetensors"):
        open_source("acme/tiny").open_tensors()
    assert not list((hub.folder.parent / "hub").rglob("pytorch_model.bin"))


def test_weights_with_a_gptq_file_name_are_fetched(hub):
    (hub.folder / "model.safetensors").rename(hub.folder / "gptq_model-4bit-32g.safetensors")
    (hub.folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    assert_same_weights(open_source("acme/tiny"), hub.folder)


def test_a_source_is_known_by_its_files_and_not_by_its_commit(hub):
    before = open_source("acme/tiny").fingerprint
    open_source("acme/tiny").open_tensors()
    assert open_source("acme/tiny").fingerprint == before
    hub.commit = "b" * 40
    assert open_source("acme/tiny").fingerprint == before
    write_llama(hub.folder.parent / "other", attention_bias=True)
    (hub.folder.parent / "other" / "model.safetensors").rename(hub.folder / "model.safetensors")
    hub.commit = "c" * 40
    assert open_source("acme/tiny").fingerprint != before


@pytest.mark.parametrize("hub", ["a mirror of main alone"], indirect=True)
def test_files_of_two_commits_are_never_mixed(hub):
    found = open_source("acme/tiny")
    hub.commit = "b" * 40
    with pytest.raises(SourceError, match="changed while it was being fetched"):
        found.open_tensors()


@pytest.mark.parametrize("hub", ["the hub"], indirect=True)
def test_the_error_for_a_gated_repository_says_to_accept_its_terms(hub):
    hub.failures["config.json"] = 403, "GatedRepo"
    with pytest.raises(SourceError, match="is gated; accept its terms"):
        open_source("acme/tiny")


def test_what_was_fetched_once_opens_without_a_network(hub, monkeypatch):
    online = open_source("acme/tiny")
    online.open_tensors()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.asked.clear()
    offline = open_source("acme/tiny")
    assert offline.fingerprint == online.fingerprint
    assert_same_weights(offline, hub.folder)
    assert not hub.asked
